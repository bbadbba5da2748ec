"""What goes into a generation, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from gateway.engines.base import EngineRequest, Score
from gateway.errors import ApiError


@dataclass(slots=True, kw_only=True)
class Job:
    """A request, whichever route it came by, checked and with every default resolved."""

    requests: list[EngineRequest]
    """One for each choice."""
    prompt_tokens: int
    eos_ids: frozenset[int]
    """Those of the engine's stop ids that set no `stop_reason`."""
    stop: list[str]
    skip_special_tokens: bool
    wants_text: bool
    keep: frozenset[int] = frozenset()
    """Special ids that a reply parser must see."""
    scores_only: bool = False
    """Drop the one id that an engine must sample to score a prompt."""
    resume_from: list[int] = field(default_factory=list)
    unchecked: set[int] = field(default_factory=set)
    """Choices that only their engine can find fault with. Headers wait for its answer to them."""
    affinity: str | None = None
    """Jobs with the same value go to the same engine."""


class Update(msgspec.Struct, gc=False):
    """What one choice gained in one step, or in several."""

    index: int
    token_ids: list[int]
    text: str
    scores: list[Score] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    prompt_scores: list[Score] | None = None


class Lane(Protocol):
    """Takes an update that is only one id and its text, for less than `Sink.update` costs."""

    def send(self, token_id: int, text: str) -> bool:
        """False if it cannot now. Then the update must go to the sink."""


class Sink(Protocol):
    """Where a generation writes. The step loop calls it, so it must never wait."""

    def update(self, update: Update) -> Lane | None:
        """May return a lane, which that choice can use until its next call here."""

    def close(self, error: ApiError | None) -> None:
        """The last call: all choices have finished, or `error` ended them."""

    def tick(self, now: float) -> None:
        """Called about once a second, so that a sink needs no timer."""


class Backlog:
    """Updates that cannot be sent yet, merged into one for each choice."""

    __slots__ = ("_choices",)

    def __init__(self) -> None:
        self._choices: dict[int, tuple[Update, list[str]]] = {}

    def add(self, update: Update) -> None:
        if (entry := self._choices.get(update.index)) is None:
            # The lists may be the engine's own, so extend copies.
            scores = None if update.scores is None else [*update.scores]
            merged = msgspec.structs.replace(update, token_ids=[*update.token_ids], scores=scores)
            self._choices[update.index] = (merged, [update.text])
            return
        merged, texts = entry
        merged.token_ids += update.token_ids
        texts.append(update.text)
        if update.scores and merged.scores is not None:
            merged.scores += update.scores
        if update.finish_reason:
            merged.finish_reason, merged.stop_reason = update.finish_reason, update.stop_reason

    def take(self) -> list[Update]:
        choices, self._choices = self._choices, {}
        for merged, texts in choices.values():
            merged.text = "".join(texts)
        return [choices[index][0] for index in sorted(choices)]
