"""Makes the parts of a gateway, and gives each the few settings and other parts that it needs."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI

from gateway.budget import Budget
from gateway.conversations.conversations import Conversations
from gateway.conversations.stores import StoreLimits
from gateway.generation.admission import Admission
from gateway.generation.counters import Counters
from gateway.http.access import Access, AccessRules
from gateway.http.accounting import Accounting
from gateway.http.app import make_app
from gateway.http.background import BackgroundResponses
from gateway.http.clients import Clients, most_connections
from gateway.http.guard import Guard
from gateway.http.limits import HttpLimits
from gateway.http.routes import (
    controls,
    conversations,
    generating,
    link,
    model,
    operations,
    pages,
    samples,
    stored_responses,
    streams,
)
from gateway.http.sinks.resumable import ResumableStreams
from gateway.keys.keyring import Keyring
from gateway.server.hosting import ModelHost
from gateway.serving.metrics import Metrics
from gateway.serving.rates.limits import RateLimits
from gateway.serving.request_log import RequestLog
from gateway.settings import Settings, is_loopback

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracer


class Gateway:
    """Holds one of each part, for the life of the process. No part knows of this class."""

    def __init__(self, settings: Settings, tracer: Tracer | None = None) -> None:
        self._settings = settings
        self.keyring = Keyring(settings.api_key, settings.api_key_file, settings.teams)
        self._tracer = tracer
        self.counters = Counters()
        self.admission = Admission(settings.max_streams, settings.max_streams_per_key)
        self.host = ModelHost(settings, self.keyring, self.admission, self.counters)
        self.models = self.host.models
        self.budget = Budget(settings.max_buffered_bytes)
        self._store_limits = StoreLimits(settings.conversation_bytes, settings.conversation_timeout)
        self.rates = RateLimits(settings.store)
        self.conversations = Conversations(settings.store, self._store_limits)
        self.request_log = RequestLog()
        self.metrics = Metrics(
            self.counters,
            self.admission,
            self.models,
            stored_replies=self.conversations.replies.outcomes,
            request_log=self.request_log,
            keyring=self.keyring,
            rates=self.rates,
        )
        self.accounting = Accounting(
            self.counters.ledger, self.metrics, self.request_log, self.rates
        )
        self.clients = Clients(
            HttpLimits(
                max_body_bytes=settings.max_body_bytes,
                request_timeout=settings.request_timeout,
                reader_timeout=settings.reader_timeout,
                keep_alive=settings.keep_alive,
            ),
            self.budget,
            most_connections(
                settings.max_streams, relays_streams=bool(settings.upstream or settings.peers)
            ),
        )
        self.resumable = ResumableStreams(
            self.accounting,
            max_bytes=settings.resume_bytes,
            timeout=settings.resume_timeout,
            address=settings.replica_address or "",
        )
        self.background = BackgroundResponses(
            self.resumable,
            self.conversations,
            lifetime=settings.conversation_timeout,
            peers=settings.peers,
        )
        self._follow_teams()
        self.keyring.watchers.append(self._follow_teams)

    def _follow_teams(self) -> None:
        teams = self.keyring.teams
        for part in (self.admission, self.budget, self._store_limits, self.resumable):
            part.share_among(len(teams))
        weights = self.host.team_weights
        weights.clear()
        weights |= {owner: team.weight for owner, team in teams.items() if team.weight != 1}
        if any(team.has_rates for team in teams.values()):
            self.rates.counting.connect()
        self.conversations.joining.follow(self.keyring.members, self.keyring.lone)

    def make_app(self) -> FastAPI:
        settings, models = self._settings, self.models
        routers = [
            generating.make_router(
                models, self.conversations, self.resumable, self.background, self.rates
            ),
            streams.make_router(self.resumable, settings.peers),
            conversations.make_router(models),
            samples.make_router(models, self.conversations, self.keyring),
            stored_responses.make_router(self.conversations, self.background),
            model.make_router(models, self.conversations),
            controls.make_router(models),
            operations.make_router(models, self.admission, self.metrics),
            pages.make_router(),
            link.make_router(models, self.clients, self.accounting, self._tracer),
        ]
        rules = AccessRules(
            keyring=self.keyring,
            admin_key=settings.admin_key,
            metrics_port=settings.metrics_port,
            origins=settings.origins,
            is_private=is_loopback(settings.host) and not settings.allow_anonymous,
        )
        guard = partial(
            Guard,
            access=Access(rules),
            accounting=self.accounting,
            budget=self.budget,
            clients=self.clients,
            tracer=self._tracer,
        )
        return make_app(routers, guard, settings.origins)
