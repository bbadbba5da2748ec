"""The requests and replies of Anthropic's Messages API."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from schemas.anthropic_base import ChosenBy, Effort, Name
from schemas.anthropic_blocks import InputMessages, TextBlocks
from schemas.anthropic_tools import ToolChoice, Tools
from schemas.base import OpenSchema, only
from schemas.common import WHOLE, SamplerFields, Stops, WeightVersion


class Thinking(OpenSchema):
    """Turns thinking on or off. Its `budget_tokens` is ignored, as only `max_tokens` bounds it."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """With "omitted", only a block's signature holds the reasoning. Any other shows it whole."""


class OutputFormat(OpenSchema):
    """A JSON schema that the answer must follow."""

    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(OpenSchema):
    """The shape of the answer, and how much the model thinks before it."""

    format: OutputFormat | None = None
    effort: Effort | None = None
    """It becomes the nearest level that the model has, if any."""


class NewThread(OpenSchema):
    """Keep this chat, so that a later request can go on from the reply's `id`."""

    type: Literal["create"]


class ContinuedThread(OpenSchema):
    """Go on from a kept reply. The request has only the messages that follow it."""

    type: Literal["continue"]
    previous_message_id: Name


class Resumption(OpenSchema):
    """No reply gives a token to resume from, so none can be taken."""

    token: Annotated[None, only()] = None


class CountTokensRequest(OpenSchema):
    """All that decides a chat's prompt. Unknown fields are named in `x-ignored-fields`."""

    model_config = OpenSchema.model_config | ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    model: Annotated[str, Field(max_length=1024)] | None = None
    messages: InputMessages
    system: TextBlocks = Field(default_factory=list)
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    """Without it, the model does what its chat template has by default."""
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    thread: Annotated[NewThread | ContinuedThread, ChosenBy("type")] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, as in a chat completion."""
    resumption: Resumption | None = None

    # Accepted, because they change nothing here.
    cache_control: Any = None
    metadata: Any = None
    service_tier: Any = None
    speed: Any = None


class MessagesRequest(CountTokensRequest, SamplerFields):
    """A chat to answer. Unknown fields are ignored, and named in `x-ignored-fields`."""

    model_config = OpenSchema.model_config | ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]
        }
    )

    max_tokens: Annotated[int, Field(ge=0, lt=2**31), WHOLE]
    """It is lowered to what the context has room for. 0 only fills the engine's cache."""
    stop_sequences: Stops = Field(default_factory=list)
    stream: bool = False
    return_token_ids: bool = False
    """Add `prompt_token_ids` and `token_ids`."""
    return_weight_versions: bool = False
    """Add `weight_versions`, which says which weights sampled each id."""
    compaction: Annotated[None, only()] = None


class ReplyText(BaseModel):
    """What the model said."""

    type: Literal["text"]
    text: str


class ReplyThinking(BaseModel):
    """What the model thought. Send it back as it is."""

    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUse(BaseModel):
    """A call for the client to run. Answer it with a `tool_result` that has this `id`."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class OutputTokensDetails(BaseModel):
    """`thinking_tokens` are those of the output tokens that were spent on reasoning."""

    thinking_tokens: int


class MessageUsage(BaseModel):
    """The prompt's length is `input_tokens` plus `cache_read_input_tokens`."""

    input_tokens: int
    cache_creation_input_tokens: Literal[0]
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: OutputTokensDetails | None = None


class MessageReply(BaseModel):
    """The whole reply, when `stream` is false."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyText | ReplyThinking | ReplyToolUse]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    weight_versions: list[WeightVersion] | None = None


class TokenCount(BaseModel):
    """The length of the prompt that the same request would have."""

    input_tokens: int
