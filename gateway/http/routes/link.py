"""The WebSocket on which another gateway uses this one as its engine."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status

from gateway.engines.base import Sampling
from gateway.engines.link_messages import PATH, VERSION, Hello
from gateway.generation.planning import not_served
from gateway.http.accounting import Accounting
from gateway.http.clients import Clients
from gateway.http.exchange import Exchange
from gateway.http.link import Link
from gateway.http.link_state import StateReader
from gateway.serving.models import Models

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracer

_POLL_SECONDS = 0.02


def make_router(
    models: Models, clients: Clients, accounting: Accounting, tracer: Tracer | None
) -> APIRouter:
    router = APIRouter()

    @router.websocket(PATH)
    async def link(socket: WebSocket) -> None:
        exchange = Exchange.of(socket)
        model = await models.find(socket.query_params.get("model"), exchange)
        if exchange.adapter:  # A link is to a model. Each of its requests may name an adapter.
            raise not_served(exchange.adapter)
        info = msgspec.Raw(msgspec.msgpack.encode(model.info))
        limit, settings = exchange.limits.max_body_bytes, list(Sampling.__struct_fields__)
        state = StateReader(model.pool).read()
        hello = Hello(VERSION, info, limit, model.pool.weight_version, settings, state)
        await socket.accept()
        exchange.status = 101
        # A drain waits for the last steps, and for the close after them.
        clients.open_requests += 1
        try:
            # The other end may close at any time.
            with contextlib.suppress(RuntimeError, WebSocketDisconnect):
                await socket.send_bytes(msgspec.msgpack.encode(hello))
                if socket.query_params.get("version") == str(VERSION):
                    await Link(exchange, socket, model, accounting, tracer).run()
                else:
                    exchange.outcome = "wrong_version"
                is_draining = model.runtime.admission.draining
                async with asyncio.timeout(exchange.limits.reader_timeout):
                    await socket.close(status.WS_1001_GOING_AWAY if is_draining else 1000)
                    await _wait_for_the_close(exchange)
        except TimeoutError:
            exchange.connection.transport.abort()
        finally:
            clients.open_requests -= 1

    return router


async def _wait_for_the_close(exchange: Exchange) -> None:
    """Only a gateway's answer to our close shows that it has read all that came before.

    If we exited sooner, its next write would fail, and it would lose what it had yet to read.
    uvicorn gives up on that answer after 10 seconds.
    """
    while not exchange.connection.transport.is_closing():
        await asyncio.sleep(_POLL_SECONDS)
