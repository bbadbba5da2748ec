"""A request to OpenAI's `/v1/responses`, with the sampling fields that vLLM adds."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, model_validator

from schemas.base import OpenSchema, only
from schemas.common import WHOLE, Fields, TopLogprobs
from schemas.messages import Effort
from schemas.openai import OpenAIRequest, StreamOptions
from schemas.responses_items import Input
from schemas.responses_tools import AnyToolChoice, AnyTools

MAX_LABEL_BYTES = 256 << 10

_Summary = Literal["auto", "concise", "detailed", "none"]


class ReasoningOptions(OpenSchema):
    """How much the model reasons, and in which form the client gets that."""

    effort: Effort | None = None
    """It becomes the nearest level that the model has, if any. "none" turns thinking off."""
    summary: _Summary | None = None
    """Any but "none" gives the whole reasoning as `summary`, in place of `content`."""
    generate_summary: _Summary | None = None
    """The older name of `summary`."""
    mode: Annotated[str, only("standard")] = "standard"

    @property
    def wanted_summary(self) -> str | None:
        wanted = self.summary or self.generate_summary
        return None if wanted == "none" else wanted


class TextFormat(OpenSchema):
    """Whether the answer is free text, any JSON object, or JSON in a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False
    """The schema is enforced either way."""

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> TextFormat:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('schema must be given if, and only if, type is "json_schema"')
        return self


class TextOptions(OpenSchema):
    """The shape of the answer."""

    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: Literal["low", "medium", "high"] | None = None
    """A hint that only OpenAI's own models are trained to follow."""


class ResponsesStreamOptions(OpenSchema, StreamOptions):
    """None of these changes a stream, whose last event always has the usage."""

    model_config = ConfigDict(extra="allow")


class ResponsesRequest(OpenAIRequest, OpenSchema):
    """A chat to answer, as a list of items. Unknown fields are ignored, and named in a header."""

    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={"examples": [{"input": "Hello!", "max_output_tokens": 32}]},
    )

    input: Input = Field(default_factory=list)
    instructions: str | None = None
    """A system message before all others. A response that follows this one does not inherit it."""
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31), WHOLE] | None = None
    tools: AnyTools = Field(default_factory=list)
    tool_choice: AnyToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Annotated[list[str], Field(max_length=64, fail_fast=True)] = Field(
        default_factory=list
    )
    """Only `message.output_text.logprobs` adds anything. `encrypted_content` is always there."""
    top_logprobs: TopLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    """With "auto", an input that does not fit the context loses its oldest messages."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""

    # Accepted, because they change nothing here.
    stream_options: ResponsesStreamOptions | None = None
    max_tool_calls: Annotated[int, Field(ge=0, lt=2**31), WHOLE] | None = None
    """It limits only calls to hosted tools."""

    # Accepted only at a value that asks for nothing.
    n: Annotated[int, only(1), WHOLE] = 1
    fields: Annotated[Fields, only(["text"])] = ("text",)
    include_reasoning: Annotated[bool, only(True)] = True
    prompt_logprobs: Annotated[None, only()] = None
    routed_experts_prompt_start: Annotated[int, only(0), WHOLE] = 0
    response_format: Annotated[None, only()] = None
    """This API has `text.format` for it."""
    chat_template: Annotated[None, only()] = None
    conversation: Annotated[None, only()] = None
    prompt: Annotated[None, only()] = None
    moderation: Annotated[None, only()] = None

    @property
    def shows_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
