import random
from collections import Counter

from gateway.scheduling.scheduler import Scheduler
from tests.support.scheduling import StatedEngine, ticket_of

SYSTEM = list(range(1000))


def make_engines():
    return [StatedEngine(f"engine-{i}") for i in range(4)]


def route(scheduler, engines, prompt, hint=None):
    ticket = ticket_of(prompt, hint=hint)
    scheduler.place(ticket, engines, 0, may_wait=True)
    scheduler.end(ticket, 0, 0, None)
    return ticket.engine


def homes(schedulers, chats=200, hint=None):
    """For each chat, the engines that its turns went to. Each turn picks a replica at random."""
    chance, engines, result = random.Random(0), make_engines(), []
    for _ in range(chats):
        prompt, used = SYSTEM, set()
        for _ in range(6):
            prompt = prompt + chance.choices(range(50000), k=chance.randint(160, 300))
            used.add(route(chance.choice(schedulers), engines, prompt, hint).name)
        result.append(used)
    return result


def test_chats_with_one_system_prompt_spread_and_stay():
    used = homes([Scheduler()])
    assert all(len(names) == 1 for names in used)
    counts = Counter(name for (name,) in used)
    assert len(counts) == 4 and min(counts.values()) > 30


def test_replicas_agree_once_each_has_seen_the_system_prompt():
    used = homes([Scheduler() for _ in range(3)])
    assert all(len(names) == 1 for names in used[20:])


def test_one_hot_prompt_cannot_pile_up():
    scheduler, engines = Scheduler(), make_engines()
    for _ in range(400):
        route(scheduler, engines, SYSTEM).load += 1
    assert max(engine.load for engine in engines) <= 1.5 * 100 + 9


def test_a_hint_places_a_new_run_unless_its_engine_is_overloaded():
    engines = make_engines()
    home = route(Scheduler(), engines, [1], "chat")
    assert {route(Scheduler(), engines, [i], "chat") for i in range(20)} == {home}
    home.load = 50
    assert route(Scheduler(), engines, [1], "chat") is not home


def test_the_ids_outweigh_a_hint():
    scheduler, engines = Scheduler(), make_engines()
    home = route(scheduler, engines, SYSTEM)
    for turn in range(1, 20):
        assert route(scheduler, engines, SYSTEM + [7] * 20 * turn, f"hint {turn}") is home


def test_round_robin_takes_the_engines_in_turn():
    scheduler, engines = Scheduler(follows_prefixes=False), make_engines()
    assert Counter(route(scheduler, engines, SYSTEM) for _ in range(8)) == dict.fromkeys(engines, 2)
