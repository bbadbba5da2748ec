"""From the arguments after `--` to the config that `vllm serve` would make of them.

An option that only vLLM's front end acts on would be accepted here and then do nothing. Those that
this package does not enforce itself are listed below, and refused.
"""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from typing import Any

import msgspec

from gateway.errors import StartupError

_NO_ROUTES = "tokenwire lacks vLLM's routes for it."
_OWN_CONTROLS = "tokenwire's control routes are turned on by --admin-key."
_NO_METRICS = "tokenwire does not publish vLLM's own metrics."
_NOT_RETURNED = "tokenwire's replies have no field for it."
_TEXT_ONLY = "tokenwire takes only text and ids."
_GENERATES = "tokenwire only generates."
_OWN_PARSER = "tokenwire finds reasoning and tool calls itself; see --reply-format."
_OWN_TOKENIZER = "tokenwire renders and encodes prompts itself; see --chat-template."
_OWN_LOG = "tokenwire writes one JSON line for each request, and never its text."
_OWN_LIMITS = "tokenwire has its own limits on a request."
_OWN_API = "tokenwire serves its own API."

REFUSED_OPTIONS = {
    "aggregate_engine_logging": _NO_METRICS,
    "allowed_local_media_path": _TEXT_ONLY,
    "allowed_media_domains": _TEXT_ONLY,
    "aux_output_config": "For routed experts, give --enable-return-routed-experts.",
    "checkpoint_prepare_on_startup": _NO_ROUTES,
    "cudagraph_metrics": _NO_METRICS,
    "custom_histogram_buckets": _NO_METRICS,
    "data_parallel_multi_port_external_lb": "Start one tokenwire for each --data-parallel-rank.",
    "default_mm_loras": _TEXT_ONLY,
    "enable_elastic_ep": _NO_ROUTES,
    "enable_fault_tolerance": _NO_ROUTES,
    "enable_log_requests": _OWN_LOG,
    "enable_logging_iteration_details": _NO_METRICS,
    "enable_mfu_metrics": _NO_METRICS,
    "enable_mm_embeds": _TEXT_ONLY,
    "enable_prompt_embeds": _TEXT_ONLY,
    "enable_trace_replay": "tokenwire's requests have no field for it.",
    "fault_tolerance_config": _NO_ROUTES,
    "interleave_mm_strings": _TEXT_ONLY,
    "io_processor_plugin": _GENERATES,
    "kv_cache_metrics": _NO_METRICS,
    "kv_cache_metrics_sample": _NO_METRICS,
    "mm_encoder_only": _GENERATES,
    "per_request_spec_decode_metrics": _NOT_RETURNED,
    "pooler_config": _GENERATES,
    "profiler_config": _NO_ROUTES,
    "reasoning_config": _OWN_PARSER,
    "reasoning_parser": _OWN_PARSER,
    "reasoning_parser_plugin": _OWN_PARSER,
    "renderer_num_workers": _OWN_TOKENIZER,
    "show_hidden_metrics_for_version": _NO_METRICS,
    "shutdown_timeout": "Use tokenwire's --drain-timeout.",
    "stream_interval": "tokenwire sends every step, and merges steps only for a slow reader.",
}
"""Why each option may have only its default value."""

REFUSED_VARIABLES = {
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": _OWN_CONTROLS,
    "VLLM_BEAM_ALWAYS_CONSTRAIN_OUTPUT": _OWN_PARSER,
    "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": _OWN_TOKENIZER,
    "VLLM_COMPUTE_NANS_IN_LOGITS": _NO_METRICS,
    "VLLM_DEBUG_LOG_API_SERVER_RESPONSE": _OWN_LOG,
    "VLLM_DEBUG_MFU_METRICS": _NO_METRICS,
    "VLLM_ENABLE_COHERE_API": _OWN_API,
    "VLLM_ENABLE_RESPONSES_API_STORE": _OWN_API,
    "VLLM_ENFORCE_STRICT_TOOL_CALLING": _OWN_PARSER,
    "VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS": _OWN_TOKENIZER,
    "VLLM_GPT_OSS_SYSTEM_TOOL_MCP_LABELS": _OWN_API,
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": _OWN_API,
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "tokenwire exits when the core dies.",
    "VLLM_LOG_STATS_INTERVAL": _NO_METRICS,
    "VLLM_MAX_COMPLETION_PROMPTS": _OWN_LIMITS,
    "VLLM_MAX_N_SEQUENCES": _OWN_LIMITS,
    "VLLM_MAX_STOP_STRINGS": _OWN_LIMITS,
    "VLLM_MAX_TOKENIZE_TOKENS": _OWN_LIMITS,
    "VLLM_REQUEST_BODY_LOG_LEVEL": _OWN_LOG,
    "VLLM_SERVER_DEV_MODE": _OWN_CONTROLS,
    "VLLM_SKIP_MODEL_NAME_VALIDATION": "Name the model with --served-model-name.",
    "VLLM_SYSTEM_START_DATE": _OWN_TOKENIZER,
    "VLLM_TOOL_JSON_ERROR_AUTOMATIC_RETRY": _OWN_PARSER,
    "VLLM_TOOL_PARSE_REGEX_TIMEOUT_SECONDS": _OWN_PARSER,
    "VLLM_USE_EXPERIMENTAL_PARSER_CONTEXT": _OWN_PARSER,
    "VLLM_USE_RUST_FRONTEND": _OWN_API,
}
"""Why each environment variable must be unset or off."""


