"""The `Engine` that runs vLLM's engine core as a child of this process."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

import numpy

from gateway.engines.base import (
    FAILED_ENDINGS,
    LOWEST_LOGPROB,
    PAUSED,
    CacheReport,
    Delta,
    Engine,
    EngineRequest,
    Failure,
    Fault,
    PackedScores,
    TokenInfo,
    finite,
)
from gateway.engines.experts import ExpertRows
from gateway.engines.vllm.adapters import Adapters
from gateway.engines.vllm.controls import CoreControls
from gateway.engines.vllm.core import Core
from gateway.engines.vllm.queue_limits import QueueLimits
from gateway.engines.vllm.ranks import RankWatch
from gateway.engines.vllm.sender import Sender
from gateway.engines.vllm.shortcut import SocketShortcut
from gateway.engines.vllm.tracing import RequestTracer
from gateway.errors import quoted

_NO_ALTERNATIVES: list[tuple[int, float]] = []
_BUSY_INTERVAL = 0.25


class _Observer(Protocol):
    """A feature that must see each step. With vLLM's default options there is none."""

    def on_step(self, step: Any) -> None: ...

    def on_end(self, request_id: str) -> None: ...


class VllmEngine(Engine):
    """Sends requests to a started core, and turns each of its steps into deltas."""

    def __init__(self, core: Core, stall_timeout: float) -> None:
        super().__init__("vllm")
        self._core = core
        self._top_counts: dict[str, int] = {}
        """How many alternatives each request that wants logprobs asked for."""
        self._stats_by_rank: dict[int, Any] = {}
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._adapters = Adapters(core, lambda adapter: self._spawn(self._discard(adapter)))
        self._sender = Sender(core, self._adapters, self._on_unsent)
        self.controls = self._controls = CoreControls(self, core, self._adapters, self._exit)
        self.logprobs_mode = core.config.model_config.logprobs_mode
        self.gives_experts = core.config.aux_output_config.enable_return_routed_experts
        self._has_extras = self.gives_experts or core.config.model_config.return_sampling_mask

        scheduler = core.config.scheduler_config
        limits = (scheduler.max_num_queued_reqs, scheduler.max_num_queued_tokens)
        self._limits = None if limits == (None, None) else QueueLimits(*limits)
        self._tracer = RequestTracer() if core.is_traced else None
        self._observers: list[_Observer] = [o for o in (self._limits, self._tracer) if o]
        if len(core.client.core_engines) > 1:
            ranks = RankWatch(core.client, stall_timeout, lambda: self._controls.is_busy)
            self._observers.append(ranks)
            self._spawn(self._exit_if_a_rank_hangs(ranks))

        self._shortcut = None
        if core.config.parallel_config.data_parallel_size == 1:
            self._shortcut = SocketShortcut(core.client, self._on_step)
        for loop in (self._read(), *self._sender.loops()):
            self._spawn(self._exit_if_it_fails(loop))

    async def load_lora_modules(self) -> None:
        for module in self._core.lora_modules:
            await self._adapters.load(
                module.name, module.path, in_place=False, is_3d=module.is_3d_lora_weight
            )
        self.adapters = self._adapters.names

    def stats(self) -> dict[str, float]:
        if not self._core.has_stats:
            return {}
        ranks = self._stats_by_rank.values()
        cache_usage = sum(rank.kv_cache_usage for rank in ranks)
        return {
            "running": sum(rank.num_running_reqs for rank in ranks),
            "waiting": sum(rank.num_waiting_reqs + rank.num_skipped_waiting_reqs for rank in ranks),
            "kv_cache_usage": cache_usage / len(self._core.client.core_engines),
        }

    def cache_report(self) -> CacheReport:
        """This process is the core's only client. vLLM states the size of one rank's cache."""
        cache, ranks = self._core.config.cache_config, len(self._core.client.core_engines)
        size = (cache.kv_cache_size_tokens or 0) if cache.enable_prefix_caching else 0
        return CacheReport(size * ranks, self._prompt_tokens, self._cached_tokens, self.load)

    async def wait_for_step(self) -> None:
        """The core answers between two steps, and also while it is paused or asleep."""
        probe = asyncio.create_task(self._ask_ranks())
        try:
            while not (probe.done() or self._controls.is_busy):  # A long load is no hang.
                await asyncio.wait([probe], timeout=_BUSY_INTERVAL)
            if probe.done():
                probe.result()
        finally:
            probe.cancel()

    async def close(self) -> None:
        await super().close()
        if self._shortcut:
            self._shortcut.close()
        self._core.client.shutdown()
        self._adapters.close()

    def _start(self, request: EngineRequest) -> None:
        if request.adapter is not None and not self._adapters.lend(request.adapter, request.id):
            message = f"No adapter named {quoted(request.adapter)} is loaded."
            self._sender.refuse(request.id, Failure(Fault.REFUSED, message))
            return
        if self._limits and (failure := self._limits.admit(request)):
            self._sender.refuse(request.id, failure)
            return
        if request.sampling.logprobs is not None:
            self._top_counts[request.id] = request.sampling.logprobs
        if self._tracer:
            self._tracer.on_start(request)
        self._sender.add(request)

    def _cancel(self, request_id: str) -> None:
        self._forget(request_id)
        self._sender.abort(request_id)

    def _on_unsent(self, request_id: str, failure: Failure) -> None:
        self._forget(request_id)
        self._fail(request_id, failure)

    def _forget(self, request_id: str) -> None:
        self._top_counts.pop(request_id, None)
        self._adapters.take_back(request_id)
        for observer in self._observers:
            observer.on_end(request_id)

    async def _ask_ranks(self) -> None:
        client, notes = self._core.client, self.notes
        probes = map(client.check_health_generate_async, client.get_engine_ranks())
        states = await asyncio.gather(*probes)
        if self.notes == notes:
            self.note_pause("sleeping" in states)

    async def _discard(self, adapter: Any) -> None:
        """Until the core hears of an abort, it may read that request's adapter again."""
        await self._sender.flush_aborts()
        await self._adapters.discard(adapter)

    async def _exit_if_it_fails(self, loop: Coroutine[Any, Any, None]) -> None:
        try:
            await loop
        except Exception as error:
            self._exit(f"vLLM's engine core is gone: {error}")

    async def _exit_if_a_rank_hangs(self, ranks: RankWatch) -> None:
        """vLLM would keep giving that rank requests, and can neither drop nor restart it."""
        self._exit(f"vLLM's data-parallel rank {await ranks.until_hung()} hung.")

    async def _read(self) -> None:
        while True:
            self._on_step(await self._core.client.get_output_async())
            await asyncio.sleep(0)  # Behind the engine, this loop would never yield.

    def _on_step(self, step: Any) -> None:
        if (version := step.weight_version) and self.version_named(version) != self.weight_version:
            self.note_weights(version)
        if step.scheduler_stats is not None:
            self._stats_by_rank[step.engine_index] = step.scheduler_stats
        for observer in self._observers:
            observer.on_step(step)
        if step.packed_logprobs is not None:
            deltas = self._deltas_with_infos(step.outputs, step.packed_logprobs)
        else:
            deltas = [
                Delta(output.request_id, output.new_token_ids)
                if output.finish_reason is None and output.prefill_stats is None
                else self._delta(output, None)
                for output in step.outputs
            ]
        if self._has_extras:
            for delta, output in zip(deltas, step.outputs, strict=True):
                _add_extras(delta, output)
        if deltas:
            self._deliver(deltas)

    def _deltas_with_infos(self, outputs: list[Any], packed: Any) -> list[Delta]:
        # One conversion for the whole step: slicing arrays for each request costs more.
        ids, logprobs = packed.logprob_token_ids, packed.logprobs
        if ids.shape[1] > 1:  # With cold caches, a call into numpy costs as much as ten tokens.
            ids, logprobs = ids.tolist(), numpy.fmax(logprobs, LOWEST_LOGPROB)
        logprobs, ranks = logprobs.tolist(), packed.sampled_token_ranks.tolist()
        starts = packed.cu_num_generated_tokens or range(len(outputs))
        deltas, widths = [], self._top_counts
        for output, start in zip(outputs, starts, strict=False):
            new_ids, width = output.new_token_ids, widths.get(output.request_id)
            if width is None:
                infos = None
            elif not width and len(new_ids) == 1:  # Each token of a turn that is recorded.
                infos = [TokenInfo(finite(logprobs[start][0]), _NO_ALTERNATIVES, ranks[start])]
            else:
                rows = range(start, start + len(new_ids))
                infos = [_info_of(ids[row], logprobs[row], ranks[row], width) for row in rows]
            if output.finish_reason is None and output.prefill_stats is None:
                deltas.append(Delta(output.request_id, new_ids, None, infos))
            else:
                deltas.append(self._delta(output, infos))
        return deltas

    def _delta(self, output: Any, infos: list[TokenInfo] | None) -> Delta:
        delta = Delta(output.request_id, output.new_token_ids, None, infos)
        if (prefill := output.prefill_stats) is not None:  # On a request's first output only.
            delta.cached_tokens = prefill.num_cached_tokens
            self._cached_tokens += prefill.num_cached_tokens
            self._prompt_tokens += prefill.num_prompt_tokens
        if (prompt := output.new_prompt_logprobs_tensors) is not None:
            ids, logprobs = prompt.logprob_token_ids.numpy(), prompt.logprobs.numpy()
            delta.prompt_scores = PackedScores.of(
                ids, logprobs, prompt.selected_token_ranks.numpy()
            )
        if output.finish_reason is not None:
            self._forget(output.request_id)
            reason = str(output.finish_reason)
            if output.error is not None and output.error.code == "validation_error":
                delta.failure = Failure(Fault.REFUSED, output.error.message)
            elif output.error is not None and output.error.code == "engine_paused":
                delta.failure = PAUSED
            elif output.error is not None and output.error.retryable:
                delta.failure = Failure(Fault.UNAVAILABLE, "The engine cannot take requests now.")
            elif reason in FAILED_ENDINGS:
                delta.failure = FAILED_ENDINGS[reason]
            else:
                delta.finish_reason = reason
        return delta


def _info_of(ids: list[int], logprobs: list[float], rank: int, width: int) -> TokenInfo:
    """A row holds the actual token, then the likeliest ones."""
    if not width:
        return TokenInfo(finite(logprobs[0]), _NO_ALTERNATIVES, rank)
    return TokenInfo(logprobs[0], list(zip(ids[1 : width + 1], logprobs[1:], strict=False)), rank)


def _add_extras(delta: Delta, output: Any) -> None:
    if output.routed_experts is not None:
        delta.routed_experts = ExpertRows.of(output.routed_experts)
    if output.new_sampling_mask is not None:
        masks = output.new_sampling_mask.to_nested_list()
        delta.infos = delta.infos or [TokenInfo(0.0, _NO_ALTERNATIVES) for _ in masks]
        for info, mask in zip(delta.infos, masks, strict=False):
            info.sampling_mask = mask
