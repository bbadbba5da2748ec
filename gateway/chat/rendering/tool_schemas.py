"""Simpler definitions of tools, for a template that fails on the ones that a client sent."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

from gateway.chat.rendering.template import Json

_TYPES = ("string", "integer", "number", "boolean", "array", "object")


def simpler_tools(tools: list[Json]) -> Iterator[list[Json]]:
    """The same tools, each time with less for a template to stumble over, and nothing left out."""
    for simplify in (_as_sent, _completed, _described):
        yield [_tool(tool, simplify) for tool in tools]


def _tool(tool: Json, simplify: Callable[[Any], Any]) -> Json:
    function = {key: value for key, value in tool["function"].items() if value is not None}
    function.setdefault("description", "")
    schema = dict(function.get("parameters") or {})
    schema.setdefault("type", "object")
    properties = schema.get("properties")
    listed = properties if isinstance(properties, dict) else {}
    if simplify is _described:
        function["description"] += f" Its arguments have this JSON schema: {_json(schema)}"
        required = schema.get("required")
        names = [n for n in required if isinstance(n, str)] if isinstance(required, list) else []
        schema = {"type": "object", "required": names}
    schema["properties"] = {name: simplify(value) for name, value in listed.items()}
    return tool | {"function": function | {"parameters": schema}}


def _as_sent(schema: Any) -> Any:
    return schema


def _completed(schema: Any) -> Json:
    """With one type and a description. What templates trip over moves into the description."""
    kept = dict(schema) if isinstance(schema, dict) else {}
    moved = {key: kept.pop(key) for key in list(kept) if not _is_harmless(key, kept[key])}
    kept["type"] = _one_type(schema)
    notes = [kept.get("description", ""), _json(moved) if moved else ""]
    kept["description"] = " ".join(filter(None, notes))
    if "properties" in kept:
        kept["properties"] = {name: _completed(each) for name, each in kept["properties"].items()}
    if "items" in kept or kept["type"] == "array":
        kept["items"] = _completed(kept.get("items"))
    return kept


def _described(schema: Any) -> Json:
    kind = _one_type(schema)
    return {"type": "string" if kind == "array" else kind, "description": ""}


def _is_harmless(key: str, value: Any) -> bool:
    if key in ("enum", "required"):
        return isinstance(value, list) and all(isinstance(item, str) for item in value)
    if key in ("properties", "items"):
        return isinstance(value, dict)
    return value in _TYPES if key == "type" else key == "description" and isinstance(value, str)


def _one_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "string"
    kinds = schema.get("type")
    if not isinstance(kinds, list):
        options = schema.get("anyOf") or schema.get("oneOf")
        kinds = [kinds, *map(_one_type, options if isinstance(options, list) else ())]
    usable = (kind for kind in kinds if kind in _TYPES)
    return next(usable, "object" if "$ref" in schema or "properties" in schema else "string")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
