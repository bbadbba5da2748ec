"""Runs a model's Jinja chat template as transformers does, or its makers' encoder."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from gateway.chat.templates import ENCODERS
from gateway.errors import BadRequestError

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class TemplateContext:
    """All that a template reads beside the messages, with markers escaped."""

    tools: list[Json] | None = None
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    """Messages in transformers' shape in, text out."""

    def __init__(self, sources: dict[str, str], named_tokens: dict[str, str]) -> None:
        """`sources` are named as in transformers: `default`, `tool_use`, or both."""
        self.source = "\n".join(sources.values())
        self._default = sources.get("default") or sources["tool_use"]
        self._tool_use = sources.get("tool_use") or self._default
        self._named_tokens = named_tokens
        # A template that is only meant for tools loops over them without looking.
        self._no_tools: list[Any] | None = None
        for content in ("?", [{"type": "text", "text": "?"}]):
            if self.attempt([{"role": "user", "content": content}], TemplateContext()):
                break
        else:
            self._no_tools = []

    def render(self, messages: list[Json], context: TemplateContext) -> str:
        try:
            if encoder := ENCODERS.get(self._default):
                return encoder(
                    messages,
                    tools=context.tools,
                    add_generation_prompt=context.add_generation_prompt,
                    continue_final_message=context.continue_final_message,
                    variables=context.variables,
                )
            (text,), _ = render_jinja_template(
                [messages],
                tools=context.tools or self._no_tools,
                chat_template=self._tool_use if context.tools else self._default,
                add_generation_prompt=context.add_generation_prompt,
                continue_final_message=context.continue_final_message,
                **self._named_tokens,
                **context.variables,
            )
        except Exception as error:  # A template can raise anything on messages that it dislikes.
            reason = str(error).partition("\n")[0][:160].encode(errors="replace").decode()
            raise BadRequestError(
                f"The chat template refused these: {reason}", "messages"
            ) from None
        return str(text)

    def attempt(self, messages: list[Json], context: TemplateContext) -> str:
        """As `render`, but empty if the template refuses."""
        try:
            return self.render(messages, context)
        except BadRequestError:
            return ""
