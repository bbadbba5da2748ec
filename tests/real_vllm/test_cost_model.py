"""The stand-in's cost of a step, and the requests that `benchmarks.agents` sends to it."""

import random
import time

import pytest

from benchmarks.agent_runs import Turn
from benchmarks.agents_prompts import History, random_words
from benchmarks.agents_servers import Servers
from benchmarks.load import Reply

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def engine():
    with Servers(speed=32, details=True) as servers:
        yield servers.engines(1)[0]


def ask(engine, body):
    body = body | {"stream_options": {"include_usage": True}}
    response = engine.http.post("/v1/chat/completions", json=body).raise_for_status()
    usage = Reply(0, chunks=[response.content]).events[-1]["usage"]
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return usage["prompt_tokens"], cached, usage["completion_tokens"]


def test_a_step_costs_what_its_tokens_do():
    from vllm_standin.cost import Cost

    cost = Cost.parse("1000,10,1")
    assert cost.seconds(0, 3) == pytest.approx((3000 + 10 * (0 + 1 + 2)) / 1e6)
    assert cost.seconds(100, 2) == pytest.approx((2000 + 10 * (100 + 101)) / 1e6)
    assert cost.seconds(500, 1) == pytest.approx(500 / 1e6)
    with pytest.raises(ValueError, match="STANDIN_TOKEN_US must be PREFILL,POSITION,READ"):
        Cost.parse("1000,10")


def test_a_long_prompt_takes_at_least_its_modelled_time(engine):
    chance = random.Random("long")
    body = History(random_words(chance, 1), chance).request(Turn(0, 128_000, 0, 16))
    began = time.monotonic()
    ask(engine, body)
    assert time.monotonic() - began > (128_000 * 53 + 128_000**2 / 2 * 0.00175) / 1e6 / 32


def test_requests_have_a_sixteenth_of_the_stated_counts_and_repeats(engine):
    shared = random_words(random.Random("shared"), 32)
    history = History(shared, random.Random("one"))
    turns_and_counts = [  # The engine caches whole blocks of 16.
        (Turn(0, 1600, 0, 800), (100, 0, 50)),
        (Turn(0, 3200, 1536, 1600), (200, 144, 100)),  # The reply is found too.
        (Turn(0, 4000, 3200, 160), (250, 192, 10)),  # It has no room for the reply.
        (Turn(0, 4800, 2048, 16), (300, 128, 1)),  # The end is rewritten.
        (Turn(0, 1280, 1024, 16), (80, 64, 1)),
    ]
    for turn, counts in turns_and_counts:
        assert ask(engine, history.request(turn)) == counts
    another = History(shared, random.Random("another"))
    assert ask(engine, another.request(Turn(0, 1600, 1536, 16))) == (100, 32, 1)
