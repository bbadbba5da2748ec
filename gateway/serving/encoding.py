"""The seams through which a protocol turns a reply into bytes. An encoder does no I/O.

A `ReplyEncoder` is what a sink calls with a generation's updates. A chat protocol implements the
smaller `ChatEncoder`, which also gets the parts that were parsed from them.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from detok import Tokenizer
from gateway.chat.events import PartEvent
from gateway.chat.messages import Message
from gateway.errors import ApiError
from gateway.generation.job import Job, Update, Usage
from gateway.serving.kept_turn import KeptTurn
from gateway.serving.long_values import LongValues
from gateway.serving.open_part import OpenPart
from gateway.serving.served_model import ServedModel

if TYPE_CHECKING:
    from gateway.tracing.spans import Span


@dataclass(slots=True)
class ReplyContext:
    """What an encoder may need to know of its request, beside the body."""

    job: Job
    tokenizer: Tokenizer
    model_name: str
    """As the client gave it, or else the model's first name."""
    is_all_text: bool = True
    """False if a parser may find reasoning or calls in the reply."""
    prompt_texts: Sequence[str] = ()
    """For a completion that asked for an echo."""
    request_id: str = ""
    """For a completion: the client's `X-Request-Id`, if it sent one."""
    span: Span | None = None
    """It is told what only an encoder or a parser knows: the reply's id, and a finish by a call."""


class Encoder(Protocol):
    """What every encoder has. Each serves one reply, which is either streamed or collected."""

    has_fast_path: bool
    """After a choice's first, an event depends only on its ids and text, and changes nothing.

    Then most events are made from a template, and the encoder never sees them. A job with
    logprobs or stop strings takes no fast path, whatever its encoder says. To make the template,
    `event` is called with a `msgspec.Raw` as the id and as the text, which it may only pass on.
    """
    long_values: LongValues
    """Fills in the marks that the encoder's bytes and values may hold."""

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        """The last events of a stream."""

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        """The whole reply, around the list of its choices or a mark for that list."""


class ReplyEncoder(Encoder, Protocol):
    """Encodes ids and text."""

    def event(self, update: Update) -> bytes:
        """Empty if there is nothing to say."""

    def choice(self, update: Update) -> dict[str, Any]:
        """One choice of a collected reply, from all of its updates merged."""


class ChatEncoder(Encoder, Protocol):
    """Encodes a chat's reply. A choice that ends with a call has the finish reason `tool_calls`."""

    def event(self, update: Update, events: list[PartEvent]) -> bytes:
        """Empty if there is nothing to say."""

    def open_part(self, index: int) -> OpenPart | None:
        """What `event` does for one id and one delta of the open part, if any. It changes nothing.

        If it is given, `event` may miss such steps until the part ends. In a reply that is all
        text it may also miss an id with no text, which must send nothing unless events show ids.
        """

    def waiting(self) -> bytes:
        """An event for a stream that has been quiet. Empty if an SSE comment will do."""

    def gather(self, update: Update, events: list[PartEvent]) -> None:
        """What `event` would be given, for a collected reply. Most encoders need only `choice`."""

    def choice(self, update: Update, message: Message) -> dict[str, Any]:
        """One choice of a collected reply: all of its updates merged, and their events folded."""


@dataclass(slots=True)
class Answer:
    """A job to run, and how its output becomes the reply."""

    model: ServedModel
    job: Job
    encoder: ReplyEncoder
    stream: bool
    headers: Mapping[str, str] = field(default_factory=dict)
    commit: Callable[[Usage], Awaitable[None]] | None = None
    """Runs after the generation succeeds, and before the client can know that it did."""
    kept: KeptTurn | None = None
    """If `commit` stores the reply under an id of its own."""
    gather: Callable[[Update], None] | None = None
    """For a collected reply: gets all output in slices, before `commit` and the encoder run."""
    waiting: Callable[[], bytes] = bytes
    """See `ChatEncoder.waiting`."""
    more_usage: Callable[[], Usage] = dict
    """What only those who parse the output can count."""
    keeps_output: bool = False
    """The encoder keeps each id with its logprobs, so the budget counts them as if they waited."""
