"""Runs long work in threads, where it delays neither the event loop nor shorter work.

Work waits in a queue for its size, and API keys take turns in each queue. Size does not always tell
the time, as some chat templates are quadratic. So work that overruns while other work waits is
stopped, and starts again in a queue for slow work. Work whose caller is cancelled is stopped for
good.

Stopping raises an exception inside the thread, as Ctrl-C does in a main thread. The work must
therefore change nothing outside itself.
"""

from __future__ import annotations

import asyncio
import ctypes
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import lru_cache
from time import monotonic, sleep
from typing import Generic, TypeVar

from gateway.errors import BadRequestError

T = TypeVar("T")

current_owner: ContextVar[str] = ContextVar("current_owner", default="")
"""The API key's digest, for the request that the running task serves."""

ON_LOOP_BYTES = 4096
MAX_SECONDS = 60
_SMALL_BYTES = 32 << 10
_HUGE_BYTES = 1 << 20
_PATIENCE_SECONDS = 0.25
_PATIENCE_SECONDS_PER_BYTE = 2e-6

# The encoder keeps a 16 MB cache for each thread that has used it, so their number must not follow
# the machine's cores, as that of asyncio's own does. Five is the sum of the queues' widths.
_threads = ThreadPoolExecutor(5, "text")


class _WorkQueue:
    """Runs `width` pieces of work at once. Only that many of one key's compete for the places."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._entered = 0
        self._places = asyncio.Semaphore(width)
        self._by_owner = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(width))

    @property
    def has_waiting_work(self) -> bool:
        return self._entered > self._width

    @asynccontextmanager
    async def enter(self) -> AsyncIterator[None]:
        self._entered += 1
        try:
            async with self._by_owner[current_owner.get()], self._places:
                yield
        finally:
            self._entered -= 1


@lru_cache(1)
def _queues_of(
    loop: asyncio.AbstractEventLoop,
) -> tuple[_WorkQueue, _WorkQueue, _WorkQueue, _WorkQueue]:
    """For small, large and huge work, and for work that has overrun."""
    return _WorkQueue(1), _WorkQueue(2), _WorkQueue(1), _WorkQueue(1)


class _Stopped(BaseException):
    """Not an `Exception`, so that the work's own handlers let it through."""


class _Attempt(Generic[T]):
    """One attempt at some work, in a thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._is_stopped = False
        self._started = monotonic()
        self.result = asyncio.get_running_loop().run_in_executor(_threads, self._run, work)

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    async def ends_within(self, seconds: float) -> bool:
        await asyncio.wait([self.result], timeout=seconds)
        return self.result.done()

    async def stop(self) -> None:
        """Return once the thread is free. It cannot be stopped inside a call to C or Rust."""
        if self.result.done():
            self.result.exception()  # Or asyncio would log that nobody looked.
            return
        with self._lock:
            self._is_stopped = True
            if self._thread is not None:
                raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in_thread(ctypes.c_ulong(self._thread), ctypes.py_object(_Stopped))
        await asyncio.gather(self.result, return_exceptions=True)

    def _run(self, work: Callable[[], T]) -> T:
        try:
            with self._lock:
                if self._is_stopped:
                    raise _Stopped
                self._thread = threading.get_ident()
            return work()
        finally:
            with self._lock:
                self._thread = None
            _take_pending_exception()


def _take_pending_exception() -> None:
    """Python raises a thread's pending exception as a call starts. The pool must never get it."""


def let_the_loop_run() -> None:
    """For a thread to call between two long calls into C.

    The loop gives up the GIL in each pass, and needs a few passes to serve a request. Without this
    pause it would wait for both calls.
    """
    sleep(0.003)


async def run_in_thread(work: Callable[[], T]) -> T:
    """For the process's own chores, which are never stopped."""
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


async def run_sized(size: int, work: Callable[[], T]) -> T:
    """Do a request's work, which takes about as long as encoding `size` bytes of text would."""
    if size <= ON_LOOP_BYTES:  # A thread would cost more than the work.
        return work()
    small, large, huge, overrun = _queues_of(asyncio.get_running_loop())
    first = small if size <= _SMALL_BYTES else large if size <= _HUGE_BYTES else huge
    patience = _PATIENCE_SECONDS + size * _PATIENCE_SECONDS_PER_BYTE
    for queue in (first, overrun):
        async with queue.enter():
            run = _Attempt(work)
            try:
                while not await run.ends_within(_PATIENCE_SECONDS):
                    if run.seconds > MAX_SECONDS:
                        raise _too_slow()
                    if queue is first and queue.has_waiting_work and run.seconds >= patience:
                        break
                else:
                    return run.result.result()
            finally:
                await run.stop()
    raise _too_slow()


def _too_slow() -> BadRequestError:
    message = f"The request takes over {MAX_SECONDS} seconds to prepare. Send a shorter one."
    return BadRequestError(message, code="too_slow")
