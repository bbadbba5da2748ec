"""The cached and the reasoning tokens in a reply's usage."""

import pytest

from gateway.engines.base import Delta
from tests.support.memory_engine import BREAK
from tests.support.sse import generate

END_OF_TURN = 3
HELLO = {"model": "toy", "messages": [{"role": "user", "content": "Hello"}]}


def telling(gateway, *scripts):
    """Each request that an engine gets takes the next script."""
    scripts = list(scripts)
    gateway.pool.ready = gateway.new_engines(2)
    for engine in gateway.engines:
        engine.script = lambda _: scripts.pop(0)


def first(cached):
    return Delta("", [5], cached_tokens=cached)


def last(cached):
    return Delta("", [5], "length", cached_tokens=cached)


@pytest.mark.parametrize(
    ("scripts", "cached"),
    [
        ([[first(2), 5, 5]], 2),
        ([[first(0), 5, 5]], 0),
        ([[5, 5, last(2)]], 2),
        ([[5, 5, 5]], None),
        ([[BREAK], [first(3), 5, 5]], 3),
        ([[first(1), 5, BREAK], [last(5)]], 1),
        ([[5, 5, BREAK], [last(5)]], 4),
    ],
)
def test_cached_tokens(gateway, scripts, cached):
    telling(gateway, *scripts)
    usage = generate(gateway, prompt=[5] * 4, max_tokens=3).usage
    assert usage.get("prompt_tokens_details") == (
        (cached is not None and {"cached_tokens": cached}) or None
    )


def test_each_prompt_counts_once(gateway):
    def usage(*counts):
        telling(gateway, *[[last(count)] for count in counts])
        body = {"prompt": [[5] * 9, [6] * 9], "n": 2, "max_tokens": 1}
        return gateway.http.post("/v1/completions", json=body).json()["usage"]

    assert usage(8, 1, 2, 8)["prompt_tokens_details"] == {"cached_tokens": 3}
    assert "prompt_tokens_details" not in usage(8, 1, None, None)


def test_reasoning_tokens(sdk, engine, ids):
    thought = ids("<think>red green blue</think>")
    engine.script = [*thought, *ids("up down"), END_OF_TURN]
    collected = sdk.chat.completions.create(**HELLO, n=2)
    *_, streamed = sdk.chat.completions.create(
        **HELLO, n=2, stream=True, stream_options={"include_usage": True}
    )
    assert collected.usage == streamed.usage
    assert collected.usage.completion_tokens_details.reasoning_tokens == 2 * len(thought)

    engine.script = [*ids("up"), END_OF_TURN]
    assert (
        sdk.chat.completions.create(**HELLO).usage.completion_tokens_details.reasoning_tokens == 0
    )
