"""Starts vLLM's engine core as `vllm serve` does, and reads what we need from its config."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from gateway.engines.checkpoints import Checkpoints
from gateway.engines.model_info import LoadOptions, ModelInfo
from gateway.engines.vllm import arguments
from gateway.engines.vllm.processes import isolate_children


class CoreConfig:
    """All that vLLM settles before it loads any weights."""

    def __init__(
        self, model: str, tokenizer: str | None, words: Sequence[str], **chosen_options: Any
    ) -> None:
        self.model = model
        self.options = arguments.parse(model, tokenizer, words, **chosen_options)
        self.config = arguments.make_config(self.options)
        chosen = self.config.model_config
        self.tokenizer_source: str = chosen.tokenizer
        self.tokenizer_options: LoadOptions = {
            "revision": chosen.tokenizer_revision,
            "trust_remote_code": chosen.trust_remote_code,
            "code_revision": chosen.code_revision,
            "token": chosen.hf_token,
        }


class Core:
    """A started engine core. Making one blocks until the model is loaded."""

    def __init__(self, configured: CoreConfig) -> None:
        from vllm import envs
        from vllm.tracing import init_tracer
        from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
        from vllm.v1.engine.core_client import EngineCoreClient
        from vllm.v1.engine.input_processor import InputProcessor
        from vllm.v1.executor import Executor

        model, options = configured.model, configured.options
        self.config = config = configured.config
        maybe_register_config_serialize_by_value()
        endpoint = config.observability_config.otlp_traces_endpoint
        self.is_traced = endpoint is not None
        if self.is_traced:  # Before the core starts, which learns of it from the environment.
            init_tracer("vllm.llm_engine", endpoint)
        self.has_stats: bool = self.is_traced or not options.disable_log_stats

        self.inputs = InputProcessor(config)
        renderer = self.inputs.renderer  # It would ask its tokenizer again for each request.
        renderer.get_eos_token_id = cache(renderer.get_eos_token_id)
        isolate_children()
        self.client = EngineCoreClient.make_async_mp_client(
            config, Executor.get_class(config), self.has_stats
        )
        envs.enable_envs_cache()  # As the core does. Each request reads five variables.

        loaded = config.model_config
        self.checkpoints = Checkpoints(model, options.revision)
        self.lora_modules: list[arguments.LoraModule] = options.lora_modules
        self.info = ModelInfo(
            names=list(options.served_model_name or [model]),
            root=model,
            context_length=loaded.max_model_len,
            vocab_size=loaded.get_vocab_size(),
            max_tokens_cap=arguments.max_tokens_cap(loaded),
        )
        defaults = loaded.get_diff_sampling_param()
        self.info.apply_generation_config(
            defaults
            | {
                "eos_token_id": self.inputs.generation_config_fields.get("eos_token_id"),
                "max_new_tokens": defaults.get("max_tokens"),
            }
        )
