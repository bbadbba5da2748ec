"""Runs a model's Jinja chat template as transformers does, and learns its habits by trying it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from detok import Tokenizer
from gateway.errors import BadRequestError

PLACEHOLDER = "\udb7e"
"""Put in a message to find its place in the rendered text. No request can hold it."""


@dataclass(frozen=True, slots=True)
class TemplateContext:
    """All that a template reads beside the messages, with markers escaped."""

    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    """Messages in transformers' shape in, text out."""

    def __init__(self, tokenizer: Tokenizer, sources: dict[str, str]) -> None:
        """`sources` are named as in transformers: `default`, and perhaps `tool_use`."""
        self._tokenizer = tokenizer
        self._sources = sources
        self._one_call_each = False
        self.end_of_turn = self._find_end_of_turn()
        self._one_call_each = self._renders_calls(1) and not self._renders_calls(2)

    def render(self, messages: list[dict[str, Any]], context: TemplateContext) -> str:
        if self._one_call_each:  # Llama 3 makes several calls at once, and its template takes one.
            messages = [part for message in messages for part in _split_calls(message)]
        source = self._sources.get("tool_use") if context.tools else None
        try:
            (text,), _ = render_jinja_template(
                [messages],
                tools=context.tools,
                chat_template=source or self._sources["default"],
                add_generation_prompt=context.add_generation_prompt,
                continue_final_message=context.continue_final_message,
                **self._tokenizer.named_tokens,
                **context.variables,
            )
        except Exception as error:  # A template can raise anything on messages that it dislikes.
            reason = str(error).partition("\n")[0][:160].encode(errors="replace").decode()
            raise BadRequestError(
                f"The chat template refused these: {reason}", "messages"
            ) from None
        return str(text)

    def _renders_calls(self, count: int) -> bool:
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
        reply = {"role": "assistant", "content": "", "tool_calls": [call] * count}
        try:
            self.render([{"role": "user", "content": "?"}, reply], TemplateContext(None, {}, False))
        except BadRequestError:
            return False
        return True

    def _find_end_of_turn(self) -> int | None:
        """The special token that the template writes after a reply. It need not be the EOS."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}]
        after = (
            self.render(chat, TemplateContext(None, {}, False)).partition(PLACEHOLDER)[2].strip()
        )
        ids = self._tokenizer.encode(after, add_special_tokens=False)
        return ids[0] if ids and ids[0] in self._tokenizer.special_ids else None


def _split_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]
