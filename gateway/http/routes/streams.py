"""The address at which a resumable stream goes on."""

from __future__ import annotations

import re

from fastapi import APIRouter, Request, Response

from gateway.errors import ApiError, BadRequestError
from gateway.http.exchange import Exchange
from gateway.http.peers import ask_holder
from gateway.http.route import new_router, streams
from gateway.http.sinks.kept_stream import KeptStream
from gateway.http.sinks.resumable import ResumableStreams


def make_router(resumable: ResumableStreams, peers: str | None) -> APIRouter:
    """`peers` is the URL that resolves to all replicas."""
    router = new_router("native")

    async def held_here(exchange: Exchange, stream_id: str) -> KeptStream | None:
        """The stream, or None if another replica holds it and has answered through this one."""
        if stream := resumable.streams.get(stream_id):
            return stream
        is_foreign = not stream_id.startswith(resumable.tag)
        target = f"/v1/streams/{stream_id}"
        if peers and is_foreign and await ask_holder(exchange, peers, stream_id, target):
            return None
        raise ApiError(404, "stream_not_found", "There is no such stream, or it has expired.")

    @router.get(
        "/v1/streams/{stream_id}",
        response_class=Response,
        response_model=None,
        responses=streams("The events after `Last-Event-ID`.")
        | {204: {"description": "None are left."}},
    )
    async def resume_stream(request: Request, stream_id: str) -> Response | None:
        """Go on with a resumable stream. Its address is its credential."""
        exchange = Exchange.of(request)
        last = exchange.header(b"last-event-id") or "0"
        if not re.fullmatch(r"[0-9]{1,18}", last):
            raise BadRequestError("Last-Event-ID must be the id of one of the stream's events.")
        if not (stream := await held_here(exchange, stream_id)):
            return None
        if stream.has_ended and int(last) == stream.events.count:
            return Response(status_code=204)
        await stream.read(exchange, int(last), {})
        return None

    @router.delete("/v1/streams/{stream_id}", status_code=204, response_model=None)
    async def cancel_stream(request: Request, stream_id: str) -> Response | None:
        """Stop a resumable stream, and forget it."""
        if not (stream := await held_here(Exchange.of(request), stream_id)):
            return None
        stream.discard(ApiError(410, "cancelled", "The stream was cancelled."))
        return Response(status_code=204)

    return router
