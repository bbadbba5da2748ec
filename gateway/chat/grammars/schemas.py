"""Reads a JSON schema for a grammar: the values that it allows, and each part by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from gateway.errors import quoted

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")

_MAX_PARTS = 200_000
_MAPS = ("properties", "patternProperties")
_NESTED = (
    *("anyOf", "oneOf", "allOf", "items", "prefixItems", "unevaluatedItems", "contains"),
    *(
        "additionalProperties",
        "unevaluatedProperties",
        "propertyNames",
        "not",
        "if",
        "then",
        "else",
    ),
)
_LEFT_OUT = frozenset(
    {
        "$defs",
        "definitions",
        "$id",
        "$schema",
        "$comment",
        "title",
        "description",
        "default",
        "examples",
    }
)
_IGNORED_BY_XGRAMMAR = (
    *("uniqueItems", "contains", "not", "if"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)
_HINTS = {"properties": "object", "items": "array", "prefixItems": "array"}
_TYPE_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


class SchemaError(Exception):
    """A schema that no grammar can be made of. The message completes "its schema"."""


class Budget:
    """Bounds the work for one grammar. References can make a short schema stand for a huge one."""

    def __init__(self) -> None:
        self._left = _MAX_PARTS

    def spend(self, parts: int = 1) -> None:
        self._left -= parts
        if self._left < 0:
            raise SchemaError(f"brings the grammar to over {_MAX_PARTS} parts")


class Document:
    """A whole schema, in which references are looked up."""

    def __init__(self, root: Any, budget: Budget, *, sorts_keys: bool = False) -> None:
        self.root = root
        self.budget = budget
        self._sorts_keys = sorts_keys

    def properties(self, schema: Schema) -> dict[str, Any]:
        """Those that an object may have, in the order in which a grammar asks for them."""
        found = _typed(schema, "properties", {})
        other = schema.get("additionalProperties") or {}
        found = found | {key: other for key in required_keys(schema) if key not in found}
        keys = sorted(found, key=str.lower) if self._sorts_keys else found
        return {key: found[key] for key in keys if found[key] is not False}

    def standalone(self, schema: Any, prefix: str = "d") -> Any:
        """A copy of a part, with no annotations, and with all that it refers to in its `$defs`."""
        names: dict[str, str] = {}
        uncopied: list[str] = []

        def rename(reference: str) -> str:
            if reference not in names:
                names[reference] = f"{prefix}{len(names)}"
                uncopied.append(reference)
            return f"#/$defs/{names[reference]}"

        copy, definitions = self._copy(schema, rename), {}
        while uncopied:
            reference = uncopied.pop()
            definitions[names[reference]] = self._copy(self._look_up(reference), rename)
        return copy | {"$defs": definitions} if definitions else copy

    def branches(self, schema: Any, inside: tuple[str, ...] = ()) -> list[Schema]:
        """Its alternatives. Each has one `type`, and no reference or union on top."""
        self.budget.spend()
        if not isinstance(schema, dict):
            return [] if schema is False else self.branches({})
        own = {k: v for k, v in schema.items() if k not in ("$ref", "allOf", "anyOf", "oneOf")}
        groups = [self.branches(part, inside) for part in _typed(schema, "allOf", [])]
        for key in {"anyOf", "oneOf"} & schema.keys():
            parts = _typed(schema, key, [])
            groups.append([one for part in parts for one in self.branches(part, inside)])
        if reference := _typed(schema, "$ref", ""):
            if reference in inside:
                return []
            groups.append(self.branches(self._look_up(reference), (*inside, reference)))
        found = list(_by_type(own, guesses=not groups))
        for group in groups:
            self.budget.spend(len(found) * len(group))
            found = [both for one in found for other in group if (both := _both(one, other))]
        return found

    def _copy(self, schema: Any, rename: Callable[[str], str]) -> Any:
        self.budget.spend()
        if isinstance(schema, list):
            return [self._copy(part, rename) for part in schema]
        if not isinstance(schema, dict):
            return schema
        copy = {key: value for key, value in schema.items() if key not in _LEFT_OUT}
        self.budget.spend(len(str(copy.get("enum", copy.get("const", copy.get("pattern"))))) // 32)
        if "properties" in copy:
            copy["properties"] = self.properties(schema)
        for key in copy.keys() & _MAPS:
            parts = _typed(copy, key, {})
            copy[key] = {name: self._copy(part, rename) for name, part in parts.items()}
        for key in [key for key in copy if key in _NESTED]:
            copy[key] = self._copy(copy[key], rename)
        if "$ref" in copy:
            copy["$ref"] = rename(_typed(copy, "$ref", ""))
        return copy

    def _look_up(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        found = self.root if start == "#" else None
        try:
            for step in path:
                key = step.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]  # type: ignore[index]
        except (LookupError, TypeError, ValueError):
            found = None
        if not isinstance(found, dict | bool):
            raise SchemaError(f"refers to {quoted(reference)}, which is not a part of it")
        return found


def parts_of_schema(schema: Any) -> Iterator[Schema]:
    """It and every schema in it."""
    todo, maps = [schema], (*_MAPS, "$defs", "definitions")
    while todo:
        part = todo.pop()
        if isinstance(part, list):
            todo += part
        elif isinstance(part, dict):
            yield part
            todo += [part[key] for key in _NESTED if key in part]
            todo += [list(part[key].values()) for key in maps if isinstance(part.get(key), dict)]


def unenforced_keyword(schema: Any) -> str | None:
    """One that xgrammar would pass over in a tag. vLLM checks for these only in a bare schema."""
    for part in parts_of_schema(schema):
        found = [key for key in _IGNORED_BY_XGRAMMAR if part.get(key)]
        if isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1:
            found.append("allOf with several parts")
        if "multipleOf" in part and part.get("type") != "integer":
            found.append("multipleOf on a number")
        if "pattern" in part and part.keys() & {"minLength", "maxLength"}:
            found.append("pattern beside a length")
        if found:
            return found[0]
    return None


def required_keys(schema: Schema) -> dict[str, None]:
    keys = schema.get("required")
    return (
        dict.fromkeys(key for key in keys if isinstance(key, str)) if isinstance(keys, list) else {}
    )


def count(schema: Schema, key: str) -> int | None:
    """The value of `minItems` or the like."""
    value = schema.get(key)
    if value is not None and not (isinstance(value, int | float) and 0 <= value < 2**31):
        raise SchemaError(f"has a {key} that is not a count")
    return None if value is None else int(value)


def type_of(value: Any) -> str:
    return "null" if value is None else _TYPE_OF.get(type(value), "object")


def _typed(schema: Schema, key: str, default: Any) -> Any:
    value = schema.get(key, default)
    if not isinstance(value, type(default)):
        raise SchemaError(f"has a {key} of the wrong type")
    return value


def _by_type(schema: Schema, *, guesses: bool) -> Iterator[Schema]:
    """If `guesses`, one with properties or items and no type means an object or an array."""
    hinted = [kind for key, kind in _HINTS.items() if guesses and key in schema]
    types = schema.get("type") or hinted[:1] or TYPES
    values = [schema["const"]] if "const" in schema else _typed(schema, "enum", [])
    for kind in types if isinstance(types, list | tuple) else [types]:
        if kind not in (*TYPES, "integer"):
            raise SchemaError(f"has the type {quoted(str(kind))}, which JSON lacks")
        fitting = [value for value in values if _common_type(type_of(value), kind)]
        if fitting or not values:
            plain = {key: value for key, value in schema.items() if key not in ("const", "enum")}
            yield plain | {"type": kind} | ({"enum": fitting} if fitting else {})


def _common_type(one: str, other: str) -> str | None:
    return one if one == other else "integer" if {one, other} == {"integer", "number"} else None


def _both(one: Schema, other: Schema) -> Schema | None:
    """What two branches both allow. Where both give the same bound, that of `one` holds."""
    if not (kind := _common_type(one["type"], other["type"])):
        return None
    both = other | one | {"type": kind}
    if "properties" in one and "properties" in other:
        mine, theirs = _typed(one, "properties", {}), _typed(other, "properties", {})
        shared = {key: {"allOf": [mine[key], theirs[key]]} for key in mine if key in theirs}
        both["properties"] = mine | theirs | shared
    if keys := required_keys(one) | required_keys(other):
        both["required"] = list(keys)
    if "enum" in one and "enum" in other:
        theirs = set(map(repr, other["enum"]))
        both["enum"] = [value for value in one["enum"] if repr(value) in theirs]
    return both if both.get("enum") != [] else None
