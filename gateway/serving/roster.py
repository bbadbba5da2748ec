"""Which models the upstreams have. Models come with their first server, and go with their last."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from time import monotonic

from gateway.engines.remote import UnfitError
from gateway.errors import StartupError
from gateway.serving.model_options import ModelOptions
from gateway.serving.models import BROKEN, LOADING, NO_ENGINE, AbsentModel
from gateway.serving.offers import Offer
from gateway.serving.tokenizers import Tokenizers
from gateway.serving.upstream_model import Hosting, UpstreamModel

log = logging.getLogger(__name__)

REMEMBERED_SECONDS = 900.0
"""For this long after its last engine has left, a model's names get a 503 and not a 404."""
MAX_MODELS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class WantedModels:
    """What the operator has said of the upstreams' models."""

    name: str | None = None
    """`MODEL`."""
    options: ModelOptions = field(default_factory=ModelOptions)
    """From the command line."""
    tables: Mapping[str, ModelOptions] = field(default_factory=dict)
    """From `--models`."""

    @property
    def is_one(self) -> bool:
        """An option that was given for one model must never reach another."""
        return bool(self.name) or self.options != ModelOptions()


class Roster:
    """Gives each server's offer its model, and keeps `Models` told of those that are not loaded."""

    def __init__(self, wanted: WantedModels, hosting: Hosting, health_timeout: float) -> None:
        self.models: list[UpstreamModel] = []
        self.tokenizers = Tokenizers(lambda: hosting.models.has_served)
        self._wanted = wanted
        self._hosting = hosting
        self._timeout = health_timeout
        self._has_had_several = len(wanted.tables) > 1
        self._gone: dict[str, tuple[AbsentModel, float]] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def model_for(self, offer: Offer, other_than: Collection[UpstreamModel] = ()) -> UpstreamModel:
        """The one whose pool the offer belongs in, which is made if there is none."""
        models = [model for model in self.models if model not in other_than]
        same = [model for model in models if model.names[0] == offer.names[0]]
        for model in same or [model for model in models if offer.is_same_model(model.names)]:
            return model
        if self._wanted.name and self.models and not self.models[0].served:
            return self.models[0]  # Which server has the model is settled as that loads.
        options = self._options_for(offer)
        name = options.names_for(offer.names)[0]
        if any(model.options.names_for(model.names)[0] == name for model in self.models):
            raise UnfitError(f"it serves {offer.names}, and another model is named {name!r}.")
        if len(self.models) >= MAX_MODELS:
            raise UnfitError(f"the gateway has {MAX_MODELS} models already.")
        model = UpstreamModel(offer, options, self._hosting, self.tokenizers, self._timeout)
        self.models.append(model)
        self._gone.pop(name, None)
        return model

    def _options_for(self, offer: Offer) -> ModelOptions:
        wanted = self._wanted
        if not wanted.is_one:
            found = (wanted.tables.get(name) for name in (*offer.names, offer.root))
            return next(filter(None, found), ModelOptions())
        # A server that has left before its model loaded has no claim.
        self.models[:] = [model for model in self.models if model.served or model.urls]
        if not self.models:
            return wanted.options
        problem = f"it serves {offer.names[0]!r}, and the pool {self.models[0].names[0]!r}."
        if wanted.name:
            raise UnfitError(problem)
        raise StartupError(
            f"{problem} With {wanted.options.as_flags()} the gateway serves one model. "
            "Name that as MODEL, or give each model its own options in --models."
        )

    def release(self, url: str, but: Collection[UpstreamModel] = (), *, for_good: bool) -> None:
        """The server has left, or offers only `but` now.

        It is `for_good` if another model has taken the server's place.
        """
        losers = [model for model in self.models if url in model.urls and model not in but]
        for model in losers:
            model.urls.discard(url)
            model.admitted.discard(url)
        self._has_had_several |= len(self.models) > 1
        # A gateway's only model stays, so that its routes that need no engine go on.
        if self._has_had_several:
            for model in [model for model in self.models if not model.urls]:
                self.remove(model, for_good=for_good and model in losers)

    def remove(self, model: UpstreamModel, *, for_good: bool) -> None:
        self.models.remove(model)
        if served := model.served:
            log.info("The model %s has no engine left, and is no longer served.", served.name)
            if not for_good:
                absent = AbsentModel(served.names, NO_ENGINE, served.adapters)
                self._gone[served.name] = absent, monotonic() + REMEMBERED_SECONDS
        if task := model.leave():
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)

    def publish(self) -> None:
        """Call it after any change, and every few seconds."""
        expected = [
            AbsentModel(m.options.names_for(m.names), BROKEN if m.failures else LOADING)
            for m in self.models
            if not m.served
        ]
        expected += [
            AbsentModel(options.names_for([name]), NO_ENGINE)
            for name, options in self._wanted.tables.items()
            if not any(model.options is options for model in self.models)
        ]
        self._gone = {name: gone for name, gone in self._gone.items() if gone[1] > monotonic()}
        models = self._hosting.models
        models.expected, models.gone = expected, [absent for absent, _ in self._gone.values()]

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(model.close() for model in self.models))
