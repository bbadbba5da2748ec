"""New weights and LoRA adapters on vLLM's own model runner, with a tiny random model."""

import asyncio
import contextlib
import shutil

import pytest

from gateway.engines.vllm_http import VllmHttpEngine
from harness.scripted_controls import until
from harness.servers import PATIENT, WARM_CORES, standin, tokenwire, vllm_serve
from tests.gateway.engines.peers import opened
from tests.gateway.weights.fleet import KEY, get, post
from tests.support.controls_contract import (
    SAMPLED,
    ControlsContract,
    Scored,
    across,
    call,
    update,
)
from tests.support.sse import generate, refusal
from tests.support.tiny_models import TinyModels

pytestmark = pytest.mark.vllm

ENGINE = ("--block-size", "16", "--max-num-seqs", "8", "--max-num-batched-tokens", "256")
PROCESSED = ("--logprobs-mode", "processed_logprobs")
CONTROLS = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with contextlib.closing(TinyModels(tmp_path_factory.mktemp("tiny"))) as models:
        yield models


def in_process(tiny, *words, ours=()):
    options = ("--engine", "vllm", *ours, *KEY, *PATIENT, "--", *ENGINE, *words)
    return tokenwire(tiny.checkpoint(0), *options, env=standin("real") | WARM_CORES)


@pytest.fixture(scope="module")
def ours(tiny):
    """It has room for one adapter, so each other one is read again from its files."""
    adapter, _ = tiny.adapter(tiny.checkpoint(0), 1)
    with in_process(tiny, "--enable-lora", "--lora-modules", f"first={adapter}") as server:
        yield server.ready()


@contextlib.contextmanager
def in_front_of(engine):
    options = ("--upstream", engine.ready().url, "--upstream-admin-key", KEY[1])
    with tokenwire(*options, *KEY, *PATIENT) as gateway:
        gateway.engine = engine
        yield gateway.ready()


def load_adapter(server, name, path, **more):
    return post(server, "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **more)


class VllmContract(ControlsContract):
    def test_a_load_that_fails_midway_is_undone(self, server, tiny, check):
        version = update(server, tiny.checkpoint(1))
        more_tensors = tiny.checkpoint(2, attention_bias=True)
        refusal(post(server, "/weights", path=more_tensors, version="bad"), 502)
        check(generate(server.ready(timeout=60), **SAMPLED), {version: tiny.checkpoint(1)})

    def test_an_adapter_equals_merged_weights_whatever_was_there(
        self, server, tiny, check, tmp_path
    ):
        version = update(server, base := tiny.checkpoint(0))
        for seed in (1, 2):
            adapter, merged = tiny.adapter(base, seed)
            shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
            load_adapter(server, "sql", tmp_path, load_inplace=seed == 2).raise_for_status()
            check(generate(server, **SAMPLED, model="sql"), {version: merged})
        assert "already" in refusal(load_adapter(server, "sql", tmp_path)).message
        check(generate(server, **SAMPLED), {version: base})

        version = update(server, base := tiny.checkpoint(1))  # The adapter stays, on the new base.
        check(generate(server, **SAMPLED, model="sql"), {version: tiny.adapter(base, 2)[1]})
        call(server, "/v1/unload_lora_adapter", lora_name="sql")
        refusal(server.http.post("/v1/generate", json=SAMPLED | {"model": "sql"}), 404)

    def test_a_bad_adapter_harms_nothing(self, server, tiny, check, tmp_path):
        version = update(server, base := tiny.checkpoint(0))
        shutil.copytree(tiny.adapter(base, 1)[0], tmp_path, dirs_exist_ok=True)
        (tmp_path / "adapter_model.safetensors").write_bytes(b"broken")
        too_wide, _ = tiny.adapter(tiny.checkpoint(3, hidden_size=256), 1)
        for path in (tmp_path / "absent", tmp_path, too_wide):
            refusal(load_adapter(server, "bad", path))
        refusal(server.http.post("/v1/generate", json=SAMPLED | {"model": "bad"}), 404)
        check(generate(server, **SAMPLED), {version: base})


class TestInProcess(VllmContract):
    @pytest.fixture
    def server(self, ours):
        return ours

    def test_an_evicted_adapter_outlives_its_files(self, server, tiny, check, tmp_path):
        version = update(server, base := tiny.checkpoint(0))
        shutil.copytree(tiny.adapter(base, 2)[0], tmp_path / "gone")
        load_adapter(server, "second", tmp_path / "gone").raise_for_status()
        shutil.rmtree(tmp_path / "gone")
        for name, seed in [("first", 1), ("second", 2)]:
            check(generate(server, **SAMPLED, model=name), {version: tiny.adapter(base, seed)[1]})
        call(server, "/v1/unload_lora_adapter", lora_name="second")

    def test_a_stream_keeps_the_adapter_that_it_began_with(self, server, tiny, check):
        version = update(server, base := tiny.checkpoint(0))
        (old, merged), (new, _) = tiny.adapter(base, 1), tiny.adapter(base, 2)
        load_adapter(server, "moving", old).raise_for_status()

        def replace_and_unload():
            load_adapter(server, "moving", new, load_inplace=True).raise_for_status()
            call(server, "/v1/unload_lora_adapter", lora_name="moving")

        check(next(across(server, replace_and_unload, model="moving")), {version: merged})

    def test_what_would_kill_the_core_is_refused(self, server, tiny):
        assert "--weight-transfer-config" in refusal(post(server, "/start_weight_update")).message
        adapter, _ = tiny.adapter(tiny.checkpoint(0), 1)
        assert "base model" in refusal(load_adapter(server, tiny.checkpoint(0), adapter)).message
        call(server, "/sleep")
        for reply in (
            post(server, "/resume"),
            post(server, "/weights", path=tiny.checkpoint(1), version="early"),
            load_adapter(server, "early", adapter),
        ):
            assert "asleep" in refusal(reply).message
        call(server, "/wake_up")


class TestOverTheLink(VllmContract):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, ours):
        with in_front_of(ours) as gateway:
            yield gateway


