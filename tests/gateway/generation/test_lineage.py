"""Every id is marked with the weights that sampled it, wherever its stream has been."""

import pytest

from gateway.engines.base import PAUSED, Delta, Origin
from harness.scripted import HANG, chain
from tests.gateway.generation.test_pauses import PROMPT, pause, resume, start, started, streamed
from tests.support.memory_engine import BREAK, breaks_after, chained
from tests.support.sse import generate

MARKED = {"return_weight_versions": True}


def spans_of(reply):
    return [tuple(span.values()) for span in reply.events[-1]["weight_versions"]]


@pytest.fixture
def pair(new_gateway):
    """A gateway, the engine that takes the first request, and one that stands by."""
    gateway = new_gateway(1)
    (first,), (second,) = gateway.engines, gateway.new_engines(1)

    def fail_over():
        gateway.call(lambda: (gateway.pool.add(second), first.abort_all(BREAK)))

    return gateway, first, second, fail_over


def test_an_update_in_mid_stream_starts_a_span(gateway, engine):
    engine.script = [7, 8, lambda: engine.note_weights("a"), lambda: engine.note_weights("b"), 9, 1]
    assert spans_of(generate(gateway, prompt=PROMPT, **MARKED)) == [("default", 0, 2), ("b", 2, 4)]


def test_spans_end_with_the_output_that_a_stop_leaves(gateway, engine, ids):
    late = Delta("", [], origin=Origin([(0, "a"), (1, "b"), (3, "c")]))
    engine.script = [late, [7, *ids("Hello"), 8, 9]]
    reply = generate(gateway, prompt=PROMPT, stop="Hello", **MARKED)
    assert spans_of(reply) == [("a", 0, 1), ("b", 1, 2)]


def test_the_ids_of_resume_from_have_no_version(gateway, engine):
    engine.script = [7, Delta("", [], origin=Origin([(0, "a"), (1, "b")])), 1]
    reply = generate(gateway, prompt=PROMPT, resume_from=[8, 9], **MARKED)
    assert spans_of(reply) == [(None, 0, 2), ("a", 2, 3), ("b", 3, 4)]


def test_a_request_that_waited_has_the_weights_of_its_start(new_gateway):
    gateway = new_gateway()
    pause(gateway)
    reply = start(gateway, **MARKED)
    gateway.call(lambda: gateway.engines[0].note_weights("a"))
    resume(gateway)
    assert spans_of(streamed(reply)) == [("a", 0, 6)]


@pytest.mark.parametrize("options", [{}, {"seed": 1}], ids=str)
def test_a_stream_moves_to_other_weights(pair, options):
    gateway, first, second, fail_over = pair
    reply = started(gateway, first, **options, **MARKED)
    second.weight_version = "a"
    fail_over()
    assert spans_of(streamed(reply)) == [("default", 0, 3), ("a", 3, 6)]
    assert second.last.prompt == PROMPT + chain(PROMPT, 3)


def test_a_stream_prefers_its_own_weights(pair):
    gateway, first, second, fail_over = pair
    reply = started(gateway, first, **MARKED)
    for other in gateway.new_engines(8):
        other.name, other.weight_version = f"other-{other.name}", "a"
        gateway.call(lambda other=other: gateway.pool.add(other))
    fail_over()
    assert (spans_of(streamed(reply)), len(second.requests)) == ([("default", 0, 6)], 1)


def test_replayed_ids_keep_their_first_weights(pair):
    gateway, first, second, fail_over = pair
    reply = started(gateway, first, temperature=0, presence_penalty=1, **MARKED)
    final = Delta("", [], origin=Origin([(0, "a"), (5, "b")]))
    second.script = lambda request: [final, *chained(request)]
    fail_over()
    assert spans_of(streamed(reply)) == [("default", 0, 3), ("a", 3, 5), ("b", 5, 6)]
    assert second.last.prompt == PROMPT


@pytest.mark.parametrize(("options", "goes_on"), [({}, True), ({"presence_penalty": 1}, False)])
def test_a_replay_that_an_update_spoils_becomes_a_move_if_it_can(pair, options, goes_on):
    gateway, first, second, fail_over = pair
    reply = started(gateway, first, seed=1, **options, **MARKED)
    spoiled = [chain(PROMPT, 1), lambda: second.note_weights("a"), 2, HANG]
    second.script = lambda request: spoiled if request.prompt == PROMPT else chained(request)
    fail_over()
    if goes_on:
        assert streamed(reply).ids == chain(PROMPT, 6)
        assert spans_of(streamed(reply)) == [("default", 0, 3), ("a", 3, 6)]
    else:
        assert "did not repeat" in streamed(reply).error["message"]


def test_a_seeded_stream_that_an_update_aborted_moves(new_gateway):
    gateway = new_gateway()
    (engine,) = gateway.engines
    reply = started(gateway, engine, seed=1, **MARKED)
    pause(gateway)
    gateway.call(lambda: engine.abort_all(PAUSED))
    gateway.call(lambda: engine.note_weights("a"))
    resume(gateway)
    assert spans_of(streamed(reply)) == [("default", 0, 3), ("a", 3, 6)]
    assert engine.last.prompt == PROMPT + chain(PROMPT, 3)


@pytest.mark.parametrize("logprobs", [1, 0])
def test_logprobs_of_two_kinds_are_never_joined(pair, logprobs):
    gateway, first, second, fail_over = pair
    first.logprobs_mode, second.logprobs_mode = "raw_logprobs", "processed_logprobs"
    first.script = breaks_after(3, HANG)
    reply = start(gateway, top_logprobs=logprobs)
    fail_over()
    assert (streamed(reply).error is None) == (not logprobs)
