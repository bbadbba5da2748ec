"""The link, by which one tokenwire uses another as its engine, over one WebSocket.

This file is the gateway's end, `gateway.http.link` is the engine's, and `link_messages` has
what passes between them.
"""

from __future__ import annotations

import asyncio
import logging
from collections import OrderedDict

import aiohttp
import msgspec
from aiohttp import WSCloseCode, WSMsgType

from gateway.engines.base import (
    UNREADABLE,
    CacheReport,
    Delta,
    EngineRequest,
    Failure,
    Fault,
    Listener,
    Origin,
    PackedScores,
    Sampling,
    known_mode,
)
from gateway.engines.http_controls import LinkControls
from gateway.engines.link_messages import (
    CACHE_REPORTS,
    MAX_STEP_BYTES,
    PACKED_SCORES,
    PATH,
    SHORT_BYTES,
    STATES,
    UNDECODABLE,
    VERSION,
    Hello,
    PoolState,
    Step,
    are_sound,
    decode_step,
    read_step,
)
from gateway.engines.model_info import ModelInfo
from gateway.engines.remote import RemoteEngine, Server, UnfitError
from gateway.engines.timing import fair_timeout

log = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 18
_BATCH_COMMANDS = 1024
_ARRAY_HEADER_BYTES = 3
_TOO_LARGE = Failure(Fault.REFUSED, "The request is too large for the engine.")
_SHUT_DOWN = Failure(Fault.UNAVAILABLE, "The engine shut down.")

_encode = msgspec.msgpack.Encoder().encode


def _later_setting(sampling: Sampling, known: list[str]) -> str | None:
    """One that an earlier engine of the same link version would skip or misread."""
    if sampling.routed_experts_prompt_start and "routed_experts_prompt_start" not in known:
        return "routed_experts_prompt_start"
    if "allowed_token_ids" in known:
        return None
    if sampling.allowed_token_ids is not None:
        return "allowed_token_ids"
    kinds = (sampling.structured_outputs or {}).keys() - {"json", "json_object"}
    return next(iter(kinds), None)


