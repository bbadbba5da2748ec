"""What goes into a generation, and what comes out."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from gateway.budget import BYTES_PER_ENCODED_ID
from gateway.engines.base import EngineRequest, LogprobsMode, TokenInfo
from gateway.errors import ApiError
from gateway.generation.options import StopWatcher

_BYTES_PER_PROMPT_SCORE = 60
_UNCOUNTED_ENGINE_BYTES = 8 << 20
"""Copies for engines up to this size are gone within moments."""


@dataclass(slots=True, kw_only=True)
class Job:
    """A request, whichever route it came by, checked and with every default resolved."""

    requests: list[EngineRequest]
    """One for each choice."""
    prompt_tokens: int
    choices_per_prompt: int = 1
    eos_ids: frozenset[int]
    """Those of the engine's stop ids that set no `stop_reason`."""
    stop: list[str]
    skip_special_tokens: bool
    wants_text: bool
    include_stop: bool = False
    make_stop_watcher: Callable[[], StopWatcher] | None = None
    scores_only: bool = False
    """Drop the one id that an engine must sample to score a prompt."""
    resume_from: Sequence[int] = ()
    unchecked: set[int] = field(default_factory=set)
    """Choices that only their engine can find fault with. Headers wait for its answer to them."""
    hint: str | None = None
    """The client's name for the run that the job belongs to, for the scheduler."""
    while_held: Callable[[], Coroutine[Any, Any, None]] | None = None
    """Runs for as long as the scheduler holds any of its choices, and is then cancelled."""
    on_end: Callable[[int | None], None] | None = None
    """Hears how many ids were sampled, or None if not even its prompt is owed."""
    needs_logprobs: bool = True
    """False if no client asked for them, so that an engine may leave them out."""
    wants_masks: bool = False
    """Updates have infos whenever the engine tells sampling masks, even with no logprobs."""
    engine_bytes: int = 0
    """Roughly what engines are sent for all the choices, each of which repeats its prompt."""
    prompt_score_count: int = 0
    """The logprobs of prompt ids and of their alternatives, over all the choices."""
    extra_bytes: int = 0
    """Of the routed experts and sampling masks that have come since the budget last counted any."""

    @property
    def given_tokens(self) -> int:
        """The ids that its client sent, all of which rates and bills count as prompt."""
        return self.prompt_tokens + len(self.resume_from)

    @property
    def memory(self) -> int:
        """An estimate of the bytes that it takes while it runs, for the budget."""
        return (
            BYTES_PER_ENCODED_ID * self.prompt_tokens
            + _BYTES_PER_PROMPT_SCORE * self.prompt_score_count
            + max(self.engine_bytes - _UNCOUNTED_ENGINE_BYTES, 0)
        )


class TokenInfos(Protocol):
    """A list of `TokenInfo`, or a more compact form of one."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[TokenInfo]: ...


Usage = dict[str, Any]
"""`prompt_tokens`, `completion_tokens` and `total_tokens`, and OpenAI's details if known."""


def usage_of(prompt: int, completion: int, cached: int | None) -> Usage:
    usage: Usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return usage


class WeightSpan(msgspec.Struct, frozen=True, gc=False):
    """The output's ids from `start` up to `end` were sampled by the weights named `version`."""

    version: str | None
    """None where nobody can know, as for the ids of `resume_from`."""
    start: int
    end: int


class Provenance(msgspec.Struct, gc=False):
    """What made one choice's whole output, across every engine that had a part in it."""

    weight_versions: list[WeightSpan]
    """In order, and with no gap."""
    logprobs_mode: LogprobsMode | None = None
    routed_experts: bytes | None = None
    """A `.npy` file with a row for each id of the prompt and the output, but for the last.

    It starts at the request's `routed_experts_prompt_start`.
    """


class Update(msgspec.Struct, gc=False):
    """What one choice gained in one step, or in several."""

    index: int
    token_ids: list[int]
    text: str
    infos: TokenInfos | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    prompt_scores: TokenInfos | None = None
    provenance: Provenance | None = None
    """It comes with the finish reason."""


class TokenFastPath(Protocol):
    """Sends an update that is only one id and its text, at less cost than `Sink.update`."""

    def send(self, token_id: int, text: str, infos: list[TokenInfo] | None) -> bool:
        """False if it cannot. Then the update must go to the sink."""


class Sink(Protocol):
    """Where a generation writes. The step loop calls it, so it must never wait."""

    def update(self, update: Update) -> TokenFastPath | None:
        """May return a fast path, which that choice can use until its next call here.

        A job with stop strings must get none, as a choice looks for no match on that path.
        """

    def close(self, error: ApiError | None) -> None:
        """The last call: all choices have finished, or `error` ended them."""

    def tick(self, now: float) -> None:
        """Called about once a second, so that a sink needs no timer."""
