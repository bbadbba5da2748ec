"""One model of the upstreams: loads its tokenizer, and admits the servers that fit it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from detok import Tokenizer
from detok.encoders import PROBES
from gateway.engines.link import LinkEngine
from gateway.engines.model_info import ModelInfo
from gateway.engines.remote import RemoteEngine, Server, UnfitError
from gateway.engines.timing import fair_timeout
from gateway.engines.vllm_http import VllmHttpEngine
from gateway.errors import StartupError
from gateway.scheduling.pool import Pool
from gateway.serving.health import HealthChecks
from gateway.serving.model_options import ModelOptions
from gateway.serving.models import Models
from gateway.serving.offers import NOT_ANSWERING, Offer, cards_when_ready
from gateway.serving.served_model import ServedModel
from gateway.serving.tokenizers import Tokenizers, in_own_thread

log = logging.getLogger(__name__)

_IDLE_POLL_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 60


class Hosting(Protocol):
    """The process's side: it makes a model's parts, and lets go of them."""

    models: Models

    def new_pool(self) -> Pool: ...

    def health_checks(self, pool: Pool) -> HealthChecks: ...

    def prepare_model(
        self, tokenizer: Tokenizer, options: ModelOptions
    ) -> Callable[[Pool, ModelInfo], ServedModel]: ...

    def forget_model(self, model: ServedModel) -> None: ...


class OtherTokenizerError(UnfitError):
    """The server encodes a text to other ids than the model's tokenizer does."""


