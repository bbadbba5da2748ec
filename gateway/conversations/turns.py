"""A conversation is a tree of turns, and each turn stores only the ids that it added.

It is kept as a list of records that only grows. Each is one msgpack map: a head with the fields of
`Turn`, and then those of `Ids`. The head holds no client's text and the rest only bytes, from
`prompt` on, which lets `redis_store.lua` send either part alone.

What a release has stored must open in every later one. A field that an older release may ignore
can be added to a version. One that it must not ignore needs a new version, which only the records
that use it carry.
"""

from __future__ import annotations

import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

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
    is_note: bool = False
    """This record is no turn. It has a `note`."""
    steps: bytes = b""
    """A short key for each message that has a mark. See `Matches.steps`."""
    top: bytes = b""
    """In a turn that has no parent. See `top_marks`."""
    stops: list[tuple[int, bytes]] = []
    """The `stop_mark` of some of its request's stop strings."""
    text_length: int = 0
    """Of the reply without white space around it, if there are `stops`."""
    has_experts: bool = False
    """Its branch has the routed experts of all ids so far."""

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
    sample: memoryview = memoryview(b"")
    """A `Sample`, as msgpack."""
    note: memoryview = memoryview(b"")
    """A `Note`, as JSON."""


class _Versioned(msgspec.Struct):
    version: int


_decode_version = msgspec.msgpack.Decoder(_Versioned).decode
ids_in = msgspec.msgpack.Decoder(Ids).decode
turn_of = msgspec.msgpack.Decoder(Turn).decode


def new_turn_id() -> str:
    return secrets.token_hex(8)


def make_record(
    turn: Turn,
    prompt: Sequence[int],
    sampled: Sequence[int],
    logprobs: Sequence[float],
    **more: bytes,
) -> bytes:
    ids = {
        "prompt": numpy.asarray(prompt, ID_TYPE).tobytes(),
        "sampled": numpy.asarray(sampled, ID_TYPE).tobytes(),
        "logprobs": numpy.asarray(logprobs, LOGPROB_TYPE).tobytes(),
    }
    return msgspec.msgpack.encode(msgspec.to_builtins(turn, builtin_types=[bytes]) | ids | more)


def make_withdrawal(request: str) -> bytes:
    return make_record(_no_turn(withdraws=request), (), (), ())


def make_note(note: bytes) -> bytes:
    return make_record(_no_turn(is_note=True), (), (), (), note=note)


def _no_turn(**fields: Any) -> Turn:
    """Its parent is no turn's id, so a release that does not know its kind skips it."""
    return Turn(
        version=1, id=new_turn_id(), parent="", key=b"", details=[], finish_reason="", **fields
    )


def unreadable() -> ApiError:
    return ApiError(409, "conversation_unreadable", "A record of this conversation is damaged.")


def _head_of(record: bytes) -> Turn:
    try:
        if _decode_version(record).version > _NEWEST_VERSION:
            raise ApiError(409, "newer_format", "A newer tokenwire stored this conversation.")
        return turn_of(record)
    except msgspec.DecodeError as error:
        raise unreadable() from error


class Tree:
    """The turns that a list of records adds up to, oldest first.

    It may be made of heads alone. Then `fill_in` gives it the ids that are needed.
    """

    def __init__(self, records: Iterable[bytes], withdrawn: Collection[str] = ()) -> None:
        """`withdrawn` are requests whose withdrawal may not have reached the list yet."""
        self.turns: dict[str, Turn] = {}
        self.parents: set[str | None] = set()
        self.records: list[bytes] = []
        self._places: dict[str, int] = {}
        self._notes: list[int] = []
        cancelled = set(withdrawn)
        for place, record in enumerate(records):
            self.records.append(record)
            turn = _head_of(record)
            if turn.withdraws:
                cancelled.add(turn.withdraws)
            elif turn.is_note:
                self._notes.append(place)
            # Earlier releases also stored a turn whose parent had been deleted.
            elif turn.parent is None or turn.parent in self.turns:
                if turn.prompt_of:
                    if turn.prompt_of not in self.turns:
                        raise unreadable()
                    turn.marks = self.turns[turn.prompt_of].marks
                self.turns[turn.id] = turn
                self._places[turn.id] = place
        for turn in [*reversed(self.turns.values())]:
            # A turn that went on from a withdrawn one was shown its ids, and so needs them.
            if turn.request in cancelled and turn.id not in self.parents:
                del self.turns[turn.id]
            else:
                self.parents.add(turn.parent)

    def clear(self) -> None:
        self.turns.clear()
        self.parents.clear()
        self.records.clear()
        self._places.clear()

    def notes(self) -> Iterator[memoryview]:
        return (ids_in(self.records[place]).note for place in self._notes)

    def leaves(self) -> list[Turn]:
        return [turn for turn in self.turns.values() if turn.id not in self.parents]

    def path_to(self, turn: Turn) -> list[Turn]:
        path = [turn]
        while (parent := path[-1].parent) is not None:
            path.append(self.turns[parent])
        return path[::-1]

    def places_to(self, turn: Turn) -> list[int]:
        """Where the list has the records that `ids_to` needs."""
        holders = (each for step in self.path_to(turn) for each in (step.request, step.id))
        return [self._places[holder] for holder in dict.fromkeys(holders)]

    def fill_in(self, places: Sequence[int], records: Sequence[bytes]) -> None:
        for place, record in zip(places, records, strict=True):
            self.records[place] = record

    def ids_in(self, turn_id: str) -> Ids:
        """Only what its own record holds."""
        return ids_in(self.records[self._places[turn_id]])

    def ids_of(self, turn: Turn) -> Ids:
        ids = self.ids_in(turn.id)
        if turn.prompt_of:
            ids.prompt = self.ids_in(turn.prompt_of).prompt
        return ids

    def ids_to(self, turn: Turn) -> list[int]:
        """All ids from the start of the conversation to the end of this reply."""
        packed = bytearray()
        for step in map(self.ids_of, self.path_to(turn)):
            packed += step.prompt
            packed += step.sampled
        ids: list[int] = numpy.frombuffer(packed, ID_TYPE).tolist()
        return ids
