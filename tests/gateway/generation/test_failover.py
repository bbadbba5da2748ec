import contextlib
import time

import openai
import pytest

from harness.scripted import ABORT, CUT, ERROR, HANG, ScriptedVllm, chain, chained, paced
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
        timeouts = ("--health-timeout", "0.6", "--stall-timeout", "1.5")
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


@pytest.mark.parametrize("how", [CUT, ABORT, ERROR, HANG])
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


def test_mid_character_and_mid_stop_string(fleet, ids):
    first, *rest = ids("철 EN")
    fleet.take_turns([first, 0.02, CUT], [*rest, 0.02, CUT], [*ids("D more"), HANG])
    reply = generate(fleet.gateway, prompt=PROMPT, stop="END")
    assert (reply.text, reply.ending) == ("철 ", ("stop", "END"))


def test_each_choice_moves_by_itself_on_an_openai_route(fleet):
    fleet.take_turns(dies_after(1), chained, dies_after(4), chained)
    sdk = openai.OpenAI(base_url=f"{fleet.gateway.url}/v1", api_key="none", max_retries=0)
    reply = sdk.chat.completions.create(
        model="toy",
        messages=[{"role": "user", "content": "Hello"}],
        n=3,
        max_tokens=8,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )
    assert [choice.token_ids for choice in reply.choices] == [chain(reply.prompt_token_ids, 8)] * 3
    assert [len(choice.logprobs.content) for choice in reply.choices] == [8] * 3
    assert (reply.usage.completion_tokens, len(fleet.requests)) == (24, 5)


STATEFUL = [{"presence_penalty": 1}, {"response_format": {"type": "json_object"}}]


@pytest.mark.parametrize("options", [{"seed": 3}, *({"temperature": 0} | s for s in STATEFUL)])
def test_a_stream_that_repeats_itself_is_replayed(fleet, options):
    def in_batches(body):
        return [chained(body)[:2], chained(body)[2:]]

    fleet.take_turns(dies_after(3), in_batches)
    fields = ["token_ids", "logprobs"]
    reply = generate(fleet.gateway, prompt=PROMPT, max_tokens=6, fields=fields, **options)
    assert (reply.ids, len(reply.joined("logprobs"))) == (chain(PROMPT, 6), 6)
    assert fleet.requests[1]["token_ids"] == PROMPT


@pytest.mark.parametrize("second", [[7, 9, 9, 9, HANG], [7, EOS]])
def test_a_replay_that_differs_is_an_error(fleet, second):
    fleet.take_turns([7, 8, 9, 0.02, CUT], second)
    reply = generate(fleet.gateway, prompt=PROMPT, seed=1)
    assert reply.ids == [7, 8, 9] and "did not repeat" in reply.error["message"]


@pytest.mark.parametrize("options", STATEFUL)
def test_a_stream_that_can_neither_move_nor_repeat_ends(fleet, options):
    fleet.take_turns(dies_after(0), dies_after(3), chained)  # Before its first id, any can move.
    reply = generate(fleet.gateway, prompt=PROMPT, max_tokens=6, **options)
    assert reply.ids == chain(PROMPT, 3) and "would restart" in reply.error["message"]


def test_a_request_that_breaks_engines_is_given_up(fleet):
    fleet.take_turns(dies_after(1))
    assert "too many" in generate(fleet.gateway, prompt=PROMPT).error["message"]
    assert len(fleet.requests) == 3


def test_the_last_engine_is_spared(new_engine, new_gateway):
    engines = [new_engine() for _ in range(3)]
    fleet = Fleet(engines, new_gateway(engines))
    fleet.take_turns([CUT])
    refusal(fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT}), 502)
    assert len(fleet.requests) == 2


def test_a_refusal_is_not_retried_and_a_full_engine_is(fleet):
    fleet.take_turns(400)
    refusal(fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT}))
    assert len(fleet.requests) == 1
    fleet.take_turns(503, 503, 503, chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=2).ids == chain(PROMPT, 2)
    fleet.take_turns(503)
    response = fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


@pytest.mark.parametrize("part", ["frozen", "core_frozen"])
def test_a_frozen_engine_is_left_before_the_first_token(fleet, part):
    def freeze(body):
        setattr(fleet.used[0], part, True)
        return [HANG]

    fleet.take_turns(freeze, chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=3).ids == chain(PROMPT, 3)


def test_a_queued_request_is_not_a_hang(fleet):
    fleet.take_turns([3.0, 7, EOS])
    assert generate(fleet.gateway, prompt=PROMPT).ids == [7, EOS]
    assert len(fleet.requests) == 1


def test_a_replay_that_stalls_is_tried_elsewhere(fleet):
    fleet.take_turns(dies_after(5), dies_after(3, HANG), chained)
    body = {"prompt": PROMPT, "max_tokens": 9, "seed": 1, "stream": False}
    reply = fleet.gateway.http.post("/v1/generate", json=body, timeout=10).json()
    assert reply["choices"][0]["token_ids"] == chain(PROMPT, 9)


