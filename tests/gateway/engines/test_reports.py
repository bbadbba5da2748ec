"""What a remote engine tells beside its ids, and what an earlier one cannot be asked."""

import asyncio

import pytest

from gateway.engines.base import Fault
from harness.scripted import CUT, HANG
from harness.servers import eventually
from tests.gateway.engines.peers import ask, http_engine, ids_of, scripted_link
from tests.support.sse import generate


def test_cached_tokens_reach_the_reply_and_the_log(gateway, engine):
    engine.cached_tokens = 3
    usage = generate(gateway, prompt=[5] * 4, max_tokens=2).usage
    assert usage["prompt_tokens_details"] == {"cached_tokens": 3}
    eventually(lambda: '"total_tokens":6,"cached_tokens":3' in gateway.log)


@pytest.mark.parametrize("then", [CUT, HANG, b"nonsense\n"])
def test_an_output_finishes_though_its_usage_never_comes(engine, monkeypatch, then):
    monkeypatch.setattr("gateway.engines.body_reader._TAIL_SECONDS", 0.05)
    engine.script = [{"choices": [{"token_ids": [7], "finish_reason": "length"}]}, 0.01, then]

    async def run():
        async with http_engine(engine.url) as remote:
            return await ask(remote, "a", [5])

    deltas = asyncio.run(run())
    assert (ids_of(deltas), deltas[-1].finish_reason, deltas[-1].failure) == ([7], "length", None)


@pytest.mark.parametrize("name", ["allowed_token_ids", "structural_tag", "regex", "grammar"])
def test_an_earlier_tokenwire_is_not_sent_a_setting_that_it_would_skip(name):
    setting = {name: [7]} if name == "allowed_token_ids" else {"structured_outputs": {name: "a"}}

    async def run():
        async with scripted_link() as (link, _):
            return await ask(link, "a", [5], **setting)

    (delta,) = asyncio.run(run())
    assert delta.failure.fault is Fault.REFUSED and name in delta.failure.message
