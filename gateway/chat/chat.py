"""What a chat request asks of the template, the engine and the reply parser."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from detok import Tokenizer
from gateway.chat.forced_calls import any_call_grammar, named_call_grammar
from gateway.chat.parsers import ForcedCallParser, Parser, TemplateParser
from gateway.chat.reply_format import choose_format
from gateway.chat.template import ChatTemplate, Context
from gateway.errors import BadRequestError, StartupError
from gateway.generation.planning import Planner, grammar_of
from gateway.settings import Settings, read_text
from schemas.messages import Message, NamedToolChoice
from schemas.openai import ChatRequest

_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: list[int]
    opened: str
    """The delimiter with which it leaves the reply inside a region, or ""."""


class Chat:
    def __init__(
        self, tokenizer: Tokenizer, planner: Planner, sources: dict[str, str], choice: str | None
    ) -> None:
        self._planner = planner
        self.tokenizer = tokenizer
        self.format = choose_format(choice, "\n".join(sources.values()), tokenizer)
        self.template = ChatTemplate(tokenizer, sources, self.format)
        self.default_source = sources["default"]
        end_of_turn = self.template.end_of_turn
        self.eos_ids = frozenset(() if end_of_turn is None else (end_of_turn,))
        if self.format:
            self.eos_ids |= self.format.ends_turn | self.format.hands_over

    @classmethod
    def load(cls, tokenizer: Tokenizer, planner: Planner, settings: Settings) -> Chat | None:
        try:
            path = settings.chat_template
            source = read_text(path) if path else tokenizer.chat_template
            sources = source if isinstance(source, dict) else {"default": source or ""}
            if not sources.get("default"):
                return None
            return cls(tokenizer, planner, sources, settings.reply_format)
        except (BadRequestError, ValueError) as error:
            raise StartupError(
                f"The chat template is not usable; see --chat-template. {error}"
            ) from None

    def grammar(self, request: ChatRequest) -> dict[str, Any] | None:
        """Also refuses what cannot be honoured."""
        choice, grammar = request.tool_choice, grammar_of(request.response_format)
        if choice == "none" or (choice == "auto" and not request.tools):
            return grammar
        if not request.tools:
            raise BadRequestError(
                "tool_choice asks for a call, but there are no tools.", "tool_choice"
            )
        if isinstance(choice, NamedToolChoice):
            return named_call_grammar(request.tools, choice.function.name)
        if choice == "required":
            return any_call_grammar(request.tools, parallel=request.parallel_tool_calls)
        if not (self.format and self.format.parses_calls):
            raise BadRequestError(
                "This model's tool calls cannot be parsed. Force a call with tool_choice, "
                "or start the server with --reply-format.",
                "tools",
            )
        if grammar:
            raise BadRequestError(
                'response_format would rule out every tool call. Set tool_choice to "none".',
                "response_format",
            )
        return None

    def context(self, request: ChatRequest, *, has_grammar: bool) -> Context:
        switches = [name for name in _THINKING_SWITCHES if name in self.template.variables]
        variables: dict[str, Any] = {}
        if (effort := request.reasoning_effort) is not None:
            if "reasoning_effort" in self.template.variables:
                variables["reasoning_effort"] = effort
            elif not switches and effort != "none":
                raise BadRequestError("This model has no reasoning to set.", "reasoning_effort")
            variables |= dict.fromkeys(switches, effort != "none")
        if has_grammar:
            if any((request.chat_template_kwargs | variables).get(name) for name in switches):
                raise _grammar_while_thinking()
            variables |= dict.fromkeys(switches, False)
        return self.template.context(request, **variables)

    def prompt(self, messages: list[Message], context: Context) -> Prompt:
        return self.encode(self.template.render(list(map(self.template.escape, messages)), context))

    def encode(self, rendered: str) -> Prompt:
        self._planner.check_letters(len(rendered), "messages")
        opened = self.format.opened_by(rendered) if self.format else ""
        with self._planner.refusing_long_text("messages"):
            return Prompt(self.template.markers.encode(rendered), opened)

    def opened_by(self, ids: list[int]) -> str:
        """`Prompt.opened`, for a prompt that was never text."""
        if self.format is None:
            return ""
        return self.format.opened_by(self.tokenizer.decode(ids, skip_special_tokens=False))

    def parsers(
        self, request: ChatRequest, prompt: Prompt, *, has_grammar: bool
    ) -> list[Parser] | None:
        """One for each choice, or None if the reply is all content."""
        choice, reply_format = request.tool_choice, self.format
        if has_grammar and reply_format and reply_format.opens_reasoning(prompt.opened):
            raise _grammar_while_thinking()
        if choice not in ("none", "auto"):
            name = choice.function.name if isinstance(choice, NamedToolChoice) else None
            return [ForcedCallParser(name) for _ in range(request.n)]
        if has_grammar or not reply_format:
            return None
        delimiters = reply_format.delimiters(with_calls=choice == "auto" and bool(request.tools))
        if delimiters is None:
            return None
        skipped = reply_format.keep if request.skip_special_tokens else ()
        return [
            TemplateParser(
                reply_format,
                delimiters,
                opened=prompt.opened,
                tools=[tool.as_sent() for tool in request.tools],
                max_calls=None if request.parallel_tool_calls else 1,
                skipped=[self.tokenizer.token_bytes(token_id).decode() for token_id in skipped],
            )
            for _ in range(request.n)
        ]


def _grammar_while_thinking() -> BadRequestError:
    return BadRequestError(
        "A response_format or forced tool call applies from the first token, "
        "so it cannot be used while the model is thinking.",
        "response_format",
    )
