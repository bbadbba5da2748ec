"""A call's arguments, in each syntax that is not JSON.

xgrammar has styles for several of these. They take a delimiter in any spelling, where the parser
takes only its token, so arguments are composed here from smaller formats.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from gateway.chat.families import Calls, spellings
from gateway.chat.grammars.markup import GAP, Markup
from gateway.chat.grammars.schemas import (
    Document,
    Schema,
    SchemaError,
    count,
    required_keys,
    type_of,
)
from gateway.chat.grammars.strings import bare_string
from gateway.engines.tags.formats import (
    EMPTY,
    Format,
    either,
    in_class,
    json_value,
    letters,
    literal,
    optional,
    repeated,
    sequence,
    text_without,
)

_ANY_TAG_KEY = letters("^" + in_class('<>"&/\n'), 1, 128)
_ANY_BARE_KEY = letters("^" + in_class("<>\"'\\ \t\r\n:=,(){}[]"), 1, 128)
_WORDS: dict[str, dict[str, Any]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None},
}
_MAX_COUNTED_ITEMS = 256


class Arguments(ABC):
    """Writes the arguments of one tool. A syntax says how a key and its value look."""

    nests = False
    """Whether lists and objects are in the syntax too. Such formats may hold themselves."""
    _separator = EMPTY
    _any_key = _ANY_TAG_KEY

    def __init__(self, markup: Markup, calls: Calls, document: Document) -> None:
        self._markup, self._calls, self._document = markup, calls, document
        self._made: dict[str, Format] = {}

    def format(self) -> Format:
        objects = [b for b in self._document.branches(self._document.root) if b["type"] == "object"]
        if not objects:
            raise SchemaError("allows no object")
        return either(*map(self._entries, objects))

    @abstractmethod
    def _entry(self, key: str | Format, schema: Any) -> Format:
        """A key and its value."""

    def _entries(self, schema: Schema) -> Format:
        """Declared keys come in their order. Others are allowed only where none is declared."""
        if "enum" in schema:
            return either(*[self._entries(_only(value)) for value in schema["enum"]])
        properties, required = self._document.properties(schema), required_keys(schema)
        if not properties:
            if (other := schema.get("additionalProperties", True)) is False:
                return EMPTY
            return self._list([], self._entry(self._any_key, other), 0, None)
        self._document.budget.spend(4 * len(properties))
        entries = [(self._entry(key, part), key in required) for key, part in properties.items()]
        if self._separator is EMPTY:
            return sequence(*[entry if needed else optional(entry) for entry, needed in entries])
        some = self._at_least_one(entries)
        return some if required else optional(some)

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

    def _json(self, branch: Schema) -> Format:
        if words := _WORDS.get(branch["type"]):
            allowed = [
                word for word, value in words.items() if value in branch.get("enum", [value])
            ]
            texts = [text for word in allowed for text in self._markup.spellings(word, word)]
            return either(*map(literal, texts))
        return json_value(self._document.standalone(branch))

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
        if isinstance(rest, list):  # As drafts before 2020 write a tuple.
            firsts, rest = rest, False
        if not isinstance(firsts, list):
            raise SchemaError("has a prefixItems of the wrong type")
        least, most = count(schema, "minItems") or 0, count(schema, "maxItems")
        item = EMPTY if rest is False else self._item(rest)
        most = len(firsts) if rest is False else most
        return self._list([self._item(first) for first in firsts], item, least, most)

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
                value = bare_string(markup, branch, close, closing)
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
                return sequence(quote, bare_string(self._markup, branch, self._calls.quote, quote))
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


def _only(value: Any) -> Schema:
    """The schema of just this list or object."""
    if type_of(value) == "array":
        firsts = [{"const": item} for item in value]
        return {"prefixItems": firsts, "items": False, "minItems": len(value)}
    properties = {key: {"const": item} for key, item in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}
