"""The models that the gateway serves. Each has its own tokenizer, chat dialect and engines."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.engines.base import Engine
from gateway.engines.model_info import ModelInfo
from gateway.errors import ApiError, BadRequestError, UnavailableError, no_engine, quoted
from gateway.generation.generation import Generation
from gateway.generation.job import Job
from gateway.generation.options import GenerationOptions
from gateway.generation.planning import Planner, not_served
from gateway.generation.runtime import Runtime
from gateway.scheduling.pool import Pool
from gateway.serving.adapter_search import AdapterSearch
from gateway.serving.names import holders, is_granted, usable_holders
from gateway.serving.weights.operations import Operations
from gateway.threads import run_sized

_CACHE_KEY_ENDS = 256

LOADING = ("loading", "is loading")
BROKEN = ("no_engine", "cannot be served now; the gateway's log says why")
NO_ENGINE = ("no_engine", "has no engine that is ready")


class ServedModel:
    """One model and its pool. It exists once an engine has said what the model is."""

    def __init__(
        self,
        info: ModelInfo,
        runtime: Runtime,
        dialect: Dialect | None,
        weights: Operations,
        *,
        salts_by_key: bool = False,
    ) -> None:
        """With `salts_by_key`, keys share no cached prefix, and so cannot time it for prompts."""
        self.info = info
        self.name = info.names[0]
        self.runtime = runtime
        self.tokenizer = runtime.tokenizer
        self.pool = runtime.pool
        self.dispatcher = runtime.dispatcher
        self.dialect = dialect
        self.weights = weights
        self.planner = Planner(info, self.tokenizer, self.pool, runtime.admission.max_choices)
        self.since = int(time.time())
        self._salts_by_key = salts_by_key
        self.conversation_namespace: str | None = None
        """The operator's choice of where a shared store keeps its conversations."""
        self.has_gone = False
        """Whether its engines have all left, and its last stream has ended."""
        self._last_engines = _last_engines_of(self.pool)

    @property
    def names(self) -> list[str]:
        return self.info.names

    @property
    def adapters(self) -> set[str]:
        """While it has no engine, those that its last one had."""
        engines = self.pool.ready or self._last_engines
        return {adapter for engine in engines for adapter in engine.adapters}

    @property
    def is_up(self) -> bool:
        return bool(self.pool.ready or self.pool.joining)

    def require_dialect(self) -> Dialect:
        if self.dialect is None:
            message = "This model has no chat template. Start the server with --chat-template."
            raise BadRequestError(message, "messages")
        return self.dialect

    def plan(
        self,
        options: GenerationOptions,
        prompts: Sequence[list[int]],
        caller: Caller,
        *,
        given_as_ids: bool = False,
        param: str = "prompt",
    ) -> Job:
        """As `Planner.plan`, once the caller's trace, salt and hint are in `options`."""
        options.trace_context, options.client_id = caller.trace_context, caller.id
        if (allowed := _allowed(caller)) is not None:  # A link's requests have passed no `find`.
            name = options.model or self.name
            if allowed.isdisjoint(self.names if name in self.names else [name]):
                raise not_served(name)
        if options.cache_key and options.hint is None:
            options.hint = f"{caller.owner} {_shortened(options.cache_key)}"
        if self._salts_by_key:
            salt = f"{caller.owner} {options.cache_salt or ''}"
            options.cache_salt = sha256(salt.encode()).hexdigest()
        return self.planner.plan(options, prompts, given_as_ids=given_as_ids, param=param)

    async def prepare(self, job: Job, caller: Caller) -> Generation:
        """A generation that has not started. The job's memory counts until the request ends."""
        caller.hold(job.memory)
        # A choice decodes `resume_from`, and reads its prompt back to the last ordinary token.
        work_per_id = 128 if job.stop else 8  # Stops are matched letter by letter.
        return await run_sized(
            work_per_id * len(job.resume_from) + 16 * len(job.requests) + job.engine_bytes // 64,
            lambda: Generation(job, self.runtime, caller),
        )


def _last_engines_of(pool: Pool) -> list[Engine]:
    """It follows the pool until that is empty. The pool must not refer to its model.

    What the process has loaded is frozen, so a model in a cycle would never be freed.
    """
    engines = pool.ready[:]

    def follow() -> None:
        engines[:] = pool.ready or engines

    pool.watchers.append(follow)
    return engines


def _shortened(key: str) -> str:
    """A long key is known by its ends and its length. Two that are confused only share a hint."""
    if len(key) <= 2 * _CACHE_KEY_ENDS:
        return key
    return f"{key[:_CACHE_KEY_ENDS]} {len(key)} {key[-_CACHE_KEY_ENDS:]}"


@dataclass(frozen=True, slots=True, eq=False)
class AbsentModel:
    """One that is known by name, but is not loaded. A request for it may be tried again."""

    names: Sequence[str]
    error: tuple[str, str]
    """The code of its 503, and the end of a sentence that begins with its name."""
    adapters: Collection[str] = ()

    def unavailable(self, name: str) -> ApiError:
        code, why = self.error
        return UnavailableError(code, f"The model {quoted(name)} {why}.")


