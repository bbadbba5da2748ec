"""The arguments after `--` mean what they mean to `vllm serve`, or are refused."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest

from gateway.engines.vllm import arguments
from gateway.engines.vllm.core import Core, CoreConfig
from gateway.errors import StartupError
from harness.servers import MODEL, free_port

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("vllm_here")]

ENFORCED_HERE = {
    "disable_log_stats", "generation_config", "hf_token", "kv_sharing_fast_prefill", "log_level",
    "logging_config", "max_num_queued_reqs", "max_num_queued_tokens", "model",
    "otlp_traces_endpoint", "override_generation_config", "served_model_name", "tokenizer",
    "tokenizer_mode", "tokenizer_revision", "trust_remote_code", "enable_return_routed_experts",
    "return_sampling_mask",
}  # fmt: skip
HARMLESS_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE",  # The CPU platform reads it too.
    "VLLM_DISABLE_LOG_LOGO",
    "VLLM_ELASTIC_EP_DRAIN_REQUESTS",  # Needs an option that is refused.
    "VLLM_MAX_AUDIO_PREPROCESS_WORKERS",
    "VLLM_RUST_FRONTEND_PATH",
    "VLLM_USE_RUST_BENCH",
    "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE",
}
DIFFERENT_EACH_TIME = re.compile(r"instance_id|_port|mm_shm_cache_buffer_name")


class StartedError(BaseException):
    """Carries what a front end would start its core with."""


@pytest.fixture
def h100(monkeypatch):
    from vllm.platforms import current_platform
    from vllm.v1.engine.core_client import EngineCoreClient

    def start(vllm_config, executor_class, collect_stats, **_):
        raise StartedError(vllm_config, executor_class, collect_stats)

    platform = type(current_platform)
    monkeypatch.setattr(platform, "get_device_total_memory", lambda *_: 80 << 30)
    monkeypatch.setattr(platform, "get_device_name", lambda *_: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr(EngineCoreClient, "make_async_mp_client", start)
    # `vllm serve` would take over these two for good.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["vllm"])


def flattened(value, path="config"):
    if not dataclasses.is_dataclass(value):
        return {} if DIFFERENT_EACH_TIME.search(path) else {path: value}
    names = [field.name for field in dataclasses.fields(value)]
    parts = (flattened(getattr(value, name, None), f"{path}.{name}") for name in names)
    return {key: leaf for part in parts for key, leaf in part.items()}


def started_with(start):
    with pytest.raises(StartedError) as started:
        start()
    config, executor, has_stats = started.value.args
    return flattened(config) | {"executor": executor, "has_stats": has_stats}


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--max-model-len 4k --no-enable-prefix-caching --disable-log-stats --served-model-name a b",
        "--performance-mode throughput --log-level WARNING --spec-method ngram --spec-tokens 3",
        "-dp 2 -tp 3 --scheduling-policy priority --enable-lora",
        "--config {file} --seed 2",
    ],
)
def test_the_config_equals_that_of_vllm_serve(h100, words, tmp_path):
    from vllm.entrypoints.cli.main import main

    (file := tmp_path / "options.yaml").write_text("seed: 1\nblock-size: 32\n")
    words = words.format(file=file).split()
    ours = started_with(lambda: Core(CoreConfig(MODEL, None, words)))
    listen = ["--host", "127.0.0.1", "--port", str(free_port()), "--api-server-count", "1"]
    sys.argv += ["serve", MODEL, *listen, *words]
    assert ours == started_with(main)
    assert len(ours) > 300
    if not words:
        names = ("max_num_seqs", "max_num_batched_tokens")
        assert [ours[f"config.scheduler_config.{name}"] for name in names] == [1024, 8192]


def test_every_option_of_vllm_is_classified():
    """For a new one, find who reads it. If only the front end does, enforce it or refuse it."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    options = {action.dest for action in parser._actions} - {"help"}
    listed = Path(__file__).with_name("core-options.txt").read_text()
    in_core = re.sub(r"#.*", "", listed).split()
    assert sorted(options) == sorted([*in_core, *ENFORCED_HERE, *arguments.REFUSED_OPTIONS])


def test_every_variable_that_only_the_front_end_reads_is_classified():
    import vllm

    root = Path(vllm.__file__).parent
    front_end = ("entrypoints/", "parser/", "tool_parsers/", "v1/metrics/", "v1/engine/async_llm")
    front_end += ("v1/engine/output_processor", "renderers/hf", "renderers/params")
    read_by = {True: set(), False: set()}
    for file in root.rglob("*.py"):
        is_front_end = str(file.relative_to(root)).startswith(front_end)
        read_by[is_front_end].update(re.findall(r"envs\.(VLLM_\w+)", file.read_text()))
    only_there = read_by[True] - read_by[False] - {"VLLM_API_KEY"}
    assert only_there - set(arguments.REFUSED_VARIABLES) == HARMLESS_VARIABLES
    assert set(arguments.REFUSED_VARIABLES) <= set(vllm.envs.environment_variables)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("--stream-interval 4", "--stream-interval"),
        ("--shutdown_timeout=30", "--drain-timeout"),
        ("--enable-log-requests", "--enable-log-requests"),
        ("--reasoning-parser qwen3", "--reply-format"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reply-format"),
        ("--profiler-config.profiler cuda", "--profiler-config"),
        ("--tokenizer-mode mistral", "--tokenizer-mode mistral"),
        ("--lora-modules sql=/sql", "--enable-lora"),
        ("--model other", "before the --"),
        ("--runner pooling", "only generates"),
        ("--api-key secret", "API server"),
    ],
)
def test_what_would_be_dropped_is_refused(h100, words, named):
    with pytest.raises(StartupError, match=named):
        CoreConfig(MODEL, None, words.split())


@pytest.mark.parametrize("repeated", ["", "--revision v2 --trust-remote-code"])
def test_revision_and_trust_reach_vllm_and_our_tokenizer(tmp_path, repeated):
    from transformers import AutoConfig

    AutoConfig.from_pretrained(MODEL).save_pretrained(tmp_path)
    core = CoreConfig(str(tmp_path), None, repeated.split(), revision="v2", trust_remote_code=True)
    assert (core.options.revision, core.config.model_config.trust_remote_code) == ("v2", True)
    assert core.tokenizer_options.items() >= {"revision": "v2", "trust_remote_code": True}.items()


@pytest.mark.parametrize("words", ["--revision v3", "--no-trust-remote-code"])
def test_an_option_may_not_differ_on_the_two_sides(words):
    with pytest.raises(StartupError, match="before the --"):
        arguments.parse(MODEL, None, words.split(), revision="v2", trust_remote_code=True)


def test_a_default_that_is_spelled_out_is_taken():
    words = ["--stream-interval", "1", "--no-enable-log-requests", "--tokenizer-mode", "hf"]
    assert arguments.parse(MODEL, None, words).model == MODEL


def test_max_new_tokens_is_a_cap_only_if_the_operator_gave_it(tmp_path):
    from transformers import AutoConfig

    def cap(*words):
        config = arguments.make_config(arguments.parse(str(tmp_path), MODEL, words))
        return arguments.max_tokens_cap(config.model_config)

    AutoConfig.from_pretrained(MODEL).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 7}))
    override = ("--override-generation-config", '{"max_new_tokens": 5}')
    assert cap() is None
    assert cap(*override) == cap("--generation-config", "vllm", *override) == 5
    assert cap("--generation-config", str(tmp_path)) == 7
