"""Making a chat fit its model's context by leaving out its oldest messages."""

from __future__ import annotations

from bisect import bisect_left
from itertools import takewhile

from msgspec.structs import replace

from gateway.chat.messages import ChatInput
from gateway.chat.rendering.base import Prompt, Renderer


def shortened_prompt(
    chat: ChatInput, renderer: Renderer, context_length: int, max_tokens: int | None
) -> Prompt:
    """The longest prompt that leaves room for `max_tokens`, or for a quarter of the context.

    The first system messages stay, and so does the user's message that the rest answer. A result
    goes with its call. If nothing fits, this is the shortest. It renders about a dozen times.
    """
    messages = chat.messages
    system = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    starts: list[tuple[int | None, int]] = []
    """Each place to go on from, after the place of a user's message that must come first."""
    question = None
    for place, message in enumerate(messages):
        if message.role == "user":
            question = place
            starts.append((None, place))
        elif message.role == "assistant":
            starts.append((question, place))
    if not starts:
        return renderer.render(chat)

    def render(start: tuple[int | None, int]) -> Prompt:
        asked = [] if start[0] is None else [messages[start[0]]]
        return renderer.render(replace(chat, messages=system + asked + messages[start[1] :]))

    limit = context_length - min(max_tokens or context_length, max(context_length // 4, 1))
    first_to_fit = bisect_left(starts, True, key=lambda start: len(render(start).ids) <= limit)
    return render(starts[min(first_to_fit, len(starts) - 1)])
