"""A chat with a structural tag moves wherever the rest of the tag can be written down."""

import time

import pytest

from gateway.engines.base import Failure, Fault
from gateway.engines.tags.remainder import remainder
from harness.scripted import HANG
from harness.servers import eventually
from tests.gateway.generation.test_failover import STALL_SECONDS, Fleet
from tests.support.grammars import accepts, local_grammar, model_of
from tests.support.memory_engine import BREAK
from tests.support.slowness import slowness
from tests.support.sse import refusal

END_OF_TURN = 3
TOOL = {"name": "find", "strict": True, "parameters": {"properties": {"city": {"type": "string"}}}}
BODY = {
    "messages": [{"role": "user", "content": "up"}],
    "tools": [{"type": "function", "function": TOOL}],
}
CALL = '<tool_call>{"name": "find", "arguments": {"city": "Rome"}}</tool_call>'
PING = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'


@pytest.fixture
def fleet(gateway):
    return Fleet(gateway, 3)


def ask(fleet, **body):
    return fleet.gateway.http.post("/v1/chat/completions", json=BODY | body)


def test_a_chat_moves_twice_outside_its_calls(fleet, ids):
    first, second, third = ids("<think>hm"), ids(f"</think>So.{CALL}"), ids(CALL)
    fleet.take_turns([*first, BREAK], [*second, BREAK], [*third, END_OF_TURN])
    message = ask(fleet).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("hm", "So.")
    assert len(message["tool_calls"]) == 2
    assert fleet.requests[2].prompt == fleet.requests[0].prompt + first + second
    assert "find" in fleet.requests[2].sampling.structured_outputs["structural_tag"]


def test_inside_arguments_a_chat_is_replayed_or_ends(fleet, ids):
    whole, cut = [*ids(CALL), END_OF_TURN], [*ids(CALL.partition('me"}')[0]), BREAK]
    fleet.take_turns(cut, whole)
    assert "would restart a grammar" in refusal(ask(fleet), 502).message
    fleet.take_turns([*whole[:-5], BREAK], whole)
    assert ask(fleet, seed=1).json()["choices"][0]["finish_reason"] == "tool_calls"
    assert fleet.requests[1].prompt == fleet.requests[0].prompt
    assert fleet.requests[1].sampling == fleet.requests[0].sampling


def test_streams_that_stall_together_do_not_all_follow_their_tags_in_one_pass(
    fleet, ids, monkeypatch
):
    def slow_remainder(*arguments):
        fleet.gateway.loop.now += 0.011
        return remainder(*arguments)

    monkeypatch.setattr("gateway.generation.continuation.remainder", slow_remainder)
    fleet.take_turns(*[[*ids("a"), HANG]] * 3, [END_OF_TURN])
    reply = fleet.gateway.start("/v1/chat/completions", BODY | {"n": 3})
    eventually(lambda: fleet.gateway.settle() or len(fleet.requests) == 3)
    moved = set()
    for _ in range(STALL_SECONDS + 5):
        fleet.gateway.pass_time(1)
        moved.add(len(fleet.requests) - 3)
    assert moved == {0, 1, 2, 3}
    assert len(reply.finish().json()["choices"]) == 3


def test_a_misleading_refusal_is_explained(fleet):
    fleet.take_turns([Failure(Fault.REFUSED, "Invalid grammar specification: 'triggers'")])
    message = refusal(ask(fleet)).message
    assert "xgrammar" in message and "triggers" not in message


@pytest.mark.parametrize(
    ("markers", "fields", "said", "right", "wrong"),
    [
        ("special", {"tool_choice": "required"}, "<think>a", f"b</think>{PING}", "b</think>"),
        ("special", {"tool_choice": "required"}, PING, "", "a"),
        ("special", {"parallel_calls": False}, f"a{PING}", "", PING),
        ("special", {}, f"a{PING}b", f"c{PING}", "c<tool_call>d"),
        ("spelled", {}, "a <tool", PING.removeprefix("<tool"), "_call>b"),
        ("spelled", {}, "a <tool", f"s> {PING}", "s> <tool_call>b"),
    ],
)
def test_what_is_left_of_a_grammar(markers, fields, said, right, wrong):
    model = model_of("hermes", markers)
    grammar = model.grammar(*model.request(**fields))
    rest = remainder(grammar, model.encode(said), model.tokenizer.token_bytes)
    for text, fits in ((right, True), (wrong, False)):
        matcher = local_grammar(rest, model.source, model.stop_ids)
        assert accepts(matcher, model.encode(text) + model.stop_ids) == fits


def test_a_marker_inside_a_string_does_not_end_the_call():
    model = model_of("hermes", "special")
    said = model.encode('<tool_call>{"name": "put", "arguments": {"text": "}}</tool_call> a')
    assert remainder(model.grammar(*model.request()), said, model.tokenizer.token_bytes) is None


def test_a_long_output_is_followed_quickly():
    model = model_of("hermes", "special")
    grammar = model.grammar(*model.request())
    output = model.encode("a <b> " * 17_000 + PING * 50)
    start = time.thread_time()
    assert remainder(grammar, output, model.tokenizer.token_bytes)
    assert time.thread_time() - start < 0.2 * slowness()
