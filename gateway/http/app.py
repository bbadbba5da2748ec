"""Puts the routes and the middleware together as one ASGI application."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from gateway.errors import ApiError
from gateway.http.direct_dispatch import DirectDispatch
from gateway.http.exchange import Exchange
from gateway.protocols.registry import error_shape_of
from gateway.serving.json_text import to_json
from gateway.serving.rates.limits import RATE_HEADERS

_SUMMARY = "Give a prompt as text or token ids, and stream back ids, text or both."
_EXPOSED = [
    "location",
    "request-id",
    "retry-after",
    "x-request-id",
    "x-ignored-fields",
    "x-conversation-turn",
    "x-conversation-reason",
    *RATE_HEADERS,
]
_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
"""FastAPI would add spans of its own once vLLM sets a provider, with a stream's id in their URL."""


class App(FastAPI):
    """FastAPI, with the optional bearer key in its OpenAPI document."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        return document


def make_app(
    routers: Sequence[APIRouter], guard: Callable[[ASGIApp], ASGIApp], origins: Sequence[str]
) -> FastAPI:
    """`guard` wraps every route. Pages of `origins` may call the gateway."""
    app = App(
        title="tokenwire",
        summary=_SUMMARY,
        version=metadata.version("tokenwire"),
        openapi_url=None,  # `pages` serves the document and /docs.
        redirect_slashes=False,
        telemetry=_NO_TELEMETRY,
        exception_handlers={HTTPException: _no_such_route},
    )
    # `include_router` would build every route again, on the loop, in the first request to pass it.
    app.router.routes += [route for router in routers for route in router.routes]
    app.add_middleware(DirectDispatch, routers=routers)
    app.add_middleware(guard)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED,
        )
    return app


async def _no_such_route(request: Request, caught: HTTPException) -> Response:
    code = "method_not_allowed" if caught.status_code == 405 else "not_found"
    error = ApiError(caught.status_code, code, f"{caught.detail}. The routes are listed at /docs.")
    exchange = Exchange.of(request)
    exchange.outcome = code
    body = to_json(error_shape_of(request.scope["path"], exchange.headers)(error))
    return Response(body, error.status, caught.headers, "application/json")
