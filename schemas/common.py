"""What the requests of every route share, and the error that every route gives."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from schemas.limits import (
    MAX_ALLOWED_IDS,
    MAX_BIASES,
    MAX_FIELDS,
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
FinishReason = Literal["stop", "length", "tool_calls", "function_call", "repetition"]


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


class JsonSchema(Schema):
    """A JSON schema that the output must follow."""

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None
    """The schema is enforced either way."""


class ResponseFormat(Schema):
    """Whether the output is free text, any JSON object, or JSON that follows a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> ResponseFormat:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema must be given if, and only if, type is "json_schema"')
        return self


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
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """Requests share cached prefixes only with requests that have the same salt."""
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31), WHOLE] = 0
    """Lower goes first, on a vLLM that schedules by priority."""
    model: Annotated[str, Field(max_length=1024)] | None = None


class GenerationFields(SamplerFields):
    """The fields that every generating route takes."""

    n: Annotated[int, Field(ge=1, le=MAX_N), WHOLE] = 1
    stop: Stops = Field(default_factory=list)
    """Strings that end the output. They are left out of its text."""
    response_format: ResponseFormat | None = None
    skip_special_tokens: bool = True


class Usage(BaseModel):
    """How many tokens the request used. `completion_tokens` is the sum over all choices."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ErrorDetail(BaseModel):
    """What went wrong. `code` is for programs, and `param` names the field at fault, if any."""

    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(BaseModel):
    """The body of an error reply, and the data of an error event in a stream."""

    error: ErrorDetail
