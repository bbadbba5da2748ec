"""A FastAPI route that keeps FastAPI's OpenAPI document, and reads the body our way.

FastAPI's own handler minds the Content-Type, has no size limit, echoes input in its errors, and
costs more than the rest of a short request.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http.bodies import read_body
from gateway.http.bodies import validate as validate
from gateway.http.exchange import Exchange, disconnected, to_json
from gateway.threads import current_owner
from schemas.common import ErrorReply

_ERROR = {"model": ErrorReply, "description": "An error"}


def make_router(tag: str) -> APIRouter:
    return APIRouter(route_class=Route, tags=[tag], responses={"4XX": _ERROR, "5XX": _ERROR})


def streams(description: str) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI document, which cannot see that a route may stream."""
    return {200: {"description": description, "content": {"text/event-stream": {}}}}


class _AlreadySent(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        return


_ALREADY_SENT = _AlreadySent()


class _CancelOnDisconnect:
    """Stops the preparing of a request whose client has left. A sink takes over from it."""

    __slots__ = ("_connection", "_has_cancelled", "_task")

    def __init__(self, exchange: Exchange) -> None:
        self._connection = exchange.connection
        self._task = asyncio.current_task()
        self._has_cancelled = False

    def __enter__(self) -> None:
        if self._connection.writer.is_closed:
            raise disconnected()
        self._connection.watcher = self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._connection.watcher is self:
            self._connection.watcher = None
        if self._has_cancelled and kind is asyncio.CancelledError:
            assert self._task is not None
            self._task.uncancel()
            raise disconnected() from None

    def on_writable(self) -> None:
        return

    def on_disconnect(self) -> None:
        assert self._task is not None
        self._has_cancelled = self._task.cancel()


class Route(APIRoute):
    """An endpoint takes `request`, its path parameters, and perhaps `body`.

    It returns a `Response`, a value to send as JSON, or None if it has replied by itself.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self._schema = get_type_hints(endpoint).get("body")
        super().__init__(path, endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.respond

    async def respond(self, request: Request) -> Response:
        exchange = Exchange.of(request)
        current_owner.set(exchange.owner)
        if self._schema is None:
            result = await self.endpoint(request=request, **request.path_params)
        else:
            with _CancelOnDisconnect(exchange):
                body = await read_body(exchange, self._schema)
                result = await self.endpoint(request=request, body=body, **request.path_params)
        if isinstance(result, Response):
            return result
        if result is not None:
            await exchange.reply(to_json(result))
        return _ALREADY_SENT


class DirectDispatch:
    """Takes a request with a fixed path straight to its route, past five layers of FastAPI."""

    def __init__(self, app: ASGIApp, routers: list[APIRouter]) -> None:
        self._app = app
        self._routes = {
            (method, route.path): route
            for router in routers
            for route in router.routes
            if isinstance(route, Route) and not route.param_convertors
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (route := self._routes.get((scope.get("method", ""), scope["path"]))) is None:
            await self._app(scope, receive, send)
            return
        scope["route"] = route
        response = await route.respond(Request(scope))
        await response(scope, receive, send)
