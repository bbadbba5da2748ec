"""Health and metrics."""

from __future__ import annotations

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from gateway.errors import UnavailableError, draining, no_engine
from gateway.generation.admission import Admission
from gateway.http.route import new_router
from gateway.serving.metrics import Metrics
from gateway.serving.models import Models


def make_router(models: Models, admission: Admission, metrics: Metrics) -> APIRouter:
    router = new_router("operations")

    @router.get("/health")
    async def readiness(request: Request) -> dict[str, str]:
        """200 only while an engine is ready and the server is not shutting down."""
        if admission.draining:
            raise draining()
        if not models.has_ready_engine:
            raise no_engine()
        if models.is_starting():
            raise UnavailableError("loading", "The server is still loading its models.")
        return {"status": "ready"}

    @router.get("/health/live")
    async def liveness(request: Request) -> dict[str, str]:
        """200 whenever the process answers."""
        return {"status": "live"}

    @router.get("/metrics", response_class=PlainTextResponse, name="metrics")
    async def read_metrics(request: Request) -> Response:
        """In Prometheus' text format."""
        text = await asyncio.to_thread(metrics.snapshot().render)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router
