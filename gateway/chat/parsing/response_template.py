"""The reply format that a response template describes, in transformers' notation."""

from __future__ import annotations

import json
from collections.abc import Collection
from itertools import product
from typing import Any

import regex
from transformers.utils.chat_parsing import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from detok import Tokenizer
from gateway.chat.families import Family
from gateway.chat.messages import ChatInput
from gateway.chat.parsing.base import MALFORMED, ParsingPlan, WholeCall
from gateway.chat.parsing.delimited import REASONING_FIELDS, DelimitedParser, Delimiters
from gateway.chat.parsing.plain import PLAIN_PARSING


class ResponseTemplateFormat:
    """A `ReplyFormat` on transformers' parser. It finds delimiters in the text, not in the ids."""

    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        template = family.response_template
        fields = template["fields"]
        self.template = load_response_template(template)
        self.parses_calls = "tool_calls" in fields
        self._rewrites = [(regex.compile(old, regex.DOTALL), new) for old, new in family.rewrites]
        self._reasoning = next(
            (self.template.fields[n] for n in REASONING_FIELDS if n in fields), None
        )
        self._with_calls = Delimiters(template, with_calls=True)
        self._without_calls = Delimiters(template, with_calls=False)

        added, delimiting = tokenizer.added_tokens, _tokens_in(fields, tokenizer)
        self.special_ids = frozenset(added[token] for token in delimiting) & tokenizer.special_ids
        """Those that are delimiters."""
        self._special_tokens = [tokenizer.token_bytes(i).decode() for i in self.special_ids]
        of_turns = [fields.get("content"), self.template.start_anchor_re.pattern]
        self.markers: Collection[str] = delimiting - _tokens_in(
            [*of_turns, tokenizer.named_tokens], tokenizer
        )

    def opens_reasoning(self, prompt_ending: str) -> bool:
        opened = self._opened_by(prompt_ending)
        return bool(opened and self._reasoning and self._reasoning.open_re.fullmatch(opened))

    def plan_parsing(
        self, chat: ChatInput, prompt_ending: str, skip_special_tokens: bool
    ) -> ParsingPlan:
        delimiters = self._with_calls if chat.may_call else self._without_calls
        if not any(field.open_re for field in delimiters.template.fields.values()):
            return PLAIN_PARSING
        opened, tools = self._opened_by(prompt_ending), [tool.definition for tool in chat.tools]

        def make_parser() -> DelimitedParser:
            return DelimitedParser(
                delimiters,
                lambda text: self._read_calls(text, tools),
                opened=opened,
                max_calls=None if chat.parallel_calls else 1,
                skipped=self._special_tokens if skip_special_tokens else (),
            )

        return ParsingPlan(make_parser, self.special_ids)

    def _opened_by(self, prompt: str) -> str:
        """The delimiter with which `prompt` leaves the reply inside a region, or ""."""
        anchors = list(self.template.start_anchor_re.finditer(prompt))
        # With no anchor to say where the reply starts, it may be anywhere near the end.
        replies = [prompt[anchors[-1].end() :]] if anchors else [prompt[-n:] for n in range(1, 32)]
        for reply, field in product(replies, self._without_calls.template.fields.values()):
            opens = list(field.open_re.finditer(reply)) if field.open_re else []
            if opens and not (field.close_re and field.close_re.search(reply, opens[-1].end())):
                return str(opens[-1][0])
        return ""

    def _read_calls(self, text: str, tools: list[dict[str, Any]]) -> list[WholeCall]:
        """The calls in one region, delimiters included. None if it is malformed."""
        try:
            for pattern, replacement in self._rewrites:
                text = pattern.sub(replacement, text)
            found = parse_response(text, self.template, prefix="", tools=tools)
            return _calls_in(found["tool_calls"])
        except MALFORMED:
            return []


def _tokens_in(value: Any, tokenizer: Tokenizer) -> set[str]:
    text = json.dumps(value, ensure_ascii=False).replace("\\", "")
    return {token for token in tokenizer.added_tokens if token in text and not token.isspace()}


def _calls_in(value: Any) -> list[WholeCall]:
    if isinstance(value, list):
        return [call for item in value for call in _calls_in(item)]
    function = value.get("function", value)
    # With no arguments it is a call only if it has nothing else either, unlike {"name", "age"}.
    nothing: Any = {} if function.keys() <= {"name", "type", "id"} else None
    arguments = function.get("arguments", function.get("parameters", nothing))
    return [WholeCall.of(function["name"], arguments)]
