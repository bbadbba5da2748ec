"""Brings up an engine in this process, and keeps it in its model's pool."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Literal

from detok import Tokenizer
from gateway.engines.base import Engine, LogprobsMode
from gateway.engines.controls import ControlError
from gateway.engines.model_info import LoadOptions, ModelInfo, load_tokenizer, loading_error
from gateway.engines.vllm import installed
from gateway.engines.vllm.arguments import check_environment
from gateway.engines.vllm.core import Core, CoreConfig
from gateway.engines.vllm.engine import VllmEngine
from gateway.engines.vllm.processes import kill_children
from gateway.errors import StartupError
from gateway.serving.health import CHECK_INTERVAL, HealthChecks

log = logging.getLogger(__name__)

PrepareModel = Callable[[Tokenizer], Callable[[ModelInfo], object]]
"""Checks all that needs no weights, and gives the function that then puts the model in service."""


@dataclass(frozen=True, slots=True, kw_only=True)
class OwnEngineOptions:
    """The options of an engine that this process runs itself, in place of upstreams."""

    model: str
    kind: Literal["local", "vllm"] | None
    """None picks vLLM if it is installed and has a GPU."""
    tokenizer: str | None
    load_options: LoadOptions
    dtype: str | None
    logprobs_mode: LogprobsMode | None
    vllm_arguments: Sequence[str]
    api_keys: Container[str]
    stall_timeout: float


async def run_own_engine(
    options: OwnEngineOptions, health: HealthChecks, prepare: PrepareModel
) -> None:
    """Runs until it is cancelled. Raises if the engine cannot start, or dies."""
    engine = await _load(options, prepare)
    health.pool.expected = [engine.name]
    try:
        while not engine.exited.done():
            await health.serve(engine)
            await asyncio.wait([engine.exited], timeout=CHECK_INTERVAL)
        raise StartupError(engine.exited.result())
    finally:
        await engine.close()


def kill_loading_engine() -> None:
    """End the processes of an engine that is still loading. The caller then exits at once."""
    kill_children()


async def _load(options: OwnEngineOptions, prepare: PrepareModel) -> Engine:
    model, kind = options.model, options.kind
    if kind is None:
        wants_local = options.dtype or not await asyncio.to_thread(installed.has_gpu)
        kind = "local" if wants_local else "vllm"
    if kind == "local" and options.vllm_arguments:
        raise StartupError(
            "Arguments after -- are vLLM's, and the engine is local. Add --engine vllm."
        )
    log.info("Loading %s on the %s engine.", model, kind)
    try:
        if kind == "vllm":
            return await _load_vllm(options, prepare)
        return await _load_local(options, prepare)
    except (OSError, ValueError, RuntimeError, ControlError) as error:
        raise loading_error(f"Cannot load {model}: {error}") from error


async def _load_vllm(options: OwnEngineOptions, prepare: PrepareModel) -> Engine:
    installed.check_version()
    check_environment(options.api_keys)
    chosen = dict(options.load_options)
    if options.logprobs_mode:
        chosen["logprobs_mode"] = options.logprobs_mode
    config = await asyncio.to_thread(
        CoreConfig, options.model, options.tokenizer, options.vllm_arguments, **chosen
    )
    add_model = await asyncio.to_thread(
        lambda: prepare(load_tokenizer(config.tokenizer_source, config.tokenizer_options))
    )
    core = await asyncio.to_thread(Core, config)
    engine = VllmEngine(core, options.stall_timeout)
    try:
        if "generate" not in await core.client.get_supported_tasks_async():
            raise StartupError(f"vLLM cannot generate text with {options.model}.")
        await engine.load_lora_modules()
        add_model(core.info)
    except BaseException:
        await engine.close()
        raise
    return engine


async def _load_local(options: OwnEngineOptions, prepare: PrepareModel) -> Engine:
    try:
        from gateway.engines.local import LocalEngine
        from gateway.engines.local_model import LocalModel
    except ModuleNotFoundError as error:
        raise StartupError(
            f"The local engine needs {error.name}: install tokenwire with the `local` extra, "
            "or point --upstream at a running vLLM."
        ) from None
    source, load_options = options.tokenizer or options.model, options.load_options
    add_model = await asyncio.to_thread(lambda: prepare(load_tokenizer(source, load_options)))
    weights = await asyncio.to_thread(LocalModel, options.model, options.dtype, **load_options)
    await asyncio.to_thread(weights.prepare_grammars, source, **load_options)
    add_model(weights.info)
    return LocalEngine(weights, options.logprobs_mode or "raw_logprobs")
