"""A conversation is a tree of turns, and each turn stores only the ids that it added.

It is kept as a list of records that only grows. Each is one msgpack map with the fields of `Turn`
and of `Ids`. What a release has stored must open in every later one. A field that an older
release may ignore can be added to a version. One that it must not ignore needs a new version,
which only the records that use it carry.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Sequence

import msgspec
import numpy

from gateway.errors import ApiError

ID_TYPE = "<u4"
LOGPROB_TYPE = "<f8"
SHARED_PROMPT_VERSION = 2
_NEWEST_VERSION = 2


class Turn(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """What is needed to match a stored reply, and to place it in the tree."""

    version: int
    id: str
    parent: str | None
    key: bytes
    """The digest of the messages up to and including this turn's reply."""
    details: list[bytes]
    """Digests of the reply's reasoning and call ids, which tell apart replies with one key."""
    finish_reason: str
    asked: bytes = b""
    """The digest of the messages before the reply. Early records have none, and no `marks`."""
    marks: bytes = b""
    """The mark of each message between the parent's reply and this one. See `marks_of`."""
    prompt_of: str | None = None
    """Version 2: the first choice of the same request, which holds the prompt and the marks."""
    withdraws: str | None = None
    """This record is no turn. It cancels the request whose first choice has this id."""

    @property
    def request(self) -> str:
        """The same for all choices of one request."""
        return self.prompt_of or self.id


class Ids(msgspec.Struct):
    """A record's ids and logprobs. They are decoded only where needed, and never copied."""

    prompt: memoryview
    """What came between the parent's last id and this reply, as little-endian uint32."""
    sampled: memoryview
    logprobs: memoryview
    """Little-endian float64."""


class _Versioned(msgspec.Struct):
    version: int


_decode_version = msgspec.msgpack.Decoder(_Versioned).decode
_decode_ids = msgspec.msgpack.Decoder(Ids).decode
turn_of = msgspec.msgpack.Decoder(Turn).decode


def new_turn_id() -> str:
    return secrets.token_hex(8)


def make_record(
    turn: Turn, prompt: Sequence[int], sampled: Sequence[int], logprobs: Sequence[float]
) -> bytes:
    ids = {
        "prompt": numpy.asarray(prompt, ID_TYPE).tobytes(),
        "sampled": numpy.asarray(sampled, ID_TYPE).tobytes(),
        "logprobs": numpy.asarray(logprobs, LOGPROB_TYPE).tobytes(),
    }
    return msgspec.msgpack.encode(msgspec.to_builtins(turn, builtin_types=[bytes]) | ids)


def make_withdrawal(request: str) -> bytes:
    """Its parent is no turn's id, so a release that knows no withdrawals skips it."""
    turn = Turn(
        version=1,
        id=new_turn_id(),
        parent="",
        key=b"",
        details=[],
        finish_reason="",
        withdraws=request,
    )
    return make_record(turn, (), (), ())


class Tree:
    """The turns that a list of records adds up to, oldest first."""

    def __init__(self, records: Iterable[bytes], withdrawn: Collection[str] = ()) -> None:
        """`withdrawn` are requests whose withdrawal may not have reached the list yet."""
        self.turns: dict[str, Turn] = {}
        self.parents: set[str | None] = set()
        self._records: dict[str, bytes] = {}
        cancelled = set(withdrawn)
        for record in records:
            if _decode_version(record).version > _NEWEST_VERSION:
                raise ApiError(409, "newer_format", "A newer tokenwire stored this conversation.")
            turn = turn_of(record)
            if turn.withdraws:
                cancelled.add(turn.withdraws)
            # Earlier releases also stored a turn whose parent had been deleted.
            elif turn.parent is None or turn.parent in self.turns:
                if turn.prompt_of:
                    turn.marks = self.turns[turn.prompt_of].marks
                self.turns[turn.id] = turn
                self._records[turn.id] = record
        for turn in [*reversed(self.turns.values())]:
            # A turn that went on from a withdrawn one was shown its ids, and so needs them.
            if turn.request in cancelled and turn.id not in self.parents:
                del self.turns[turn.id]
            else:
                self.parents.add(turn.parent)

    def clear(self) -> None:
        self.turns.clear()
        self.parents.clear()
        self._records.clear()

    def leaves(self) -> list[Turn]:
        return [turn for turn in self.turns.values() if turn.id not in self.parents]

    def path_to(self, turn: Turn) -> list[Turn]:
        path = [turn]
        while (parent := path[-1].parent) is not None:
            path.append(self.turns[parent])
        return path[::-1]

    def ids_of(self, turn: Turn) -> Ids:
        ids = _decode_ids(self._records[turn.id])
        if turn.prompt_of:
            ids.prompt = _decode_ids(self._records[turn.prompt_of]).prompt
        return ids

    def ids_to(self, turn: Turn) -> list[int]:
        """All ids from the start of the conversation to the end of this reply."""
        packed = bytearray()
        for step in map(self.ids_of, self.path_to(turn)):
            packed += step.prompt
            packed += step.sampled
        ids: list[int] = numpy.frombuffer(packed, ID_TYPE).tolist()
        return ids
