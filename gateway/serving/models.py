"""The models that the gateway serves. Each has its own tokenizer, chat dialect and engines."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from hashlib import sha256

from gateway.caller import Caller
from gateway.chat.dialect import Dialect
from gateway.engines.model_info import ModelInfo
from gateway.errors import BadRequestError, UnavailableError
from gateway.generation.generation import Generation
from gateway.generation.job import Job
from gateway.generation.options import GenerationOptions
from gateway.generation.planning import Planner, not_served
from gateway.generation.runtime import Runtime
from gateway.serving.weights.operations import Operations
from gateway.threads import run_sized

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


def _shortened(key: str) -> str:
    """A long key is known by its ends and its length. Two that are confused only share a hint."""
    if len(key) <= 2 * _CACHE_KEY_ENDS:
        return key
    return f"{key[:_CACHE_KEY_ENDS]} {len(key)} {key[-_CACHE_KEY_ENDS:]}"


class Models:
    """Finds the model that a request names. The process adds one, once it has loaded."""

    def __init__(self) -> None:
        self._models: list[ServedModel] = []

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    @property
    def default(self) -> ServedModel:
        if not self._models:
            raise UnavailableError("loading", "The engine is not ready yet.")
        return self._models[0]

    @property
    def has_ready_engine(self) -> bool:
        return any(model.pool.ready or model.pool.joining for model in self._models)

    def add(self, model: ServedModel) -> None:
        self._models.append(model)

    async def find(self, name: str | None, caller: Caller) -> ServedModel:
        """The model that has this name, or an adapter of this name. No name means the default."""
        model = await self._find(name)
        caller.model = model.name
        caller.adapter = name if name and name not in model.info.names else ""
        return model

    async def _find(self, name: str | None) -> ServedModel:
        default = self.default  # With no model yet, the error is that one is loading.
        if model := self._named(name) if name else default:
            return model
        assert name is not None
        # A trainer or another replica may have loaded it a moment ago.
        await asyncio.gather(*(e.refresh_adapters() for m in self._models for e in m.pool.ready))
        if model := self._named(name):
            return model
        raise not_served(name, [n for m in self._models for n in (*m.info.names, *m.pool.adapters)])

    def _named(self, name: str) -> ServedModel | None:
        for model in self._models:
            if name in model.info.names or name in model.pool.adapters:
                return model
        return None
