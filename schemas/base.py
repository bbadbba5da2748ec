"""The base classes of every request's parts, and the means to check unions and fixed fields."""

from __future__ import annotations

import json
from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, model_validator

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


def only(*neutral: Any) -> BeforeValidator:
    """For a field that would change the output in a way that the gateway cannot honour.

    It passes only at a `neutral` value, which asks for nothing.
    """
    advice = f"Leave it out, or send {json.dumps(neutral[0])}" if neutral else "Leave it out"

    def check(value: Any) -> Any:
        if value not in neutral:
            raise ValueError(f"It would change the reply, and tokenwire cannot honour it. {advice}")
        return value

    return BeforeValidator(check)
