"""How one model chats: its renderer and its reply format, as its family's data names them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from detok import Tokenizer
from gateway.chat.families import Family, choose_family
from gateway.chat.forced_calls import forced_call_grammar
from gateway.chat.messages import ChatInput, NamedTool, grammar_while_thinking
from gateway.chat.parsing.base import ParsingPlan, ReplyFormat
from gateway.chat.parsing.forced import ForcedCallParser
from gateway.chat.parsing.plain import PLAIN_PARSING, PlainFormat
from gateway.chat.parsing.response_template import ResponseTemplateFormat
from gateway.chat.rendering.base import Prompt, Renderer, RendererSetup
from gateway.chat.rendering.jinja import JinjaRenderer
from gateway.engines.base import Grammar
from gateway.errors import BadRequestError, StartupError
from gateway.files import read_text

RENDERERS: dict[str, Callable[[RendererSetup], Renderer]] = {"jinja": JinjaRenderer}
REPLY_FORMATS: dict[str, Callable[[Family, Tokenizer], ReplyFormat]] = {
    "plain": PlainFormat,
    "response-template": ResponseTemplateFormat,
}


class Dialect:
    """What a chat asks of one model's template, of its engine's sampler and of a parser."""

    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, str], reply_format: str | None = None
    ) -> None:
        """`templates` are named as in transformers: `default`, and perhaps `tool_use`."""
        source = "\n".join(templates.values())
        family = choose_family(reply_format, source, tokenizer.response_template)
        try:
            make_renderer = RENDERERS[family.renderer]
            self.reply_format = REPLY_FORMATS[family.parser](family, tokenizer)
        except (ValueError, KeyError, AttributeError) as error:
            raise StartupError(
                f"The response template is not usable; see --reply-format. {error}"
            ) from None
        self.tokenizer = tokenizer
        self.default_template = templates["default"]
        self.renderer = make_renderer(
            RendererSetup(tokenizer, templates, family, self.reply_format.markers)
        )

    @classmethod
    def load(
        cls, tokenizer: Tokenizer, template_file: Path | None, reply_format: str | None
    ) -> Dialect | None:
        """None if the model has no chat template."""
        try:
            source = read_text(template_file) if template_file else tokenizer.chat_template
            templates = source if isinstance(source, dict) else {"default": source or ""}
            return cls(tokenizer, templates, reply_format) if templates.get("default") else None
        except (BadRequestError, ValueError) as error:
            raise StartupError(
                f"The chat template is not usable; see --chat-template. {error}"
            ) from None

    def grammar(self, chat: ChatInput) -> Grammar | None:
        """What the engine must enforce. Raises for a use of tools that cannot be honoured."""
        if chat.forces_call:
            return forced_call_grammar(chat)
        if chat.may_call and not self.reply_format.parses_calls:
            raise BadRequestError(
                "This model's tool calls cannot be parsed. Force a call with tool_choice, "
                "or start the server with --reply-format.",
                "tools",
            )
        if chat.may_call and chat.answer_grammar:
            raise BadRequestError(
                'response_format would rule out every tool call. Set tool_choice to "none".',
                "response_format",
            )
        return chat.answer_grammar

    def plan_parsing(
        self, chat: ChatInput, prompt: Prompt, skip_special_tokens: bool
    ) -> ParsingPlan:
        """How the reply to `prompt` is parsed."""
        if not chat.is_constrained:
            return self.reply_format.plan_parsing(chat, prompt.ending, skip_special_tokens)
        if self.reply_format.opens_reasoning(prompt.ending):
            raise grammar_while_thinking()
        if not chat.forces_call:
            return PLAIN_PARSING
        name = chat.tool_choice.name if isinstance(chat.tool_choice, NamedTool) else None
        return ParsingPlan(lambda: ForcedCallParser(name))
