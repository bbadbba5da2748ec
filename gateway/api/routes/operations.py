"""Health, metrics and the playground. These need no key."""

from __future__ import annotations

from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import FileResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.api.exchange import Exchange
from gateway.api.routing import make_router
from gateway.errors import draining, no_engine

router = make_router("operations")

_STATIC = Path(__file__).parents[2] / "static"
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/health")
async def readiness(request: Request) -> dict[str, str]:
    """200 only while an engine is ready and the server is not shutting down."""
    gateway = Exchange.of(request).gateway
    if gateway.traffic.draining:
        raise draining()
    if not gateway.pool.ready:
        raise no_engine()
    return {"status": "ready"}


@router.get("/health/live")
async def liveness(request: Request) -> dict[str, str]:
    """200 whenever the process answers."""
    return {"status": "live"}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus' text format."""
    text = Exchange.of(request).gateway.metrics.render()
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/", include_in_schema=False)
@router.get("/playground.css", include_in_schema=False)
@router.get("/playground.js", include_in_schema=False)
async def playground(request: Request) -> Response:
    name = request.scope["path"].strip("/") or "playground.html"
    return FileResponse(_STATIC / name, headers=_PAGE_HEADERS)
