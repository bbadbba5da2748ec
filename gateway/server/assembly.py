"""Makes the parts of a gateway, and gives each the few settings and other parts that it needs."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING

from fastapi import FastAPI

from detok import Tokenizer
from gateway.budget import Budget
from gateway.chat.dialect import Dialect
from gateway.conversations.conversations import Conversations
from gateway.conversations.stores import StoreLimits
from gateway.engines.model_info import ModelInfo
from gateway.errors import StartupError
from gateway.generation.admission import Admission
from gateway.generation.counters import Counters
from gateway.generation.dispatcher import Dispatcher
from gateway.generation.runtime import Runtime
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
from gateway.scheduling.pool import Pool
from gateway.scheduling.scheduler import Scheduler
from gateway.serving.health import HealthChecks
from gateway.serving.metrics import Metrics
from gateway.serving.model_options import ModelOptions, read_model_options
from gateway.serving.models import Models, ServedModel
from gateway.serving.rates.limits import RateLimits
from gateway.serving.request_log import RequestLog
from gateway.serving.roster import WantedModels
from gateway.serving.startup import OwnEngineOptions, run_own_engine
from gateway.serving.upstreams import UpstreamOptions, Upstreams
from gateway.serving.weights.board import Board, Wanted
from gateway.serving.weights.keeper import Keeper
from gateway.serving.weights.operations import Operations
from gateway.settings import DEFAULT_MODEL, Settings, is_loopback

if TYPE_CHECKING:
    from gateway.tracing.spans import Tracer

log = logging.getLogger(__name__)


class Gateway:
    """Holds one of each part, for the life of the process. No part knows of this class."""

    def __init__(self, settings: Settings, tracer: Tracer | None = None) -> None:
        self._settings = settings
        self.keyring = Keyring(settings.api_key, settings.api_key_file, settings.teams)
        self._tracer = tracer
        self.models = Models()
        self._wanted = _wanted_models(settings)
        self.keepers: dict[Pool, Keeper] = {}
        self._last_weights: dict[str, Wanted] = {}
        self.counters = Counters()
        self.admission = Admission(settings.max_streams, settings.max_streams_per_key)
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
        self._weights: dict[str, float] = {}
        self._follow_teams()
        self.keyring.watchers.append(self._follow_teams)

    def _follow_teams(self) -> None:
        teams = self.keyring.teams
        for part in (self.admission, self.budget, self._store_limits, self.resumable):
            part.share_among(len(teams))
        self._weights.clear()
        self._weights |= {owner: team.weight for owner, team in teams.items() if team.weight != 1}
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

    def new_pool(self) -> Pool:
        follows_prefixes = self._settings.routing == "prefix"
        max_hold = self._settings.max_hold if follows_prefixes else 0.0
        pool = Pool(Scheduler(max_hold, follows_prefixes=follows_prefixes, weights=self._weights))
        self.keepers[pool] = Keeper(pool, is_on=bool(self._settings.admin_key))
        return pool

    def health_checks(self, pool: Pool) -> HealthChecks:
        settings, keeper = self._settings, self.keepers[pool]
        return HealthChecks(
            keeper, health_timeout=settings.health_timeout, stall_timeout=settings.stall_timeout
        )

    async def run_engines(self, vllm_arguments: Sequence[str]) -> None:
        """Bring the models up, and keep their engines in their pools until this is cancelled."""
        settings = self._settings
        if settings.upstream:
            upstreams = UpstreamOptions(
                urls=settings.upstream,
                health_timeout=settings.health_timeout,
                api_key=settings.upstream_api_key,
                admin_key=settings.upstream_admin_key,
                wanted=self._wanted,
            )
            await Upstreams(upstreams, self).run()
            return
        health = self.health_checks(self.new_pool())
        keeping = asyncio.create_task(health.keeper.run())
        try:
            await self._run_own_engine(health, vllm_arguments)
        finally:
            keeping.cancel()
            await asyncio.wait([keeping])

    async def _run_own_engine(self, health: HealthChecks, vllm_arguments: Sequence[str]) -> None:
        def prepare(tokenizer: Tokenizer) -> Callable[[ModelInfo], ServedModel]:
            return partial(self.prepare_model(tokenizer, self._wanted.options), health.pool)

        settings = self._settings
        own_engine = OwnEngineOptions(
            model=settings.model or DEFAULT_MODEL,
            kind=settings.engine,
            tokenizer=settings.tokenizer,
            load_options=settings.load_options,
            dtype=settings.dtype,
            logprobs_mode=settings.logprobs_mode,
            vllm_arguments=vllm_arguments,
            api_keys=self.keyring,
            stall_timeout=settings.stall_timeout,
        )
        await run_own_engine(own_engine, health, prepare)

    def prepare_model(
        self, tokenizer: Tokenizer, options: ModelOptions
    ) -> Callable[[Pool, ModelInfo], ServedModel]:
        """Load the chat template and the reply format, so that they fail before any weights load.

        Call the result once the engine has told the rest.
        """
        dialect = Dialect.load(tokenizer, options.chat_template, options.reply_format)
        if dialect is None:
            log.warning("The model has no chat template. To chat, give one with --chat-template.")
        return partial(self._add_model, tokenizer, dialect, options)

    def add_model(self, pool: Pool, info: ModelInfo, tokenizer: Tokenizer) -> None:
        """Both steps at once, for a model whose engines already run."""
        self.prepare_model(tokenizer, self._wanted.options)(pool, info)

    def forget_model(self, model: ServedModel) -> None:
        """If it returns, its engines still get the weights and adapters that it was given."""
        self.models.remove(model)
        self._last_weights[model.name] = self.keepers.pop(model.pool).board.wanted

    def _add_model(
        self,
        tokenizer: Tokenizer,
        dialect: Dialect | None,
        options: ModelOptions,
        pool: Pool,
        info: ModelInfo,
    ) -> ServedModel:
        settings = self._settings
        info.names = options.names_for(info.names)
        latencies = self.counters.latencies[info.names[0]]
        runtime = Runtime(
            tokenizer=tokenizer,
            pool=pool,
            dispatcher=Dispatcher(pool, latencies.holds),
            admission=self.admission,
            counters=self.counters,
            latencies=latencies,
            max_moves=settings.max_moves,
            stall_timeout=settings.stall_timeout,
        )
        keeper, board = self.keepers[pool], self._make_board(info.names[0])
        board.wanted = self._last_weights.pop(info.names[0], board.wanted)
        keeper.set_model(info, board)
        weights = Operations(keeper)
        # From the start, or a second team could time what the first had cached before it came.
        salts_by_key = self.keyring.may_have_several_teams
        served = ServedModel(info, runtime, dialect, weights, salts_by_key=salts_by_key)
        served.conversation_namespace = options.conversation_namespace
        self.models.add(served)
        log.info("The model %s has loaded.", served.name)
        return served

    def _make_board(self, model_name: str) -> Board:
        """Gateways are replicas of one another if they share a store, a model and an admin key.

        One that runs its own engine is not: it would wait for its own caller's lock.
        """
        settings = self._settings
        if "://" not in settings.store or not settings.upstream:
            return Board()
        from gateway.serving.weights.redis_board import RedisBoard  # Its library is slow to load.

        name = sha256(f"{settings.admin_key or ''}\n{model_name}".encode()).hexdigest()
        return RedisBoard(settings.store, name, settings.conversation_timeout)


def _wanted_models(settings: Settings) -> WantedModels:
    given = {name: getattr(settings, name) for name in ModelOptions.model_fields}
    options = ModelOptions(**{name: value for name, value in given.items() if value})
    if not settings.models:
        return WantedModels(name=settings.model, options=options)
    if settings.model or not settings.upstream:
        raise StartupError("--models is for --upstream, and with no MODEL.")
    if options.as_flags():
        raise StartupError(f"With --models, give {options.as_flags()} in a model's table there.")
    return WantedModels(tables=read_model_options(settings.models))
