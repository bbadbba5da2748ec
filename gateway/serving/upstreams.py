"""Keeps the pool in step with `--upstream`: finds servers, checks each, ejects and readmits."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from detok import Tokenizer
from detok.encoders import PROBES
from gateway.engines.link import LinkEngine
from gateway.engines.model_info import LoadOptions, ModelInfo, load_tokenizer
from gateway.engines.remote import (
    RemoteEngine,
    Server,
    UnfitError,
    UpstreamCard,
    make_session,
    resolve,
)
from gateway.engines.shortage import is_own_shortage
from gateway.engines.timing import fair_timeout
from gateway.engines.vllm_http import VllmHttpEngine
from gateway.errors import StartupError
from gateway.serving.health import CHECK_INTERVAL, HealthChecks

log = logging.getLogger(__name__)

_RETRY_INTERVAL = 0.25
_DNS_INTERVAL = 2.0
_NOT_ANSWERING = (aiohttp.ClientError, OSError, TimeoutError)


@dataclass(frozen=True, slots=True)
class UpstreamOptions:
    """Where the servers are, and what the operator has said of their model."""

    urls: Sequence[str]
    api_key: str | None = None
    model: str | None = None
    tokenizer: str | None = None
    load_options: LoadOptions = field(default_factory=dict)
    admin_key: str | None = None


class Upstreams:
    """Follows each upstream server for as long as the gateway runs."""

    def __init__(self, options: UpstreamOptions, health: HealthChecks) -> None:
        self._options = options
        self._health = health
        self._session = make_session(options.api_key)
        self._addresses: dict[str, set[str]] = {url: set() for url in options.urls}
        self._base: UpstreamCard
        self._tokenizer: Tokenizer
        self._info: ModelInfo

    async def close(self) -> None:
        await self._session.close()

    async def discover(self) -> tuple[ModelInfo, Tokenizer]:
        """Wait for a server that fits, and learn the model from it. Give up if none ever can."""
        tokenizers: dict[str, Tokenizer] = {}
        if source := self._options.tokenizer:
            tokenizers[source] = await self._load_tokenizer(source)
        announced = False
        while True:
            urls = await self._resolve()
            unfit = []
            for url in urls:
                try:
                    await self._learn_from(Server(self._session, url), tokenizers)
                    return self._info, self._tokenizer
                except UnfitError as error:
                    unfit.append(f"Cannot use {url}: {error}")
                except _NOT_ANSWERING:
                    pass
            if unfit and len(unfit) == len(urls):
                raise StartupError("\n".join(unfit))
            if not announced:
                log.info("Waiting for an engine at %s", ", ".join(self._options.urls))
                announced = True
            await asyncio.sleep(_RETRY_INTERVAL)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            following: dict[str, asyncio.Task[None]] = {}
            while True:
                key = self._options.admin_key
                servers = {url: Server(self._session, url, key) for url in await self._resolve()}
                self._health.pool.expected = [server.name for server in servers.values()]
                for url in servers.keys() - following.keys():
                    following[url] = tasks.create_task(self._follow(servers[url], tasks))
                for url in following.keys() - servers.keys():
                    following.pop(url).cancel()
                await asyncio.sleep(_DNS_INTERVAL)

    async def _resolve(self) -> list[str]:
        for upstream in self._addresses:
            try:
                self._addresses[upstream] = await resolve(upstream)
            except OSError as error:
                # A headless Service with no ready pod has no name. Any other error is the
                # resolver's, and no reason to drop engines that work.
                if error.errno == socket.EAI_NONAME and not is_own_shortage(error):
                    self._addresses[upstream] = set()
        return list(dict.fromkeys(url for urls in self._addresses.values() for url in sorted(urls)))

    async def _learn_from(self, server: Server, tokenizers: dict[str, Tokenizer]) -> None:
        options = self._options
        async with fair_timeout(self._health.health_timeout):
            bases = [card for card in await _cards_when_ready(server) if not card.parent]
        if not bases or bases[0].max_model_len is None:
            raise UnfitError(
                "its /v1/models gives no max_model_len, so it is not vLLM or tokenwire."
            )
        names = [card.id for card in bases]
        root = bases[0].root or names[0]
        model = options.model or root
        if model in names or model == root:
            model = _place_of_files(root, names[0] if model == root else model)
        elif not Path(model).is_dir():
            raise UnfitError(f"it serves {names[0]!r}, not {model!r}.")

        source = options.tokenizer or model
        if source not in tokenizers:
            tokenizers[source] = await self._load_tokenizer(source)
        self._base, self._tokenizer = bases[0], tokenizers[source]
        self._info = ModelInfo(names=names, root=root, context_length=bases[0].max_model_len)
        engine = await self._admit(server)
        await engine.close()
        if isinstance(engine, LinkEngine):
            self._info = engine.info
        else:
            await asyncio.to_thread(self._info.read_files, [source, model], options.load_options)

    async def _load_tokenizer(self, source: str) -> Tokenizer:
        return await asyncio.to_thread(load_tokenizer, source, self._options.load_options)

    async def _admit(self, server: Server) -> RemoteEngine:
        """Check a server's model and tokenizer against ours. Give its engine, opened."""
        async with fair_timeout(2 * self._health.health_timeout):
            cards = await _cards_when_ready(server)
            base = next((card for card in cards if card.id == self._base.id), None)
            if base is None:
                theirs = [card.id for card in cards[:1]]
                raise UnfitError(f"it serves {theirs}, and the pool {self._base.id!r}.")
            if not await self._compare_tokenizers(server) and base.root != self._base.root:
                raise UnfitError(
                    f"it serves {base.root!r}, and the pool {self._info.root!r}, and it has no "
                    "tokenizer by which to tell that they are one model."
                )
            engine = (LinkEngine if base.owned_by == "tokenwire" else VllmHttpEngine)(server)
            engine.set_cards(cards)
            try:
                await engine.open(self._health.health_timeout)
            except BaseException:
                await engine.close()
                raise
        engine.context_length, engine.root = base.max_model_len, base.root or base.id
        return engine

    def _take_shortest_context(self) -> None:
        """Any member must be able to take over any stream."""
        members = self._health.keeper.members
        lengths = filter(None, (member.engine.context_length for member in members))
        self._info.context_length = min(lengths, default=self._info.context_length)

    async def _compare_tokenizers(self, server: Server) -> bool:
        """Raises if they differ. False if the server has none."""
        added = "".join(list(self._tokenizer.added_tokens)[-64:])
        for text in filter(None, (*PROBES[0:5:2], added)):
            reply = await server.post("/tokenize", {"prompt": text, "add_special_tokens": False})
            if reply is None:
                log.warning("%s has no tokenizer to compare ours with.", server.url)
                return False
            ours = self._tokenizer.encode(text, add_special_tokens=False)
            if reply.get("tokens") != ours:
                raise UnfitError(
                    f"its tokenizer does not match ours: {text[:40]!r} gives {reply.get('tokens')} "
                    f"there and {ours} here. Name the right one with --tokenizer or --revision."
                )
        return True

    async def _follow(self, server: Server, tasks: asyncio.TaskGroup) -> None:
        complaint = ""
        while True:
            try:
                engine = await self._admit(server)
            except _NOT_ANSWERING:
                pass
            except Exception as error:
                if complaint != (complaint := f"Cannot use {server.url}: {error}"):
                    log.error(complaint)
                await asyncio.sleep(2 * CHECK_INTERVAL)
            else:
                try:
                    await self._health.serve(engine, self._take_shortest_context)
                except asyncio.CancelledError:  # Its address has left the DNS, or we are exiting.
                    await self._health.close_when_idle(engine)
                    raise
                tasks.create_task(self._health.close_when_idle(engine))
            await asyncio.sleep(_RETRY_INTERVAL)


def _place_of_files(root: str, served_name: str) -> str:
    """A served name need not have files. It may, if the root is a checkpoint on another machine."""
    is_elsewhere = Path(root).is_absolute() and not os.access(root, os.R_OK)
    return served_name if is_elsewhere and "/" in served_name else root


async def _cards_when_ready(server: Server) -> list[UpstreamCard]:
    if await server.status("/health") >= 500:
        raise aiohttp.ClientError("The server is not ready.")
    return await server.cards()
