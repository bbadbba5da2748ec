"""Brings the models up: makes the parts that each has to itself, and runs its engines."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256

from detok import Tokenizer
from gateway.chat.dialect import Dialect
from gateway.engines.model_info import ModelInfo
from gateway.errors import StartupError
from gateway.generation.admission import Admission
from gateway.generation.counters import Counters
from gateway.generation.dispatcher import Dispatcher
from gateway.generation.runtime import Runtime
from gateway.keys.keyring import Keyring
from gateway.scheduling.pool import Pool
from gateway.scheduling.scheduler import Scheduler
from gateway.serving.health import HealthChecks
from gateway.serving.model_options import ModelOptions, read_model_options
from gateway.serving.models import Models
from gateway.serving.roster import WantedModels
from gateway.serving.served_model import NO_CHAT_TEMPLATE, ServedModel
from gateway.serving.startup import OwnEngineOptions, run_own_engine
from gateway.serving.upstreams import UpstreamOptions, Upstreams
from gateway.serving.weights.board import Board, Wanted
from gateway.serving.weights.keeper import Keeper
from gateway.serving.weights.operations import Operations
from gateway.settings import DEFAULT_MODEL, Settings

log = logging.getLogger(__name__)


class ModelHost:
    """Puts each model into `models`, whether its engine is an upstream or in this process."""

    def __init__(
        self, settings: Settings, keyring: Keyring, admission: Admission, counters: Counters
    ) -> None:
        self.models = Models()
        self.team_weights: dict[str, float] = {}
        """By owner. Every model's scheduler reads this one map."""
        self.keepers: dict[Pool, Keeper] = {}
        self._settings = settings
        self._keyring = keyring
        self._admission = admission
        self._counters = counters
        self._wanted = _wanted_models(settings)
        self._last_weights: dict[str, Wanted] = {}

    def new_pool(self) -> Pool:
        follows_prefixes = self._settings.routing == "prefix"
        max_hold = self._settings.max_hold if follows_prefixes else 0.0
        weights = self.team_weights
        pool = Pool(Scheduler(max_hold, follows_prefixes=follows_prefixes, weights=weights))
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
            api_keys=self._keyring,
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
        latencies = self._counters.latencies[info.names[0]]
        runtime = Runtime(
            tokenizer=tokenizer,
            pool=pool,
            dispatcher=Dispatcher(pool, latencies.holds),
            admission=self._admission,
            counters=self._counters,
            latencies=latencies,
            max_moves=settings.max_moves,
            stall_timeout=settings.stall_timeout,
        )
        keeper, board = self.keepers[pool], self._make_board(info.names[0])
        board.wanted = self._last_weights.pop(info.names[0], board.wanted)
        keeper.set_model(info, board)
        weights = Operations(keeper)
        # From the start, or a second team could time what the first had cached before it came.
        salts_by_key = self._keyring.may_have_several_teams
        served = ServedModel(info, runtime, dialect, weights, salts_by_key=salts_by_key)
        served.conversation_namespace = options.conversation_namespace
        self.models.add(served)
        log.info("The model %s has loaded.", served.name)
        if dialect is None:
            log.warning("%s %s", served.name, NO_CHAT_TEMPLATE)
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
