"""Reads a JSON schema for a grammar: the values that it allows, and each part by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gateway.chat.grammars.keywords import (
    LOWER_BOUNDS,
    UPPER_BOUNDS,
    Schema,
    SchemaError,
    UnenforceableError,
    allows_nothing,
    enforced_keywords,
)
from gateway.chat.json_schemas import look_up, type_of
from gateway.errors import quoted

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MAX_PARTS = 200_000
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_SINGLES = ("items", "additionalProperties", "propertyNames")
_LISTS = ("anyOf", "oneOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "$defs")
_HINTS = {"properties": "object", "items": "array", "prefixItems": "array"}


class Budget:
    """Bounds the work for one grammar. References can make a short schema stand for a huge one."""

    def __init__(self) -> None:
        self._left = _MAX_PARTS

    def spend(self, parts: int = 1) -> None:
        self._left -= parts
        if self._left < 0:
            raise SchemaError(f"brings the grammar to over {_MAX_PARTS} parts")


class Document:
    """A whole schema, in which references are looked up.

    If it `is_strict`, a keyword that no grammar can enforce is refused. Otherwise it is left to the
    model, as OpenAI leaves the whole schema of a tool that is not strict.
    """

    def __init__(
        self, root: Any, budget: Budget, *, is_strict: bool, sorts_keys: bool = False
    ) -> None:
        self.root = root
        self.budget = budget
        self._is_strict = is_strict
        self._sorts_keys = sorts_keys

    def cannot_enforce(self, keyword: str) -> None:
        if self._is_strict:
            raise UnenforceableError(f"has {keyword}, which cannot be enforced")

    def properties(self, schema: Schema) -> dict[str, Any]:
        """Those that an object may have, in the order in which a grammar asks for them."""
        found, other = schema.get("properties", {}), schema.get("additionalProperties") or {}
        found = found | {key: other for key in schema.get("required", ()) if key not in found}
        keys = sorted(found, key=str.lower) if self._sorts_keys else found
        return {key: found[key] for key in keys if not allows_nothing(found[key])}

    def standalone(self, schema: Any, prefix: str = "d") -> Schema:
        """A copy of a part that xgrammar can enforce, with all that it refers to in `$defs`."""
        names: dict[str, str] = {}
        uncopied: list[tuple[str, str | Schema]] = []

        def refer_to(part: str | Schema) -> Schema:
            key = repr(part)
            self.budget.spend(len(key) // 64)
            if key not in names:
                names[key] = f"{prefix}{len(names)}"
                uncopied.append((names[key], part))
            return {"$ref": f"#/$defs/{names[key]}"}

        copy, definitions = self._copy(schema, refer_to), {}
        while uncopied:
            name, part = uncopied.pop()
            whole = self._look_up(part) if isinstance(part, str) else {"anyOf": self.branches(part)}
            definitions[name] = self._copy(whole, refer_to)
        return copy | {"$defs": definitions} if definitions else copy

    def branches(self, schema: Any, inside: tuple[str, ...] = ()) -> list[Schema]:
        """Its alternatives. Each has one `type`, and no reference or union on top."""
        if allows_nothing(schema):
            return []
        schema = self._keywords(schema)
        groups = [self.branches(part, inside) for part in schema.get("allOf", ())]
        for parts in (schema[key] for key in ("anyOf", "oneOf") if key in schema):
            groups.append([one for part in parts for one in self.branches(part, inside)])
        if reference := schema.get("$ref"):
            if reference in inside:
                return []
            groups.append(self.branches(self._look_up(reference), (*inside, reference)))
        own = {key: value for key, value in schema.items() if key not in _COMBINING}
        found = list(_by_type(own, guesses=not groups))
        for group in groups:
            self.budget.spend(len(found) * len(group))
            found = [both for one in found for other in group if (both := self._both(one, other))]
        return found

    def _keywords(self, given: Any) -> Schema:
        schema: Schema = given if isinstance(given, dict) else {}
        long_values = [schema.get(key) for key in ("enum", "const", "pattern", "required", "type")]
        self.budget.spend(1 + len(schema) // 16 + len(str(long_values)) // 128)
        schema = enforced_keywords(schema, self.cannot_enforce)
        if "propertyNames" in schema:
            self._rewrite_names(schema)
        patterns = len(schema.get("patternProperties", ()))
        if patterns + ("properties" in schema) + ("propertyNames" in schema) > 1:
            self.cannot_enforce("several kinds of key in one object")
        return schema

    def _rewrite_names(self, schema: Schema) -> None:
        """Keys that are listed become properties, which every syntax and library has."""
        kinds = [
            kind for kind in self.branches(schema["propertyNames"]) if kind["type"] == "string"
        ]
        if all("enum" in kind for kind in kinds):
            declared, other = schema.get("properties", {}), schema.get("additionalProperties", {})
            names = [name for kind in kinds for name in kind["enum"]]
            schema["properties"] = {name: declared.get(name, other) for name in names}
            schema["additionalProperties"] = False
            del schema["propertyNames"]
        elif any(kind.keys() <= {"type", "format"} for kind in kinds):
            del schema["propertyNames"]

    def _copy(self, schema: Any, refer_to: Callable[[str | Schema], Schema]) -> Schema:
        """`refer_to` takes a reference, or a schema whose parts must be merged."""
        if allows_nothing(schema):
            raise SchemaError("has a part that allows no value")
        copy = self._keywords(schema)
        if _must_be_merged(copy):
            return refer_to(copy)
        if "$ref" in copy:
            return refer_to(copy["$ref"])
        if properties := self.properties(copy):
            copy["properties"] = properties
        elif copy.pop("properties", None):
            copy.setdefault("additionalProperties", False)
        elif "minProperties" in copy and "patternProperties" not in copy:
            copy.setdefault("additionalProperties", True)  # xgrammar would allow no key.
        for key, value in copy.items():
            if key in _SINGLES:
                copy[key] = not allows_nothing(value) and self._copy(value, refer_to)
            elif key in _MAPS:
                copy[key] = {name: self._copy(part, refer_to) for name, part in value.items()}
            elif key == "prefixItems":
                copy[key] = [self._copy(part, refer_to) for part in value]
            elif key in _LISTS:
                options = [part for part in value if not allows_nothing(part)] or [False]
                copy[key] = [self._copy(part, refer_to) for part in options]
        return copy

    def _look_up(self, reference: str) -> Any:
        found = look_up(self.root, reference)
        if not isinstance(found, dict | bool):
            raise SchemaError(f"refers to {quoted(reference)}, which is not a part of it")
        return found

    def _both(self, one: Schema, other: Schema) -> Schema | None:
        """What two branches both allow. An object may have the properties of either."""
        if not (kind := _common_type(one["type"], other["type"])):
            return None
        both = other | one | {"type": kind}
        self.budget.spend(
            sum(len(x.get("properties", ())) + len(x.get("enum", ())) for x in (one, other)) // 16
        )
        for key in one.keys() & other.keys() - {"type", "format"}:
            mine, theirs = one[key], other[key]
            if key in LOWER_BOUNDS or key in UPPER_BOUNDS:
                both[key] = max(mine, theirs) if key in LOWER_BOUNDS else min(mine, theirs)
            elif key in _SINGLES:
                both[key] = _all_of(mine, theirs)
            elif key == "properties":
                shared = {
                    name: _all_of(mine[name], theirs[name]) for name in mine if name in theirs
                }
                both[key] = mine | theirs | shared
            elif key == "required":
                both[key] = list(dict.fromkeys(mine + theirs))
            elif key == "enum":
                allowed = set(map(repr, theirs))
                both[key] = [value for value in mine if repr(value) in allowed]
            elif mine != theirs:
                self.cannot_enforce(f"two of {key} for one value")
        return None if allows_nothing(both) else self._keywords(both)


def parts_of_schema(schema: Schema) -> Iterator[Schema]:
    """What `Document.standalone` has made, and every schema in it."""
    todo = [schema]
    while todo:
        yield (part := todo.pop())
        todo += [part[key] for key in _SINGLES if part.get(key)]
        todo += [inner for key in _LISTS for inner in part.get(key, ())]
        todo += [inner for key in _MAPS for inner in part.get(key, {}).values()]


def _must_be_merged(schema: Schema) -> bool:
    """xgrammar reads nothing beside a reference or a union, and no bound that lacks a type."""
    if "allOf" in schema:
        return True
    if any(key in schema for key in _COMBINING):
        return len(schema) > 1
    return bool(schema) and not schema.keys() & {"type", "enum", "const"}


def _by_type(schema: Schema, *, guesses: bool) -> Iterator[Schema]:
    """If `guesses`, one with properties or items and no type means an object or an array."""
    hinted = [kind for key, kind in _HINTS.items() if guesses and key in schema]
    types = schema.get("type") or hinted[:1] or _TYPES
    values = [schema["const"]] if "const" in schema else schema.get("enum", [])
    for kind in [types] if isinstance(types, str) else types:
        fitting = [value for value in values if _common_type(type_of(value), kind)]
        if fitting or not values:
            plain = {key: value for key, value in schema.items() if key not in ("const", "enum")}
            yield plain | {"type": kind} | ({"enum": fitting} if fitting else {})


def _common_type(one: str, other: str) -> str | None:
    return one if one == other else "integer" if {one, other} == {"integer", "number"} else None


def _all_of(one: Any, other: Any) -> Any:
    return False if allows_nothing(one) or allows_nothing(other) else {"allOf": [one, other]}
