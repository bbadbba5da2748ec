"""OpenAI's completions and chat completions, with vLLM's additions."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from schemas.base import Schema, only, shape_of
from schemas.common import (
    WHOLE,
    Fields,
    FinishReason,
    GenerationFields,
    TokenIds,
    TopLogprobs,
    Usage,
    WeightVersion,
)
from schemas.limits import MAX_PROMPTS
from schemas.messages import Messages, TemplateFields
from schemas.tools import FunctionChoice, Functions, ToolChoice

NoItems = Annotated[Annotated[list[Any], Field(fail_fast=True)] | None, only([])]
NoEntries = Annotated[dict[str, Any] | None, only({})]


class StreamOptions(Schema):
    """Whether a stream reports its usage, and how often."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, put the usage so far on every chunk."""
    include_obfuscation: bool | None = None


class OpenAIRequest(GenerationFields):
    """The fields that completions and chat completions share."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    """Add `token_ids` and `prompt_token_ids`, where vLLM puts them."""
    return_tokens_as_token_ids: bool = False
    """In logprobs, name each token `token_id:N`."""
    fields: Fields = ("text",)
    """What each choice carries, as on `/v1/generate`."""
    prompt_logprobs: TopLogprobs | None = None
    """Score each id of the prompt, and this many of the likeliest in its place. Not in a stream."""
    prompt_cache_key: str | None = None
    """A hint to the scheduler that requests with the same value share a prefix."""

    # Accepted, because they change nothing here.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    request_id: str | None = None
    session_id: str | None = None
    stream_interval: Annotated[int, Field(ge=1), WHOLE] | None = None
    spaces_between_special_tokens: bool | None = None
    return_token_offsets: bool | None = None
    mm_payload: str | None = None
    return_mm_kwargs: bool | None = None

    # Accepted only at a value that asks for nothing.
    best_of: Annotated[int, only(1), WHOLE] = 1
    use_beam_search: Annotated[bool, only(False)] = False
    length_penalty: Annotated[float, only(1)] = 1
    bad_words: NoItems = None
    logprob_token_ids: NoItems = None
    thinking_token_budget: Annotated[int, only(-1)] = -1
    repetition_detection: Annotated[None, only()] = None
    watermarking: Annotated[None, only()] = None
    kv_transfer_params: NoEntries = None
    ec_transfer_params: NoEntries = None
    vllm_xargs: NoEntries = None


_Several = Field(max_length=MAX_PROMPTS, fail_fast=True)


class CompletionRequest(OpenAIRequest):
    """One or more prompts to continue, as text or as token ids. No chat template is applied."""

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
    suffix: Annotated[str, only("")] = ""
    prompt_embeds: Annotated[None, only()] = None


class ChatRequest(OpenAIRequest, TemplateFields):
    """A chat to answer. The model's chat template makes the prompt from it."""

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
    functions: Functions = Field(default_factory=list)
    """The older form of `tools`. The reply then has one `function_call`."""
    function_call: FunctionChoice | None = None
    """The older form of `tool_choice`."""
    include_reasoning: bool = True
    """False leaves the reasoning out of the reply. The model still reasons."""

    # Accepted, because they change nothing here.
    prediction: dict[str, Any] | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    """A hint that only OpenAI's own models are trained to follow."""
    media_io_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    # Accepted only at a value that asks for nothing.
    modalities: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    add_special_tokens: Annotated[bool, only(False)] = False
    echo: Annotated[bool, only(False)] = False
    return_prompt_text: Annotated[bool, only(False)] = False
    chat_template: Annotated[None, only()] = None
    audio: Annotated[None, only()] = None
    moderation: Annotated[None, only()] = None
    web_search_options: Annotated[None, only()] = None


class _ChoiceFields(BaseModel):
    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None
    bytes: list[list[int]] | None = None
    weight_versions: list[WeightVersion] | None = None
    routed_experts: str | None = None


class RankedToken(BaseModel):
    """A token that has or could have a place in the prompt. The likeliest has the rank 1."""

    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]
"""For each id of the prompt but the first, that id and the likeliest ones."""


class CompletionLogprobs(BaseModel):
    """A choice's log probabilities. Each list has one entry for each token.

    With `echo` they start with the prompt, whose first token has null for its probabilities.
    """

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_ChoiceFields):
    """One continuation of one prompt."""

    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_ids: list[int] | None = None


class Completion(BaseModel):
    """The whole reply to a completion request, when `stream` is false."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage


class ScoredToken(BaseModel):
    """A token, with its log probability. Part of a character is named `bytes:` and its hex."""

    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(ScoredToken):
    """A token that was sampled, and the likeliest tokens at its position."""

    top_logprobs: list[ScoredToken]


class ChatLogprobs(BaseModel):
    """One entry for each sampled token, including those of reasoning and tool calls."""

    content: list[ChatLogprob]
    refusal: None


class CalledFunction(BaseModel):
    """The function that the model calls. `arguments` is JSON text."""

    name: str
    arguments: str


class CalledCustomTool(BaseModel):
    """The custom tool that the model calls, and the text that it gives it."""

    name: str
    input: str


class ReplyToolCall(BaseModel):
    """A call for the client to run. Send its result in a `tool` message with this `id`."""

    id: str
    type: Literal["function", "custom"]
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None


class ReplyMessage(BaseModel):
    """What the model said. `reasoning` and `reasoning_content` hold the same text."""

    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None
    function_call: CalledFunction | None = None


class ChatChoice(_ChoiceFields):
    """One answer to the chat."""

    message: ReplyMessage
    logprobs: ChatLogprobs | None


class ChatCompletion(BaseModel):
    """The whole reply to a chat request, when `stream` is false."""

    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_ids: list[int] | None = None
