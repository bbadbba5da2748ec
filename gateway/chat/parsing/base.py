"""The seam between a model's syntax and the parts of its reply. A parser does no I/O."""

from __future__ import annotations

import json
import secrets
import string
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic_core import from_json

from gateway.chat.events import EventWriter, PartEvent, PartStart
from gateway.chat.messages import ChatInput

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""What reading a call may raise, if the model wrote something else."""


class ReplyParser(Protocol):
    """Reads one choice's reply, a step at a time. It never raises, whatever the model writes."""

    @property
    def has_called(self) -> bool:
        """Whether the reply so far has a tool call."""

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        """Take a step's ids and the text that became certain with them."""

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        """Take the last step, and end the open part. A reply `is_whole` if the model ended it."""


@dataclass(frozen=True, slots=True)
class ParsingPlan:
    """How the replies to one request are read."""

    make_parser: Callable[[], ReplyParser]
    """Is called once for each choice."""
    visible_special_ids: frozenset[int] = frozenset()
    """Special ids that the parser must see in the text, although others are skipped."""
    is_all_text: bool = False
    """The reply is one part of text, so its tokens need not pass the parser."""


class ReplyFormat(Protocol):
    """How one model writes reasoning and tool calls."""

    parses_calls: bool
    markers: Collection[str]
    """The tokens that mark reasoning and calls, and have no part in marking turns."""

    def opens_reasoning(self, prompt_ending: str) -> bool:
        """Whether a prompt that ends so leaves the reply inside a thought."""

    def plan_parsing(
        self, chat: ChatInput, prompt_ending: str, skip_special_tokens: bool
    ) -> ParsingPlan: ...


@dataclass(frozen=True, slots=True)
class WholeCall:
    """A call that has been read to its end, and found well formed."""

    name: str
    arguments: str

    @classmethod
    def of(cls, name: Any, arguments: Any) -> WholeCall:
        """Raises one of `MALFORMED` unless these are a name and an object."""
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("Not a tool call")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        from_json(f"[{json.dumps(name)},{text}]".encode())  # What we would refuse in a history.
        return cls(name, text)

    def write_to(self, events: EventWriter) -> None:
        events.start(PartStart("call", new_call_id(), self.name))
        events.add("call", self.arguments)
        events.end()


def new_call_id() -> str:
    """Mistral's template takes nine letters and digits, and no other id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
