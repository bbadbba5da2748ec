"""What an engine checks in a request that a gateway sends over the link."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, model_validator

from schemas.base import Schema
from schemas.common import SamplerFields, TokenIds, TopLogprobs
from schemas.limits import MAX_SCHEMA_BYTES, MAX_TAG_BYTES

TRACEPARENT = r"^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$"


_Text = Annotated[str, Field(min_length=1, max_length=MAX_SCHEMA_BYTES)]


class LinkGrammar(Schema):
    """The shape that the output must have, in one of these forms."""

    json_schema: _Text | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: _Text | None = None
    grammar: _Text | None = None
    structural_tag: Annotated[str, Field(min_length=1, max_length=MAX_TAG_BYTES)] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> LinkGrammar:
        if len(self.model_fields_set) != 1:
            raise ValueError("A grammar has exactly one form")
        return self


class LinkRequest(SamplerFields):
    """A request on the link, without its prompt, whose ids are checked as they are decoded."""

    id: Annotated[str, Field(max_length=128)]
    stop_token_ids: Annotated[TokenIds, Field(max_length=128)] = Field(default_factory=list)
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    routed_experts_prompt_start: Annotated[int, Field(ge=0)] = 0
    wants_experts: bool = False
    structured_outputs: LinkGrammar | None = None
    traceparent: Annotated[str, Field(pattern=TRACEPARENT)] | None = None
    client_id: Annotated[str, Field(max_length=256)] | None = None
