"""The engine protocol between two tokenwire processes, over one WebSocket.

Every message is msgpack. The engine sends a `Hello`, then one `Step` for each of its steps. The
gateway sends lists of commands: a request to submit, or the id of one to abort. This file is the
gateway's end, and `gateway.api.routes.link` is the engine's.
"""

from __future__ import annotations

import asyncio

import aiohttp
import msgspec

from gateway.engines.base import Delta, EngineRequest, Failure, Fault
from gateway.engines.remote import RemoteEngine, Server, UnfitError
from gateway.model import ModelInfo

PATH = "/v1/link"
VERSION = 1
"""Raised whenever a message changes shape. Both ends must have the same."""


class Hello(msgspec.Struct):
    version: int
    model: msgspec.Raw
    """A `ModelInfo`, read only once the version is known to match."""
    max_message_bytes: int
    weight_version: str | None


class Step(msgspec.Struct, array_like=True):
    weight_version: str | None
    deltas: list[Delta]


class LinkEngine(RemoteEngine):
    info: ModelInfo

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._commands: list[EngineRequest | str] = []
        self._has_commands = asyncio.Event()
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def open(self, health_timeout: float) -> None:
        url = f"{self._server.url}{PATH}?version={VERSION}"
        # Health checks take another connection, and so cannot tell that this one has died.
        self._socket = socket = await self._server.session.ws_connect(
            url, max_msg_size=0, heartbeat=2 * health_timeout
        )
        hello = msgspec.msgpack.decode(await socket.receive_bytes(), type=Hello)
        if hello.version != VERSION:
            raise UnfitError(
                f"it speaks link version {hello.version}, and this gateway {VERSION}. "
                "Run the same tokenwire release on both."
            )
        self.info = msgspec.msgpack.decode(hello.model, type=ModelInfo)
        self.weight_version = hello.weight_version or self.weight_version
        self._spawn(self._read(socket))
        self._spawn(self._write(socket, hello.max_message_bytes))

    async def close(self) -> None:
        await super().close()
        if self._socket is not None:
            await self._socket.close()

    def _start(self, request: EngineRequest) -> None:
        self._commands.append(request)
        self._has_commands.set()

    def _cancel(self, request_id: str) -> None:
        self._commands.append(request_id)
        self._has_commands.set()

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        decode = msgspec.msgpack.Decoder(Step).decode
        try:
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    break
                step = decode(message.data)
                self.weight_version = step.weight_version or self.weight_version
                self._deliver(step.deltas)
        finally:
            self._exit("the link is lost")

    async def _write(self, socket: aiohttp.ClientWebSocketResponse, limit: int) -> None:
        try:
            while True:
                await self._has_commands.wait()
                self._has_commands.clear()
                commands, self._commands = self._commands, []
                await self._send(socket, commands, limit)
        except (aiohttp.ClientError, OSError):
            self._exit("the link is lost")

    async def _send(
        self,
        socket: aiohttp.ClientWebSocketResponse,
        commands: list[EngineRequest | str],
        limit: int,
    ) -> None:
        """The engine would answer a message over its limit by closing the link, for all streams."""
        data = msgspec.msgpack.encode(commands)
        if len(data) <= limit:
            await socket.send_bytes(data)
        elif len(commands) > 1:
            for command in commands:
                await self._send(socket, [command], limit)
        elif isinstance(request := commands[0], EngineRequest):
            self._fail(
                request.id, Failure(Fault.REFUSED, "The request is too large for the engine.")
            )
