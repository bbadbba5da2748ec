import pydantic
import pytest

from gateway.engines.vllm_http import VllmHttpEngine
from gateway.settings import Settings
from harness.scripted_controls import until
from tests.gateway.engines.peers import http_engine, opened
from tests.support.loops import in_a_loop


@pytest.mark.parametrize(
    ("scores", "mode"),
    [
        ([-0.5, -1.5], "raw_logprobs"),
        ([0.0, -30.0], "raw_logprobs"),
        ([0.0, -9999.0], "processed_logprobs"),
        ([0.0, None], "processed_logprobs"),
        ([12.0, 9.0], "raw_logits"),
        ([-80.0, -81.0], "raw_logits"),
        ([-3.0, None], "processed_logits"),
    ],
)
@in_a_loop
async def test_a_stock_engine_shows_its_mode_by_one_id(new_engine, scores, mode):
    server = new_engine()
    server.probe_scores = scores
    async with http_engine(server.url) as engine:
        await until(lambda: engine.logprobs_mode)
        assert engine.logprobs_mode == mode


@in_a_loop
async def test_an_engine_that_will_not_say_still_serves(new_engine):
    server = new_engine()
    server.probe_scores = None
    async with http_engine(server.url) as engine:
        assert await engine.is_healthy() and engine.logprobs_mode is None


@in_a_loop
async def test_an_engine_that_joins_paused_is_asked_again(new_engine):
    server = new_engine()
    server.refuses_new = True
    async with opened(VllmHttpEngine, server.url, health_timeout=0.5) as engine:
        assert engine.logprobs_mode is None
        server.refuses_new = False
        await until(lambda: engine.logprobs_mode)
        assert engine.logprobs_mode == "raw_logprobs"


def test_a_gateway_cannot_choose_for_its_upstreams():
    with pytest.raises(pydantic.ValidationError, match="give it to each upstream"):
        Settings(upstream="http://127.0.0.1:1", logprobs_mode="processed_logprobs")
