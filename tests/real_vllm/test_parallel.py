"""Data parallel 2, tensor parallel 2, and several ids a step."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from gateway.engines.link import LinkEngine
from harness.servers import MODEL, PATIENT, eventually, standin, tokenwire, vllm_serve
from tests.gateway.engines.peers import opened, report_when
from tests.support.contract import EngineContract
from tests.support.sse import Streamed, generate, read_events
from tests.support.vllm_processes import are_gone, named

pytestmark = pytest.mark.vllm

SPECULATION = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')
ENDLESS = {"prompt": [500], "max_tokens": 8000}


class SeveralIdsAStep(EngineContract):
    def test_an_ending_inside_a_step(self, server):
        prompt = list(range(500, 512))
        whole = generate(server, prompt=prompt, max_tokens=60)
        assert whole.ids == prompt * 5
        assert max(len(event["token_ids"]) for event in whole.events) > 1
        for length in range(1, 9):
            assert generate(server, prompt=prompt, max_tokens=length).ids == prompt[:length]
            stopped = generate(server, prompt=prompt, stop_token_ids=[prompt[length]])
            assert stopped.ids == prompt[: length + 1]

    def test_scores_stay_with_their_ids_in_a_batch(self, server):
        prompts = [list(range(500, 505)), list(range(600, 607))]
        body = {"prompt": prompts, "max_tokens": 20, "logprobs": 1}
        with server.http.stream("POST", "/v1/generate", json=ENDLESS):
            reply = server.http.post(
                "/v1/completions", json=body | {"return_tokens_as_token_ids": True}
            )
        for prompt, choice in zip(prompts, reply.json()["choices"], strict=True):
            expected = [[f"token_id:{token_id}"] for token_id in (prompt * 4)[:20]]
            assert [list(top) for top in choice["logprobs"]["top_logprobs"]] == expected


@pytest.fixture(scope="module")
def two_ranks():
    """The last test that uses this ends it."""
    options = ("--engine", "vllm", "--stall-timeout", "15", "--", "-dp", "2", *SPECULATION)
    with tokenwire(MODEL, *options, env=standin(step_ms=20)) as server:
        yield server.ready(timeout=600)


class TestBehindVllmServe(SeveralIdsAStep):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with vllm_serve(*SPECULATION) as engine:
            with tokenwire("--upstream", engine.ready().url, *PATIENT) as gateway:
                yield gateway.ready()


class TestTwoRanksOverTheLink(SeveralIdsAStep):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, two_ranks):
        with tokenwire("--upstream", two_ranks.url, *PATIENT) as gateway:
            yield gateway.ready()


class TestTwoRanks(SeveralIdsAStep):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, two_ranks):
        return two_ranks

    def test_metrics_add_up_the_ranks(self, server):
        with server.http.stream("POST", "/v1/generate", json=ENDLESS | {"n": 6}):
            eventually(lambda: server.metric("tokenwire_engine_running") == 6, 60)
        eventually(lambda: server.metric("tokenwire_engine_running") == 0, 60)

    def test_the_cache_report_adds_up_the_ranks(self, server):
        async def run():
            async with opened(LinkEngine, server.url) as link:
                return await report_when(link)

        assert asyncio.run(run()).capacity == 2 << 20

    def test_one_hung_rank_is_noticed_while_the_other_sends(self, server):
        family = server.family()
        with server.http.stream("POST", "/v1/generate", json=ENDLESS | {"n": 6}) as response:
            (rank,) = named(server, "EngineCore_DP1")
            rank.suspend()
            assert Streamed.of(read_events(response)).error["code"] == "engine_failed"
        assert server.exit_code() == 1
        assert "rank 1 hung" in server.log
        eventually(lambda: are_gone(family), 60)


def test_two_shards_compute_the_model_and_die_with_the_gateway(tmp_path):
    """SmolLM2's nine heads cannot be halved, so this is a small random model of its kind."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128}
    config = AutoConfig.from_pretrained(MODEL, **sizes, initializer_range=0.2)
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    network.save_pretrained(tmp_path)
    prompt = list(range(500, 520))
    expected = network.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)

    options = ("--tokenizer", MODEL, "--engine", "vllm", *PATIENT)
    options += ("--", "-tp", "2", "--max-model-len", "256")
    with tokenwire(tmp_path, *options, env=standin("real")) as server:
        reply = generate(server.ready(timeout=600), prompt=prompt, temperature=0, max_tokens=8)
        assert reply.ids == expected[0, len(prompt) :].tolist()

        family, workers = server.family(), named(server, "Worker")
        assert len(workers) == 2
        try:
            for process in (*workers, *named(server, "EngineCore")):
                process.suspend()  # Now they can do nothing about it themselves.
            server.process.send_signal(signal.SIGKILL)
            eventually(lambda: are_gone(family), 60)
        finally:
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
