"""Health and metrics."""

from __future__ import annotations

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.errors import draining, no_engine
from gateway.http.exchange import Exchange
from gateway.http.route import make_router

router = make_router("operations")


@router.get("/health")
async def readiness(request: Request) -> dict[str, str]:
    """200 only while an engine is ready and the server is not shutting down."""
    gateway = Exchange.of(request).gateway
    if gateway.admission.draining:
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
