"""A call's arguments, in each syntax that is not JSON.

xgrammar has styles for several of these. They take a delimiter in any spelling, where the parser
takes only its token, so arguments are composed here from smaller formats.
"""

from __future__ import annotations

from typing import Any

from gateway.chat.families import Calls, spellings
from gateway.chat.grammars.keywords import Schema, SchemaError
from gateway.chat.grammars.markup import GAP, Markup
from gateway.chat.grammars.schemas import Document
from gateway.chat.grammars.strings import bare_string
from gateway.chat.grammars.values import Composer, json_format
from gateway.engines.tags.formats import (
    Format,
    either,
    in_class,
    letters,
    literal,
    optional,
    repeated,
    sequence,
    text_without,
)

_ANY_TAG_KEY = letters("^" + in_class('<>"&/\n'), 1, None)
_ANY_BARE_KEY = letters("^" + in_class("<>\"'\\ \t\r\n:=,(){}[]"), 1, None)
_WORDS: dict[str, dict[str, Any]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None},
}


class Arguments(Composer):
    """Writes the arguments of one tool."""

    nests = False
    """Whether lists and objects are in the syntax too. Such formats may hold themselves."""
    _any_key = _ANY_TAG_KEY

    def __init__(self, markup: Markup, calls: Calls, document: Document) -> None:
        super().__init__(document)
        self._markup, self._calls = markup, calls

    def format(self) -> Format:
        objects = [b for b in self._document.branches(self._document.root) if b["type"] == "object"]
        if not objects:
            raise SchemaError("allows no object")
        return either(*map(self._entries, objects))

    def _json(self, branch: Schema) -> Format:
        if words := _WORDS.get(branch["type"]):
            allowed = [
                word for word, value in words.items() if value in branch.get("enum", [value])
            ]
            texts = [text for word in allowed for text in self._markup.spellings(word, word)]
            return either(*map(literal, texts))
        return json_format(self._document, branch)

    def _item(self, schema: Any) -> Format:
        return self._entry("item", schema)


class Tags(Arguments):
    """Each value is between two tags. A string is bare, and anything else is JSON."""

    def _entry(self, key: str | Format, schema: Any) -> Format:
        markup, calls = self._markup, self._calls
        assert calls.argument is not None
        if isinstance(key, str) and calls.escapes_names:
            key = escape_name(key)
        close = spellings(calls.argument.close)[0]
        closing = markup.exact(close, key=key)
        openings = markup.spellings("argument.open", calls.argument.open)
        branches = self._branches(schema)
        if not self.nests and not calls.string_type and any(map(_is_any_string, branches)):
            branches = [{"type": "string"}]  # Every other value is also such a string.
        values: dict[str, list[Format]] = {}
        for branch in branches:
            if branch["type"] == "string":
                value = bare_string(markup, branch, close, key, is_in_lark=self.nests)
            else:
                value = sequence(self._not_string(branch), closing)
            values.setdefault(self._type_name(branch["type"]), []).append(value)
        typed = [
            sequence(
                either(*[markup.exact(o, key=key, type=name) for o in openings]), either(*forms)
            )
            for name, forms in values.items()
        ]
        return either(*typed) if self.nests else sequence(either(*typed), GAP)

    def _not_string(self, branch: Schema) -> Format:
        return self._json(branch)

    def _type_name(self, kind: str) -> str:
        calls = self._calls
        if kind == "string" or not calls.string_type:
            return calls.string_type
        return calls.other_type or ("number" if kind == "integer" else kind)


class Elements(Tags):
    """As `Tags`, but lists and objects are tags inside tags."""

    nests = True

    def _not_string(self, branch: Schema) -> Format:
        is_nested = branch["type"] in ("array", "object")
        return self._contents(branch) if is_nested else self._json(branch)


class Literals(Arguments):
    """Keyword arguments as in Python. Inside a list or an object the values are JSON."""

    _separator = sequence(literal(","), optional(literal(" ")))
    _any_key = _ANY_BARE_KEY

    def _entry(self, key: str | Format, schema: Any) -> Format:
        opening = self._markup.exact("{key}" + self._calls.assign, key=key)
        return sequence(opening, self._item(schema))

    def _item(self, schema: Any) -> Format:
        return either(*map(self._value, self._branches(schema)))

    def _value(self, branch: Schema) -> Format:
        forms = [self._json(branch)]
        if _is_any_string(branch):
            plain = text_without("'\\\n\r\0")
            escaped = sequence(literal("\\"), either(*map(literal, "\\'\"nrt")), plain)
            forms.append(sequence(literal("'"), plain, repeated(escaped), literal("'")))
        elif branch["type"] == "string":
            forms += [literal(repr(value)) for value in branch.get("enum", [])]
        return either(*forms)


class QuotedLiterals(Literals):
    """At every depth, keys are bare and strings stand between two of the family's `quote`."""

    nests = True

    def _value(self, branch: Schema) -> Format:
        match branch["type"]:
            case "string":
                quote = self._markup.exact(self._calls.quote)
                return sequence(
                    quote, bare_string(self._markup, branch, self._calls.quote, is_in_lark=True)
                )
            case "array":
                return sequence(literal("["), self._contents(branch), literal("]"))
            case "object":
                return sequence(literal("{"), self._contents(branch), literal("}"))
        return self._json(branch)


def syntax_of(calls: Calls) -> type[Arguments] | None:
    """None for JSON."""
    literals = QuotedLiterals if calls.quote else Literals
    return {"tags": Tags, "elements": Elements, "literals": literals}.get(calls.syntax)


def escape_name(name: str) -> str:
    return name.replace("&", "&amp;").replace('"', "&quot;")


def _is_any_string(branch: Schema) -> bool:
    limits = {"enum", "pattern", "format", "minLength", "maxLength"}
    return branch["type"] == "string" and not limits & branch.keys()
