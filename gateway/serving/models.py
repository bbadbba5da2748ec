"""All models that the gateway knows of, and which of them a request means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic

from gateway.caller import Caller
from gateway.errors import ApiError, BadRequestError, UnavailableError, no_engine, quoted
from gateway.generation.planning import not_served
from gateway.serving.adapter_search import AdapterSearch
from gateway.serving.names import allowed_names, holders, is_granted, usable_holders
from gateway.serving.served_model import ServedModel

LOADING = ("loading", "is loading")
BROKEN = ("no_engine", "cannot be served now; the gateway's log says why")
NO_ENGINE = ("no_engine", "has no engine that is ready")
_START_WAIT_SECONDS = 15.0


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
        self._start_ends = 0.0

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

    @property
    def are_several(self) -> bool:
        """Counting those that are not loaded."""
        return len(self._known()) > 1

    def is_starting(self) -> bool:
        """Whether a new replica should wait for more of its models before it is sent traffic.

        It would refuse what other replicas serve. Once this has said no, it always does.
        """
        is_loading = any(model.error == LOADING for model in self.expected)
        if not is_loading and all(model.has_been_up for model in self._models):
            self._start_ends = 0.0
        return monotonic() < self._start_ends

    def add(self, model: ServedModel) -> None:
        if not self.has_served:
            self._start_ends = monotonic() + _START_WAIT_SECONDS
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
        allowed, known, shows_all = allowed_names(caller), self._known(), not self.has_ready_engine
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

    def reachable(self, caller: Caller) -> dict[str, ServedModel | AbsentModel]:
        """The models of which the caller may use anything, each by a name that it may give."""
        self._check_started()
        allowed, known = allowed_names(caller), self._known()
        found: dict[str, ServedModel | AbsentModel] = {}
        for model in known:
            if is_granted(model, allowed, known):
                found.setdefault(model.names[0], model)
            elif own := [n for n in allowed or () if usable_holders(n, allowed, known) == [model]]:
                found[min(own)] = model
        return found

    def grants(self, model: ServedModel, caller: Caller) -> bool:
        """Whether the caller may use the model itself."""
        return is_granted(model, allowed_names(caller), self._known())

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
        allowed, known = allowed_names(caller), self._known()
        own = [model for model in known if is_granted(model, allowed, known)]
        if len(own) == 1:
            return own[0]
        names = sorted(model.names[0] for model in own) or list(self.listed(caller))
        if not names:
            raise no_engine()
        message = f"Say which model is meant, in `model`. Available: {', '.join(map(repr, names))}."
        raise BadRequestError(message, "model", "model_required")

    async def _named(self, name: str, caller: Caller) -> ServedModel | AbsentModel:
        allowed = allowed_names(caller)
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


def _has(allowed: frozenset[str] | None, name: str) -> bool:
    return allowed is None or name in allowed
