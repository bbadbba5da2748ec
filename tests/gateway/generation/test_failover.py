from functools import partial
from unittest import mock

import pytest

from gateway.engines.base import Failure, Fault
from gateway.settings import Settings
from harness.scripted import HANG, chain, paced
from tests.support.memory_engine import BREAK, FULL, REFUSE, breaks_after, chained
from tests.support.sse import Streamed, generate, read_events, refusal

EOS = 1
PROMPT = [5, 6]
STALL_SECONDS = int(Settings().stall_timeout)
STATEFUL = [{"presence_penalty": 1}, {"response_format": {"type": "json_object"}}]


class Fleet:
    """Several engines. `take_turns` gives one script to each engine request, whichever engine gets it."""

    def __init__(self, gateway, engines):
        self.gateway = gateway
        self.engines = gateway.pool.ready = gateway.new_engines(engines)

    def take_turns(self, *scripts):
        self.requests, self.used = [], []
        scripts = list(scripts)

        def script(engine, request):
            self.requests.append(request)
            self.used.append(engine)
            steps = scripts.pop(0) if len(scripts) > 1 else scripts[0]
            return steps(request) if callable(steps) else steps

        for engine in self.engines:
            engine.script = partial(script, engine)

    def generate_slowly(self, seconds, **body):
        """A stream, during which this much time passes."""
        reply = self.gateway.start("/v1/generate", {"prompt": PROMPT} | body)
        for _ in range(seconds):
            self.gateway.pass_time(1)
        return Streamed.of(read_events(reply.finish()))


@pytest.fixture
def fleet(gateway):
    return Fleet(gateway, 4)


@pytest.mark.parametrize("how", [BREAK, FULL, HANG], ids=str)
def test_a_stream_moves_with_its_budget(fleet, how, toy):
    fleet.take_turns(breaks_after(3, how), chained)
    before = fleet.gateway.parts.counters.failovers["moved"]
    reply = fleet.generate_slowly(STALL_SECONDS + 1, max_tokens=10, min_tokens=5)
    expected = chain(PROMPT, 10)
    assert (reply.ids, reply.text) == (expected, toy.decode(expected))
    assert reply.usage == {"prompt_tokens": 2, "completion_tokens": 10, "total_tokens": 12}
    moved = fleet.requests[1]
    assert moved.prompt == PROMPT + expected[:3]
    assert (moved.sampling.max_tokens, moved.sampling.min_tokens) == (7, 2)
    assert fleet.used[0] is not fleet.used[1]
    assert fleet.gateway.parts.counters.failovers["moved"] == before + 1


def test_mid_character_and_mid_stop_string(fleet, ids):
    first, *rest = ids("철 EN")
    fleet.take_turns([first, BREAK], [*rest, BREAK], [*ids("D more"), HANG])
    reply = generate(fleet.gateway, prompt=PROMPT, stop="END")
    assert (reply.text, reply.ending) == ("철 ", ("stop", "END"))


def test_each_choice_moves_by_itself_on_an_openai_route(fleet, sdk):
    fleet.take_turns(breaks_after(1), chained, breaks_after(4), chained)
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


@pytest.mark.parametrize("options", [{"seed": 3}, *({"temperature": 0} | s for s in STATEFUL)])
def test_a_stream_that_repeats_itself_is_replayed(fleet, options):
    def in_batches(request):
        return [chained(request)[:2], chained(request)[2:]]

    fleet.take_turns(breaks_after(3), in_batches)
    fields = ["token_ids", "logprobs"]
    reply = generate(fleet.gateway, prompt=PROMPT, max_tokens=6, fields=fields, **options)
    assert (reply.ids, len(reply.joined("logprobs"))) == (chain(PROMPT, 6), 6)
    assert fleet.requests[1].prompt == PROMPT


@pytest.mark.parametrize("second", [[7, 9, 9, 9, HANG], [7, EOS]])
def test_a_replay_that_differs_is_an_error(fleet, second):
    fleet.take_turns([7, 8, 9, BREAK], second)
    reply = generate(fleet.gateway, prompt=PROMPT, seed=1)
    assert reply.ids == [7, 8, 9] and "did not repeat" in reply.error["message"]


@pytest.mark.parametrize("options", STATEFUL)
def test_a_stream_that_can_neither_move_nor_repeat_ends(fleet, options):
    fleet.take_turns(
        breaks_after(0), breaks_after(3), chained
    )  # Before its first id, any can move.
    reply = generate(fleet.gateway, prompt=PROMPT, max_tokens=6, **options)
    assert reply.ids == chain(PROMPT, 3) and "would restart" in reply.error["message"]


def test_a_request_that_breaks_engines_is_given_up(fleet):
    fleet.take_turns(breaks_after(1))
    assert "too many" in generate(fleet.gateway, prompt=PROMPT).error["message"]
    assert len(fleet.requests) == 3


def test_the_last_engine_is_spared(gateway):
    fleet = Fleet(gateway, 3)
    fleet.take_turns([BREAK])
    refusal(fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT}), 502)
    assert len(fleet.requests) == 2


