"""Tool calls in a family's markup, with names and arguments that fit the request's tools."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gateway.chat.families import Calls, spellings
from gateway.chat.grammars.arguments import Elements, escape_name, syntax_of
from gateway.chat.grammars.keywords import SchemaError, UnenforceableError
from gateway.chat.grammars.markup import GAP, Markup
from gateway.chat.grammars.schemas import Budget, Document
from gateway.chat.grammars.values import json_format
from gateway.chat.messages import Tool
from gateway.engines.tags.formats import (
    EMPTY,
    Format,
    at_least_once,
    either,
    ended_by,
    lark,
    literal,
    optional,
    parts_of,
    repeated,
    sequence,
)
from gateway.engines.tags.lark import to_lark
from gateway.errors import BadRequestError, quoted

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_IN_AN_EMPTY_SCHEMA = {"type", "properties", "required", "title", "description", "$schema"}
_SPACE = optional(literal(" "))


def arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.parameters or {}
    says_nothing = schema.keys() <= _IN_AN_EMPTY_SCHEMA and not schema.get("required")
    if not schema or (says_nothing and schema.get("properties") == {}):
        return _NO_ARGUMENTS
    return {"type": "object"} | schema


@contextmanager
def naming_faults(tool: Tool) -> Iterator[None]:
    """Around the reading of its schema."""
    try:
        yield
    except (SchemaError, RecursionError) as error:
        fault = error if isinstance(error, SchemaError) else "is nested too deeply"
        message = f"No grammar can be made for {quoted(tool.name)}: its schema {fault}."
        if isinstance(error, UnenforceableError):
            message += " Leave that out, or do not mark the tool as strict."
        raise BadRequestError(message, "tools") from None


class CallFormats:
    """The calls that one request allows."""

    def __init__(self, markup: Markup, calls: Calls, *, are_forced: bool) -> None:
        """Calls that the model chooses to make must fit their schema only if the tool is strict."""
        self._markup, self._calls, self._are_forced = markup, calls, are_forced
        self._syntax = syntax_of(calls)
        self._budget = Budget()

    def run(self, tools: list[Tool], *, is_parallel: bool, is_in_text: bool = False) -> Format:
        """One or more calls. Where free text may part them, as few as the markup allows."""
        calls, loose = self._calls, self._markup.loose
        wrapper = calls.wrapper
        shares_wrapper = wrapper is not None and not calls.wraps_each
        if wrapper is None or shares_wrapper:
            one = self._choice(tools, self._call)
        else:
            one = self._choice(tools, self._wrapped_call)
        if not shares_wrapper:
            one = self._closed(one, wrapper.close if wrapper else "")
        if is_parallel and (shares_wrapper or not is_in_text):
            one = self._several(one)
        if wrapper is None or not shares_wrapper:
            return one
        opening = sequence(loose("wrapper.open", wrapper.open), self._gap(wrapper.open))
        return self._closed(sequence(opening, one), wrapper.close)

    def _several(self, one: Format) -> Format:
        separator, gap = self._exact(self._calls.separator), self._gap(self._calls.separator)
        if separator == EMPTY:  # This halves the tag.
            return at_least_once(sequence(gap, one))
        return sequence(one, repeated(sequence(separator, gap, one)))

    def _choice(self, tools: list[Tool], write: Callable[[Tool], Format]) -> Format:
        """What all tools start with is written once. Free text before it then ends in one way."""
        forms = [parts_of(write(tool)) for tool in tools]
        shared = 0
        while shared < min(map(len, forms)) - 1 and forms[0][shared]["type"] in (
            "token",
            "regex",
            "const_string",
        ):
            if any(form[shared] != forms[0][shared] for form in forms):
                break
            shared += 1
        return sequence(*forms[0][:shared], either(*[sequence(*form[shared:]) for form in forms]))

    def _closed(self, form: Format, close: str | list[str]) -> Format:
        """With the end of its wrapper. Only Lark can hold formats that hold themselves."""
        form = sequence(form, self._gap(close) if close else EMPTY, self._exact(close))
        if not (self._syntax and self._syntax.nests):
            return form
        first, *middle, last = parts_of(form)
        inside = lark(to_lark(sequence(*middle)))
        if last["type"] == "token":
            return sequence(first, ended_by(inside, last))
        return sequence(first, inside, last)

    def _wrapped_call(self, tool: Tool) -> Format:
        wrapper = self._calls.wrapper
        assert wrapper is not None
        opening = self._markup.loose("wrapper.open", wrapper.open, name=tool.name)
        return sequence(opening, self._gap(wrapper.open), self._call(tool))

    def _call(self, tool: Tool) -> Format:
        calls = self._calls
        with naming_faults(tool):
            arguments = self._arguments(tool)
        if calls.syntax == "object":
            name = json.dumps(tool.name, ensure_ascii=False)
            key = json.dumps(spellings(calls.arguments_key)[0])
            heads = literal(f'"name": {name}, {key}:'), literal(f'"name":{name},{key}:')
            arguments = sequence(literal("{"), either(*heads), _SPACE, arguments, literal("}"))
        name = escape_name(tool.name) if calls.escapes_names else tool.name
        opening = self._markup.loose("open", calls.open, name=name)
        before_close = EMPTY if calls.argument else self._gap(calls.close)
        after_open = EMPTY if self._syntax is Elements else self._gap(calls.open)
        return sequence(opening, after_open, arguments, before_close, self._exact(calls.close))

    def _arguments(self, tool: Tool) -> Format:
        # Elements repeat a key in its closing tag, which a grammar can check only for known keys.
        is_checked = self._are_forced or tool.is_strict or self._syntax is Elements
        schema = arguments_schema(tool) if is_checked else {"type": "object"}
        documents = [Document(schema, self._budget, is_strict=tool.is_strict)]
        if self._calls.sorts_keys:
            in_order = Document(schema, self._budget, is_strict=tool.is_strict, sorts_keys=True)
            if repr(in_order.standalone(schema)) != repr(documents[0].standalone(schema)):
                documents.append(in_order)
        if self._syntax is None:
            return either(*[json_format(document, schema) for document in documents])
        return either(*[self._syntax(self._markup, self._calls, d).format() for d in documents])

    def _exact(self, delimiter: str | list[str]) -> Format:
        return self._markup.exact(spellings(delimiter)[0].strip("\n"))

    def _gap(self, delimiter: str | list[str]) -> Format:
        """Tags may stand on lines of their own. Other markup may where the family has a break."""
        return GAP if self._calls.argument or "\n" in spellings(delimiter)[0] else EMPTY
