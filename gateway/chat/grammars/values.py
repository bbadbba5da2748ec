"""Composes the format for a schema's values from smaller formats, in JSON or any other syntax."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any

from gateway.chat.grammars.keywords import Schema, SchemaError
from gateway.chat.grammars.schemas import Document, parts_of_schema
from gateway.chat.json_schemas import type_of
from gateway.engines.tags.formats import (
    EMPTY,
    JSON_LARK,
    MAX_JSON_SPACES,
    Format,
    at_most,
    either,
    in_class,
    json_value,
    lark,
    letters,
    literal,
    optional,
    regex,
    repeated,
    sequence,
)
from gateway.engines.tags.lark import to_lark

_MAX_COUNTED_ITEMS = 256
_MAX_SPELLED_LETTERS = 32
"""Each letter of a `minLength` that is composed here adds about 50 ms to xgrammar's work."""
_ABOUT_KEYS = frozenset({"patternProperties", "propertyNames", "minProperties", "maxProperties"})
_PLAIN_LETTER = r'[^"\\\x00-\x1f]'
_JSON_LETTERS = rf'({_PLAIN_LETTER}|\\["\\/bfnrt]|\\u{"[0-9a-fA-F]" * 4})+'
"""With `*` or with any count in it, xgrammar takes over 100 ms for each mask."""
_JSON_SPACE = optional(letters(in_class(" \t\n"), 1, MAX_JSON_SPACES))
_QUOTE = literal('"')


