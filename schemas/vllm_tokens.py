"""The request and the reply of vLLM's `POST /inference/v1/generate`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from schemas.base import OpenSchema, only
from schemas.common import (
    WHOLE,
    CacheSalt,
    GenerationFields,
    Priority,
    TokenIds,
    TopLogprobs,
    Usage,
    WeightVersion,
)
from schemas.openai import NoEntries, NoItems, PromptLogprobs, StreamOptions

MAX_REQUEST_ID = 1024

_Width = Annotated[TopLogprobs, BeforeValidator(lambda v: int(v) if isinstance(v, bool) else v)]
_Absent = Annotated[None, only()]


class SamplingParams(GenerationFields, OpenSchema):
    """An absent value is neutral. Only `max_tokens` comes from the model's generation config."""

    model_config = ConfigDict(extra="allow")

    logprobs: _Width | None = None
    """Give the logprob of each sampled id, and of this many of the likeliest."""
    prompt_logprobs: _Width | None = None
    """The same for each id of the prompt. Not in a stream."""
    detokenize: bool = True
    """False rules out `stop` and text."""

    # Accepted, because they change nothing here.
    spaces_between_special_tokens: bool | None = None
    stream_interval: Annotated[int, Field(ge=1), WHOLE] | None = None
    skip_reading_prefix_cache: bool | None = None
    flat_logprobs: bool | None = None
    output_kind: int | None = None
    output_text_buffer_length: int | None = None
    skip_clone: bool | None = None

    # Accepted only at a value that asks for nothing.
    bad_words: NoItems = None
    logprob_token_ids: NoItems = None
    prompt_logprob_token_ids: _Absent = None
    prompt_logprob_start: _Absent = None
    trace_decode_token_ids: _Absent = None
    thinking_token_budget: Annotated[int, only(-1)] = -1
    repetition_detection: _Absent = None
    watermarking: _Absent = None
    extra_args: NoEntries = None


class TokensRequest(OpenSchema):
    """Token ids to continue. Unknown fields are ignored, and named in `x-ignored-fields`."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"token_ids": [504, 3575, 282], "sampling_params": {"max_tokens": 16}}]
        }
    )

    token_ids: Annotated[TokenIds, Field(min_length=1)]
    sampling_params: SamplingParams
    model: Annotated[str, Field(max_length=1024)] | None = None
    request_id: Annotated[str, Field(max_length=MAX_REQUEST_ID)] | None = None
    """The reply has it after `generate-tokens-`. The header `X-Request-Id` takes its place."""
    output_mode: Literal["tokens", "text"] = "tokens"
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    """Add `prompt_token_ids`."""
    cache_salt: CacheSalt | None = None
    priority: Priority = 0
    reasoning_ended: Annotated[bool, only(True)] = True

    # Accepted, because they change nothing here.
    token_offsets: Any = None
    parse_context: dict[str, Any] | None = None
    reasoning_parser_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None

    # Accepted only at a value that asks for nothing.
    features: _Absent = None
    content_parts: NoItems = None
    return_prompt_features: Annotated[bool, only(False)] = False
    encode_media_fragment: _Absent = None
    kv_transfer_params: NoEntries = None
    ec_transfer_params: NoEntries = None


class Candidate(BaseModel):
    """An id and its log probability. Text mode has `bytes` in place of `token_id` and `rank`."""

    token_id: int | None = None
    logprob: float
    rank: int | None = None
    token: str
    """`token_id:N`, as earlier releases of vLLM wrote it. In text mode it is the token's text."""
    bytes: list[int] | None = None


class SampledId(Candidate):
    """An id of the output. `top_logprobs` has that id, and then the likeliest others."""

    top_logprobs: list[Candidate]


class TokensLogprobs(BaseModel):
    """One entry for each id of the output."""

    content: list[SampledId]


class TokensChoice(BaseModel):
    """One output, or in a stream what it has gained."""

    index: int
    finish_reason: str | None
    stop_reason: str | int | None
    token_ids: list[int]
    routed_experts: str | None
    """A `.npy` file in base64, of ids by layers by experts, if the engine tells them."""
    sampling_mask: list[list[int] | None] | None
    """For each id, those that it was sampled from, if the engine tells them."""
    weight_versions: list[WeightVersion] | None
    logprobs: TokensLogprobs | None
    text: str | None = None


class TokensReply(BaseModel):
    """The whole reply, when `stream` is false."""

    request_id: str
    model: str
    created: int
    output_mode: Literal["tokens", "text"]
    choices: list[TokensChoice]
    usage: Usage
    prompt_logprobs: PromptLogprobs | None
    prompt_token_ids: list[int] | None
