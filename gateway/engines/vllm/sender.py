"""Sends requests and aborts to the core without holding up the streams that are running."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gateway.engines.base import EngineRequest, Failure, grammar_size
from gateway.engines.vllm.adapters import Adapters
from gateway.engines.vllm.core import Core
from gateway.engines.vllm.requests import RequestConverter
from gateway.pacing import take_turn

_LONG_PROMPT = 8192  # vLLM reads every id of a prompt, which from here on is felt by other streams.
_LARGE_SCHEMA = 1 << 15


class Sender:
    """Converts requests to vLLM's and sends them: quick ones on the event loop, others in threads.

    There are three queues, so that slow and very slow requests each delay only their like. A
    request waits as it was submitted, and is converted only when its turn comes. So a long queue
    makes no copies and no threads, and a request that is aborted meanwhile costs nothing more.
    """

    def __init__(
        self, core: Core, adapters: Adapters, on_failure: Callable[[str, Failure], None]
    ) -> None:
        self._core = core
        self._adapters = adapters
        self._on_failure = on_failure
        self._unsent: dict[str, EngineRequest | Failure] = {}
        self._quick: asyncio.Queue[str] = asyncio.Queue()
        self._slow: asyncio.Queue[str] = asyncio.Queue()
        self._slowest: asyncio.Queue[str] = asyncio.Queue()
        self._aborts: list[str] = []
        self._has_aborts = asyncio.Event()

    def loops(self) -> list[Coroutine[Any, Any, None]]:
        """What the owner must keep running. They raise once the core is gone."""
        return [
            self._send_requests(self._quick, None),
            self._send_requests(self._slow, ThreadPoolExecutor(1, "vllm-slow")),
            self._send_requests(self._slowest, ThreadPoolExecutor(1, "vllm-slowest")),
            self._send_aborts(),
        ]

    def add(self, request: EngineRequest) -> None:
        self._unsent[request.id] = request
        grammar = request.sampling.structured_outputs
        if grammar_size(grammar) > _LARGE_SCHEMA:
            self._slowest.put_nowait(request.id)
        elif grammar or len(request.prompt) > _LONG_PROMPT:
            self._slow.put_nowait(request.id)
        else:
            self._quick.put_nowait(request.id)

    def refuse(self, request_id: str, failure: Failure) -> None:
        """Report the failure soon, as a listener must not be called from inside `submit`."""
        self._unsent[request_id] = failure
        self._quick.put_nowait(request_id)

    def abort(self, request_id: str) -> None:
        if self._unsent.pop(request_id, None) is None:
            self._aborts.append(request_id)
            self._has_aborts.set()

    async def flush_aborts(self) -> None:
        request_ids, self._aborts = self._aborts, []
        await self._core.client.abort_requests_async(request_ids)

    async def _send_requests(
        self, queue: asyncio.Queue[str], thread: ThreadPoolExecutor | None
    ) -> None:
        convert = RequestConverter(self._core).convert
        loop = asyncio.get_running_loop()
        while True:
            request_id = await queue.get()
            await take_turn()  # Neither `get` nor a send yields unless it has to.
            result: Any = self._unsent.get(request_id)
            if isinstance(result, EngineRequest):
                adapter = self._adapters.lent_to(request_id)
                if thread:
                    result = await loop.run_in_executor(thread, convert, result, adapter)
                else:
                    result = convert(result, adapter)
            if self._unsent.pop(request_id, None) is None:
                continue
            if isinstance(result, Failure):
                self._on_failure(request_id, result)
            else:  # It is on the socket before this first waits, so no abort can overtake it.
                await self._core.client.add_request_async(result)

    async def _send_aborts(self) -> None:
        while True:
            await self._has_aborts.wait()
            self._has_aborts.clear()
            await self.flush_aborts()