class Models:
    """Finds the model that a request names, among those that its team may use.

    Iterating gives the models that are loaded, each of which has a name of its own.
    """

    def __init__(self) -> None:
        self._models: list[ServedModel] = []
        self._search = AdapterSearch()
        self.leaving: list[ServedModel] = []
        """Those whose engines have all left, and which still have streams."""
        self.expected: list[AbsentModel] = []
        """Those that are loading, that cannot be loaded, or that only the operator has named."""
        self.gone: list[AbsentModel] = []
        """Those that have just lost their engines, and may return. They claim no name."""
        self.changes = 0
        """How often a model has been added, or has ended."""

    @property
    def has_served(self) -> bool:
        return self.changes > 0

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def default(self) -> ServedModel:
        """The one that was loaded first. It is for a process with one model, and no request."""
        self._check_started()
        return self._models[0]

    @property
    def has_ready_engine(self) -> bool:
        return any(model.is_up for model in self._models)

    def add(self, model: ServedModel) -> None:
        self._models.append(model)
        self.changes += 1
        sharing = [other for other in self._models if other.tokenizer is model.tokenizer]
        max(sharing, key=lambda other: other.info.context_length).planner.limit_texts()

    def remove(self, model: ServedModel) -> None:
        """It takes no more requests. Call `end` once it has no stream."""
        self._models.remove(model)
        self.leaving.append(model)

    def end(self, model: ServedModel) -> None:
        self.leaving.remove(model)
        model.has_gone = True
        self.changes += 1

    async def find(self, name: str | None, caller: Caller) -> ServedModel:
        """The model that has this name, or an adapter of this name, if the caller may use it.

        With no name it is the caller's only model.
        """
        self._check_started()
        model = await self._named(name, caller) if name else self._only(caller)
        if isinstance(model, AbsentModel):
            raise model.unavailable(name or model.names[0])
        is_adapter = bool(name) and name not in model.names
        if is_adapter and not model.pool.ready:
            raise AbsentModel(model.names, NO_ENGINE).unavailable(name or "")
        caller.model, caller.adapter = model.name, name if name and is_adapter else ""
        return model

    def listed(self, caller: Caller) -> dict[str, ServedModel]:
        """The names that the caller may give now. A model that is down has none, unless all are."""
        self._check_started()
        allowed, known, shows_all = _allowed(caller), self._known(), not self.has_ready_engine
        models = sorted(self._models, key=lambda model: model.name)
        names = [(name, m) for m in models if m.is_up or shows_all for name in m.names]
        claimed = {name for model in known for name in model.names}
        listed = {n: m for n, m in names if usable_holders(n, allowed, known) == [m]}
        # Not by `holders` too, which would be quadratic in the adapters.
        counts = Counter(adapter for model in known for adapter in model.adapters)
        for model in models:
            for name in model.pool.adapters:
                if counts[name] == 1 and name not in claimed and _has(allowed, name):
                    listed[name] = model
        return listed

    def reachable(self, caller: Caller) -> list[ServedModel | AbsentModel]:
        """The models of which the caller may use anything, if only an adapter."""
        self._check_started()
        allowed, known = _allowed(caller), self._known()
        return [
            model
            for model in known
            if is_granted(model, allowed, known) or any(n in model.adapters for n in allowed or ())
        ]

    def grants(self, model: ServedModel, caller: Caller) -> bool:
        """Whether the caller may use the model itself."""
        return is_granted(model, _allowed(caller), self._known())

    def check_free(self, adapter: str, model: ServedModel) -> None:
        """Before `model` loads an adapter, which no request could reach under a name in use."""
        others = [each for each in holders(adapter, self._known()) if each is not model]
        if others:
            message = f"The model {others[0].names[0]!r} has the name {quoted(adapter)} already."
            raise BadRequestError(message, "lora_name")

    def _check_started(self) -> None:
        if not self.has_served:
            raise UnavailableError("loading", "The engine is not ready yet.")

    def _known(self) -> list[ServedModel | AbsentModel]:
        return [*self._models, *self.expected]

    def _only(self, caller: Caller) -> ServedModel | AbsentModel:
        """One that is down or loading counts too, or the choice would depend on the moment."""
        allowed, known = _allowed(caller), self._known()
        own = [model for model in known if is_granted(model, allowed, known)]
        if len(own) == 1:
            return own[0]
        names = sorted(model.names[0] for model in own) or list(self.listed(caller))
        if not names:
            raise no_engine()
        message = f"Say which model is meant, in `model`. Available: {', '.join(map(repr, names))}."
        raise BadRequestError(message, "model", "model_required")

    async def _named(self, name: str, caller: Caller) -> ServedModel | AbsentModel:
        allowed = _allowed(caller)
        found = usable_holders(name, allowed, self._known())
        if not found and _has(allowed, name):
            # A trainer or another replica may have loaded it a moment ago.
            await self._search.run(lambda: [e for m in self._models for e in m.pool.ready])
            found = usable_holders(name, allowed, self._known())
        if len(found) > 1:
            message = f"Several models have the name {quoted(name)}, so it chooses none of them."
            raise BadRequestError(message, "model", "model_ambiguous")
        for model in found or usable_holders(name, allowed, self.gone):
            return model
        raise not_served(name, self.listed(caller))


def _allowed(caller: Caller) -> frozenset[str] | None:
    return None if caller.is_admin else caller.team.models


def _has(allowed: frozenset[str] | None, name: str) -> bool:
    return allowed is None or name in allowed
