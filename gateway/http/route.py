"""A FastAPI route that keeps FastAPI's OpenAPI document, and reads the body our way.

FastAPI's own handler depends on the Content-Type, has no size limit, echoes input in its errors,
and costs more than the rest of a short request.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from gateway.http.bodies import read_body
from gateway.http.exchange import Exchange
from gateway.http.watching import CancelOnDisconnect
from gateway.serving.json_text import to_json
from gateway.threads import current_owner
from schemas.common import ErrorReply

Endpoint = Callable[..., Awaitable[None]]

_ERROR = {"model": ErrorReply, "description": "An error"}


def new_router(*tags: str) -> APIRouter:
    return APIRouter(route_class=Route, tags=[*tags], responses={"4XX": _ERROR, "5XX": _ERROR})


def streams(description: str) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI document, which cannot see that a route may stream."""
    return {200: {"description": description, "content": {"text/event-stream": {}}}}


def add_post(
    router: APIRouter, endpoint: Endpoint, schema: type[BaseModel], **options: Any
) -> None:
    """For an endpoint that serves several schemas, and so cannot name its body's type."""
    endpoint.__annotations__["body"] = schema  # FastAPI and `Route` read it there.
    router.add_api_route(endpoint=endpoint, methods=["POST"], **options)


class _AlreadySent(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        return


_ALREADY_SENT = _AlreadySent()


class Route(APIRoute):
    """A route whose endpoint takes `request`, its path parameters, and perhaps `body`.

    It returns a `Response`, a value to send as JSON, or None if it has replied by itself. A
    route with any other parameter, or with a dependency, is refused as it is defined.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        self._schema = get_type_hints(endpoint).get("body")
        super().__init__(path, endpoint, **options)
        parameters = set(inspect.signature(endpoint).parameters)
        if self.dependant.dependencies:
            raise TypeError(f"The route {path} has a dependency, which would never be run.")
        if parameters - {"body"} != {"request", *self.param_convertors}:
            raise TypeError(
                f"The route {path} takes {sorted(parameters)}. It must take request and its path's "
                "parameters, and may take body. Read a query from request.query_params."
            )

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.respond

    async def respond(self, request: Request) -> Response:
        exchange = Exchange.of(request)
        current_owner.set(exchange.owner)
        if self._schema is None:
            result = await self.endpoint(request=request, **request.path_params)
        else:
            with CancelOnDisconnect(exchange):
                body = await read_body(exchange, self._schema)
                result = await self.endpoint(request=request, body=body, **request.path_params)
        if isinstance(result, Response):
            return result
        if result is not None:
            await exchange.reply(to_json(result))
        return _ALREADY_SENT