class Composer(ABC):
    """Lays out the entries of objects and the items of lists. A syntax says how each one looks."""

    _separator = EMPTY
    _any_key: Format

    def __init__(self, document: Document) -> None:
        self._document = document
        self._made: dict[str, Format] = {}

    @abstractmethod
    def _entry(self, key: str | Format, schema: Any) -> Format:
        """A key and its value."""

    @abstractmethod
    def _item(self, schema: Any) -> Format:
        """A value in a list."""

    def _entries(self, schema: Schema) -> Format:
        """Declared keys come in their order. Others are allowed only where none is declared."""
        if "enum" in schema:
            return either(*[self._entries(_only(value)) for value in schema["enum"]])
        document, required = self._document, set(schema.get("required", ()))
        other = schema.get("additionalProperties", True)
        properties = document.properties(schema)
        least, most = schema.get("minProperties", 0), schema.get("maxProperties")
        for keyword in schema.keys() & {"patternProperties", "propertyNames"}:
            document.cannot_enforce(keyword)
        if least > max(len(required), 1):  # Other keys might repeat.
            document.cannot_enforce("minProperties")
        if not properties:
            if other is False and "patternProperties" not in schema:
                return EMPTY
            return self._list([], self._entry(self._any_key, other or {}), min(least, 1), most)
        if most is not None and most < len(properties):
            document.cannot_enforce("maxProperties")
        document.budget.spend(4 * len(properties))
        entries = [(self._entry(key, part), key in required) for key, part in properties.items()]
        if self._separator is EMPTY and (required or not least):
            return sequence(*[entry if needed else optional(entry) for entry, needed in entries])
        some = self._at_least_one(entries)
        return some if required or least else optional(some)

    def _at_least_one(self, entries: list[tuple[Format, bool]]) -> Format:
        """By halves, as a choice of the first entry would repeat every later one."""
        if len(entries) == 1:
            return entries[0][0]
        half = 1 if entries[0][1] else len(entries) // 2
        self._document.budget.spend(len(entries))
        later = [(sequence(self._separator, entry), needed) for entry, needed in entries[half:]]
        both = sequence(
            self._at_least_one(entries[:half]),
            *[entry if needed else optional(entry) for entry, needed in later],
        )
        if any(needed for _, needed in entries[:half]):
            return both
        return either(both, self._at_least_one(entries[half:]))

    def _list(self, firsts: list[Format], item: Format, least: int, most: int | None) -> Format:
        """`firsts`, and then `item` until there are between `least` and `most` in all."""
        if least > _MAX_COUNTED_ITEMS:
            raise SchemaError(f"has a minItems over {_MAX_COUNTED_ITEMS}")
        items = (firsts + [item] * (max(least, 1) - len(firsts)))[:most]
        if not items:
            return EMPTY
        parts = [items[0], *[sequence(self._separator, one) for one in items[1:]]]
        more = sequence(self._separator, item)
        if most is None:
            parts.append(repeated(more))
        elif most > len(items):
            parts.append({"type": "repeat", "min": 0, "max": most - len(items), "content": more})
        return sequence(*parts) if least else optional(sequence(*parts))

    def _branches(self, schema: Any) -> list[Schema]:
        if branches := self._document.branches(schema):
            return branches
        raise SchemaError("has a part that allows no value")

    def _contents(self, branch: Schema) -> Format:
        """What is inside a list or an object, for a syntax that nests. It may hold itself."""
        name = repr(branch)
        self._document.budget.spend(len(name) // 64)
        if name not in self._made:
            made: Format = {"type": "or"}
            self._made[name] = made
            is_object = branch["type"] == "object"
            made["elements"] = [self._entries(branch) if is_object else self._items(branch)]
        return self._made[name]

    def _items(self, schema: Schema) -> Format:
        if "enum" in schema:
            return either(*[self._items(_only(value)) for value in schema["enum"]])
        firsts, rest = schema.get("prefixItems", []), schema.get("items", {})
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        item = EMPTY if rest is False else self._item(rest)
        if rest is False and (most is None or most > len(firsts)):
            most = len(firsts)
        return self._list([self._item(first) for first in firsts], item, least, most)


class _Json(Composer):
    _separator = literal(",")
    _any_key = sequence(_QUOTE, optional(regex(_JSON_LETTERS)), _QUOTE)

    def value(self, schema: Any) -> Format:
        return either(*map(self._value, self._branches(schema)))

    def _entry(self, key: str | Format, schema: Any) -> Format:
        written = literal(json.dumps(key, ensure_ascii=False)) if isinstance(key, str) else key
        return sequence(_JSON_SPACE, written, literal(":"), self._item(schema))

    def _item(self, schema: Any) -> Format:
        return sequence(_JSON_SPACE, self.value(schema))

    def _value(self, branch: Schema) -> Format:
        if branch["type"] in ("array", "object"):
            opening, closing = map(literal, "[]" if branch["type"] == "array" else "{}")
            return sequence(opening, self._contents(branch), _JSON_SPACE, closing)
        if not _is_counted_string(branch):
            return json_value(self._document.standalone(branch))
        least = branch.get("minLength", 0)
        text = at_most(branch.get("maxLength"), regex(_PLAIN_LETTER * (least - 1) + _JSON_LETTERS))
        return sequence(_QUOTE, text if least else optional(text), _QUOTE)


def json_format(document: Document, schema: Any) -> Format:
    """The JSON that a part of `document` allows.

    In a string that has a length, xgrammar's own JSON allows no escape, and so no quote or line
    break. JSON with such a string is composed here instead.
    """
    plain = document.standalone(schema)
    parts = list(parts_of_schema(plain))
    if not any(map(_is_counted_string, parts)) or any(_ABOUT_KEYS & part.keys() for part in parts):
        return json_value(plain)
    return lark(JSON_LARK + to_lark(_Json(document).value(schema)))


def _is_counted_string(schema: Schema) -> bool:
    if (
        "enum" in schema
        or schema.get("maxLength") == 0
        or not schema.keys() & {"minLength", "maxLength"}
    ):
        return False
    return "string" in schema.get("type", "") and schema.get("minLength", 0) <= _MAX_SPELLED_LETTERS


def _only(value: Any) -> Schema:
    """The schema of just this list or object."""
    if type_of(value) == "array":
        firsts = [{"const": item} for item in value]
        return {"prefixItems": firsts, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
