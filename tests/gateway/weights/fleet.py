"""Scripted engines whose ids tell which checkpoint made them, and a trainer's calls."""

from harness.scripted import by_checkpoint, chain
from harness.servers import eventually
from tests.support.sse import generate

KEY = ("--admin-key", "boss")
ADMIN = {"authorization": "Bearer boss"}
PROMPT = [5, 6, 7]


def trainable(engine):
    engine.dev_mode = engine.takes_adapters = True
    engine.script = by_checkpoint(engine)
    return engine


def restart(engine, gateways, root=None):
    """As a process does: it is away for a while, and comes back with its first weights."""
    engine.stop()
    eventually(lambda: not any(card_of(gateway, engine)["is_serving"] for gateway in gateways))
    engine.root = root or engine.root
    engine.reset()
    return trainable(engine)


def post(gateway, route, **body):
    return gateway.http.post(route, json=body or None, headers=ADMIN)


def get(gateway, route):
    return gateway.http.get(route, headers=ADMIN).raise_for_status().json()


def update(gateway, version, **more):
    body = {"path": f"/steps/{version}", "version": version} | more
    return post(gateway, "/weights", **body).raise_for_status().json()


def name_of(engine):
    return engine.url.removeprefix("http://")


def card_of(gateway, engine):
    return next(
        each for each in get(gateway, "/engines")["engines"] if each["name"] == name_of(engine)
    )


def routes_called(engine):
    return [route for route, _ in engine.calls]


def serves(gateway, path, version, times=4):
    """Every reply is that checkpoint's, and says so."""
    for serial in range(times):
        prompt = [*PROMPT, 10 + serial]
        reply = generate(
            gateway, prompt=prompt, max_tokens=3, ignore_eos=True, return_weight_versions=True
        )
        assert reply.ids == chain(prompt, 3, path)
        assert reply.events[-1]["weight_versions"] == [{"version": version, "start": 0, "end": 3}]
