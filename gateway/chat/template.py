"""The model's chat template: messages in, the ids that transformers would give out."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json
from transformers.utils.chat_template_utils import render_jinja_template

from detok import Tokenizer
from gateway.chat.rendering.markers import Markers
from gateway.chat.reply_format import ReplyFormat
from gateway.errors import BadRequestError, quoted
from gateway.json_limits import MAX_VALUES, count_values, too_many_values
from schemas.messages import Message, TemplateFields, ToolCall

SEAM = "\udb7e"
"""Put in a message to find its place in the rendered text. No request can hold it."""

_CODE = re.compile(r"\{[%{].*?[%}]\}", re.DOTALL)
_RESERVED = frozenset(
    {
        *("self", "messages", "conversations", "tools", "chat_template"),
        *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
    }
)


@dataclass(frozen=True, slots=True)
class Context:
    """All that a template reads beside the messages, with markers escaped."""

    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, sources: dict[str, str], reply_format: ReplyFormat | None
    ) -> None:
        """`sources` are named as in transformers: `default`, and perhaps `tool_use`."""
        self._tokenizer = tokenizer
        self._sources = sources
        self.source = "\n".join(sources.values())
        self.variables = frozenset(
            re.findall(r"(?<![\w.'\"|<])\w+", " ".join(_CODE.findall(self.source)))
        )
        """Names in the template's code, among them all the variables that it reads."""
        self.markers = Markers(tokenizer, self.source, reply_format.markers if reply_format else ())
        self._one_call_each = False
        self.end_of_turn = self._find_end_of_turn()
        self._one_call_each = self._renders_calls(1) and not self._renders_calls(2)

    def context(self, options: TemplateFields, **variables: Any) -> Context:
        variables = options.chat_template_kwargs | variables
        if taken := variables.keys() & (_RESERVED | self._tokenizer.named_tokens.keys()):
            message = f"{quoted(min(taken))} is not a variable that a request may set."
            raise BadRequestError(message, "chat_template_kwargs")
        if options.continue_final_message and options.add_generation_prompt:
            raise BadRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        return Context(
            self.markers.escape_all([tool.as_sent() for tool in options.tools]) or None,
            self.markers.escape_all(variables),
            not options.continue_final_message and options.add_generation_prompt is not False,
            options.continue_final_message,
        )

    def escape(self, message: Message) -> dict[str, Any]:
        """A message as templates expect it."""
        escape = self.markers.escape
        is_reply = message.role == "assistant"
        knows_role = message.role != "developer" or "developer" in self.source
        result: dict[str, Any] = {
            "role": message.role if knows_role else "system",
            "content": escape(text_of(message), is_reply=is_reply),
        }
        if message.name is not None:
            result["name"] = escape(message.name)
        if message.tool_call_id is not None:
            result["tool_call_id"] = escape(message.tool_call_id)
        if is_reply and (reasoning := reasoning_of(message)):
            result["reasoning_content"] = escape(reasoning)
        if message.tool_calls:
            result["tool_calls"] = self.markers.escape_all(list(map(_call, message.tool_calls)))
        return result

    def render(self, messages: list[dict[str, Any]], context: Context) -> str:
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
            self.render([{"role": "user", "content": "?"}, reply], Context(None, {}, False))
        except BadRequestError:
            return False
        return True

    def _find_end_of_turn(self) -> int | None:
        """The special token that the template writes after a reply. It need not be the EOS."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": SEAM}]
        after = self.render(chat, Context(None, {}, False)).partition(SEAM)[2].strip()
        ids = self._tokenizer.encode(after, add_special_tokens=False)
        return ids[0] if ids and ids[0] in self._tokenizer.special_ids else None


def _split_calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def text_of(message: Message) -> str:
    if isinstance(message.content, str):
        return message.content or message.refusal or ""
    return "\n".join(part.text for part in message.content)


def reasoning_of(message: Message) -> str:
    return message.reasoning_content or message.reasoning or ""


def check_arguments(messages: list[Message]) -> None:
    """Arguments are JSON inside strings, so the limit on a body's values has not seen them."""
    given = [call.function.arguments for message in messages for call in message.tool_calls]
    texts = [arguments for arguments in given if isinstance(arguments, str)]
    if sum(map(len, texts)) <= MAX_VALUES:
        return
    if sum(count_values(text.encode()).total for text in texts) > MAX_VALUES:
        raise too_many_values("The arguments of all tool calls", "messages")


def arguments_of(call: ToolCall) -> Any:
    arguments = call.function.arguments
    if not isinstance(arguments, str):
        return arguments
    try:
        return from_json(arguments.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        message = f"The arguments of the call to {quoted(call.function.name)} are not valid JSON."
        raise BadRequestError(message, "messages") from None


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": arguments_of(call)}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
