"""A conversation is a tree of turns, and each turn stores only the ids that it added."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy

from gateway.errors import ApiError

FORMAT_VERSION = 1
_ID = "<u4"
_LOGPROB = "<f8"


class Turn(msgspec.Struct, kw_only=True):
    """The stored record, as a msgpack map. A change to it needs a new version and a migration."""

    version: int = FORMAT_VERSION
    id: str
    parent: str | None
    key: bytes
    """The digest of the messages up to and including this turn's reply."""
    details: list[bytes]
    """Digests of the reply's reasoning and call ids, which tell apart replies with one key."""
    prompt: bytes
    """What came between the parent's last id and this reply, as little-endian uint32."""
    sampled: bytes
    logprobs: bytes
    """Little-endian float64."""
    finish_reason: str


class _Versioned(msgspec.Struct):
    version: int


def pack_ids(ids: Sequence[int]) -> bytes:
    return numpy.array(ids, _ID).tobytes()


def pack_logprobs(logprobs: Sequence[float]) -> bytes:
    return numpy.array(logprobs, _LOGPROB).tobytes()


def _unpack(data: bytes, kind: str = _ID) -> list[Any]:
    values: list[Any] = numpy.frombuffer(data, kind).tolist()
    return values


def _read(record: bytes) -> Turn:
    if msgspec.msgpack.decode(record, type=_Versioned).version != FORMAT_VERSION:
        raise ApiError(409, "newer_format", "A newer tokenwire stored this conversation.")
    return msgspec.msgpack.decode(record, type=Turn)


class Tree:
    def __init__(self, records: Iterable[bytes]) -> None:
        self.turns: dict[str, Turn] = {}
        self.parents: set[str | None] = set()
        self.size = 0
        for record in records:
            turn = _read(record)
            self.size += len(record)
            # Its parent is missing if the conversation was deleted while it was generated.
            if turn.parent is None or turn.parent in self.turns:
                self.turns[turn.id] = turn
                self.parents.add(turn.parent)

    def path_to(self, turn: Turn) -> list[Turn]:
        path = [turn]
        while (parent := path[-1].parent) is not None:
            path.append(self.turns[parent])
        return path[::-1]

    def ids_to(self, turn: Turn) -> list[int]:
        return _unpack(b"".join(step.prompt + step.sampled for step in self.path_to(turn)))

    def leaves(self) -> list[Turn]:
        return [turn for turn in self.turns.values() if turn.id not in self.parents]

    def branch(self, leaf: Turn) -> dict[str, Any]:
        """A training sample."""
        mask: list[int] = []
        logprobs: list[float] = []
        spans = []
        for turn in self.path_to(leaf):
            given, sampled = len(turn.prompt) // 4, len(turn.sampled) // 4
            start = len(mask) + given
            spans.append(
                {"start": start, "end": start + sampled, "finish_reason": turn.finish_reason}
            )
            mask += [0] * given + [1] * sampled
            logprobs += [0.0] * given + _unpack(turn.logprobs, _LOGPROB)
        return {"token_ids": self.ids_to(leaf), "mask": mask, "logprobs": logprobs, "turns": spans}