class LoraModule(msgspec.Struct, forbid_unknown_fields=True):
    """One value of --lora-modules, which is an argument of vLLM's API server."""

    name: str
    path: str
    base_model_name: str | None = None
    is_3d_lora_weight: bool = False


def _lora_module(text: str) -> LoraModule:
    if text.lstrip().startswith("{"):
        return msgspec.json.decode(text, type=LoraModule)
    name, path = text.split("=", 1)
    return LoraModule(name, path)


def check_environment(api_keys: Container[str]) -> None:
    for name, reason in REFUSED_VARIABLES.items():
        if os.getenv(name, "").lower() not in ("", "0", "false"):
            raise _refusal(name, reason)
    if (key := os.getenv("VLLM_API_KEY")) and key not in api_keys:
        raise _refusal("VLLM_API_KEY", "Give the key as TOKENWIRE_API_KEY.")
    if (method := os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")) != "spawn":
        raise _refusal(
            f"VLLM_WORKER_MULTIPROC_METHOD={method}",
            "A forked core would inherit tokenwire's locks and its listening socket.",
        )


def parse(
    model: str,
    tokenizer: str | None,
    arguments: Sequence[str],
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    logprobs_mode: str | None = None,
) -> Any:
    """vLLM's `AsyncEngineArgs`, and `lora_modules` on it. This also sets up vLLM's logging."""
    from vllm import AsyncEngineArgs
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM"))
    parser.add_argument("--lora-modules", nargs="+", type=_lora_module, default=[])
    # One word each, as the parser puts the contents of a --config file after the first word.
    ours = {
        "model": model,
        "tokenizer": tokenizer,
        "revision": revision,
        "trust_remote_code": trust_remote_code,
        "logprobs_mode": logprobs_mode,
    }
    words = [
        _flag(name) if value is True else f"{_flag(name)}={value}"
        for name, value in ours.items()
        if value
    ]
    try:
        given = parser.parse_args([*words, *arguments])
    except SystemExit:
        raise StartupError(
            "vLLM did not accept the arguments after --. They are those of its engine, "
            "without those of its API server."
        ) from None
    for name, reason in REFUSED_OPTIONS.items():
        if getattr(given, name) != parser.get_default(name):
            raise _refusal(_flag(name), reason)
    if given.structured_outputs_config.reasoning_parser:
        raise _refusal("--structured-outputs-config.reasoning_parser", _OWN_PARSER)
    if given.tokenizer_mode not in ("auto", "hf"):
        raise _refusal(f"--tokenizer-mode {given.tokenizer_mode}", _OWN_TOKENIZER)
    if given.model != model:
        raise _refusal("--model", "Name the model before the --.")
    for name, value in ours.items():
        if value and getattr(given, name) != value:
            raise _refusal(_flag(name), "It differs from the one before the --.")
    if given.lora_modules and not given.enable_lora:
        raise _refusal("--lora-modules", "Add --enable-lora.")
    configure_logging_from_args(given)
    options = AsyncEngineArgs.from_cli_args(given)
    options.lora_modules = given.lora_modules
    return options


def make_config(options: Any) -> Any:
    from vllm.usage.usage_lib import UsageContext

    # The context picks the batch sizes for the device. With none they are the smallest.
    config = options.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if (runner := config.model_config.runner_type) != "generate":
        raise StartupError(f"vLLM runs {options.model} as a {runner} model. {_GENERATES}")
    return config


def max_tokens_cap(model_config: Any) -> int | None:
    """`max_new_tokens` is a cap if the operator gave it, and only a default if the model did."""
    if model_config.generation_config in ("auto", "vllm"):
        cap = model_config.override_generation_config.get("max_new_tokens")
    else:
        cap = model_config.get_diff_sampling_param().get("max_tokens")
    return None if cap is None else int(cap)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _refusal(setting: str, reason: str) -> StartupError:
    return StartupError(f"--engine vllm cannot honour vLLM's {setting}. {reason}")
