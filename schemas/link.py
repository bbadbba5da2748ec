"""What an engine checks in a request that a gateway sends over the link."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from schemas.common import SamplerFields, Schema, TokenIds, TopLogprobs
from schemas.limits import MAX_SCHEMA_BYTES

TRACEPARENT = r"^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$"


class SchemaGrammar(Schema):
    """The output must follow this JSON schema, which is given as text."""

    text: Annotated[str, Field(alias="json", max_length=MAX_SCHEMA_BYTES)]


class ObjectGrammar(Schema):
    """The output must be a JSON object, of any shape."""

    json_object: Literal[True]


class LinkRequest(SamplerFields):
    """A request on the link, without its prompt, whose ids are checked as they are decoded."""

    id: Annotated[str, Field(max_length=128)]
    stop_token_ids: Annotated[TokenIds, Field(max_length=128)] = Field(default_factory=list)
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None
    structured_outputs: SchemaGrammar | ObjectGrammar | None = None
    traceparent: Annotated[str, Field(pattern=TRACEPARENT)] | None = None
