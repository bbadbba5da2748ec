"""OpenAI's completions and chat completions, with vLLM's additions."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from schemas.common import (
    WHOLE,
    Fields,
    FinishReason,
    GenerationFields,
    Schema,
    TokenIds,
    TopLogprobs,
    Usage,
    shape_of,
)
from schemas.limits import MAX_PROMPTS
from schemas.messages import Messages, TemplateFields, ToolChoice


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, put the usage so far on every chunk."""
    include_obfuscation: bool | None = None


class OpenAIRequest(GenerationFields):
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    """Add `token_ids` and `prompt_token_ids`, where vLLM puts them."""
    return_tokens_as_token_ids: bool = False
    """In logprobs, name each token `token_id:N`."""
    fields: Fields = ("text",)
    """What each choice carries, as on `/v1/generate`."""

    # Accepted, because they change nothing here.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    request_id: str | None = None

    # Accepted at the one value that describes what the gateway does.
    best_of: Literal[1] = 1
    use_beam_search: Literal[False] = False
    include_stop_str_in_output: Literal[False] = False
    spaces_between_special_tokens: bool | None = None


_Several = Field(max_length=MAX_PROMPTS, fail_fast=True)


class CompletionRequest(OpenAIRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 16}]}
    )

    prompt: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[TokenIds, Tag("<list of <id>>")]
        | Annotated[list[str], _Several, Tag("<list of <text>>")]
        | Annotated[list[TokenIds], _Several, Tag("<list of <list of <id>>>")],
        Discriminator(
            shape_of,
            custom_error_type="shape",
            custom_error_message=(
                "Input should be a string, a non-empty list of token ids, or a list of either"
            ),
        ),
    ]
    max_tokens: Annotated[int, Field(ge=0, lt=2**31), WHOLE] | None = 16
    """0 is allowed with `echo`."""
    echo: bool = False
    """Put the prompt before the output. With `logprobs`, score it."""
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True
    suffix: Literal[""] = ""


class ChatRequest(OpenAIRequest, TemplateFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]
        }
    )

    messages: Messages
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**31), WHOLE] | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    """For a template that reads it. "none" turns thinking off."""
    add_special_tokens: Literal[False] = False
    prediction: dict[str, Any] | None = None
    """Accepted. It is a hint about speed, and changes no output."""
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None


class _Choice(BaseModel):
    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    bytes: list[list[int]] | None = None


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | None = None


class Completion(BaseModel):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage


class ScoredToken(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(ScoredToken):
    top_logprobs: list[ScoredToken]


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]
    refusal: None


class CalledFunction(BaseModel):
    name: str
    arguments: str


class ReplyToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None


class ChatChoice(_Choice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None = None
