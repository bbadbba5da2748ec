"""The controls of the core that this process owns. With data parallelism each reaches all ranks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from gateway.engines.base import Engine
from gateway.engines.controls import (
    ControlError,
    ControlRefusedError,
    Controls,
    ControlState,
    PauseMode,
    TransferCall,
)
from gateway.engines.pausing import noting_pause
from gateway.engines.vllm.adapters import Adapters
from gateway.engines.vllm.core import Core

_T = TypeVar("_T")
_LONGEST_CALL_SECONDS = 1800.0  # After that, the health checks judge the core as usual.
_TRANSFER_FIELDS = {"init_weight_transfer_engine": "init_info", "update_weights": "update_info"}


class CoreControls(Controls):
    """Refuses what would kill the core or give wrong output, which vLLM's own routes let pass."""

    def __init__(
        self, engine: Engine, core: Core, adapters: Adapters, end: Callable[[str], None]
    ) -> None:
        self._end = end
        self._engine = engine
        self._core = core
        self._client = core.client
        self._adapters = adapters
        self._alone = asyncio.Lock()
        self._busy_until = 0.0
        self._asleep: set[str] = set()
        self._has_whole_weights = True

    @property
    def is_busy(self) -> bool:
        """The core is on a call that may take minutes, and answers nothing else meanwhile."""
        return monotonic() < self._busy_until

    async def state(self) -> ControlState:
        return ControlState(
            await self._call(self._client.is_scheduler_paused_async()),
            await self._call(self._client.is_sleeping_async()),
            await self._call(self._client.get_weight_version_async()),
        )

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        with noting_pause(self._engine, clears_cache=clear_cache):
            await self._call(self._client.pause_generation_async(mode, clear_cache))

    async def resume(self) -> None:
        await self._call_alone(self._resume, seconds=0)

    async def sleep(self, level: int, mode: PauseMode) -> None:
        with noting_pause(self._engine, clears_cache=level > 0):
            # Level 0 only pauses. A drain is no long call, so a hang during it is still noticed.
            await self._call(self._client.sleep_async(0, mode))
            if level > 0:
                await self._call_alone(partial(self._sleep, level, mode))

    async def wake(self, tags: Sequence[str]) -> None:
        await self._call_alone(partial(self._wake, tags))

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> bool:
        if is_reset := await self._call(self._client.reset_prefix_cache_async(running, external)):
            self._engine.note_cache_reset()
        return bool(is_reset)

    async def load_weights(self, path: str, version: str) -> None:
        folder = await asyncio.to_thread(self._core.checkpoints.find, path)
        await self._call_alone(partial(self._load_weights, folder, version))

    async def name_weights(self, version: str) -> None:
        await self._call(self._name_weights(version))

    async def load_adapter(self, name: str, path: str, *, in_place: bool) -> None:
        await self._call_alone(partial(self._load_adapter, name, path, in_place))

    async def unload_adapter(self, name: str) -> None:
        self._adapters.unload(name)
        self._engine.adapters = self._adapters.names

    async def world_size(self, *, include_dp: bool) -> int:
        parallel = self._core.config.parallel_config
        return int(parallel.world_size_across_dp if include_dp else parallel.world_size)

    async def transfer(self, call: TransferCall, body: Mapping[str, Any]) -> None:
        if self._core.config.weight_transfer_config is None:
            raise ControlRefusedError(
                "For a weight transfer, start with --weight-transfer-config after the --."
            )
        if (field := _TRANSFER_FIELDS.get(call)) and field not in body:
            raise ControlRefusedError(f"/{call} needs {field}.")
        arguments = {field: body[field]} if field else {}
        await self._call_alone(partial(self._transfer, call, arguments, body.get("weight_version")))

    async def _resume(self) -> None:
        if self._asleep:
            raise ControlRefusedError("The engine is asleep. Wake it first.")
        self._check_weights_are_whole()
        await self._client.resume_scheduler_async()
        self._engine.note_pause(False)

    async def _sleep(self, level: int, mode: PauseMode) -> None:
        await self._client.sleep_async(level, mode)
        self._asleep = {"weights", "kv_cache"}

    async def _wake(self, tags: Sequence[str]) -> None:
        # vLLM wakes nothing if one of the tags is awake already.
        waking = self._asleep.intersection(tags or self._asleep)
        if waking == self._asleep:  # It will resume.
            self._check_weights_are_whole()
        is_awake = await self._client.wake_up_async(sorted(waking))
        self._asleep -= waking
        self._engine.note_pause(not is_awake)

    async def _load_weights(self, folder: str, version: str) -> None:
        self._check_weights_are_awake()
        if not await self._client.is_scheduler_paused_async():
            raise ControlRefusedError("The engine must be paused to load weights.")
        await self._reload(folder)
        if not await self.reset_prefix_cache(running=True, external=True):
            raise ControlError("vLLM loaded the weights, but cannot reset its prefix cache.")
        await self._client.reset_encoder_cache_async()
        await self._finish_update(version)

    async def _reload(self, folder: str) -> None:
        """vLLM keeps the tensors of a load that failed, and uses them in the next one."""
        has_failed, self._has_whole_weights = not self._has_whole_weights, False
        try:
            for _ in range(2 if has_failed else 1):
                arguments = {"weights_path": folder}
                await self._client.collective_rpc_async("reload_weights", kwargs=arguments)
        except Exception as error:
            if has_failed:  # Only a restart rids it of a tensor that fails every load.
                self._end(f"vLLM has lost its weights, and cannot load {folder}: {error}")
            raise

    async def _transfer(self, call: str, arguments: dict[str, Any], version: str | None) -> None:
        if call in ("start_weight_update", "update_weights"):
            self._check_weights_are_awake()
        await self._client.collective_rpc_async(call, kwargs=arguments)
        if call == "finish_weight_update":
            await self._finish_update(version)

    async def _finish_update(self, version: str | None) -> None:
        await self._adapters.evict_all()
        if version is not None:
            await self._name_weights(version)
        self._has_whole_weights = True

    async def _name_weights(self, version: str) -> None:
        await self._client.set_weight_version_async(version)
        while not self._client.outputs_queue.empty():  # The answer overtakes these earlier steps.
            await asyncio.sleep(0)
        self._engine.note_weights(version)

    async def _load_adapter(self, name: str, path: str, in_place: bool) -> None:
        self._check_weights_are_awake()
        await self._adapters.load(name, path, in_place=in_place)
        self._engine.adapters = self._adapters.names

    def _check_weights_are_awake(self) -> None:
        if "weights" in self._asleep:
            raise ControlRefusedError("The engine's weights are asleep. Wake them first.")

    def _check_weights_are_whole(self) -> None:
        if not self._has_whole_weights:
            raise ControlError("A load failed midway, so the engine stays paused. Load weights.")

    async def _call_alone(
        self, work: Callable[[], Awaitable[None]], seconds: float = _LONGEST_CALL_SECONDS
    ) -> None:
        """No other such call comes between its steps, and it goes on if the caller leaves."""

        async def alone() -> None:
            async with self._alone:
                self._busy_until = monotonic() + seconds
                try:
                    await self._call(work())
                finally:
                    self._busy_until = 0.0

        await asyncio.shield(alone())

    async def _call(self, work: Awaitable[_T]) -> _T:
        """The client would wait for ever on a core that has died."""
        task, exited = asyncio.ensure_future(work), self._engine.exited
        try:
            either: list[asyncio.Future[Any]] = [task, exited]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ControlError(exited.result())
            return task.result()
        except ControlError:
            raise
        except Exception as error:  # The client raises no narrower type.
            raise ControlError(f"vLLM failed: {error}") from None
        finally:
            task.cancel()
