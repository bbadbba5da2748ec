"""What the parts of Anthropic's requests share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, GetCoreSchemaHandler
from pydantic_core import core_schema

from schemas.base import OpenSchema

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class Block(OpenSchema):
    """A part of a prompt. It may ask to be cached, which engines do unasked."""

    cache_control: Any = None


@dataclass(frozen=True, slots=True, eq=False)
class ChosenBy:
    """Marks a union of objects, among which the literal value of one field chooses.

    Unlike pydantic's own, its errors name only places that the request has, and quote little of it.
    """

    key: str
    refused: Mapping[str, str] = field(default_factory=dict)
    """For values that the API has and the gateway does not: the reason."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        models = {
            kind: model
            for model in get_args(source) or [source]
            for kind in get_args(model.model_fields[self.key].annotation)
        }
        expected = " or ".join(f'"{kind}"' for kind in models)

        def check(value: Any) -> Any:
            kind = value.get(self.key) if isinstance(value, dict) else None
            if not isinstance(kind, str):
                raise ValueError(f"Input should be an object whose {self.key} is {expected}")
            if kind not in models:
                usual = f"The {self.key} {kind[:64]!r} is not supported here. Use {expected}"
                raise ValueError(self.refused.get(kind, usual))
            return value

        choices = {f"<{kind}>": handler.generate_schema(model) for kind, model in models.items()}
        union = core_schema.tagged_union_schema(choices, lambda value: f"<{value[self.key]}>")
        return core_schema.no_info_before_validator_function(check, union)
