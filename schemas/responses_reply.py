"""What `/v1/responses` answers, for the API's description."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel

from schemas.common import CompletionTokensDetails, WeightVersion
from schemas.openai import ChatLogprob


class _OutputItem(BaseModel):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputText(BaseModel):
    """A message's text. If the request asks for them, `logprobs` has the tokens of this text."""

    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[ChatLogprob]


class OutputMessage(_OutputItem):
    """What the model said."""

    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(BaseModel):
    """All of one thought."""

    type: Literal["reasoning_text", "summary_text"]
    text: str


class OutputReasoning(_OutputItem):
    """What the model thought. `encrypted_content` has the same text, encoded but not secret."""

    type: Literal["reasoning"]
    summary: list[ReasoningText]
    content: list[ReasoningText]
    encrypted_content: str


class _OutputCall(_OutputItem):
    call_id: str
    name: str
    namespace: str | None = None


class OutputFunctionCall(_OutputCall):
    """A call for the client to run. `arguments` is JSON text."""

    type: Literal["function_call"]
    arguments: str


class OutputCustomCall(_OutputCall):
    """A call to a custom tool, and the text that the model gives it."""

    type: Literal["custom_tool_call"]
    input: str


class OutputBuiltInCall(_OutputItem):
    """A call to a tool that OpenAI defines. It has one of the last three fields, by its type."""

    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str
    execution: Literal["client"] | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None


class InputTokensDetails(BaseModel):
    """`cached_tokens` are those of the input's tokens that the engine did not have to compute."""

    cached_tokens: int
    cache_write_tokens: Literal[0]


class ResponseUsage(BaseModel):
    """How many tokens the request used."""

    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens_details: CompletionTokensDetails


class ResponseError(BaseModel):
    """Why a response failed."""

    code: str
    message: str


class IncompleteDetails(BaseModel):
    """The reply was cut, or one of its calls is malformed."""

    reason: Literal["max_output_tokens"]


class Response(BaseModel):
    """A whole reply. It also repeats the request's settings, as OpenAI's does."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed", "cancelled"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[
        OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomCall | OutputBuiltInCall
    ]
    usage: ResponseUsage | None
    store: bool
    """Whether it was stored, which may be false although the request asked for that."""
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    weight_versions: list[WeightVersion] | None = None


class InputTokenCount(BaseModel):
    """The length of a request's prompt."""

    object: Literal["response.input_tokens"]
    input_tokens: int
