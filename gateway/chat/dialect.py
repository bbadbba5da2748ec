"""How one model chats: its renderer, and the reply format that is proved to fit it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from detok import Tokenizer
from gateway.chat.families import Family, named_family
from gateway.chat.forced_calls import forced_call_grammar
from gateway.chat.grammars.replies import ReplyGrammars
from gateway.chat.messages import ChatInput, NamedTool, grammar_while_thinking
from gateway.chat.parsing.base import ParsingPlan, TextOptions
from gateway.chat.parsing.family_format import FamilyFormat
from gateway.chat.parsing.forced import PlainJsonCalls
from gateway.chat.parsing.plain import PLAIN_PARSING
from gateway.chat.proof import Proof, make_reply_format
from gateway.chat.rendering.base import Prompt, Renderer, RendererSetup
from gateway.chat.rendering.jinja import JinjaRenderer
from gateway.chat.samples import Samples
from gateway.chat.templates import choose_templates
from gateway.engines.base import Grammar
from gateway.errors import BadRequestError, StartupError, quoted

log = logging.getLogger(__name__)

RENDERERS: dict[str, Callable[[RendererSetup], Renderer]] = {"jinja": JinjaRenderer}

_UNREADABLE_REASONING = (
    "This model's reasoning cannot be told from its answer, so it serves no chats. Start the "
    "server with --reply-format and a file that describes it, or with `none` for the raw text."
)
_UNREADABLE_CALLS = (
    "This model's tool calls cannot be parsed. Force a call with tool_choice, "
    "or start the server with --reply-format."
)
_UNKNOWN_MARKUP = (
    "No grammar can be made from this model's response template, so strict tools, allowed_tools "
    "and tools with response_format cannot be enforced. Force a call with tool_choice, or start "
    "the server with --reply-format and the name of a family."
)


class Dialect:
    """What a chat asks of one model's template, of its engine's sampler and of a parser."""

    def __init__(
        self, tokenizer: Tokenizer, templates: dict[str, str], reply_format: str | None = None
    ) -> None:
        """`templates` are named as in transformers: `default`, and perhaps `tool_use`."""
        self.tokenizer = tokenizer
        self.default_template = templates["default"]
        try:
            chosen = (reply_format, named_family(reply_format)) if reply_format else None
            chosen = chosen or _prove(tokenizer, templates)
            self.format_name, self.family = chosen or ("unknown", Family())
            make_renderer = RENDERERS[self.family.renderer]
            self.reply_format = make_reply_format(self.family, tokenizer)
        except (ValueError, KeyError, AttributeError) as error:
            raise StartupError(
                f"The response template is not usable; see --reply-format. {error}"
            ) from None
        self.renderer = make_renderer(
            RendererSetup(tokenizer, templates, self.family, self.reply_format.markers)
        )
        self._reads_replies = chosen is not None
        self._grammars = ReplyGrammars(self.family, tokenizer)
        self._plain_json_calls = PlainJsonCalls(tokenizer)
        if not self._reads_replies:
            log.warning(_UNREADABLE_REASONING)
            return
        log.info("The reply format is %s.", self.format_name)
        if not (self.reply_format.parses_calls or reply_format):
            log.warning(_UNREADABLE_CALLS)

    @classmethod
    def load(
        cls, tokenizer: Tokenizer, template_file: Path | None, reply_format: str | None
    ) -> Dialect | None:
        """None if the model has no chat template."""
        try:
            templates = choose_templates(tokenizer, template_file)
            return cls(tokenizer, templates, reply_format) if templates else None
        except (BadRequestError, ValueError) as error:
            raise StartupError(
                f"The chat template is not usable; see --chat-template. {error}"
            ) from None

    def with_thinking(self, chat: ChatInput) -> ChatInput:
        """The same chat, with its wish for thinking as the template's own variables.

        Where the wish changes no prompt it leaves no trace, so that a conversation goes on.
        """
        if not chat.wants_thinking or chat.reasoning_effort is not None:
            return chat
        return structs.replace(chat, variables=self.renderer.thinking_switch | chat.variables)

    def check(self, chat: ChatInput) -> None:
        """Raises for a chat that cannot be honoured, whatever its prompt."""
        if not self._reads_replies:
            raise BadRequestError(_UNREADABLE_REASONING, "messages")
        if chat.forces_call and not chat.callable_tools:
            message = "tool_choice asks for a call, but there are no tools."
            if chat.tools and isinstance(chat.tool_choice, NamedTool):
                message = f"tools has no function named {quoted(chat.tool_choice.name)}."
            raise BadRequestError(message, "tool_choice")
        if chat.may_call and not self.reply_format.parses_calls:
            raise BadRequestError(_UNREADABLE_CALLS, "tools")
        needs_markup = chat.may_call and (chat.answer_grammar or chat.constrains_calls)
        if needs_markup and self._markup_for(chat) is None:
            raise BadRequestError(_UNKNOWN_MARKUP, "tools")

    def grammar(self, chat: ChatInput, prompt: Prompt) -> Grammar | None:
        """What the engine must enforce, for a chat that has passed `check`."""
        if not (chat.answer_grammar or chat.constrains_calls):
            return None
        if markup := self._markup_for(chat):
            return self._grammars.grammar(chat, markup.place_after(chat, prompt), prompt.ending)
        return forced_call_grammar(chat) if chat.forces_call else chat.answer_grammar

    def plan_parsing(self, chat: ChatInput, prompt: Prompt, options: TextOptions) -> ParsingPlan:
        """How the reply to `prompt` is parsed."""
        if not chat.is_constrained or self._markup_for(chat):
            return self.reply_format.plan_parsing(chat, prompt, options)
        if self.reply_format.opens_reasoning(chat, prompt):
            raise grammar_while_thinking()
        if not chat.forces_call:
            return PLAIN_PARSING
        return self._plain_json_calls.plan_parsing(chat, prompt, options)

    def _markup_for(self, chat: ChatInput) -> FamilyFormat | None:
        """The reply format, if a grammar for this chat can be written in it."""
        is_lacking = chat.forces_call and self.family.calls is None
        if isinstance(self.reply_format, FamilyFormat) and not is_lacking:
            return self.reply_format
        return None


def _prove(tokenizer: Tokenizer, templates: dict[str, str]) -> tuple[str, Family] | None:
    unknown = Family()
    renderer = RENDERERS[unknown.renderer](RendererSetup(tokenizer, templates, unknown, ()))
    samples, source = Samples.of(renderer, tokenizer), "\n".join(templates.values())
    if not renderer.knows_call_markup:  # The sample would prove only our own guess.
        samples = replace(samples, thought_and_call=None)
    return Proof(tokenizer, source, samples, renderer.eos_ids).best_family()