def test_a_refusal_is_not_retried_and_a_full_engine_is(fleet):
    fleet.take_turns([REFUSE])
    refusal(fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT}))
    assert len(fleet.requests) == 1
    fleet.take_turns([FULL], [FULL], [FULL], chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=2).ids == chain(PROMPT, 2)
    fleet.take_turns([FULL])
    response = fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT})
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_a_queued_request_is_not_a_hang(fleet):
    fleet.take_turns([2.0 * STALL_SECONDS, 7, EOS])
    assert fleet.generate_slowly(2 * STALL_SECONDS + 1).ids == [7, EOS]
    assert len(fleet.requests) == 1


def test_a_replay_that_stalls_is_tried_elsewhere(fleet):
    fleet.take_turns(breaks_after(5), breaks_after(3, HANG), chained)
    body = {"prompt": PROMPT, "max_tokens": 9, "seed": 1, "stream": False}
    reply = fleet.gateway.start("/v1/generate", body)
    fleet.gateway.pass_time(STALL_SECONDS + 1)
    assert reply.finish().json()["choices"][0]["token_ids"] == chain(PROMPT, 9)


def test_gaps_are_measured_after_a_replay(fleet):
    fleet.take_turns(breaks_after(2), lambda request: paced(chained(request), 1))
    before = fleet.gateway.parts.counters.latencies["toy"].token_gap.total
    fleet.generate_slowly(21, max_tokens=20, seed=1)
    assert fleet.gateway.parts.counters.latencies["toy"].token_gap.total - before > 17


def test_idle_time_is_not_silence(gateway, engine, monkeypatch):
    now = engine.last_output + 1000
    monkeypatch.setattr("gateway.engines.base.monotonic", lambda: now)
    engine.script = [HANG]
    reply = gateway.start("/v1/generate", {"prompt": PROMPT})
    now += 2
    assert engine.silence == pytest.approx(2)
    reply.disconnect()


@pytest.mark.parametrize("cut", range(1, 10))
def test_resume_from_goes_on_with_the_text_that_was_held(gateway, engine, ids, cut):
    output = ids("up 철E END")
    assert len(output) == 10
    engine.script = lambda request: output[len(request.prompt) - 2 :]
    body = {"prompt": PROMPT, "stop": "END", "max_tokens": 20}
    whole = generate(gateway, **body)
    rest = generate(gateway, **body, resume_from=output[:cut])
    assert (rest.events, rest.usage) == (whole.events[cut:], whole.usage)
    assert engine.last.sampling.max_tokens == 20 - cut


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


def test_an_engine_that_was_full_is_tried_again_later(gateway):
    fleet = Fleet(gateway, 2)
    fleet.take_turns([FULL], breaks_after(2), chained)
    assert generate(fleet.gateway, prompt=PROMPT, max_tokens=5).ids == chain(PROMPT, 5)


def test_resume_from_a_whole_output_repeats_no_text(gateway, ids):
    reply = generate(
        gateway, prompt=PROMPT, resume_from=ids("Hello world"), max_tokens=2, stop="world!"
    )
    assert (reply.text, reply.ending) == ("", ("length", None))


def test_a_paused_engine_keeps_its_streams(fleet):
    def pause(request):
        fleet.used[0].paused = True
        return [7, 2.0 * STALL_SECONDS, EOS]

    fleet.take_turns(pause)
    assert fleet.generate_slowly(2 * STALL_SECONDS + 1).ids == [7, EOS]
    assert len(fleet.requests) == 1


def test_choices_share_one_allowance_of_broken_engines(gateway):
    """Each choice breaks one engine, and all of them together may break only two."""
    *engines, spare = Fleet(gateway, 4).engines
    for seconds, engine in enumerate(engines, 1):
        engine.script = [7, float(seconds), BREAK]
    spare.script = [HANG]
    in_turn = iter([*engines, spare, spare, spare])

    with mock.patch.object(gateway.pool, "candidates", lambda *_: [next(in_turn)]):
        reply = gateway.start("/v1/generate", {"prompt": PROMPT, "n": 3})
        for _ in range(4):
            gateway.pass_time(1)
    assert len(spare.requests) == 2
    assert "too many" in Streamed.of(read_events(reply.finish())).error["message"]


def test_a_moved_stream_does_not_score_its_prompt_again(fleet, sdk):
    fleet.take_turns(breaks_after(2), chained)
    reply = sdk.completions.create(model="toy", prompt=PROMPT, echo=True, logprobs=0, max_tokens=4)
    assert reply.choices[0].logprobs.token_logprobs == [None, -2, -0.5, -0.5, -0.5, -0.5]
    assert [request.sampling.prompt_logprobs for request in fleet.requests] == [0, None]


def test_the_gateways_own_shortage_is_held_against_no_engine(fleet):
    fleet.take_turns([Failure(Fault.LOCAL, "No descriptor is left.")])
    response = fleet.gateway.http.post("/v1/generate", json={"prompt": PROMPT})
    assert refusal(response, 503).code == "overloaded"
    assert [engine.suspect.is_set() for engine in fleet.used] == [False]
