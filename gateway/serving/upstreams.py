"""Keeps the pools in step with `--upstream`: finds servers, checks each, ejects and readmits."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway.engines.remote import Server, UnfitError, make_session, resolve
from gateway.engines.shortage import is_own_shortage
from gateway.engines.timing import fair_timeout
from gateway.errors import StartupError
from gateway.serving.health import CHECK_INTERVAL
from gateway.serving.offers import NOT_ANSWERING, Offer, read_offers
from gateway.serving.roster import Roster, WantedModels
from gateway.serving.upstream_model import Hosting, OtherTokenizerError, UpstreamModel

log = logging.getLogger(__name__)

_RETRY_INTERVAL = 0.25
_DNS_INTERVAL = 2.0
_LOOK_INTERVAL = 2.0
"""Between two looks at the models of a tokenwire, which may gain one while it serves another."""


@dataclass(frozen=True, slots=True, kw_only=True)
class UpstreamOptions:
    """Where the servers are, and what the operator has said of their models."""

    urls: Sequence[str]
    health_timeout: float
    api_key: str | None = None
    admin_key: str | None = None
    wanted: WantedModels = field(default_factory=WantedModels)


class Upstreams:
    """Follows each upstream server for as long as the gateway runs."""

    def __init__(self, options: UpstreamOptions, hosting: Hosting) -> None:
        self._options = options
        self._models = hosting.models
        self._roster = Roster(options.wanted, hosting, options.health_timeout)
        self._session = make_session(options.api_key)
        self._addresses: dict[str, set[str]] = {url: set() for url in options.urls}
        self._complaints: dict[str, dict[str, str | None]] = {}
        """For each server that has answered, what is wrong with each of its models, by name."""
        self._following: dict[str, asyncio.Task[None]] = {}
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        """Until this is cancelled. Raises if, at the start, no server can ever fit."""
        options = self._options.wanted.options
        try:
            # A wrong one fails at once, and a right one loads while the engines do.
            if options.tokenizer:
                _held = await self._roster.tokenizers.load(options.tokenizer, options.load_options)
            self._roster.tokenizers.import_libraries()
            log.info("Waiting for an engine at %s", ", ".join(self._options.urls))
            async with self._tasks:
                for upstream in self._addresses:
                    self._tasks.create_task(self._follow_name(upstream))
        except* StartupError as errors:
            raise errors.exceptions[0] from None
        finally:
            await self._roster.close()
            await self._session.close()

    async def _follow_name(self, upstream: str) -> None:
        """Each name has a task of its own, so that a slow answer for one delays no other."""
        while True:
            try:
                self._addresses[upstream] = await resolve(upstream)
            except OSError as error:
                # A headless Service with no ready pod has no name. Any other error is the
                # resolver's, and no reason to drop engines that work.
                if error.errno == socket.EAI_NONAME and not is_own_shortage(error):
                    self._addresses[upstream] = set()
            self._follow_addresses()
            await asyncio.sleep(_DNS_INTERVAL if self._models.has_served else _RETRY_INTERVAL)

    def _follow_addresses(self) -> None:
        urls = set[str]().union(*self._addresses.values())
        for url in sorted(urls - self._following.keys()):
            server = Server(self._session, url, self._options.admin_key)
            self._following[url] = self._tasks.create_task(self._follow(server))
        for url in self._following.keys() - urls:
            self._following.pop(url).cancel()
            self._complaints.pop(url, None)
            self._roster.release(url, for_good=False)
        self._publish()

    def _publish(self) -> None:
        """A server that has named no model is expected by the others of its DNS name."""
        models = self._roster.models
        claimed = {url for model in models for url in model.urls}
        for model in models:
            if model.served:
                near = [u for u in self._addresses.values() if len(models) == 1 or u & model.urls]
                urls = model.urls | (set[str]().union(*near) - claimed)
                model.served.pool.expected = sorted(url.partition("://")[2] for url in urls)
        self._roster.publish()

    async def _follow(self, server: Server) -> None:
        """Keep one task for each model that the server offers."""
        serving: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                offers = await self._look_at(server, serving)
                if offers:
                    may_gain = offers[0].server.model
                    await asyncio.wait(
                        serving.values(),
                        timeout=_LOOK_INTERVAL if may_gain else None,
                        return_when=asyncio.FIRST_COMPLETED,
                    )
                await asyncio.sleep(_RETRY_INTERVAL)
        finally:
            for task in serving.values():
                task.cancel()

    async def _look_at(self, server: Server, serving: dict[str, asyncio.Task[None]]) -> list[Offer]:
        url, roster = server.url, self._roster
        try:
            async with fair_timeout(self._options.health_timeout):
                offers = await read_offers(server)
        except NOT_ANSWERING:
            return []
        except Exception as error:
            self._complaints[url] = {"": self._complaints.get(url, {}).get("")}
            self._complain(url, "", error)
            await asyncio.sleep(2 * CHECK_INTERVAL)
            return []
        before = self._complaints.get(url, {})
        self._complaints[url] = {offer.names[0]: before.get(offer.names[0]) for offer in offers}
        for name in serving.keys() - self._complaints[url].keys():
            serving.pop(name).cancel()
        for offer in offers:
            if (name := offer.names[0]) not in serving or serving[name].done():
                serving[name] = self._tasks.create_task(self._serve(offer))
        await asyncio.sleep(0)  # Each new task claims its model, so that none is dropped between.
        kept = [m for m in roster.models if any(offer.is_same_model(m.names) for offer in offers)]
        roster.release(url, kept, for_good=not self._complaints[url].keys() <= before.keys())
        self._publish()
        return offers

    async def _serve(self, offer: Offer) -> None:
        """Until the server fails a check, or turns out not to fit."""
        url, name = offer.server.url, offer.names[0]
        try:
            await self._join(offer)
        except NOT_ANSWERING:
            pass
        except Exception as error:
            self._publish()
            self._complain(url, name, error)
            await asyncio.sleep(2 * CHECK_INTERVAL)

    async def _join(self, offer: Offer, other_than: Sequence[UpstreamModel] = ()) -> None:
        url, wanted, roster = offer.server.url, self._options.wanted, self._roster
        if (files := offer.place_of_files(wanted.name)) is None:
            raise UnfitError(f"it serves {offer.names[0]!r}, not {wanted.name!r}.")
        if wanted.name and not (offer.is_named(wanted.name) or self._models.has_served):
            await asyncio.sleep(_RETRY_INTERVAL)  # A server that has that very folder comes first.
        model = roster.model_for(offer, other_than)
        model.urls.add(url)
        self._publish()
        try:
            await model.load(offer, files)
            self._publish()
            if offer.is_same_model(model.names):  # Or the next look says what is wrong.
                await model.serve(offer, self._tasks)
        except OtherTokenizerError:
            if wanted.is_one or not model.served or offer.root == model.root:
                raise
            if model.names[0] != offer.names[0]:  # They share only an alias.
                model.urls.discard(url)
                await self._join(offer, [*other_than, model])
            elif model.admitted:
                raise
            elif model in roster.models:  # A rolling update has changed what the name means.
                roster.remove(model, for_good=False)

    def _complain(self, url: str, name: str, error: Exception) -> None:
        """Raises if nothing has been served, and waiting would not help."""
        complaint, complaints = f"Cannot use {url}: {error}", self._complaints.get(url, {})
        is_new, complaints[name] = complaints.get(name) != complaint, complaint
        if not self._models.has_served:
            if self._options.wanted.is_one and isinstance(error, StartupError):
                raise StartupError(complaint)
            urls = [url for urls in self._addresses.values() for url in sorted(urls) or [""]]
            found = [
                each for url in urls for each in self._complaints.get(url, {"": None}).values()
            ]
            if all(found):
                raise StartupError("\n".join(filter(None, found)))
        if is_new:
            log.error(complaint)
