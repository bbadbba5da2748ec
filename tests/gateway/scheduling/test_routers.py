import random
from collections import Counter
from types import SimpleNamespace

from gateway.engines.base import EngineRequest, Sampling
from gateway.scheduling.routers import PrefixRouter

SYSTEM = list(range(1000))


def make_engines():
    return [SimpleNamespace(name=f"engine-{i}", load=0) for i in range(4)]


def route(router, engines, prompt, affinity=None):
    request = EngineRequest(prompt=prompt, sampling=Sampling(max_tokens=1))
    return router.choose(engines, request, affinity)


def homes(routers, chats=200):
    """For each chat, the engines that its turns went to. Each turn picks a replica at random."""
    chance, engines, result = random.Random(0), make_engines(), []
    for _ in range(chats):
        prompt, used = SYSTEM, set()
        for _ in range(6):
            prompt = prompt + chance.choices(range(50000), k=chance.randint(40, 200))
            used.add(route(chance.choice(routers), engines, prompt).name)
        result.append(used)
    return result


def test_chats_with_one_system_prompt_spread_and_stay():
    used = homes([PrefixRouter()])
    assert all(len(names) == 1 for names in used)
    counts = Counter(name for (name,) in used)
    assert len(counts) == 4 and min(counts.values()) > 30


def test_replicas_agree_once_each_has_seen_the_system_prompt():
    used = homes([PrefixRouter() for _ in range(3)])
    assert all(len(names) == 1 for names in used[20:])


def test_one_hot_prompt_cannot_pile_up():
    router, engines = PrefixRouter(), make_engines()
    for _ in range(400):
        route(router, engines, SYSTEM).load += 1
    assert max(engine.load for engine in engines) <= 1.5 * 100 + 9


def test_an_affinity_holds_until_its_engine_is_overloaded():
    router, engines = PrefixRouter(), make_engines()
    home = route(router, engines, [1], "chat")
    assert {route(PrefixRouter(), engines, [i], "chat").name for i in range(20)} == {home.name}
    home.load = 50
    assert route(router, engines, [1], "chat") is not home
