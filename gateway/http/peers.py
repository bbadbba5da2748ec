"""Passes a request for a kept stream on to the replica that holds it."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp

from gateway.engines.remote import make_session, resolve
from gateway.errors import UnavailableError
from gateway.http.exchange import Exchange
from gateway.http.sinks.resumable import replica_tag
from gateway.http.sinks.stream_headers import STREAM_HEADERS
from gateway.tracing.context import trace_headers

_FORWARDED = "x-tokenwire-forwarded"
_KEY_HEADERS = ("authorization", "x-api-key")
_STREAM_ID = re.compile(r"[A-Za-z0-9_-]{40}")
_ANSWER_SECONDS = 5
_MOST_QUIET_SECONDS = 60
"""Beyond the time between keep-alives. An ending may wait for the store."""


async def ask_holder(exchange: Exchange, peers: str, stream_id: str, target: str) -> bool:
    """Whether the stream is another replica's, which has then answered through this one.

    `target` is the path and query to ask it for.
    """
    if exchange.header(_FORWARDED.encode()):
        return False
    try:
        if holder := await _holder(peers, stream_id):
            await _relay(exchange, holder + target)
    except (aiohttp.ClientError, OSError):
        raise UnavailableError("replica_down", "The stream's replica cannot be reached.") from None
    return bool(holder)


async def delete_at_holder(peers: str, stream_id: str) -> None:
    """Have another replica drop a stream, if it can be reached."""
    with suppress(aiohttp.ClientError, OSError):
        async with asyncio.timeout(_ANSWER_SECONDS), make_session() as session:
            if holder := await _holder(peers, stream_id):
                url = f"{holder}/v1/streams/{stream_id}"
                await session.delete(url, headers={_FORWARDED: "1"}, allow_redirects=False)


async def _holder(peers: str, stream_id: str) -> str | None:
    if _STREAM_ID.fullmatch(stream_id):
        for url in await resolve(peers, every_family=True):
            if stream_id.startswith(replica_tag(urlsplit(url).hostname or "")):
                return url
    return None


async def _relay(exchange: Exchange, url: str) -> None:
    headers = {_FORWARDED: "1", "x-request-id": exchange.id} | trace_headers(
        *exchange.trace_context
    )
    for name in ("last-event-id", *(_KEY_HEADERS if exchange.owner else ())):
        if value := exchange.header(name.encode()):
            headers[name] = value
    quiet_seconds = exchange.limits.keep_alive + _MOST_QUIET_SECONDS
    async with (
        make_session() as session,
        session.request(
            exchange.scope["method"],
            url,
            headers=headers,
            allow_redirects=False,  # The caller's key goes to a peer, and nowhere else.
            timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_SECONDS, sock_read=quiet_seconds),
        ) as theirs,
    ):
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
