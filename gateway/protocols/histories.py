"""What Responses and Messages both do to a history, once it is neutral."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import count, groupby

from gateway.chat.messages import Message
from gateway.errors import OVERFLOW, BadRequestError
from schemas.messages import MAX_MESSAGES


def in_call_order(messages: Sequence[Message], earlier: Sequence[Message] = ()) -> list[Message]:
    """`messages`, with the results that follow each reply in the order of their calls.

    Clients send results as their tools finish. Many templates write no ids, so a model can only
    take the first result for that of the first call. Results trade places, and nothing else moves.
    `earlier` is a stored history, which may have the calls.
    """
    ordered: list[Message] = []
    places = defaultdict[str | None, deque[int]](deque)
    numbers = count()
    for is_reply, group in groupby([*earlier, *messages], lambda m: m.role == "assistant"):
        run = list(group)
        if is_reply:
            if calls := [call for reply in run for call in reply.tool_calls if call.id]:
                places.clear()  # Some clients number the calls of each reply anew.
            for call in calls:
                places[call.id].append(next(numbers))
        else:
            found = [
                (waiting.popleft(), slot)
                for slot, message in enumerate(run)
                if (waiting := places.get(message.answered_call_id))
            ]
            results = [run[slot] for _, slot in sorted(found)]
            for (_, slot), result in zip(found, results, strict=True):
                run[slot] = result
        ordered += run
    return ordered[len(earlier) :]


def check_length(messages: Sequence[Message], param: str) -> None:
    """It is told as an overflow, as agents then shorten their history and go on."""
    if len(messages) > MAX_MESSAGES:
        message = (
            f"The history has {len(messages)} messages, counting each tool result as one, "
            f"and exceeds the limit of {MAX_MESSAGES}. Reduce the length of the messages."
        )
        raise BadRequestError(message, param, OVERFLOW)


def set_off(text: str) -> str:
    """A text that follows another of its kind in one reply. Our own start with white space."""
    return f"\n{text}" if text[:1].strip() else text
