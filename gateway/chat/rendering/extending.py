"""The text that follows a stored reply.

The template renders the real new messages after an outline of the history: the same roles and
calls, with one letter for each text. What follows the outline's last reply is the new part. So only
new text is encoded, and a template that would rewrite earlier turns never gets the chance.

System messages and tools stay whole, as a template may read them or write them beside the last user
message. The earlier copy then stays where it is, and the model finds a new one where it expects it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import takewhile

from gateway.chat.messages import Message, Part, Text, ToolCall, ToolResult
from gateway.chat.rendering.base import CannotExtendError
from gateway.chat.rendering.entries import SYSTEM_ROLES, Entry
from gateway.chat.rendering.habits import Habits
from gateway.chat.rendering.probing import USER, shared_length
from gateway.chat.rendering.template import TemplateContext
from gateway.chat.rendering.writing import write_history

# Lone surrogates, which no request can hold.
_EARLIER, _LAST = "\udb7d", "\udb7e"


@dataclass(frozen=True, slots=True)
class Continuation:
    """What the template writes after the last word of a reply."""

    text: str
    closing_length: int
    """How much of it belongs to that reply. The new messages start there."""


def outline(history: list[Message]) -> list[Message]:
    *earlier, last = history
    return [*(_outlined(message, _EARLIER) for message in earlier), _outlined(last, _LAST)]


def continuation(
    habits: Habits, stored: list[Entry], new: list[Entry], context: TemplateContext
) -> Continuation:
    """`stored` are the entries of an `outline`."""
    orders = habits.orders.for_extending
    unopened = replace(context, add_generation_prompt=False, continue_final_message=False)

    def after_last_word(entries: list[Entry], context: TemplateContext) -> str:
        _, found, after = write_history(habits, entries, context, orders).rpartition(_LAST)
        if not found:
            raise CannotExtendError("the template leaves the last reply out")
        return after

    reply = stored[-1]
    closing = after_last_word([USER, reply], replace(unopened, tools=None))
    calls = set(reply.calls)
    results = list(takewhile(lambda entry: entry.answers in calls, new))
    if habits.shape.results_follow_own_call and len(reply.calls) > 1 and results:
        # The template takes one call and its result at a time, but the calls are all written.
        *firsts, (last, _) = [(replace(reply, calls=[r.answers]), r) for r in results if r.answers]
        texts = [after_last_word([USER, *pair], replace(unopened, tools=None)) for pair in firsts]
        texts.append(after_last_word([*stored[:-1], last, *new[len(firsts) :]], context))
        text = closing + "".join([text.removeprefix(closing) for text in texts])
    else:
        text = after_last_word(stored + new, context)

    if _EARLIER in text:
        raise CannotExtendError("the template moves text from earlier turns to the last one")
    return Continuation(text, shared_length(closing, text))


def _outlined(message: Message, word: str) -> Message:
    if message.role in SYSTEM_ROLES:
        return message
    parts: list[Part] = [ToolCall(c.id, c.name, {"x": word}) for c in message.tool_calls]
    if (call_id := message.answered_call_id) is not None:
        parts = [ToolResult(call_id, word)]
    return Message(message.role, tuple(parts or [Text(word)]), message.name)
