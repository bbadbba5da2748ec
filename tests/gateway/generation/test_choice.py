"""The gateway ends an output by itself, whatever its engine says or leaves out."""

import pytest

from gateway.engines.base import Delta
from harness.scripted import chain
from tests.support.sse import generate, refusal

EOS, END_OF_TURN = 1, 3


def with_no_reason(token_ids):
    """The steps of an engine that would go on for ever."""
    return [Delta("", [token_id]) for token_id in token_ids]


@pytest.mark.parametrize("length", [1, 2, 9])
def test_max_tokens_holds_if_the_engine_goes_on(gateway, engine, length):
    engine.script = with_no_reason(chain([5], 20))
    reply = generate(gateway, prompt=[5], max_tokens=length)
    assert (reply.ids, reply.ending) == (chain([5], length), ("length", None))


@pytest.mark.parametrize("before", [0, 9])
def test_a_stop_id_holds_if_the_engine_goes_on(gateway, engine, before):
    output = [*chain([5], before), EOS]
    engine.script = with_no_reason(output + [7] * 20)
    reply = generate(gateway, prompt=[5], max_tokens=20)
    assert (reply.ids, reply.ending) == (output, ("stop", None))


def test_a_stop_id_waits_for_min_tokens(gateway, engine):
    engine.script = [7, EOS, EOS]
    assert generate(gateway, prompt=[5], min_tokens=2).ids == [7, EOS, EOS]


def test_an_engines_own_stop_drops_the_text_of_a_special_id_only(gateway, engine, ids):
    for last, text in ((ids(" down"), "up down"), ([END_OF_TURN], "up")):
        engine.script = [*ids("up"), Delta("", last, "stop")]
        reply = generate(gateway, prompt=[5], skip_special_tokens=False)
        assert (reply.text, reply.ending) == (text, ("stop", None))


def test_logprobs_that_the_engine_leaves_out_are_an_error(gateway, engine):
    engine.script = [7, Delta("", [8]), EOS]
    body = {"prompt": [5], "fields": ["logprobs"], "stream": False}
    assert "left out logprobs" in refusal(gateway.http.post("/v1/generate", json=body), 502).message


def test_every_id_is_counted_once(gateway, engine):
    before = gateway.parts.counters.ledger.read()["", "toy"]
    engine.script = [*[7] * 9, [7, 7], *[7] * 9]
    generate(gateway, prompt=[5, 6], n=2, max_tokens=20)
    after = gateway.parts.counters.ledger.read()["", "toy"]
    assert after.prompt_tokens - before.prompt_tokens == 2
    assert after.completion_tokens - before.completion_tokens == 40
