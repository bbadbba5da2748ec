"""`response_format` and `structured_outputs`, as the grammar that an engine takes."""

from __future__ import annotations

from typing import Any

from pydantic_core import from_json

from gateway.engines.base import Grammar
from gateway.errors import BadRequestError
from gateway.generation.options import ANY_JSON_OBJECT, schema_grammar
from gateway.json_limits import MAX_VALUES, count_values, too_many_values
from gateway.serving.json_text import to_json
from schemas.common import GenerationFields
from schemas.grammars import ResponseFormat, StructuredOutputs
from schemas.limits import MAX_SCHEMA_BYTES

_STRUCTURED = "structured_outputs"
_REGEX_ESCAPES = {code: f"\\x{code:02x}" for code in range(32)} | {
    ord(letter): "\\" + letter for letter in "\\.^$|?*+()[]{}"
}
"""Only those that every grammar library reads alike."""


def decode_grammar(body: GenerationFields) -> Grammar | None:
    grammar = _of_response_format(body.response_format) if body.response_format else None
    if body.structured_outputs is None:
        return grammar
    if grammar is not None:
        raise BadRequestError("Give response_format or structured_outputs, not both.", _STRUCTURED)
    return _of_structured_outputs(body.structured_outputs)


def _of_response_format(given: ResponseFormat) -> Grammar | None:
    if given.json_schema is not None:
        return schema_grammar(given.json_schema.definition, "response_format")
    if given.type == "structural_tag":
        tag = to_json({name: value for name, value in given if value is not None})
        _check_size(tag, "response_format")
        return {"structural_tag": tag.decode()}
    return ANY_JSON_OBJECT if given.type == "json_object" else None


def _of_structured_outputs(given: StructuredOutputs) -> Grammar:
    if isinstance(schema := given.json_schema, dict):
        return schema_grammar(schema, _STRUCTURED)
    if schema is not None:
        return schema_grammar(_parsed_object(schema, "json"), _STRUCTURED)
    if given.structural_tag is not None:
        _parsed_object(given.structural_tag, "structural_tag")
        return {"structural_tag": given.structural_tag}
    regex = given.regex if given.choice is None else _regex_of(given.choice)
    for kind, text in (("regex", regex), ("grammar", given.grammar)):
        if text is not None:
            _check_size(text.encode(), _STRUCTURED)
            return {kind: text}
    return ANY_JSON_OBJECT


def _regex_of(choices: list[str]) -> str:
    _check_size("".join(choices).encode(), _STRUCTURED)
    return f"({'|'.join(choice.translate(_REGEX_ESCAPES) for choice in choices)})"


def _parsed_object(text: str, kind: str) -> dict[str, Any]:
    """It is JSON inside a string, so the limits on a body have not seen its values."""
    data, param = text.encode(), f"{_STRUCTURED}.{kind}"
    _check_size(data, param)
    if count_values(data).total > MAX_VALUES:
        raise too_many_values(param, param)
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise BadRequestError(f"{param} is not valid JSON: {error}.", param) from None
    if not isinstance(value, dict):
        raise BadRequestError(f"{param} must be a JSON object.", param)
    return value


def _check_size(data: bytes, param: str) -> None:
    if len(data) > MAX_SCHEMA_BYTES:
        raise BadRequestError(f"The grammar is over {MAX_SCHEMA_BYTES} bytes.", param)
