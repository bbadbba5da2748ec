"""What every engine in another process has in common: an address, a model list, a health route."""

from __future__ import annotations

import asyncio
import socket
from abc import abstractmethod
from contextlib import suppress
from time import monotonic
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
from aiohttp.connector import Connection

from gateway.engines.base import Engine
from gateway.engines.timing import fair_timeout

_MODELS_EVERY = 5  # health checks; adapters come and go while a server runs.
_REFRESH_SECONDS = 1.0
_REFRESH_GAP = 0.05
_CONNECT_SECONDS = 5
_MAX_REPLY_BYTES = 2 << 20


class UnfitError(Exception):
    """The server answers, but cannot serve in this pool. The message says why."""


class UpstreamCard(msgspec.Struct):
    """One entry of an upstream's `/v1/models`: a model, or with a `parent` a LoRA adapter."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    owned_by: str | None = None
    served_model: str | None = ""
    """Its model, if the server may have several. None if our key may not use that."""


class _Connector(aiohttp.TCPConnector):
    """aiohttp's own connect timeout would count the gateway's lag against the server."""

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        try:
            async with fair_timeout(_CONNECT_SECONDS):
                return await super().connect(*arguments, **options)
        except TimeoutError:
            raise aiohttp.ConnectionTimeoutError("The server accepts no connection.") from None


def make_session(api_key: str | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes a connection that is idle for 5 s, so ours expire before that.
        connector=_Connector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(),
        auto_decompress=False,  # We ask for no compression, which could hide a reply's size.
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept-encoding", "user-agent"),
    )


async def read_short(response: aiohttp.ClientResponse) -> bytes:
    """A body that has no reason to be long. One that goes on and on is an error."""
    body = bytearray()
    async for data in response.content.iter_any():
        body += data
        if len(body) > _MAX_REPLY_BYTES:
            raise UnfitError(f"its {response.url.path} gives over {_MAX_REPLY_BYTES} bytes.")
    return bytes(body)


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
    ipv6_hosts = {f"[{address}]" for address in addresses - hosts}
    # A dual-stack engine has two addresses, and must count once.
    if every_family:
        hosts |= ipv6_hosts
    elif ipv6_hosts and not any(_has_route(host, port) for host in hosts):
        hosts = ipv6_hosts
    return {f"http://{host}:{port}{parts.path}" for host in hosts}


def _has_route(ipv4_address: str, port: int) -> bool:
    """False on a machine with only IPv6. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((ipv4_address, port)) == 0


class Server:
    """An upstream's address, and the short requests that check it."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        admin_key: str | None = None,
        model: str = "",
    ) -> None:
        self.session = session
        self.admin_key = admin_key
        """For its control routes. With none they get the session's key."""
        self.url = url
        self.name = url.partition("://")[2]
        self.model = model
        """The one that we use it for, if it may have several."""
        self.naming_model = {"model": model} if model else {}
        """To add to a query or a body."""

    def for_model(self, model: str) -> Server:
        return Server(self.session, self.url, self.admin_key, model)

    async def request(self, method: str, path: str, **options: Any) -> aiohttp.ClientResponse:
        return await self.session.request(method, self.url + path, allow_redirects=False, **options)

    async def status(self, path: str) -> int:
        async with await self.request("GET", path) as response:
            await read_short(response)
            return response.status

    async def get(self, path: str) -> Any:
        return await self._json("GET", path)

    async def post(self, path: str, body: Any) -> Any:
        return await self._json("POST", path, json=body)

    async def cards(self) -> list[UpstreamCard]:
        listing = await self.get("/v1/models")
        try:
            cards = msgspec.convert(listing["data"], list[UpstreamCard])
        except (msgspec.ValidationError, KeyError, TypeError):
            raise UnfitError("its /v1/models is not vLLM's or tokenwire's.") from None
        usable = [card for card in cards if card.served_model is not None]
        return [card for card in usable if self.model in ("", card.served_model)]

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
                return msgspec.json.decode(await read_short(response), type=dict)
            except (ValueError, RecursionError):
                raise UnfitError(f"its {path} does not give a JSON object.") from None


class RemoteEngine(Engine):
    """The base of the engines that run behind another HTTP server."""

    def __init__(self, server: Server) -> None:
        super().__init__(server.name)
        self.url = server.url
        self._server = server
        self._checks = 0
        self._refreshing = asyncio.Lock()
        self._refreshed = 0.0
        self._bases: list[UpstreamCard] = []
        self._adapter_changes = 0
        self.known_adapters: set[tuple[str, str | None]] = set()
        """The name and path of each adapter that it has had."""

    @abstractmethod
    async def open(self, health_timeout: float) -> None:
        """Make ready to serve, or raise `UnfitError`."""

    def set_cards(self, cards: list[UpstreamCard]) -> None:
        self._bases = [card for card in cards if not card.parent]
        self.adapters = [card.id for card in cards if card.parent]
        self.known_adapters.update((card.id, card.root) for card in cards if card.parent)

    def note_adapter(self, name: str, path: str | None) -> None:
        """It has just loaded this adapter, or with no path unloaded it."""
        self._adapter_changes += 1
        self.adapters = [other for other in self.adapters if other != name]
        if path is not None:
            self.adapters.append(name)
            self.known_adapters.add((name, path))

    async def refresh_adapters(self) -> None:
        """Any client can cause this, so calls that come together share one question."""
        asked = monotonic()
        with suppress(aiohttp.ClientError, OSError, UnfitError):  # Health checks judge those.
            async with asyncio.timeout(_REFRESH_SECONDS), self._refreshing:
                if self._refreshed < asked:
                    await asyncio.sleep(self._refreshed + _REFRESH_GAP - monotonic())
                    self._refreshed = monotonic()
                    await self._has_same_model()

    async def is_healthy(self) -> bool:
        if self.exited.done() or await self._server.status("/health") != 200:
            return False
        self._checks += 1
        return bool(self._checks % _MODELS_EVERY) or await self._has_same_model()

    async def _has_same_model(self) -> bool:
        """Another may have taken this address. If not, note its adapters."""
        changes, cards = self._adapter_changes, await self._server.cards()
        is_same = [card for card in cards if not card.parent] == self._bases
        if is_same and changes == self._adapter_changes:  # Or we know better than this list.
            self.set_cards(cards)
        return is_same
