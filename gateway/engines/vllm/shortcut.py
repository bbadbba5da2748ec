"""The cheapest way from the core's socket to the step loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec


class SocketShortcut:
    """Reads steps off the core client's socket in the event loop's own callback.

    The client's way there is a future, a task, a queue and another task, which costs as much as
    thirty tokens. It still gets every message that is not a plain step, through `recv_multipart`.
    With data parallelism it balances by what it reads, so there it keeps its socket.
    """

    def __init__(self, client: Any, on_step: Callable[[Any], None]) -> None:
        import zmq

        resources = client.resources
        real = resources.output_socket
        self._socket = zmq.Socket.shadow(real.underlying)
        self._descriptor = self._socket.getsockopt(zmq.FD)
        self._events, self._readable = int(zmq.EVENTS), int(zmq.POLLIN)
        self._client = client
        self._on_step = on_step
        self._others: asyncio.Queue[list[Any]] = asyncio.Queue()
        resources.output_socket = self
        client._ensure_output_queue_task()
        resources.output_socket = real
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._read)
        self._loop.call_soon(self._read)

    async def recv_multipart(self, copy: bool) -> list[Any]:
        return await self._others.get()

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)

    def _read(self) -> None:
        socket = self._socket
        if self._client.resources.engine_dead:  # The client is closing the socket.
            self.close()
            return
        if not socket.get(self._events) & self._readable:
            return
        frames = [socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(copy=False))
        if socket.get(self._events) & self._readable:  # ZeroMQ signals only a change of state.
            self._loop.call_soon(self._read)
        try:
            step = self._client.decoder.decode(frames)
        except msgspec.DecodeError:  # A dying core's last message is a bare word.
            step = None
        if step is None or step.utility_output:
            self._others.put_nowait(frames)
        else:
            self._on_step(step)
