"""A FastAPI route that keeps FastAPI's OpenAPI document, and reads the body our way.

FastAPI's own handler minds the Content-Type, has no size limit, echoes input in its errors, and
costs more than the rest of a short request.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar, get_type_hints

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.api.exchange import Exchange, to_json
from gateway.errors import BadRequestError, quoted
from schemas.common import ErrorReply

Body = TypeVar("Body", bound=BaseModel)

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
        arguments = dict(request.path_params)
        if self._schema is not None:
            arguments["body"] = parse(self._schema, await exchange.read_body())
        result = await self.endpoint(request=request, **arguments)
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


def parse(schema: type[Body], body: bytes) -> Body:
    try:
        value = from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        reason = str(error).replace("recursion limit exceeded", "nested over 200 deep")
        raise BadRequestError(
            f"The body is not valid UTF-8 JSON: {reason}.", None, "invalid_json"
        ) from None
    if not isinstance(value, dict):
        raise BadRequestError("The body must be a JSON object.", None, "invalid_json")
    return validate(schema, value)


def validate(schema: type[Body], value: dict[str, Any]) -> Body:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
    # A misspelt field also shows as a missing one, and the first is the cause.
    problem = min(problems, key=lambda problem: problem["type"] != "extra_forbidden")
    steps = [step for step in problem["loc"] if not str(step).startswith(("<", "[key]"))]
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:64]}" for s in steps).lstrip(".")
    if problem["type"] == "extra_forbidden":
        name = str(problem["loc"][-1])
        known = schema.model_fields if len(steps) == 1 else _nested_fields(schema)
        hint = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name[:64], known, 1))
        message = f"The field {quoted(name)} is unknown or not supported.{hint}"
        raise BadRequestError(message, param, "unknown_field")
    reason = problem["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
    raise BadRequestError(f"{param}: {reason}." if param else f"{reason}.", param or None)


@cache
def _nested_fields(schema: type[BaseModel]) -> list[str]:
    definitions = schema.model_json_schema().get("$defs", {}).values()
    return [name for definition in definitions for name in definition.get("properties", ())]
