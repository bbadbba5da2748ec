"""The `ReplyFormat` that a response template describes, in transformers' notation."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from functools import partial
from itertools import product
from typing import Any

from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from detok import Tokenizer
from gateway.chat.messages import ChatInput
from gateway.chat.parsing.base import ParsingPlan, TextOptions
from gateway.chat.parsing.cursor import MalformedError
from gateway.chat.parsing.marks import Marks
from gateway.chat.parsing.parser import ReplySyntax
from gateway.chat.parsing.plain import PLAIN_PARSING
from gateway.chat.parsing.shapes import Shape
from gateway.chat.parsing.tag_values import TagValue
from gateway.chat.parsing.template_reader import (
    REASONING_FIELDS,
    SPLITTER,
    Regions,
    TemplateReader,
)
from gateway.chat.rendering.base import Prompt

_UNTYPED = ("xml-inline", "kv-lines")
"""The parsers of a template's `content` to which every value is text."""
_MALFORMED = (MalformedError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""What reading a call may raise, if the model wrote something else."""


class ResponseTemplateFormat:
    """A format on transformers' parser, which gives a call only once it is whole."""

    def __init__(self, template: dict[str, Any], tokenizer: Tokenizer) -> None:
        fields = template["fields"]
        self._tokenizer = tokenizer
        self._template = load_response_template(template)
        self.parses_calls = "tool_calls" in fields
        self._is_untyped = fields.get("tool_calls", {}).get("content") in _UNTYPED
        self._reasoning = next(
            (self._template.fields[n] for n in REASONING_FIELDS if n in fields), None
        )
        self._marks = marks = _marks_in(fields, tokenizer)
        self._with_calls = Regions(template, marks, with_calls=True)
        self._without_calls = Regions(template, marks, with_calls=False)
        delimiters = [field.get(side) for field in fields.values() for side in ("open", "close")]
        self._tags = {*marks.tokens, *(d.strip() for d in delimiters if isinstance(d, str))} - {""}
        anchor = self._template.start_anchor_re.pattern
        of_turns = _marks_in([fields.get("content"), anchor, tokenizer.named_tokens], tokenizer)
        self.markers: Collection[str] = set(marks.tokens).difference(of_turns.tokens)

    def opens_reasoning(self, chat: ChatInput, prompt: Prompt) -> bool:
        opened = self._opened_by(prompt.ending)
        return bool(opened and self._reasoning and self._reasoning.open_re.fullmatch(opened))

    def plan_parsing(self, chat: ChatInput, prompt: Prompt, options: TextOptions) -> ParsingPlan:
        regions = self._with_calls if chat.may_call else self._without_calls
        if not any(field.open_re for field in regions.template.fields.values()):
            return PLAIN_PARSING
        read_calls = partial(
            self._read_calls, {tool.name: Shape(tool.parameters) for tool in chat.tools}
        )
        reader = partial(TemplateReader, regions, read_calls, self._opened_by(prompt.ending))
        return ReplySyntax(
            tokenizer=self._tokenizer,
            marks=self._marks,
            read=lambda parts, cursor: reader(parts).read(cursor),
            prompt_ids=prompt.ids,
            options=options,
            tags=self._tags,
            max_calls=None if chat.parallel_calls else 1,
            holds_space=regions.has_calls,
        ).plan()

    def _opened_by(self, prompt: str) -> str:
        """The delimiter with which `prompt` leaves the reply inside a region, or ""."""
        anchors = list(self._template.start_anchor_re.finditer(prompt))
        # With no anchor to say where the reply starts, it may be anywhere near the end.
        replies = [prompt[anchors[-1].end() :]] if anchors else [prompt[-n:] for n in range(1, 32)]
        for reply, field in product(replies, self._without_calls.template.fields.values()):
            opens = list(field.open_re.finditer(reply)) if field.open_re else []
            if opens and not (field.close_re and field.close_re.search(reply, opens[-1].end())):
                return str(opens[-1][0])
        return ""

    def _read_calls(
        self, tools: Mapping[str, Shape], call: str, close: str
    ) -> list[tuple[str, str]]:
        # A closing pattern that looks ahead matches nothing here, where no text follows it.
        is_closed = (pattern := self._template.fields["tool_calls"].close_re) and pattern.match(
            close
        )
        try:
            found = parse_response(call + close * bool(is_closed), self._template, prefix="")
            return [
                (name, self._json_of(arguments, tools.get(name, Shape(None))))
                for name, arguments in _calls_in(found["tool_calls"])
            ]
        except _MALFORMED:
            return []

    def _json_of(self, arguments: dict[str, Any], shape: Shape) -> str:
        """We give text its type, as transformers follows no `$ref` and rounds long numbers."""
        members = []
        for key, value in arguments.items():
            pieces = [_dump(key), ": "]
            if self._is_untyped and isinstance(value, str) and key in shape.properties:
                typed = TagValue(shape.member(key).kinds, self._marks, pieces.append)
                typed.add(value.replace(SPLITTER, ""))
                typed.end()
            else:
                pieces.append(_dump(value))
            members.append("".join(pieces))
        return "{" + ", ".join(members) + "}"


def _marks_in(value: Any, tokenizer: Tokenizer) -> Marks:
    """Of a template's literals, and of its patterns with their backslashes left out."""
    written = json.dumps(value, ensure_ascii=False)
    return Marks(tokenizer, [written.replace("\\", "")])


def _calls_in(value: Any) -> list[tuple[str, dict[str, Any]]]:
    if isinstance(value, list):
        return [call for item in value for call in _calls_in(item)]
    function = value.get("function", value)
    # With no arguments it is a call only if it has nothing else either, unlike {"name", "age"}.
    nothing: Any = {} if function.keys() <= {"name", "type", "id"} else None
    name, arguments = (
        function["name"],
        function.get("arguments", function.get("parameters", nothing)),
    )
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
        raise ValueError("Not a tool call")
    return [(name, arguments)]


def _dump(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False).replace(SPLITTER, "")
    return text.encode().decode()  # Half of a character raises, as no reply can hold it.
