"""Failover over real connections: how a vLLM server fails, and what health checks find."""

import contextlib
import time

import pytest

from harness.scripted import ABORT, CUT, ERROR, HANG, ScriptedVllm, chain, chained
from harness.servers import eventually, tokenwire
from tests.support.sse import generate, refusal

EOS = 1
PROMPT = [5, 6]


class Fleet:
    """Four engines. `take_turns` gives one script to each engine request, whichever engine gets it."""

    def __init__(self, engines, gateway):
        self.engines, self.gateway = engines, gateway

    def take_turns(self, *scripts):
        self.requests, self.used = [], []
        scripts = list(scripts)

        def script_for(engine):
            def script(body):
                self.requests.append(body)
                self.used.append(engine)
                steps = scripts.pop(0) if len(scripts) > 1 else scripts[0]
                return steps(body) if callable(steps) else steps

            return script

        for engine in self.engines:
            engine.script = script_for(engine)


def dies_after(count, how=CUT):
    return lambda body: [*chained(body)[:count], 0.02, how]


@pytest.fixture(scope="module")
def _fleet(toy_folder, toy):
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(ScriptedVllm(toy_folder, toy)) for _ in range(4)]
        upstreams = ",".join(engine.url for engine in engines)
        timeouts = ("--health-timeout", "2", "--stall-timeout", "3")
        with tokenwire(*timeouts, env={"TOKENWIRE_UPSTREAM": upstreams}) as gateway:
            yield Fleet(engines, gateway.ready())
            assert "Traceback" not in gateway.log


@pytest.fixture
def fleet(_fleet):
    for engine in _fleet.engines:
        engine.reset()
    eventually(lambda: _fleet.gateway.metric("tokenwire_engine_up") == 4)
    yield _fleet
    eventually(lambda: not any(engine.running for engine in _fleet.engines))


@pytest.mark.parametrize("how", [CUT, ABORT, ERROR])
def test_a_stream_moves_with_its_budget(fleet, how, toy):
    fleet.take_turns(dies_after(3, how), chained)
    before = fleet.gateway.metric("tokenwire_failovers_total", result="moved")
    reply = generate(fleet.gateway, prompt=PROMPT, max_tokens=10, min_tokens=5)
    expected = chain(PROMPT, 10)
    assert (reply.ids, reply.text) == (expected, toy.decode(expected))
    assert reply.usage == {"prompt_tokens": 2, "completion_tokens": 10, "total_tokens": 12}
    moved = fleet.requests[1]
    assert moved["token_ids"] == PROMPT + expected[:3]
    assert moved["sampling_params"].items() >= {"max_tokens": 7, "min_tokens": 2}.items()
    assert fleet.used[0] is not fleet.used[1]
    assert fleet.gateway.metric("tokenwire_failovers_total", result="moved") == before + 1


def test_status_400_is_not_retried_and_503_is(fleet):
    collected = {"prompt": PROMPT, "stream": False}  # A stream's status waits only briefly.
    fleet.take_turns(400)
    refusal(fleet.gateway.http.post("/v1/generate", json=collected))
    assert len(fleet.requests) == 1
    fleet.take_turns(503, 503, 503, chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=2).ids == chain(PROMPT, 2)
    fleet.take_turns(503)
    response = fleet.gateway.http.post("/v1/generate", json=collected)
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize("part", ["frozen", "core_frozen"])
def test_a_frozen_engine_is_left_before_the_first_token(fleet, part):
    def freeze(body):
        setattr(fleet.used[0], part, True)
        return [HANG]

    fleet.take_turns(freeze, chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=3).ids == chain(PROMPT, 3)


def test_a_frozen_scheduler_stays_out_even_if_it_was_draining(fleet):
    def freeze(body):
        fleet.used[0].core_frozen, fleet.used[0].health = True, 503
        return [HANG]

    fleet.take_turns(freeze, chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=3).ids == chain(PROMPT, 3)
    fleet.used[0].health = 200
    time.sleep(1)
    assert fleet.gateway.metric("tokenwire_engine_up") == 3


def test_health_checks_do_not_take_a_queued_request_for_a_hang(fleet):
    fleet.take_turns([5.0, 7, EOS])
    assert generate(fleet.gateway, prompt=PROMPT).ids == [7, EOS]
    assert len(fleet.requests) == 1
