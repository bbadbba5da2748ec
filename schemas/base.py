"""The base classes of every request's parts, and the means to check unions and fixed fields."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    model_validator,
)
from pydantic_core import core_schema

from schemas.limits import MAX_FIELDS


class Schema(BaseModel):
    """The base of every part of a request. An unknown field is an error, and null means absent."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if len(value) > MAX_FIELDS:  # Or each would cost an error of its own.
            raise ValueError(f"An object may have at most {MAX_FIELDS} fields")
        if None in value.values():
            return {key: item for key, item in value.items() if item is not None}
        return value


class LenientSchema(Schema):
    """Ignores unknown fields, as clients add their own to the replies that they send back."""

    model_config = ConfigDict(extra="ignore")


class OpenSchema(Schema):
    """For an API whose clients keep adding fields. `ignored_fields` names the unknown ones."""

    model_config = ConfigDict(extra="allow")


def ignored_fields(body: BaseModel) -> list[str]:
    """The path of each unknown field in a body, such as `input[].phase`, once each."""
    paths: dict[str, None] = {}

    def visit(part: BaseModel, path: str) -> None:
        for name in part.model_extra or ():
            paths[path + name] = None
        for name, value in part.__dict__.items():
            if not value:  # Most are unset, and pydantic makes `isinstance` slow.
                continue
            if isinstance(value, OpenSchema):
                visit(value, f"{path}{name}.")
            elif isinstance(value, list) and isinstance(value[0], BaseModel):
                for item in value:
                    if isinstance(item, OpenSchema):
                        visit(item, f"{path}{name}[].")

    visit(body, "")
    return list(paths)


def shape_of(value: Any) -> str:
    """Name a JSON value's shape, so that a union reports the errors of one branch only.

    The brackets keep these names apart from fields in an error's location.
    """
    if isinstance(value, list):
        return "<list>" if not value else f"<list of {shape_of(value[0])}>"
    return "<object>" if isinstance(value, dict) else "<text>" if isinstance(value, str) else "<id>"


def text_or_list(expected: str) -> Discriminator:
    return Discriminator(
        lambda value: "<list>" if isinstance(value, list) else shape_of(value),
        custom_error_type="shape",
        custom_error_message=f"Input should be {expected}",
    )


@dataclass(frozen=True, slots=True, eq=False)
class _Only:
    """Checks a field, and says in the API's description what it takes."""

    neutral: tuple[Any, ...]

    @property
    def _reason(self) -> str:
        advice = f", or send {json.dumps(self.neutral[0])}" if self.neutral else ""
        return f"It would change the reply, and tokenwire cannot honour it. Leave it out{advice}"

    def _check(self, value: Any) -> Any:
        if value not in self.neutral:
            raise ValueError(self._reason)
        return value

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_before_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return handler(schema) | {"description": f"{self._reason}."}


def only(*neutral: Any) -> _Only:
    """For a field that would change the output in a way that the gateway cannot honour.

    It passes only at a `neutral` value, which asks for nothing.
    """
    return _Only(neutral)
