"""What goes into a generation, and what comes out."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from gateway.engines.base import EngineRequest, TokenInfo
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
    visible_special_ids: frozenset[int] = frozenset()
    """Special ids that a reply parser must see."""
    scores_only: bool = False
    """Drop the one id that an engine must sample to score a prompt."""
    resume_from: list[int] = field(default_factory=list)
    unchecked: set[int] = field(default_factory=set)
    """Choices that only their engine can find fault with. Headers wait for its answer to them."""
    affinity: str | None = None
    """Jobs with the same value go to the same engine."""
    engine_bytes: int = 0
    """Roughly what engines are sent for all the choices, each of which repeats its prompt."""
    prompt_score_count: int = 0
    """The logprobs of prompt ids and of their alternatives, over all the choices."""


class TokenInfos(Protocol):
    """A list of `TokenInfo`, or a more compact form of one."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[TokenInfo]: ...


Usage = dict[str, int]
"""`prompt_tokens`, `completion_tokens` and `total_tokens`."""


class Update(msgspec.Struct, gc=False):
    """What one choice gained in one step, or in several."""

    index: int
    token_ids: list[int]
    text: str
    infos: TokenInfos | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    prompt_scores: TokenInfos | None = None


class TokenFastPath(Protocol):
    """Takes an update that is only one id and its text, for less than `Sink.update` costs."""

    def send(self, token_id: int, text: str) -> bool:
        """False if it cannot now. Then the update must go to the sink."""


class Sink(Protocol):
    """Where a generation writes. The step loop calls it, so it must never wait."""

    def update(self, update: Update) -> TokenFastPath | None:
        """May return a lane, which that choice can use until its next call here."""

    def close(self, error: ApiError | None) -> None:
        """The last call: all choices have finished, or `error` ended them."""

    def tick(self, now: float) -> None:
        """Called about once a second, so that a sink needs no timer."""


_BLOCK_INFOS = 64
_encode_infos = msgspec.msgpack.Encoder().encode
_decode_infos = msgspec.msgpack.Decoder(list[TokenInfo]).decode


class _InfoBlocks:
    """Infos as bytes. As objects they take ten times the memory, and long to free."""

    __slots__ = ("_blocks", "_length", "_newest")

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._newest: list[TokenInfo] = []
        self._length = 0

    def extend(self, infos: TokenInfos) -> None:
        self._length += len(infos)
        self._newest += infos
        if len(self._newest) >= _BLOCK_INFOS:
            self._blocks.append(_encode_infos(self._newest))
            self._newest = []

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[TokenInfo]:
        for block in self._blocks:
            yield from _decode_infos(block)
        yield from self._newest


class _Merged:
    """One choice's updates, joined."""

    __slots__ = ("first", "ids", "infos", "last", "texts")

    def __init__(self, first: Update) -> None:
        self.first = self.last = first
        self.ids = array("I")
        self.texts: list[str] = []
        self.infos = None if first.infos is None else _InfoBlocks()

    def as_update(self) -> Update:
        return msgspec.structs.replace(
            self.last,
            token_ids=self.ids.tolist(),
            text="".join(self.texts),
            infos=self.infos,
            prompt_scores=self.first.prompt_scores,
        )


class Backlog:
    """Updates that cannot be sent yet, merged into one for each choice."""

    __slots__ = ("_choices",)

    def __init__(self) -> None:
        self._choices: dict[int, _Merged] = {}

    def __len__(self) -> int:
        """How many choices have something waiting."""
        return len(self._choices)

    def count_ids(self) -> int:
        return sum(len(merged.ids) for merged in self._choices.values())

    def add(self, update: Update) -> None:
        if (merged := self._choices.get(update.index)) is None:
            merged = self._choices[update.index] = _Merged(update)
        merged.last = update
        merged.ids.fromlist(update.token_ids)
        merged.texts.append(update.text)
        if update.infos and merged.infos is not None:
            merged.infos.extend(update.infos)

    def take(self) -> Iterable[Update]:
        """Empty the backlog. Each choice's update is made only as it is asked for."""
        choices, self._choices = self._choices, {}
        return (choices.pop(index).as_update() for index in sorted(choices))