def test_gaps_are_measured_after_a_replay(fleet):
    fleet.take_turns(dies_after(2), lambda body: paced(chained(body), 0.03))
    before = fleet.gateway.metric("tokenwire_token_gap_seconds_sum")
    generate(fleet.gateway, prompt=PROMPT, max_tokens=20, seed=1)
    assert fleet.gateway.metric("tokenwire_token_gap_seconds_sum") - before > 0.3


def test_idle_time_is_not_silence(new_engine, new_gateway):
    engine = new_engine()
    gateway = new_gateway([engine], "--stall-timeout", "3")
    time.sleep(3)
    engine.script = [1.5, 7, EOS]
    engine.health = lambda: CUT if engine.running else 200
    assert generate(gateway, prompt=PROMPT).ids == [7, EOS]


def test_an_engine_that_has_not_named_its_weights_has_its_first(new_engine, new_gateway):
    unnamed, updated = new_engine(start=False), new_engine()
    updated.weights = "step-2"
    gateway = new_gateway([updated], "--upstream", unnamed.url, "--routing", "round-robin")
    generate(gateway, prompt=PROMPT, max_tokens=1)
    unnamed.script = dies_after(1)
    unnamed.start()
    eventually(lambda: gateway.metric("tokenwire_engine_up") == 2)
    errors = [generate(gateway, prompt=PROMPT, max_tokens=4).error for _ in range(2)]
    assert len(unnamed.requests) == sum(map(bool, errors)) == 1
    assert all(request["token_ids"] == PROMPT for request in updated.requests)


def test_two_weight_versions_are_never_joined(new_engine, new_gateway):
    old, new = new_engine(), new_engine(start=False)
    gateway = new_gateway([old], "--upstream", new.url)
    generate(gateway, prompt=PROMPT, max_tokens=1)
    new.weights = "step-2"

    def die_once_the_other_is_in(body):
        new.start()
        time.sleep(1)
        return [7, 0.02, CUT]

    old.script = die_once_the_other_is_in
    assert "other weights" in generate(gateway, prompt=PROMPT, max_tokens=4).error["message"]
    old.script, new.script = [7, 0.02, CUT], 503  # Now that its version is known, it is not tried.
    assert "No other engine" in generate(gateway, prompt=PROMPT, max_tokens=4).error["message"]


@pytest.mark.parametrize("cut", range(1, 10))
def test_resume_from_goes_on_with_the_text_that_was_held(gateway, engine, ids, cut):
    output = ids("up 철E END")
    assert len(output) == 10
    engine.script = lambda body: paced(output[len(body["token_ids"]) - 2 :], 0)
    body = {"prompt": PROMPT, "stop": "END", "max_tokens": 20}
    whole = generate(gateway, **body)
    rest = generate(gateway, **body, resume_from=output[:cut])
    assert (rest.events, rest.usage) == (whole.events[cut:], whole.usage)
    assert engine.last["sampling_params"]["max_tokens"] == 20 - cut


def test_resume_from_an_output_that_had_ended(gateway, engine, ids):
    reply = generate(gateway, prompt=PROMPT, resume_from=[*ids("up"), EOS])
    assert (reply.ids, reply.text, reply.ending) == ([], "", ("stop", None))
    assert generate(gateway, prompt=PROMPT, resume_from=[7], max_tokens=1).ending[0] == "length"
    assert not engine.requests


@pytest.mark.parametrize(
    "options",
    [{"seed": 1}, *STATEFUL, {"n": 2}, {"max_tokens": 1}, {"resume_from": [EOS, 7]}, {"resume_from": [10**6]}],
)  # fmt: skip
def test_resume_from_is_refused_where_it_would_be_wrong(gateway, options):
    body = {"prompt": PROMPT, "resume_from": [7, 8]} | options
    assert refusal(gateway.http.post("/v1/generate", json=body)).param == "resume_from"


def test_an_engine_that_was_full_is_tried_again_later(new_engine, new_gateway):
    engines = [new_engine(), new_engine()]
    fleet = Fleet(engines, new_gateway(engines))
    fleet.take_turns(503, dies_after(2), chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=5).ids == chain(PROMPT, 5)


def test_a_frozen_scheduler_stays_out_even_if_it_was_draining(fleet):
    def freeze(body):
        fleet.used[0].core_frozen, fleet.used[0].health = True, 503
        return [HANG]

    fleet.take_turns(freeze, chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=3).ids == chain(PROMPT, 3)
    fleet.used[0].health = 200
    time.sleep(1)
    assert fleet.gateway.metric("tokenwire_engine_up") == 3


def test_resume_from_a_whole_output_repeats_no_text(gateway, ids):
    reply = generate(
        gateway, prompt=PROMPT, resume_from=ids("Hello world"), max_tokens=2, stop="world!"
    )
    assert (reply.text, reply.ending) == ("", ("length", None))
