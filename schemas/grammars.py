"""The fields by which a request gives its output a shape."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, model_validator

from schemas.base import Schema, only, shape_of
from schemas.limits import MAX_GRAMMAR_CHOICES

_Text = Annotated[str, Field(min_length=1)]
_KINDS = ("json_schema", "regex", "choice", "grammar", "json_object", "structural_tag")


class JsonSchema(Schema):
    """A JSON schema that the output must follow."""

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None
    """The schema is enforced either way."""


class ResponseFormat(Schema):
    """Whether the output is free text, any JSON object, JSON in a schema, or tagged text."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    format: dict[str, Any] | None = None
    """A structural tag's. Its older form has `structures` and `triggers` instead."""
    structures: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    triggers: Annotated[list[str], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _fields_go_with_their_type(self) -> ResponseFormat:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given if, and only if, type is "json_schema"')
        given = self.model_fields_set - {"type", "json_schema"}
        if self.type != "structural_tag" and given:
            raise ValueError(f'{min(given)} needs the type "structural_tag"')
        if self.type == "structural_tag" and given not in ({"format"}, {"structures", "triggers"}):
            raise ValueError("A structural tag needs either format, or structures and triggers")
        return self


class StructuredOutputs(Schema):
    """vLLM's ways to constrain the output. Give one of them."""

    json_schema: (
        Annotated[
            Annotated[_Text, Tag("<text>")] | Annotated[dict[str, Any], Tag("<object>")],
            Discriminator(
                shape_of,
                custom_error_type="shape",
                custom_error_message="Input should be a JSON schema, as an object or as text",
            ),
        ]
        | None
    ) = Field(None, alias="json")
    regex: _Text | None = None
    choice: (
        Annotated[list[str], Field(min_length=1, max_length=MAX_GRAMMAR_CHOICES, fail_fast=True)]
        | None
    ) = None
    grammar: _Text | None = None
    """In EBNF or Lark."""
    json_object: bool = False
    structural_tag: _Text | None = None
    """As JSON text."""

    # vLLM reads these from its own options, and not from a request.
    disable_any_whitespace: Annotated[bool, only(False)] = False
    disable_additional_properties: Annotated[bool, only(False)] = False
    whitespace_pattern: Annotated[None, only()] = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> StructuredOutputs:
        if sum(getattr(self, kind) not in (None, False) for kind in _KINDS) != 1:
            raise ValueError(
                "Give exactly one of json, regex, choice, grammar, json_object and structural_tag"
            )
        return self