class UpstreamModel:
    """It exists from when a server first offers it, and is served once its tokenizer has loaded."""

    def __init__(
        self,
        offer: Offer,
        options: ModelOptions,
        hosting: Hosting,
        tokenizers: Tokenizers,
        timeout: float,
    ) -> None:
        """`timeout` is that of a health check."""
        self.names = offer.names
        """As its engines give them."""
        self.root = offer.root
        self.options = options
        self.served: ServedModel | None = None
        self.failures = 0
        """Of attempts to load it."""
        self.urls: set[str] = set()
        """The servers that offered it when they last answered."""
        self.admitted: set[str] = set()
        """Those of them that have had its tokenizer."""
        self._hosting = hosting
        self._tokenizers = tokenizers
        self._timeout = timeout
        self._by_source: dict[str, Tokenizer] = {}
        self._broken: dict[str, tuple[str, float]] = {}
        """For each place of files that failed to load, why, and when to try it again."""
        self._is_leaving = False
        self._loading = asyncio.Lock()
        self._health: HealthChecks
        self._keeping: asyncio.Task[None] | None = None
        self._engines: dict[RemoteEngine, list[str]] = {}
        """Each open one, with the names under which it serves the model."""

    async def load(self, offer: Offer, files: str) -> None:
        """Learn the model from this server, unless another has been quicker."""
        async with self._loading:
            if self.served or self._is_leaving:
                return
            why, next_try = self._broken.get(files, ("", 0.0))
            if monotonic() < next_try:
                raise StartupError(why)
            try:
                await self._learn_from(offer, files)
            except NOT_ANSWERING:
                raise
            except Exception as error:
                self.failures += 1
                if not isinstance(error, UnfitError):  # Each try may take seconds of a core.
                    wait = min(2**self.failures, _LONGEST_WAIT_SECONDS)
                    self._broken[files] = str(error), monotonic() + wait
                raise

    async def serve(self, offer: Offer, tasks: asyncio.TaskGroup) -> None:
        """Keep a server in the pool until it fails a check, or this is cancelled."""
        if self.served is None:  # It has gone.
            return
        try:
            engine = await self._admit(offer, self.served.tokenizer)
        except OtherTokenizerError:
            self.admitted.discard(offer.server.url)
            raise
        if self._is_leaving:
            await engine.close()
            return
        self.admitted.add(offer.server.url)
        self._engines[engine] = offer.names
        try:
            await self._health.serve(engine, self._follow_members)
        except BaseException:  # As when it has left, or we are exiting.
            await self._close_when_idle(engine)
            raise
        tasks.create_task(self._close_when_idle(engine))

    def leave(self) -> asyncio.Task[None] | None:
        """Take it out of service, or keep it from entering. The task ends when its streams have."""
        self._is_leaving = True
        if self.served is None:
            return None
        self._hosting.forget_model(self.served)
        return asyncio.create_task(self._close_after_streams(self.served))

    async def _close_after_streams(self, model: ServedModel) -> None:
        while self._engines:
            await asyncio.sleep(_IDLE_POLL_SECONDS)
        self._hosting.models.end(model)
        self.served = None
        await self.close()

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])

    async def _close_when_idle(self, engine: RemoteEngine) -> None:
        try:
            await self._health.close_when_idle(engine)
        finally:
            del self._engines[engine]

    async def _learn_from(self, offer: Offer, files: str) -> None:
        options, hosting = self.options, self._hosting
        source = options.tokenizer or files
        if source not in self._by_source:
            self._by_source[source] = await self._tokenizers.load(source, options.load_options)
        tokenizer = self._by_source[source]
        self.names, self.root = offer.names, offer.root
        engine = await self._admit(offer, tokenizer)
        await engine.close()
        if isinstance(engine, LinkEngine):
            info = engine.info
        else:
            info = ModelInfo(
                names=offer.names, root=offer.root, context_length=offer.context_length
            )
            await in_own_thread(lambda: info.read_files([source, files], options.load_options))
        add_model = await in_own_thread(lambda: hosting.prepare_model(tokenizer, options))
        if self._is_leaving:
            return
        self._health = hosting.health_checks(hosting.new_pool())
        self.served = add_model(self._health.pool, info)
        self._keeping = asyncio.create_task(self._health.keeper.run())
        self._by_source.clear()
        self.admitted.add(offer.server.url)

    async def _admit(self, offer: Offer, tokenizer: Tokenizer) -> RemoteEngine:
        """Check a server's model and tokenizer against ours. Give its engine, opened."""
        server = offer.server
        async with fair_timeout(2 * self._timeout):
            cards = await cards_when_ready(server)
            bases = [card for card in cards if not card.parent]
            if [card.id for card in bases] != offer.names:
                raise ConnectionError("Another server has taken its address.")
            root = bases[0].root or bases[0].id
            if not await _compare_tokenizers(server, tokenizer) and root != self.root:
                raise UnfitError(
                    f"it serves {root!r}, and the pool {self.root!r}, and it has no "
                    "tokenizer by which to tell that they are one model."
                )
            engine = (LinkEngine if offer.is_tokenwire else VllmHttpEngine)(server)
            engine.set_cards(cards)
            try:
                await engine.open(self._timeout)
            except BaseException:
                await engine.close()
                raise
        engine.context_length, engine.root = bases[0].max_model_len, root
        return engine

    def _follow_members(self) -> None:
        """Any member must be able to take over any stream, and so the shortest context counts.

        An alias comes once all members have it, and goes once none has.
        """
        assert self.served is not None
        info = self.served.info
        members = [member.engine for member in self._health.keeper.members]
        lengths = filter(None, (engine.context_length for engine in members))
        info.context_length = min(lengths, default=info.context_length)
        if offered := [names for engine, names in self._engines.items() if engine in members]:
            kept = [name for name in self.names[1:] if any(name in names for names in offered)]
            new = [name for name in offered[0] if all(name in names for names in offered)]
            self.names = list(dict.fromkeys([self.names[0], *kept, *new]))
            info.names = self.options.names_for(self.names)


async def _compare_tokenizers(server: Server, tokenizer: Tokenizer) -> bool:
    """Raises if they differ. False if the server has none."""
    added = "".join(list(tokenizer.added_tokens)[-64:])
    for text in filter(None, (*PROBES[0:5:2], added)):
        body = {"prompt": text, "add_special_tokens": False} | server.naming_model
        reply = await server.post("/tokenize", body)
        if reply is None:
            log.warning("%s has no tokenizer to compare ours with.", server.url)
            return False
        ours = tokenizer.encode(text, add_special_tokens=False)
        if reply.get("tokens") != ours:
            raise OtherTokenizerError(
                f"its tokenizer does not match ours: {text[:40]!r} gives {reply.get('tokens')} "
                f"there and {ours} here. Name the right one with --tokenizer or --revision."
            )
    return True
