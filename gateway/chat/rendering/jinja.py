"""Renders with the model's own chat template, and gives the ids that transformers would.

To extend a stored reply, the template renders the real new messages after an outline of the
history: the same roles and calls, with a word for each text. What follows the outline's last reply,
from the token that ends it, is the new part. So only new text is encoded, and a template that would
rewrite earlier replies never gets the chance.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from gateway.chat.messages import ChatInput, Message, ToolCall, grammar_while_thinking
from gateway.chat.rendering.base import CannotExtendError, Prompt, RendererSetup
from gateway.chat.rendering.markers import Markers
from gateway.chat.rendering.template import PLACEHOLDER, ChatTemplate, TemplateContext
from gateway.errors import BadRequestError, quoted

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_CODE = re.compile(r"\{[%{].*?[%}]\}", re.DOTALL)
_RESERVED = frozenset(
    {
        *("self", "messages", "conversations", "tools", "chat_template"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
    }
)


class JinjaRenderer:
    """The `Renderer` for any model that has a chat template."""

    def __init__(self, setup: RendererSetup) -> None:
        tokenizer, source = setup.tokenizer, "\n".join(setup.templates.values())
        self.template = ChatTemplate(tokenizer, setup.templates)
        self.markers = Markers(tokenizer, source, setup.reply_markers)
        self._tokenizer = tokenizer
        self._knows_developer = "developer" in source
        names = set(re.findall(r"(?<![\w.'\"|<])\w+", " ".join(_CODE.findall(source))))
        self._reads_effort = "reasoning_effort" in names
        self._switches = [name for name in _THINKING_SWITCHES if name in names]

        added, end_of_turn = tokenizer.added_tokens, self.template.end_of_turn
        self._other_ends = frozenset(added[t] for t in setup.family.ends_turn if t in added)
        self._hands_over = frozenset(added[t] for t in setup.family.hands_over if t in added)
        own_end = () if end_of_turn is None else (end_of_turn,)
        self.eos_ids = self._other_ends.union(self._hands_over, own_end)

    def check(self, chat: ChatInput) -> None:
        self._variables(chat)

    def render(self, chat: ChatInput) -> Prompt:
        context = self._context(chat)
        messages = list(map(self._escape, chat.messages))
        return self._encode(self.template.render(messages, context), chat)

    def extend(self, chat: ChatInput, known: int, last_id: int) -> Prompt:
        after_reply = self._text_after(chat.messages[:known], chat.messages[known:], chat)
        endings = {self._tokenizer.token_bytes(i).decode(): i for i in self.eos_ids}
        found = [(at, endings[text]) for text in endings if (at := after_reply.find(text)) >= 0]
        if not found:
            raise CannotExtendError("the template ends a reply with no special token")
        start, end_id = min(found)
        if end_id in self._hands_over and last_id in self.eos_ids and last_id != end_id:
            raise CannotExtendError(
                "the model ended a turn that the template keeps open for a result"
            )

        prompt = self._encode(after_reply[start:], chat)
        stands_in = end_id == self.template.end_of_turn and last_id in self._other_ends
        if last_id == end_id or stands_in:
            del prompt.ids[0]  # The model has written it. After a reply that was cut, we do.
        return prompt

    def _text_after(self, history: list[Message], new: list[Message], chat: ChatInput) -> str:
        """What the template writes after the text of the last message of `history`."""
        context = self._context(chat)
        outline = [self._outline(message, str(number)) for number, message in enumerate(history)]
        outline[-1] = self._outline(history[-1], PLACEHOLDER)
        rendered = self.template.render([*outline, *map(self._escape, new)], context)

        # Up to the last message that is no reply, since Qwen 3 writes a final reply in its own way.
        asked = max((i + 1 for i, m in enumerate(history) if m.role != "assistant"), default=1)
        before = replace(context, add_generation_prompt=False, continue_final_message=False)
        if not rendered.startswith(self.template.render(outline[:asked], before)):
            raise CannotExtendError("the template moves text from earlier turns to the last one")
        return rendered.rpartition(PLACEHOLDER)[2] if PLACEHOLDER in rendered else ""

    def _encode(self, rendered: str, chat: ChatInput) -> Prompt:
        return Prompt.of_text(self.markers.encode(rendered), rendered, chat)

    def _context(self, chat: ChatInput) -> TemplateContext:
        return TemplateContext(
            self.markers.escape_all([tool.definition for tool in chat.tools]) or None,
            self.markers.escape_all(self._variables(chat)),
            chat.opens_reply,
            chat.continues_last_message,
        )

    def _variables(self, chat: ChatInput) -> dict[str, Any]:
        """The request's own, and those that turn thinking on or off."""
        variables = dict(chat.variables)
        if (effort := chat.reasoning_effort) is not None:
            if self._reads_effort:
                variables["reasoning_effort"] = effort
            elif not self._switches and effort != "none":
                raise BadRequestError("This model has no reasoning to set.", "reasoning_effort")
            variables |= dict.fromkeys(self._switches, effort != "none")
        if chat.is_constrained:
            if any(map(variables.get, self._switches)):
                raise grammar_while_thinking()
            variables |= dict.fromkeys(self._switches, False)
        if taken := variables.keys() & (_RESERVED | self._tokenizer.named_tokens.keys()):
            message = f"{quoted(min(taken))} is not a variable that a request may set."
            raise BadRequestError(message, "chat_template_kwargs")
        return variables

    def _escape(self, message: Message) -> dict[str, Any]:
        """A message as templates expect it."""
        escape = self.markers.escape
        is_reply = message.role == "assistant"
        result: dict[str, Any] = {
            "role": self._role(message),
            "content": escape(message.text, is_reply=is_reply),
        }
        if message.name is not None:
            result["name"] = escape(message.name)
        if (call_id := message.answered_call_id) is not None:
            result["tool_call_id"] = escape(call_id)
        if is_reply and (reasoning := message.reasoning):
            result["reasoning_content"] = escape(reasoning)
        if calls := message.tool_calls:
            result["tool_calls"] = self.markers.escape_all(list(map(_call, calls)))
        return result

    def _outline(self, message: Message, word: str) -> dict[str, Any]:
        escape = self.markers.escape
        outline: dict[str, Any] = {"role": self._role(message), "content": word}
        if (call_id := message.answered_call_id) is not None:
            outline["tool_call_id"] = escape(call_id)
        if calls := message.tool_calls:
            outline["content"] = ""
            outline["tool_calls"] = [
                {
                    "id": escape(call.id or ""),
                    "type": "function",
                    "function": {"name": escape(call.name), "arguments": {"x": word}},
                }
                for call in calls
            ]
        return outline

    def _role(self, message: Message) -> str:
        is_unknown = message.role == "developer" and not self._knows_developer
        return "system" if is_unknown else message.role


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.parsed_arguments()}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
