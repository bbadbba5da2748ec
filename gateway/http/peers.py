"""Passes a request for a kept stream on to the replica that holds it."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

import aiohttp

from gateway.engines.remote import make_session, resolve
from gateway.errors import UnavailableError
from gateway.http.exchange import Exchange
from gateway.http.sinks.resumable import replica_tag
from gateway.http.sinks.stream_headers import STREAM_HEADERS

_FORWARDED = "x-tokenwire-forwarded"
_KEY_HEADERS = ("authorization", "x-api-key")
_STREAM_ID = re.compile(r"[A-Za-z0-9_-]{40}")


async def ask_holder(exchange: Exchange, peers: str, stream_id: str, target: str) -> bool:
    """Whether the stream is another replica's, which has then answered through this one.

    `target` is the path and query to ask it for.
    """
    if exchange.header(_FORWARDED.encode()) or not _STREAM_ID.fullmatch(stream_id):
        return False
    try:
        for url in await resolve(peers, every_family=True):
            if stream_id.startswith(replica_tag(urlsplit(url).hostname or "")):
                await _relay(exchange, url + target)
                return True
    except (aiohttp.ClientError, OSError):
        raise UnavailableError("replica_down", "The stream's replica cannot be reached.") from None
    return False


async def _relay(exchange: Exchange, url: str) -> None:
    headers = {_FORWARDED: "1", "x-request-id": exchange.id}
    for name in ("last-event-id", *(_KEY_HEADERS if exchange.owner else ())):
        if value := exchange.header(name.encode()):
            headers[name] = value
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