class LinkEngine(RemoteEngine):
    """Another tokenwire, which takes all of this gateway's requests over one connection."""

    info: ModelInfo

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.controls = LinkControls(self, server)
        self._commands: OrderedDict[str, EngineRequest | str] = OrderedDict()
        """What is not sent yet, by request id. A command is encoded only when its turn comes."""
        self._has_commands = asyncio.Event()
        self._has_heard = asyncio.Event()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._told_version: str | None = None
        self._state: PoolState | None = None
        self._notes_at_check = 0
        self._settings: list[str] = []
        self._report: CacheReport | None = None

    async def open(self, health_timeout: float) -> None:
        wishes = "".join(f"&{name}=1" for name in (PACKED_SCORES, CACHE_REPORTS, STATES))
        url = f"{self._server.url}{PATH}?version={VERSION}{wishes}"
        self._socket = socket = await self._server.session.ws_connect(
            url, params=self._server.naming_model, max_msg_size=MAX_STEP_BYTES, autoping=False
        )
        first = await socket.receive()
        if first.type is not WSMsgType.BINARY:
            raise aiohttp.ClientError("The link closed as it opened.")
        try:
            if len(first.data) > SHORT_BYTES:
                raise ValueError("it is too long")
            hello = msgspec.msgpack.decode(first.data, type=Hello)
            if hello.version != VERSION:
                raise UnfitError(
                    f"it speaks link version {hello.version}, and this gateway {VERSION}. "
                    "Run the same tokenwire release on both."
                )
            self.info = msgspec.msgpack.decode(hello.model, type=ModelInfo)
        except UNDECODABLE as error:
            raise UnfitError(f"its first message on the link cannot be read: {error}.") from None
        self._on_step(Step(hello.weight_version, [], state=hello.state))
        self._settings = hello.settings
        self._spawn(self._read(socket))
        self._spawn(self._write(socket, hello.max_message_bytes - _ARRAY_HEADER_BYTES))
        self._spawn(self._watch(socket, health_timeout))

    async def close(self) -> None:
        await super().close()
        if self._socket is not None:
            await self._socket.close()

    def cache_report(self) -> CacheReport | None:
        return self._report

    @property
    def may_be_frozen(self) -> bool:
        return self.paused or bool(self._state and self._state.may_be_frozen)

    async def wait_for_step(self) -> None:
        """The engine checks its own scheduler. A pause that it has not borne out is dropped."""
        if self._notes_at_check == self.notes:
            self.note_pause(bool(self._state and self._state.is_paused))
        self._notes_at_check = self.notes

    def _mark_new_weights(self) -> None:
        """An earlier release learns late of an update, so the boundary cannot be known."""
        if self._state is None:
            for request_id in list(self._listeners):
                self._tell(request_id, Origin([(0, None), (None, self.weight_version)]))

    def submit(self, request: EngineRequest, listener: Listener) -> None:
        if request.sampling.prompt_logprobs is not None:
            listener = self._expecting_scores(len(request.prompt) - 1, listener)
        super().submit(request, listener)

    def _expecting_scores(self, rows: int, listener: Listener) -> Listener:
        is_first = True

        def check(delta: Delta, now: float) -> None:
            nonlocal is_first
            if is_first and delta.token_ids:
                is_first, scores = False, delta.prompt_scores or ()
                is_sound = not isinstance(scores, PackedScores) or are_sound(scores)
                if len(scores) != rows or not is_sound:
                    self.abort(delta.request_id)
                    delta = Delta(delta.request_id, [], failure=UNREADABLE)
            listener(delta, now)

        return check

    def _start(self, request: EngineRequest) -> None:
        if name := _later_setting(request.sampling, self._settings):
            message = f"The engine runs an earlier tokenwire, which takes no {name}. Upgrade it."
            self._fail(request.id, Failure(Fault.REFUSED, message))
            return
        self._commands[request.id] = request
        self._has_commands.set()

    def _cancel(self, request_id: str) -> None:
        if self._commands.pop(request_id, None) is None:  # Or the engine never heard of it.
            self._commands[request_id] = request_id
            self._has_commands.set()

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        unpaced = 0
        try:
            async for message in socket:
                self._has_heard.set()
                if message.type is WSMsgType.BINARY:
                    await self._take_step(message.data)
                elif message.type is WSMsgType.PING:
                    await socket.pong(message.data)
                elif message.type is not WSMsgType.PONG:
                    break
                unpaced += len(message.data) + 256
                if unpaced > SHORT_BYTES:  # Behind the engine, this loop would never yield.
                    unpaced = 0
                    await asyncio.sleep(0)
            if socket.close_code == WSCloseCode.GOING_AWAY:  # It never started what is left.
                self._exit("the engine shut down", _SHUT_DOWN)
        except (aiohttp.ClientError, OSError, *UNDECODABLE) as error:
            log.warning("Cannot read the link to %s: %.200r", self.name, error)
        finally:
            self._exit("the link is lost")

    async def _take_step(self, message: bytes) -> None:
        try:
            whole = decode_step(message) if len(message) <= SHORT_BYTES else None
        except UNDECODABLE:
            whole = None
        if whole is not None:
            self._on_step(whole)
            return
        async for step in read_step(message):
            for delta in step.deltas:
                if delta.failure is UNREADABLE and delta.request_id in self._listeners:
                    self._cancel(delta.request_id)
            self._on_step(step)

    def _on_step(self, step: Step) -> None:
        if step.weight_version and step.weight_version != self._told_version:
            self._told_version = step.weight_version
            self.note_weights(step.weight_version)
        if step.deltas:
            self._deliver(step.deltas)
        elif step.state:
            self._on_state(step.state)
        else:  # It is no output, so it must not hide a hang.
            self._report = step.report

    def _on_state(self, state: PoolState) -> None:
        before, self._state = self._state or state, state
        self.logprobs_mode = known_mode(state.logprobs_mode)
        if state.cache_resets != before.cache_resets:
            self.note_cache_reset()
        self.note_pause(state.is_paused)
        self.on_change()  # A link further up passes the rest on.

    async def _watch(self, socket: aiohttp.ClientWebSocketResponse, timeout: float) -> None:
        """Health checks take another connection, and so cannot tell that this one has died.

        aiohttp's own heartbeat would count the gateway's lag against the engine.
        """
        try:
            while True:
                self._has_heard.clear()
                await asyncio.sleep(timeout)
                if not self._has_heard.is_set():
                    async with fair_timeout(2 * timeout):
                        await socket.ping()
                        await self._has_heard.wait()
        except (aiohttp.ClientError, OSError):
            self._exit("the link is lost")

    async def _write(self, socket: aiohttp.ClientWebSocketResponse, limit: int) -> None:
        try:
            while True:
                await self._has_commands.wait()
                self._has_commands.clear()
                if batch := self._next_batch(limit):
                    await socket.send_bytes(_encode(batch))  # This waits for a slow engine.
                if self._commands:
                    self._has_commands.set()
                    await asyncio.sleep(0)
        except (aiohttp.ClientError, OSError):
            # The reader may have steps left to deliver. It ends the link when it has none.
            self.suspect.set()

    def _next_batch(self, limit: int) -> list[msgspec.Raw]:
        """The engine would answer a message over its limit by closing the link, for all streams."""
        batch: list[msgspec.Raw] = []
        size = 0
        while self._commands and size < _BATCH_BYTES and len(batch) < _BATCH_COMMANDS:
            request_id = next(iter(self._commands))
            data = _encode(self._commands[request_id])
            if batch and size + len(data) > limit:
                break
            del self._commands[request_id]
            size += len(data)
            if len(data) <= limit:
                batch.append(msgspec.Raw(data))
            else:
                self._fail(request_id, _TOO_LARGE)
        return batch
