"""Which kinds of JSON value a tool's schema allows at some place in its arguments.

It follows local references, `anyOf`, `oneOf`, `allOf`, `enum`, `const` and lists of types. Each
node is visited once, whatever cycles the schema has. What makes no sense allows every kind.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from gateway.chat.json_schemas import look_up, type_named, type_of

Kinds = frozenset[str]
ANY_KIND: Kinds = frozenset({"string", "integer", "fraction", "boolean", "null", "array", "object"})

_MAX_DEPTH = 64


class Shape:
    """The schemas that may describe one value."""

    def __init__(self, *schemas: Any, outer: Shape | None = None) -> None:
        """With no `outer` value, it is the whole of the arguments, which have one schema."""
        self._schemas = schemas
        self._root: Any = outer._root if outer else schemas[0]
        self._known: dict[int, Kinds] = outer._known if outer else {}
        """The kinds of each node that has been visited, by its `id`."""
        self._members: dict[str | None, Shape] = {}

    @cached_property
    def kinds(self) -> Kinds:
        each = [self._kinds_of(schema, 0) for schema in self._schemas]
        return frozenset[str]().union(*(k for k in each if k != ANY_KIND)) or ANY_KIND

    @cached_property
    def properties(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for branch in self._branches:
            if isinstance(properties := branch.get("properties"), dict):
                for key, schema in properties.items():
                    found.setdefault(key, []).append(schema)
        return found

    def member(self, key: str) -> Shape:
        name = key if key in self.properties else None
        if name not in self._members:
            schemas = self.properties.get(key) or self._other_members()
            self._members[name] = Shape(*schemas, outer=self)
        return self._members[name]

    def item(self, index: int) -> Shape:
        by_place = [places[index] for places in self._tuples if index < len(places)]
        return Shape(*by_place, outer=self) if by_place else self._any_item

    @cached_property
    def _tuples(self) -> list[list[Any]]:
        given = self._values_of("prefixItems") + self._values_of("items")
        return [places for places in given if isinstance(places, list)]

    @cached_property
    def _any_item(self) -> Shape:
        return Shape(*self._values_of("items"), outer=self)

    def _other_members(self) -> list[Any]:
        """The schemas of all patterns, as it could take long to run a client's pattern on a key."""
        patterns = [p for p in self._values_of("patternProperties") if isinstance(p, dict)]
        return self._values_of("additionalProperties") + [s for p in patterns for s in p.values()]

    def _values_of(self, keyword: str) -> list[Any]:
        return [branch[keyword] for branch in self._branches if keyword in branch]

    @cached_property
    def _branches(self) -> list[dict[str, Any]]:
        """The schemas, and all that they refer to or are combined from."""
        found: dict[int, dict[str, Any]] = {}
        waiting = list(self._schemas)
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [self._referred_to(schema), schema.get("then"), schema.get("else")]
                for keyword in ("allOf", "anyOf", "oneOf"):
                    waiting += _list(schema.get(keyword))
        return list(found.values())

    def _kinds_of(self, schema: Any, depth: int) -> Kinds:
        known = self._known
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return ANY_KIND
        if id(schema) not in known:
            known[id(schema)] = frozenset()  # A cycle adds no kind.
            kinds = ANY_KIND.intersection(*_own_limits(schema))
            for part in (self._referred_to(schema), *_list(schema.get("allOf"))):
                kinds &= self._kinds_of(part, depth + 1)
            for keyword in ("anyOf", "oneOf"):
                if options := _list(schema.get(keyword)):
                    kinds &= {k for o in options for k in self._kinds_of(o, depth + 1)}
            known[id(schema)] = kinds | {"null"} if schema.get("nullable") is True else kinds
        return known[id(schema)]

    def _referred_to(self, schema: dict[str, Any]) -> Any:
        reference = schema.get("$ref")
        return look_up(self._root, reference) if isinstance(reference, str) else None


def _own_limits(schema: dict[str, Any]) -> Iterator[set[str]]:
    stated = schema.get("type")
    if kinds := set(filter(None, map(type_named, _list(stated) or [stated]))):
        yield kinds - {"number"} | {"integer", "fraction"} if "number" in kinds else kinds
    elif "properties" in schema or "items" in schema:
        yield {"object" if "properties" in schema else "array"}
    if values := [schema["const"]] if "const" in schema else _list(schema.get("enum")):
        yield {"fraction" if isinstance(value, float) else type_of(value) for value in values}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
