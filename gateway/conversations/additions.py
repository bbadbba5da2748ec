"""The prompt after a reply that its client sent back with a stop string, and perhaps more text.

A reply's text leaves out the stop string that ended it, and agents such as smolagents put it back.
The stored ids never change. What the client added beyond them follows as prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput, Message, Text
from gateway.chat.rendering.base import Prompt
from gateway.chat.rendering.probing import shared_length

_MORE_IDS_LOOKED_AT = 16


@dataclass(frozen=True, slots=True)
class Addition:
    """What a client appended to a reply: white space, one of its stop strings, and any rest."""

    space: str
    stop: str
    text: str
    """The whole message, which many turns may share."""
    stop_end: int

    @property
    def rest(self) -> str:
        return self.text[self.stop_end :]


def after_addition(
    dialect: Dialect, chat: ChatInput, known: int, sampled: Sequence[int], addition: Addition
) -> Prompt:
    """As `Renderer.extend`, for a reply whose ids are `sampled`."""
    renderer, tokenizer = dialect.renderer, dialect.tokenizer
    if sampled[-1] in renderer.eos_ids:
        # The model closed its turn, which leaves a stop string nothing to close.
        if rest := addition.rest.strip():
            before, after = chat.messages[:known], chat.messages[known:]
            chat = replace(chat, messages=[*before, Message("assistant", (Text(rest),)), *after])
        return renderer.extend(chat, known, sampled[-1])

    last_ids = sampled[-len(addition.stop.encode()) - _MORE_IDS_LOOKED_AT :]
    ending = tokenizer.decode(last_ids, skip_special_tokens=False)
    _, found, beyond = ending.rpartition(addition.stop)
    text = addition.rest
    if not found:  # Another stop ended it, or its length did.
        text, beyond = addition.space + addition.stop + text, ending[len(ending.rstrip()) :]
    text = text[shared_length(beyond, text) :]  # The last id may spell more than the stop string.
    added = tokenizer.encode_plain(text) if text else []
    new = renderer.extend(chat, known, (added or sampled)[-1])
    return Prompt(added + new.ids, new.ending)
