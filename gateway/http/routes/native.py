"""`POST /v1/generate`, and the address at which a resumable stream goes on."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

import aiohttp
from fastapi import Request, Response

from gateway.engines.remote import make_session, resolve
from gateway.errors import ApiError, BadRequestError, UnavailableError
from gateway.http.exchange import Exchange
from gateway.http.replies import answer
from gateway.http.route import make_router, streams
from gateway.http.sinks.kept_stream import KeptStream
from gateway.http.sinks.resumable import replica_tag
from gateway.http.wire import STREAM_HEADERS, NativeFormat
from schemas.native import GenerateReply, GenerateRequest

router = make_router("native")

_FORWARDED = "x-tokenwire-forwarded"
_STREAM_ID = re.compile(r"[A-Za-z0-9_-]{40}")


@router.post(
    "/v1/generate",
    response_model=GenerateReply,
    responses=streams("Events with the shape of a choice, then `event: done` or `event: error`."),
)
async def generate(request: Request, body: GenerateRequest) -> None:
    """Generate from text or token ids, and stream back ids, text or both."""
    exchange = Exchange.of(request)
    served = exchange.gateway.served
    if body.resumable and not body.stream:
        raise BadRequestError("resumable needs a stream.", "resumable")
    scored = "logprobs" in body.fields or body.top_logprobs
    job = served.planner.plan(
        body,
        [await served.planner.encode(body.prompt, body.add_special_tokens)],
        given_as_ids=not isinstance(body.prompt, str),
        wants_text="text" in body.fields,
        logprobs=body.top_logprobs if scored else None,
        resume_from=body.resume_from,
    )
    sharing = body.n if body.stream and not body.resumable else 1
    wire = NativeFormat(served.tokenizer, body.fields, body.top_logprobs, sharing)
    if body.resumable:
        await exchange.gateway.resumable.answer(exchange, job, wire)
    else:
        await answer(exchange, job, wire, stream=body.stream)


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
    if not (stream := await _held_here(exchange, stream_id)):
        return None
    if stream.has_ended and int(last) == stream.events.count:
        return Response(status_code=204)
    await stream.read(exchange, int(last), {})
    return None


@router.delete("/v1/streams/{stream_id}", status_code=204, response_model=None)
async def cancel_stream(request: Request, stream_id: str) -> Response | None:
    """Stop a resumable stream, and forget it."""
    if not (stream := await _held_here(Exchange.of(request), stream_id)):
        return None
    stream.discard(ApiError(410, "cancelled", "The stream was cancelled."))
    return Response(status_code=204)


async def _held_here(exchange: Exchange, stream_id: str) -> KeptStream | None:
    """The stream, or None if another replica holds it and has answered through this one."""
    gateway = exchange.gateway
    if stream := gateway.resumable.streams.get(stream_id):
        return stream
    peers, tag = gateway.settings.peers, stream_id[:8]
    is_foreign = tag != gateway.resumable.tag and _STREAM_ID.fullmatch(stream_id)
    if peers and is_foreign and not exchange.header(_FORWARDED.encode()):
        try:
            for url in await resolve(peers, every_family=True):
                if replica_tag(urlsplit(url).hostname or "") == tag:
                    await _relay(exchange, f"{url}/v1/streams/{stream_id}")
                    return None
        except (aiohttp.ClientError, OSError):
            raise UnavailableError(
                "replica_down", "The stream's replica cannot be reached."
            ) from None
    raise ApiError(404, "stream_not_found", "There is no such stream, or it has expired.")


async def _relay(exchange: Exchange, url: str) -> None:
    headers = {_FORWARDED: "1", "x-request-id": exchange.id}
    if last := exchange.header(b"last-event-id"):
        headers["last-event-id"] = last
    method = exchange.scope["method"]
    async with make_session() as session, session.request(method, url, headers=headers) as theirs:
        if theirs.status == 204:
            await exchange.start(204, {})
        elif theirs.status != 200:
            await exchange.reply(await theirs.read(), theirs.status)
            return
        else:
            exchange.connection.transport.is_trusted = True
            await exchange.start(200, STREAM_HEADERS)
            async for data in theirs.content.iter_any():
                if exchange.connection.writer.is_closed:
                    break
                await exchange.add(data)
        await exchange.end()
