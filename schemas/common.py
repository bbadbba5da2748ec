"""What the requests of every route share, and the error that every route gives."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    Tag,
)

from schemas.base import Schema, text_or_list
from schemas.grammars import ResponseFormat, StructuredOutputs
from schemas.limits import (
    MAX_ALLOWED_IDS,
    MAX_BIASES,
    MAX_N,
    MAX_STOP_IDS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOP_LOGPROBS,
)

WHOLE = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
"""Takes 4.0 for 4, as a client that computed the number may write it."""

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
FieldName = Literal["token_ids", "text", "logprobs", "bytes"]
Fields = Annotated[
    tuple[FieldName, ...], Field(min_length=1, max_length=16, strict=False, fail_fast=True)
]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS), WHOLE]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)]
Priority = Annotated[int, Field(ge=-(2**31), lt=2**31), WHOLE]
FinishReason = Literal["stop", "length", "tool_calls", "function_call", "repetition"]


Prompt = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[TokenIds, Tag("<list>")],
    text_or_list("a string or a list of token ids"),
]

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_StopList = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
Stops = Annotated[
    _StopList,
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value,
        json_schema_input_type=_Stop | _StopList,
    ),
]


def _few_biases(value: Any) -> Any:
    """pydantic would check every entry of a dict, and keep every error, before its length."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"It may have at most {MAX_BIASES} entries")
    return value


class SamplerFields(Schema):
    """What an engine's sampler reads. An absent value comes from the model's generation config."""

    max_tokens: Annotated[int, Field(ge=1, lt=2**31), WHOLE] | None = None
    """Output is also cut where the context ends."""
    min_tokens: Annotated[int, Field(ge=0, lt=2**31), WHOLE] = 0
    """EOS, stop ids and stop strings do not end the output within this many tokens."""
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_IDS)] = Field(
        default_factory=list
    )
    ignore_eos: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), WHOLE] | None = None
    """0 or -1 turns it off."""
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), WHOLE] | None = None
    """Choice `i` of a prompt samples with `seed + i`. -1 is no seed, as in vLLM."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[0-9]{1,9}$")],
            Annotated[float, Field(ge=-100, le=100)],
        ],
        Field(max_length=MAX_BIASES),
        BeforeValidator(_few_biases),
    ] = Field(default_factory=dict)
    """Added to the logits, by token id."""
    allowed_token_ids: (
        Annotated[TokenIds, Field(min_length=1, max_length=MAX_ALLOWED_IDS)] | None
    ) = None
    """Only these ids are sampled."""
    cache_salt: CacheSalt | None = None
    """Requests share cached prefixes only with requests that have the same salt."""
    priority: Priority = 0
    """Lower goes first: among a key's held requests, and on a vLLM that schedules by priority."""
    model: Annotated[str, Field(max_length=1024)] | None = None


class GenerationFields(SamplerFields):
    """The fields that every generating route takes."""

    n: Annotated[int, Field(ge=1, le=MAX_N), WHOLE] = 1
    stop: Stops = Field(default_factory=list)
    """Strings that end the output. They are left out of its text."""
    include_stop_str_in_output: bool = False
    """Keep the stop string in the text, or the text of the stop id."""
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**63), WHOLE] | None = None
    """Cut a longer prompt to this many ids. -1 is the context's length, less one."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that is cut off."""
    return_weight_versions: bool = False
    """Say which weights sampled each id: `weight_versions`, with a choice's finish reason."""
    routed_experts_prompt_start: Annotated[int, Field(ge=0, lt=2**31), WHOLE] = 0
    """Leave this many of the prompt's ids out of `routed_experts`."""


class WeightVersion(BaseModel):
    """The weights named `version` sampled a choice's ids from `start` to before `end`."""

    version: str | None
    """Null where it cannot be known, as for the ids of `resume_from`."""
    start: int
    end: int


class PromptTokensDetails(BaseModel):
    """`cached_tokens` are those of the prompt's tokens that the engine did not have to compute."""

    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    """`reasoning_tokens` are those of a chat's completion tokens that were spent on reasoning."""

    reasoning_tokens: int


class Usage(BaseModel):
    """How many tokens the request used. `completion_tokens` is the sum over all choices."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None
    """Absent if the engine did not tell."""
    completion_tokens_details: CompletionTokensDetails | None = None


class ErrorDetail(BaseModel):
    """What went wrong. `code` is for programs, and `param` names the field at fault, if any."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    """The body of an error reply, and the data of an error event in a stream."""

    error: ErrorDetail