class TestStock(VllmContract):
    status_of_a_bad_load = 502

    @pytest.fixture(scope="class", params=["python", "rust"])
    @classmethod
    def server(cls, tiny, request, tmp_path_factory):
        is_rust, env = request.param == "rust", standin("real") | CONTROLS
        env["VLLM_RUNTIME_LORA_ALLOWED_PATH_PREFIXES"] = str(tmp_path_factory.getbasetemp())
        words = (*ENGINE, "--enable-lora", *PROCESSED * is_rust)
        with vllm_serve(*words, model=tiny.checkpoint(0), rust=is_rust, env=env) as engine:
            cls.temperature = SAMPLED["temperature"] if is_rust else 1.0
            with in_front_of(engine) as gateway:
                yield gateway

    def bad_checkpoints(self, tiny, folder):
        yield folder, "No engine loaded"

    def test_one_id_shows_the_kind_of_logprobs(self, server):
        async def mode():
            async with opened(VllmHttpEngine, server.engine.url) as engine:
                await until(lambda: engine.logprobs_mode)
                return engine.logprobs_mode

        expected = "raw_logprobs" if self.temperature == 1 else "processed_logprobs"
        assert asyncio.run(asyncio.wait_for(mode(), 120)) == expected


class TestTwoRanks(Scored):
    """One server for all that goes without LoRA. vLLM spreads the choices over the ranks."""

    temperature = SAMPLED["temperature"]
    asked = SAMPLED | {"n": 4, "top_k": 1000}  # Masks need a top-k. This one leaves every id.

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny):
        transfer = ("--weight-transfer-config", '{"backend": "sparse_disk"}')
        with in_process(
            tiny, "-dp", "2", *transfer, "--return-sampling-mask", ours=PROCESSED
        ) as server:
            yield server.ready(timeout=600)

    def test_a_transfer_and_then_a_load_reach_both(self, server, tiny, check, tmp_path):
        assert get(server, "/get_world_size") == {"world_size": 2}
        assert get(server, "/get_world_size?include_dp=false") == {"world_size": 1}
        patched = tiny.patch(tiny.checkpoint(0), str(tmp_path))
        generate(server, **self.asked)
        call(server, "/init_weight_transfer_engine", init_info={"patch_dir": str(tmp_path)})
        call(server, "/pause?mode=keep")
        call(server, "/start_weight_update")
        call(server, "/update_weights", update_info={"version": 1})
        call(server, "/finish_weight_update", weight_version="patched")
        call(server, "/resume")
        self.check_both_ranks(server, check, {"patched": patched})
        self.check_both_ranks(server, check, {update(server, path := tiny.checkpoint(1)): path})

    @pytest.mark.parametrize("more", [[], ["logprobs"]])
    def test_sampling_masks(self, server, more):
        fields = ["token_ids", "sampling_mask", *more]
        reply = generate(server, **SAMPLED | {"top_k": 3, "fields": fields})
        for token_id, mask in zip(reply.ids, reply.joined("sampling_mask"), strict=True):
            assert token_id in mask and len(mask) == 3

    def check_both_ranks(self, server, check, paths):
        reply = generate(server, **self.asked)
        for index in range(4):
            check(reply.choice(index), paths)
