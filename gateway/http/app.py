"""Puts the routes and the middleware together as one ASGI application."""

from __future__ import annotations

from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from gateway.errors import ApiError
from gateway.http.exchange import Exchange, to_json
from gateway.http.guard import Guard
from gateway.http.route import DirectDispatch
from gateway.http.routes import conversations, link, model, native, openai, operations, pages
from gateway.server.assembly import Gateway

_SUMMARY = "Give a prompt as text or token ids, and stream back ids, text or both."
_EXPOSED = [
    "location",
    "retry-after",
    "x-request-id",
    "x-conversation-turn",
    "x-conversation-reason",
]


class App(FastAPI):
    """FastAPI, with the optional bearer key in its OpenAPI document."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        return document


def make_app(gateway: Gateway) -> FastAPI:
    app = App(
        title="tokenwire",
        summary=_SUMMARY,
        version=metadata.version("tokenwire"),
        openapi_url=None,  # `pages` serves the document and /docs.
        redirect_slashes=False,
        exception_handlers={HTTPException: _no_such_route},
    )
    modules = (native, openai, conversations, model, operations, pages, link)
    routers = [module.router for module in modules]
    for router in routers:
        app.include_router(router)
    app.add_middleware(DirectDispatch, routers=routers)
    app.add_middleware(Guard, gateway=gateway)
    if origins := gateway.settings.origins:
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
    Exchange.of(request).outcome = code
    return Response(to_json(error.body()), error.status, caught.headers, "application/json")
