"""Brings up a model's engines, and keeps them in its pool."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from detok import Tokenizer
from gateway.engines.base import Engine
from gateway.engines.model_info import ModelInfo, load_tokenizer
from gateway.engines.vllm import installed
from gateway.engines.vllm.arguments import check_environment
from gateway.engines.vllm.core import Core
from gateway.engines.vllm.engine import VllmEngine
from gateway.engines.vllm.processes import kill_children
from gateway.errors import StartupError
from gateway.serving.health import CHECK_INTERVAL, HealthChecks
from gateway.serving.upstreams import UpstreamOptions, Upstreams

log = logging.getLogger(__name__)

OnModel = Callable[[ModelInfo, Tokenizer], None]


@dataclass(frozen=True, slots=True, kw_only=True)
class OwnEngineOptions:
    """The options of an engine that this process runs itself, in place of upstreams."""

    model: str
    kind: Literal["local", "vllm"] | None
    """None picks vLLM if it is installed and has a GPU."""
    tokenizer: str | None
    dtype: str | None
    vllm_arguments: Sequence[str]
    api_keys: Sequence[str]
    stall_timeout: float


async def run_upstreams(options: UpstreamOptions, health: HealthChecks, on_model: OnModel) -> None:
    """Runs until it is cancelled. Raises if no server can ever fit."""
    upstreams = Upstreams(options, health)
    try:
        on_model(*await upstreams.discover())
        await upstreams.run()
    finally:
        await upstreams.close()


async def run_own_engine(
    options: OwnEngineOptions, health: HealthChecks, on_model: OnModel
) -> None:
    """Runs until it is cancelled. Raises if the engine cannot start, or dies."""
    engine = await _load(options, on_model)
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


async def _load(options: OwnEngineOptions, on_model: OnModel) -> Engine:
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
            return await _load_vllm(options, on_model)
        return await _load_local(options, on_model)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(f"Cannot load {model}: {error}") from error


async def _load_vllm(options: OwnEngineOptions, on_model: OnModel) -> Engine:
    installed.check_version()
    check_environment(options.api_keys)
    core = await asyncio.to_thread(Core, options.model, options.tokenizer, options.vllm_arguments)
    engine = VllmEngine(core, options.stall_timeout)
    try:
        if "generate" not in await core.client.get_supported_tasks_async():
            raise StartupError(f"vLLM cannot generate text with {options.model}.")
        source, flags = core.tokenizer_source, core.tokenizer_options
        on_model(core.info, await asyncio.to_thread(load_tokenizer, source, **flags))
    except BaseException:
        await engine.close()
        raise
    return engine


async def _load_local(options: OwnEngineOptions, on_model: OnModel) -> Engine:
    try:
        from gateway.engines.local import LocalEngine, LocalModel
    except ModuleNotFoundError as error:
        raise StartupError(
            f"The local engine needs {error.name}: install tokenwire with the `local` extra, "
            "or point --upstream at a running vLLM."
        ) from None
    source = options.tokenizer or options.model
    weights = await asyncio.to_thread(LocalModel, options.model, options.dtype)
    tokenizer = await asyncio.to_thread(load_tokenizer, source)
    await asyncio.to_thread(weights.prepare_grammars, source)
    on_model(weights.info, tokenizer)
    return LocalEngine(weights)
