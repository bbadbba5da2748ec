"""Brings up whichever engines the settings ask for, and keeps them in the pool."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence

from detok import Tokenizer
from gateway.engines.base import Engine
from gateway.engines.model_info import ModelInfo, load_tokenizer
from gateway.engines.vllm import installed
from gateway.engines.vllm.arguments import check_environment
from gateway.engines.vllm.core import Core
from gateway.engines.vllm.engine import VllmEngine
from gateway.engines.vllm.processes import kill_children
from gateway.errors import StartupError
from gateway.scheduling.pool import CHECK_INTERVAL, Pool
from gateway.serving.upstreams import Upstreams
from gateway.settings import DEFAULT_MODEL, Settings

log = logging.getLogger(__name__)

OnModel = Callable[[ModelInfo, Tokenizer], None]


async def run_engines(
    settings: Settings, vllm_arguments: Sequence[str], pool: Pool, on_model: OnModel
) -> None:
    """Runs until it is cancelled. Raises if no engine can start, or if our own one dies."""
    if settings.upstream:
        upstreams = Upstreams(settings, pool)
        try:
            on_model(*await upstreams.discover())
            await upstreams.run()
        finally:
            await upstreams.close()
        return

    engine = await _load(settings, vllm_arguments, on_model)
    pool.expected = [engine.name]
    try:
        while not engine.exited.done():
            await pool.serve(engine)
            await asyncio.wait([engine.exited], timeout=CHECK_INTERVAL)
        raise StartupError(engine.exited.result())
    finally:
        await engine.close()


def kill_loading_engine() -> None:
    """End the processes of an engine that is still loading. The caller then exits at once."""
    kill_children()


async def _load(settings: Settings, vllm_arguments: Sequence[str], on_model: OnModel) -> Engine:
    model = settings.model or DEFAULT_MODEL
    kind = settings.engine
    if kind is None:
        wants_local = settings.dtype or not await asyncio.to_thread(installed.has_gpu)
        kind = "local" if wants_local else "vllm"
    if kind == "local" and vllm_arguments:
        raise StartupError(
            "Arguments after -- are vLLM's, and the engine is local. Add --engine vllm."
        )
    log.info("Loading %s on the %s engine.", model, kind)
    try:
        if kind == "vllm":
            return await _load_vllm(model, settings, vllm_arguments, on_model)
        return await _load_local(model, settings, on_model)
    except (OSError, ValueError, RuntimeError) as error:
        raise StartupError(f"Cannot load {model}: {error}") from error


async def _load_vllm(
    model: str, settings: Settings, arguments: Sequence[str], on_model: OnModel
) -> Engine:
    installed.check_version()
    check_environment(settings.api_key)
    core = await asyncio.to_thread(Core, model, settings.tokenizer, arguments)
    engine = VllmEngine(core, settings.stall_timeout)
    try:
        if "generate" not in await core.client.get_supported_tasks_async():
            raise StartupError(f"vLLM cannot generate text with {model}.")
        source, options = core.tokenizer_source, core.tokenizer_options
        on_model(core.info, await asyncio.to_thread(load_tokenizer, source, **options))
    except BaseException:
        await engine.close()
        raise
    return engine


async def _load_local(model: str, settings: Settings, on_model: OnModel) -> Engine:
    try:
        from gateway.engines.local import LocalEngine, Weights
    except ModuleNotFoundError as error:
        raise StartupError(
            f"The local engine needs {error.name}: install tokenwire with the `local` extra, "
            "or point --upstream at a running vLLM."
        ) from None
    source = settings.tokenizer or model
    weights = await asyncio.to_thread(Weights, model, settings.dtype)
    tokenizer = await asyncio.to_thread(load_tokenizer, source)
    await asyncio.to_thread(weights.prepare_grammars, source)
    on_model(weights.info, tokenizer)
    return LocalEngine(weights)
