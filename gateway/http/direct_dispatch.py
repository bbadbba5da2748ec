"""A short way through FastAPI for the routes that have no path parameter."""

from __future__ import annotations

from collections.abc import Sequence

from fastapi import APIRouter, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.http.route import Route


class DirectDispatch:
    """Takes a request with a fixed path straight to its route, past five layers of FastAPI."""

    def __init__(self, app: ASGIApp, routers: Sequence[APIRouter]) -> None:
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
