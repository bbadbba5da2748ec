from harness.scripted import HANG
from tests.support.sse import generate, refusal


def key(name):
    return {"authorization": f"Bearer {name}"}


def ask(gateway, n, headers=None):
    return gateway.http.post("/v1/generate", json={"prompt": [5], "n": n}, headers=headers)


def hold(gateway, n, headers=None):
    """A request that stays open. Later ones end at once."""
    (engine,) = gateway.engines
    engine.script = [HANG]
    reply = gateway.start("/v1/generate", {"prompt": [5], "n": n}, headers)
    engine.script = [1]
    assert not reply.is_done
    return reply


def test_all_the_choices_of_a_request_must_fit(new_gateway):
    gateway = new_gateway(max_streams=4)
    held = hold(gateway, 2)
    assert refusal(ask(gateway, 3), 503).code == "overloaded"
    assert ask(gateway, 2).status_code == 200
    held.disconnect()
    assert ask(gateway, 4).status_code == 200


def test_a_key_has_its_own_limit_and_gets_its_streams_back(new_gateway):
    gateway = new_gateway(api_key=["a", "b"], max_streams_per_key=2)
    held = hold(gateway, 2, key("a"))
    assert refusal(ask(gateway, 1, key("a")), 429).code == "too_many_streams"
    assert ask(gateway, 2, key("b")).status_code == 200
    held.disconnect()
    assert [ask(gateway, 2, key("a")).status_code for _ in range(2)] == [200, 200]


def test_one_key_cannot_take_every_stream(new_gateway):
    gateway = new_gateway(api_key=["a", "b"], max_streams=8)
    hold(gateway, 7, key("a"))
    refusal(ask(gateway, 1, key("a")), 429)
    assert generate(gateway, key("b"), prompt=[5]).ids == [1]


def test_a_drain_admits_nothing_and_ends_nothing(new_gateway):
    gateway = new_gateway()
    held = hold(gateway, 1)
    gateway.parts.admission.draining = True
    assert refusal(ask(gateway, 1), 503).code == "draining"
    assert not held.is_done
