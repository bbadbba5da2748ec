"""The request and the replies of `POST /v1/generate`."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from schemas.common import (
    FieldName,
    FinishReason,
    GenerationFields,
    Prompt,
    TokenIds,
    TopLogprobs,
    Usage,
    WeightVersion,
)

_Fields = Annotated[
    tuple[Literal[FieldName, "sampling_mask", "routed_experts"], ...],
    Field(min_length=1, max_length=16, strict=False, fail_fast=True),
]


class GenerateRequest(GenerationFields):
    """A prompt to continue, how to sample, and what to send back."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"prompt": "The capital of France is", "max_tokens": 16},
                {"prompt": [504, 3575, 282], "fields": ["token_ids"], "max_tokens": 16},
            ]
        }
    )

    prompt: Prompt
    """Text, or token ids. Ids reach the engine unchanged."""
    fields: _Fields = ("token_ids", "text")
    """What each event carries."""
    stream: bool = True
    add_special_tokens: bool = True
    """For a text prompt. A BOS is never doubled."""
    top_logprobs: TopLogprobs = 0
    """Also give this many of the likeliest ids at each position."""
    resume_from: TokenIds = Field(default_factory=list)
    """Output ids that the client already has. They count toward `max_tokens`."""
    resumable: bool = False
    """Number the events, and keep generating for a while if the connection drops."""


class Alternative(BaseModel):
    """One of the likeliest tokens at a position, with its log probability."""

    token_id: int
    logprob: float


class GenerateEvent(BaseModel, extra="forbid"):
    """The data of one event of a stream, or one choice of a reply that is not streamed."""

    index: int
    token_ids: list[int] | None = None
    text: str | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[Alternative]] | None = None
    bytes: list[list[int]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    weight_versions: list[WeightVersion] | None = None
    sampling_mask: list[list[int] | None] | None = None
    routed_experts: str | None = None


class GenerateReply(BaseModel, extra="forbid"):
    """The whole reply, when `stream` is false."""

    id: str
    choices: list[GenerateEvent]
    usage: Usage
