"""The ids that come between a stored reply and the next, from the model's own template.

The template renders the real new messages after an outline of the history: the same roles and
calls, with a word for each text. What follows the outline's last reply, from the token that ends
it, is the new part. So only new text is encoded, and a template that would rewrite earlier
replies never gets the chance.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gateway.chat.chat import Chat, Prompt
from gateway.chat.template import SEAM, Context
from schemas.messages import Message


class CannotExtendError(Exception):
    """The message says why, in words that fit a header."""


def new_part(
    chat: Chat, history: list[Message], new: list[Message], context: Context, last_id: int
) -> Prompt:
    """`history` ends with the stored reply, whose last sampled id is `last_id`."""
    template = chat.template
    outline = [_outline(chat, message, str(number)) for number, message in enumerate(history)]
    outline[-1] = _outline(chat, history[-1], SEAM)
    rendered = template.render([*outline, *map(template.escape, new)], context)

    # Up to the last message that is no reply, since Qwen 3 writes a final reply in its own way.
    asked = max((i + 1 for i, m in enumerate(history) if m.role != "assistant"), default=1)
    before = replace(context, add_generation_prompt=False, continue_final_message=False)
    if not rendered.startswith(template.render(outline[:asked], before)):
        raise CannotExtendError("the template moves text from earlier turns to the last one")
    after_reply = rendered.rpartition(SEAM)[2] if SEAM in rendered else ""
    endings = {chat.tokenizer.token_bytes(i).decode(): i for i in chat.eos_ids}
    found = [(at, text) for text in endings if (at := after_reply.find(text)) >= 0]
    if not found:
        raise CannotExtendError("the template ends a reply with no special token")
    start, ending = min(found)

    stays_open = chat.format and endings[ending] in chat.format.hands_over
    if stays_open and last_id in chat.eos_ids and last_id != endings[ending]:
        raise CannotExtendError("the model ended a turn that the template keeps open for a result")

    prompt = chat.encode(after_reply[start:])
    stands_in = (
        chat.format.ends_turn if chat.format and endings[ending] == template.end_of_turn else ()
    )
    if last_id == endings[ending] or last_id in stands_in:
        del prompt.ids[0]  # The model has written it. After a reply that was cut, we do.
    return prompt


def _outline(chat: Chat, message: Message, word: str) -> dict[str, Any]:
    escape = chat.template.markers.escape
    outline: dict[str, Any] = {"role": message.role, "content": word}
    if message.role == "developer":
        outline["role"] = chat.template.escape(message)["role"]
    if message.tool_call_id is not None:
        outline["tool_call_id"] = escape(message.tool_call_id)
    if message.tool_calls:
        outline["content"] = ""
        outline["tool_calls"] = [
            {
                "id": escape(call.id or ""),
                "type": "function",
                "function": {"name": escape(call.function.name), "arguments": {"x": word}},
            }
            for call in message.tool_calls
        ]
    return outline
