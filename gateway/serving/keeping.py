"""How a chat protocol uses stored replies, with no I/O of its own.

A decoder that needs earlier replies returns a `Recall` in place of its turn, and finishes once it
is given what was `Recalled`. A turn whose reply is to be stored has a `Keeping`.

The history is stored as neutral messages. All else is the protocol's own, and is never looked into.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from gateway.chat.messages import Message
from gateway.generation.job import Usage

T = TypeVar("T")

DocumentName = tuple[str, str]
"""The id of a stored reply, and the name of one of its documents."""


@dataclass(frozen=True, slots=True)
class History:
    """All that led to a stored reply, oldest first."""

    messages: list[Message]
    """Each turn's `Keeping.messages`, and then its reply."""
    carried: list[bytes]
    """Each turn's `Keeping.carried`, unless it was empty."""


@dataclass(frozen=True, slots=True)
class Recalled:
    """What the store had of a `Recall`. The protocol raises its own error for what is missing."""

    has_store: bool
    history: History | None = None
    """None if none was asked for, or if any of it is gone."""
    documents: Mapping[DocumentName, bytes] = field(default_factory=dict)
    """The JSON of those that were found."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Recall(Generic[T]):
    """What a request needs from the store before it can be decoded."""

    previous: str | None = None
    """The id of the reply that the request goes on from."""
    can_be_resent: bool = False
    """The client has that history too, so a store that is down counts as one that lost it."""
    documents: Collection[DocumentName] = ()
    then: Callable[[Recalled], T]
    """The rest of the decoding. It may run in a thread, and twice, so it must change nothing."""


@dataclass(slots=True, kw_only=True)
class Keeping:
    """Asks that a turn's one reply be stored. It follows `Recall.previous`, if there is one."""

    id: str
    """Unique, and of 1 to 256 letters, digits and `_-.`."""
    messages: Sequence[Message]
    """What this request adds to the history: the last of the chat's messages."""
    carried: bytes = b""
    """For every later turn of the chain, such as tools that are sent only once."""
    documents: Callable[[Usage], Mapping[str, Any]] = lambda _: {}
    """Gives JSON values by name, which may hold marks of the encoder's `long_values`.

    It is called once the encoder has had all of the reply, and before its `ending` or `collected`.
    """
    referable: Collection[str] = ()
    """The documents that later requests may recall without the rest of the reply."""
    is_kept: bool = True
    """Turns false once it is known that the reply will not be stored."""
