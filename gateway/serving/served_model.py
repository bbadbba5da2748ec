"""One model that the gateway serves, with its own tokenizer, chat dialect and engines."""

from __future__ import annotations

import time
from collections.abc import Sequence
from hashlib import sha256

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.engines.base import Engine
from gateway.engines.model_info import ModelInfo
from gateway.errors import BadRequestError
from gateway.generation.generation import Generation
from gateway.generation.job import Job
from gateway.generation.options import GenerationOptions
from gateway.generation.planning import Planner, not_served
from gateway.generation.runtime import Runtime
from gateway.scheduling.pool import Pool
from gateway.serving.names import allowed_names
from gateway.serving.weights.operations import Operations
from gateway.threads import run_sized

NO_CHAT_TEMPLATE = (
    "has no chat template. Give it one with --chat-template or, among several models, in --models."
)
_CACHE_KEY_ENDS = 256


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

    @property
    def has_been_up(self) -> bool:
        return self.is_up or bool(self._last_engines)

    def require_dialect(self) -> Dialect:
        if self.dialect is None:
            raise BadRequestError(f"This model {NO_CHAT_TEMPLATE}", "messages")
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
        if (
            allowed := allowed_names(caller)
        ) is not None:  # A link's requests have passed no `find`.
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
