"""Rewrites the keywords of one schema, but not of those in it, as xgrammar enforces them.

Clients write in every draft of JSON Schema, and in OpenAPI's dialect. xgrammar fails on some of
that, and passes over other keywords without a word. vLLM checks for those only in a bare schema.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gateway.chat.grammars.regexes import anchored, with_length
from gateway.chat.json_schemas import type_named
from gateway.errors import quoted

Schema = dict[str, Any]

LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_COUNTS = (*LOWER_BOUNDS[2:], *UPPER_BOUNDS[2:])
_RANGE = (*LOWER_BOUNDS[:2], *UPPER_BOUNDS[:2])
_KEPT: dict[str, type | tuple[type, ...]] = {
    "const": object,
    "type": (str, list),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), (dict, bool)),
    **dict.fromkeys((*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"), (int, float)),
}
"""The type of each one's value. Any keyword that is not here or below only describes a value."""
_UNENFORCEABLE = (
    *("uniqueItems", "contains", "not", "if", "$dynamicRef", "$recursiveRef"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)
_LARGEST_BOUND = 2**63 - 1024  # xgrammar reads one as a float, and then as a signed integer.
_LARGEST_DIVISOR = 1024
_WIDEST_DIVIDED_RANGE = 9_999


class SchemaError(Exception):
    """A schema that no grammar can be made of. The message completes "its schema"."""


class UnenforceableError(SchemaError):
    """A keyword that a grammar would have to pass over."""


def allows_nothing(schema: Any) -> bool:
    if isinstance(schema, dict):
        return schema.get("not") in ({}, True) or schema.get("enum") == []
    return schema is False


def enforced_keywords(given: Schema, cannot_enforce: Callable[[str], None]) -> Schema:
    """What is left out is first named to `cannot_enforce`, unless it changes nothing."""
    for key in _UNENFORCEABLE:
        if given.get(key):
            cannot_enforce(key)
    schema = {key: value for key, value in _in_latest_draft(given).items() if key in _KEPT}
    for key, value in schema.items():
        if not isinstance(value, _KEPT[key]):
            raise SchemaError(f"has a {key} of the wrong type")
        if key in _COUNTS:
            if not 0 <= schema[key] < 2**31:
                raise SchemaError(f"has a {key} that is not a count")
            schema[key] = int(schema[key])
    if "required" in schema:
        schema["required"] = [key for key in schema["required"] if isinstance(key, str)]
    if schema.get("properties") == {}:  # xgrammar would take that to forbid every key.
        del schema["properties"]
    if "type" in schema:
        _rewrite_type(schema, is_nullable=given.get("nullable") is True)
    _rewrite_string(schema, cannot_enforce)
    _rewrite_number(schema, cannot_enforce)
    return schema


def _in_latest_draft(given: Schema) -> Schema:
    schema = {key: value for key, value in given.items() if value is not None or key == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", False)
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        for key, same in (
            ("unevaluatedProperties", "additionalProperties"),
            ("unevaluatedItems", "items"),
        ):
            if key in schema:
                schema.setdefault(same, schema[key])
    return schema


def _rewrite_type(schema: Schema, *, is_nullable: bool) -> None:
    given = schema.pop("type")
    names = given if isinstance(given, list) else [given]
    if not names or "any" in names:
        return
    for name in names:
        if type_named(name) is None:
            raise SchemaError(f"has the type {quoted(str(name))}, which JSON lacks")
    types = list(dict.fromkeys(map(type_named, names + ["null"] * is_nullable)))
    schema["type"] = types if len(types) > 1 else types[0]


def _rewrite_string(schema: Schema, cannot_enforce: Callable[[str], None]) -> None:
    """xgrammar enforces only one of a pattern, a format and a length. A format may be left out."""
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if most is not None and most < least:
        raise SchemaError("has a maxLength below its minLength")
    if not least:
        schema.pop("minLength", None)
    if given := schema.pop("pattern", None):
        if pattern := anchored(given):
            if least or most is not None:
                if not (counted := with_length(pattern, least, most)):
                    cannot_enforce("a length beside a pattern with groups or several repeats")
                pattern = counted or pattern
            schema["pattern"] = pattern
            for key in ("minLength", "maxLength", "format"):
                schema.pop(key, None)
            return
        cannot_enforce(r"a pattern with a lookaround, a back-reference, \b or \p")
    if least or most is not None:
        schema.pop("format", None)


def _rewrite_number(schema: Schema, cannot_enforce: Callable[[str], None]) -> None:
    bounds = {key: schema[key] for key in _RANGE if key in schema}
    if "integer" in schema.get("type", ""):
        for key, bound in bounds.items():
            schema[key] = max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))
    if "multipleOf" not in schema:
        return
    divisor, types = schema["multipleOf"], schema.get("type", "")
    is_whole = "integer" in types and "number" not in types and divisor == int(divisor)
    lows, highs = (
        [bounds[k] for k in bounds if k in side] for side in (LOWER_BOUNDS, UPPER_BOUNDS)
    )
    is_narrow = lows and highs and min(highs) - max(lows) <= _WIDEST_DIVIDED_RANGE
    if not (is_whole and 0 < divisor <= _LARGEST_DIVISOR and (is_narrow or not bounds)):
        del schema["multipleOf"]
        if not (is_whole and divisor == 1):
            cannot_enforce("multipleOf on a fraction, a large divisor or a wide range")
