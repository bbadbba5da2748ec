"""What every engine in another process has in common: an address, a model list, a health route."""

from __future__ import annotations

import asyncio
import socket
from abc import abstractmethod
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from gateway.engines.base import Engine

_MODELS_EVERY = 5  # health checks; adapters come and go while a server runs.


class UnfitError(Exception):
    """The server answers, but cannot serve in this pool. The message says why."""


class Card(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    owned_by: str | None = None


def make_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes a connection that is idle for 5 s, so ours expire before that.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(sock_connect=5),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept-encoding", "user-agent"),
    )


async def resolve(url: str, *, every_family: bool = False) -> set[str]:
    """The servers that an upstream URL stands for: for `dns+http://`, one for each address."""
    if not url.startswith("dns+"):
        return {url}
    parts = urlsplit(url)
    port = parts.port or 80
    records = await asyncio.get_running_loop().getaddrinfo(
        parts.hostname, port, type=socket.SOCK_STREAM
    )
    addresses = {str(record[4][0]) for record in records}
    hosts = {address for address in addresses if ":" not in address}
    if every_family or not hosts:  # A dual-stack engine has two addresses, and must count once.
        hosts |= {f"[{address}]" for address in addresses - hosts}
    return {f"http://{host}:{port}{parts.path}" for host in hosts}


class Server:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.session = session
        self.url = url
        self.name = url.partition("://")[2]

    async def request(self, method: str, path: str, **options: Any) -> aiohttp.ClientResponse:
        return await self.session.request(method, self.url + path, allow_redirects=False, **options)

    async def status(self, path: str) -> int:
        async with await self.request("GET", path) as response:
            await response.read()
            return response.status

    async def get(self, path: str) -> Any:
        return await self._json("GET", path)

    async def post(self, path: str, body: Any) -> Any:
        return await self._json("POST", path, json=body)

    async def cards(self) -> list[Card]:
        listing = await self.get("/v1/models")
        try:
            return msgspec.convert(listing["data"], list[Card])
        except (msgspec.ValidationError, KeyError, TypeError):
            raise UnfitError("its /v1/models is not vLLM's or tokenwire's.") from None

    async def _json(self, method: str, path: str, **options: Any) -> Any:
        """The reply, or None if the server will not answer this."""
        async with await self.request(method, path, **options) as response:
            if response.status == 401:
                raise UnfitError("it refuses our key. Give its key with --upstream-api-key.")
            if response.status in (429, 502, 503, 504):
                response.raise_for_status()
            if response.status != 200:
                return None
            try:
                return msgspec.json.decode(await response.read(), type=dict)
            except msgspec.DecodeError:
                raise UnfitError(f"its {path} does not give a JSON object.") from None


class RemoteEngine(Engine):
    def __init__(self, server: Server) -> None:
        super().__init__(server.name)
        self._server = server
        self._checks = 0
        self._bases: list[Card] = []

    @abstractmethod
    async def open(self, health_timeout: float) -> None:
        """Make ready to serve, or raise `UnfitError`."""

    def set_cards(self, cards: list[Card]) -> None:
        self._bases = [card for card in cards if not card.parent]
        self.adapters = [card.id for card in cards if card.parent]

    async def is_healthy(self) -> bool:
        if self.exited.done() or await self._server.status("/health") != 200:
            return False
        self._checks += 1
        if self._checks % _MODELS_EVERY == 0:
            before = self._bases
            self.set_cards(await self._server.cards())
            return self._bases == before  # Or another model has taken this address.
        return True
