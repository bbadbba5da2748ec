"""Real weights through transformers, for a laptop. One thread gives each request a step in turn."""

from __future__ import annotations

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice

import torch

from gateway.engines.base import (
    FAILED_ENDINGS,
    PAUSED,
    Delta,
    Engine,
    EngineRequest,
    Failure,
    Fault,
    LogprobsMode,
)
from gateway.engines.controls import (
    ControlError,
    ControlRefusedError,
    Controls,
    ControlState,
    PauseMode,
)
from gateway.engines.local_grammars import GrammarError
from gateway.engines.local_model import LocalModel
from gateway.engines.local_sampler import RefusedError

log = logging.getLogger(__name__)

_MAX_RUNNING = 16  # Each holds a KV cache. The rest wait.
_DRAIN_INTERVAL = 0.01


class LocalEngine(Engine):
    """Runs the requests in one thread, and hands each delta to the event loop."""

    def __init__(self, weights: LocalModel, logprobs_mode: LogprobsMode) -> None:
        super().__init__("local")
        self.logprobs_mode = self._mode = logprobs_mode
        self.controls = _LocalControls(self, weights)
        self._weights = weights
        self._loop = asyncio.get_running_loop()
        self._held: dict[str, EngineRequest] | None = None
        """The requests that came during a pause. None if there is no pause."""
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        """What the thread is to do before its next step, or None to end it."""
        # Only the thread uses these two.
        self._running: dict[str, Iterator[Delta | None]] = {}
        self._is_frozen = False
        self._thread = threading.Thread(target=self._run, name="local-engine", daemon=True)
        self._thread.start()

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    async def close(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    async def hold(self, mode: PauseMode) -> None:
        """Keep new requests back, and return once no more steps are taken."""
        held = self._held = {} if self._held is None else self._held
        self.note_pause(True)
        if mode == "abort":
            self.abort_all(PAUSED)
        elif mode == "wait":
            self._inbox.put(partial(self._set_frozen, False))
            while self._held is held and self.load > len(held):
                await asyncio.sleep(_DRAIN_INTERVAL)
            if self._held is not held:
                raise ControlError("The engine was resumed before its requests had finished.")
        await self.between_steps(partial(self._set_frozen, True))

    def release(self) -> None:
        held, self._held = self._held or {}, None
        self._inbox.put(partial(self._set_frozen, False))
        for request in held.values():
            self._start(request)
        self.note_pause(False)

    async def between_steps(self, work: Callable[[], object], version: str | None = None) -> None:
        """Run `work` in the thread. Exactly the ids that come after it are of `version`."""
        done: Future[None] = Future()

        def run() -> None:
            try:
                work()
            except Exception as error:
                done.set_exception(ControlError(f"The local engine failed: {error}"))
                return
            if version is not None:
                self._loop.call_soon_threadsafe(self.note_weights, version)
            done.set_result(None)

        done.set_running_or_notify_cancel()  # It is done even if the caller leaves.
        self._inbox.put(run)
        await asyncio.wrap_future(done)

    def _start(self, request: EngineRequest) -> None:
        if self._held is not None:
            self._held[request.id] = request
        else:
            steps = self._weights.generate(request, self._mode)
            self._inbox.put(partial(self._running.setdefault, request.id, steps))

    def _cancel(self, request_id: str) -> None:
        if not (self._held and self._held.pop(request_id, None)):
            self._inbox.put(partial(self._running.pop, request_id, None))

    def _set_frozen(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen

    def _run(self) -> None:
        running, turn = self._running, 0
        while True:
            while self._is_frozen or not (running and self._inbox.empty()):
                if (work := self._inbox.get()) is None:
                    return
                work()
                del work  # It may hold a request's cache, or a whole network.
            turn = (turn + 1) % min(len(running), _MAX_RUNNING)
            request_id = next(islice(running, turn, None))
            if delta := _step(request_id, running[request_id]):
                if delta.finish_reason or delta.failure:
                    del running[request_id]
                self._loop.call_soon_threadsafe(self._deliver, [delta])


class _LocalControls(Controls):
    """Unlike vLLM it refuses no request during a pause, and keeps its weights in every sleep."""

    def __init__(self, engine: LocalEngine, weights: LocalModel) -> None:
        self._engine = engine
        self._weights = weights
        self._asleep: set[str] = set()

    async def state(self) -> ControlState:
        engine = self._engine
        return ControlState(engine.is_holding, engine.is_holding, engine.weight_version)

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        await self._engine.hold(mode)
        await self.reset_prefix_cache(running=clear_cache, external=False)

    async def resume(self) -> None:
        if self._asleep:
            raise ControlRefusedError("The engine is asleep. Wake it first.")
        self._engine.release()

    async def sleep(self, level: int, mode: PauseMode) -> None:
        await self.pause(mode, clear_cache=level > 0)
        if level > 0:
            self._asleep = {"weights", "kv_cache"}
            await self._engine.between_steps(partial(self._weights.offload, True))

    async def wake(self, tags: Sequence[str]) -> None:
        self._asleep -= set(tags or self._asleep)
        if "weights" not in self._asleep:
            await self._engine.between_steps(partial(self._weights.offload, False))
        if not self._asleep:
            self._engine.release()

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> bool:
        """No cache outlives its request, so only those of running requests are there to drop."""
        if running:
            await self._engine.between_steps(self._weights.forget_caches)
        return True

    async def load_weights(self, path: str, version: str) -> None:
        network = await asyncio.to_thread(self._weights.read_checkpoint, path)
        await self._engine.between_steps(partial(self._weights.use, network), version)

    async def name_weights(self, version: str) -> None:
        await self._engine.between_steps(lambda: None, version)


def _step(request_id: str, steps: Iterator[Delta | None]) -> Delta | None:
    try:
        with torch.inference_mode():
            return next(steps)
    except (RefusedError, GrammarError) as error:
        failure = Failure(Fault.REFUSED, str(error))
    except Exception:
        log.exception("The local engine failed a request.")
        failure = FAILED_ENDINGS["error"]
    return Delta(request_id, [], failure=failure)
