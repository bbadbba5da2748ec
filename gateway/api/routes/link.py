"""The engine's end of the link that `gateway.engines.link` describes."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from msgspec.structs import asdict

from gateway.api.exchange import Exchange
from gateway.api.routing import validate
from gateway.engines.base import Delta, Engine, EngineRequest, Failure, Fault
from gateway.engines.link import PATH, VERSION, Hello, Step
from gateway.errors import ApiError, no_engine
from gateway.generation.source import new_request_id
from schemas.link import LinkRequest

router = APIRouter()

_encode = msgspec.msgpack.Encoder().encode
_decode_commands = msgspec.msgpack.Decoder(list[EngineRequest | str]).decode


@router.websocket(PATH)
async def link(socket: WebSocket) -> None:
    exchange = Exchange.of(socket)
    gateway = exchange.gateway
    model = msgspec.Raw(_encode(gateway.served.info))
    hello = Hello(VERSION, model, gateway.settings.max_body_bytes, gateway.pool.weight_version)
    await socket.accept()
    exchange.status = 101
    await socket.send_bytes(_encode(hello))
    if socket.query_params.get("version") == str(VERSION):
        await Link(exchange, socket).run()
    else:
        exchange.outcome = "wrong_version"
    with contextlib.suppress(RuntimeError, WebSocketDisconnect):  # The other end may have closed.
        await socket.close()


class Link:
    def __init__(self, exchange: Exchange, socket: WebSocket) -> None:
        self._gateway = exchange.gateway
        self._owner = exchange.owner
        self._socket = socket
        self._running: dict[str, tuple[Engine, str]] = {}
        """By the gateway's id for a request: its engine, and our id for it."""
        self._step: list[Delta] = []
        self._has_step = asyncio.Event()

    async def run(self) -> None:
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            for request_id in list(self._running):
                self._end(request_id)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _read(self) -> None:
        while True:
            for command in _decode_commands(await self._socket.receive_bytes()):
                if isinstance(command, str):
                    self._end(command)
                    continue
                try:
                    self._submit(command)
                except ApiError as error:
                    fault = Fault.REFUSED if error.status in (400, 404) else Fault.UNAVAILABLE
                    self._step.append(Delta(command.id, [], failure=Failure(fault, error.message)))
                    self._has_step.set()

    async def _write(self) -> None:
        """A slow gateway holds up only this task. Its steps pile up, and leave as one message."""
        gateway = self._gateway
        while True:
            await self._has_step.wait()
            self._has_step.clear()
            deltas, self._step = self._step, []
            gateway.metrics.completion_tokens += sum([len(delta.token_ids) for delta in deltas])
            async with asyncio.timeout(gateway.settings.reader_timeout):
                await self._socket.send_bytes(_encode(Step(gateway.pool.weight_version, deltas)))

    def _submit(self, request: EngineRequest) -> None:
        gateway, their_id = self._gateway, request.id
        self._end(their_id)
        self._check(request)
        if not (engines := gateway.pool.candidates(request, (), None)):
            raise no_engine()
        gateway.traffic.admit(self._owner, 1)
        gateway.metrics.prompt_tokens += len(request.prompt)
        engine = gateway.pool.choose(engines, request, None)
        request.id = new_request_id()
        self._running[their_id] = (engine, request.id)

        def listener(delta: Delta, now: float) -> None:
            delta.request_id = their_id
            if not self._step:
                self._has_step.set()
            self._step.append(delta)
            if delta.finish_reason or delta.failure:
                self._end(their_id)

        engine.submit(request, listener)

    def _check(self, request: EngineRequest) -> None:
        """Hold a request to the same schema and the same model checks as one that came by HTTP."""
        values: dict[str, Any] = asdict(request) | asdict(request.sampling)
        del values["sampling"]
        values["model"] = values.pop("adapter")
        values["logit_bias"] = {str(i): bias for i, bias in (values["logit_bias"] or {}).items()}
        options = validate(LinkRequest, values)
        planner = self._gateway.served.planner
        planner.adapter_for(options.model)
        planner.check_options(options)
        planner.check_ids(request.prompt, "prompt")
        request.sampling.max_tokens = planner.check_prompt(request.prompt, options, "prompt")

    def _end(self, their_id: str) -> None:
        if running := self._running.pop(their_id, None):
            engine, our_id = running
            engine.abort(our_id)
            self._gateway.traffic.release(self._owner, 1)
