"""The messages of Anthropic's API, and the blocks of which their content is made."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from schemas.anthropic_base import Block, ChosenBy, Effort
from schemas.anthropic_tools import ToolChangeBlock
from schemas.base import LenientSchema, OpenSchema, only

_ONLY_TEXT = "Only text is supported"
# On these first words a coding agent takes the block out of its history, and can go on.
_NO_IMAGE = f"Could not process image. {_ONLY_TEXT}"
_NO_PDF = f"Could not process PDF. {_ONLY_TEXT}"
_BY_TYPE = ChosenBy(
    "type",
    {
        "image": _NO_IMAGE,
        "container_upload": f"{_ONLY_TEXT}, not files",
        "compaction": "Histories are not compacted here. Send the summary as a user's text",
    },
)


def _as_blocks(value: Any) -> Any:
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    if not isinstance(value, list):
        raise ValueError("Input should be a string or a list of blocks")
    return value


def _text_or_blocks(blocks: Any) -> BeforeValidator:
    """A string stands for one text block."""
    return BeforeValidator(_as_blocks, json_schema_input_type=str | list[blocks])


class TextBlock(Block):
    """Text. Several in one message are joined by a newline."""

    type: Literal["text"]
    text: str
    citations: Any = None


_Text = Annotated[TextBlock, _BY_TYPE]
TextBlocks = Annotated[list[_Text], Field(fail_fast=True), _text_or_blocks(TextBlock)]


class Citations(OpenSchema):
    """Whether the reply should cite a source, which it cannot."""

    enabled: Annotated[bool, only(False)] = False


class TextSource(OpenSchema):
    """A document that is one text."""

    type: Literal["text"]
    data: str
    media_type: str | None = None


class ContentSource(OpenSchema):
    """A document that is text blocks."""

    type: Literal["content"]
    content: TextBlocks


class DocumentBlock(Block):
    """A text document. The model reads it as text, below its title and context."""

    type: Literal["document"]
    source: Annotated[
        TextSource | ContentSource,
        ChosenBy("type", dict.fromkeys(("base64", "url", "file"), _NO_PDF)),
    ]
    title: str = ""
    context: str = ""
    citations: Citations | None = None


class SearchResultBlock(Block):
    """What a search found. The model reads it as text, below its title and source."""

    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks
    citations: Citations | None = None


class ToolReferenceBlock(Block):
    """A tool that the client's own search has found among `tools`."""

    type: Literal["tool_reference"]
    tool_name: str


Readable = TextBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Block):
    """What a tool answered."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Readable, _BY_TYPE]],
        Field(fail_fast=True),
        _text_or_blocks(Readable),
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ThinkingBlock(Block):
    """The reasoning of an earlier reply. If it was omitted, the signature holds it."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class RedactedThinkingBlock(Block):
    """Reasoning that another server encrypted. The model cannot be shown it."""

    type: Literal["redacted_thinking"]
    data: str = ""


class ToolUseBlock(Block):
    """A call in an earlier reply. One that another server ran is shown as any other."""

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: Any = Field(default_factory=dict)
    """An object or, for a call that was cut or malformed, what there is of it."""
    caller: Any = None


class ServerResultBlock(Block):
    """What a tool that another server ran answered. The model reads it as JSON."""

    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "mcp_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    tool_use_id: str
    content: Any = ""
    is_error: bool = False
    caller: Any = None


class ServerNoteBlock(LenientSchema):
    """Another server's note to itself, which no model reads."""

    type: Literal["fallback", "mcp_tool_listing"]


_UserBlock = Readable | ToolResultBlock
AssistantBlock = (
    TextBlock
    | ThinkingBlock
    | RedactedThinkingBlock
    | ToolUseBlock
    | ServerResultBlock
    | ServerNoteBlock
)
_SystemBlock = TextBlock | ToolChangeBlock


class UserMessage(OpenSchema):
    """What the user said, and what tools answered."""

    role: Literal["user"]
    content: Annotated[
        list[Annotated[_UserBlock, _BY_TYPE]],
        Field(fail_fast=True),
        _text_or_blocks(_UserBlock),
    ]


class AssistantMessage(OpenSchema):
    """An earlier reply or, as the last message, the start of this one."""

    role: Literal["assistant"]
    content: Annotated[
        list[Annotated[AssistantBlock, _BY_TYPE]],
        Field(fail_fast=True),
        _text_or_blocks(AssistantBlock),
    ] = Field(default_factory=list)


class TurnConfig(OpenSchema):
    """Holds for the reply that follows its message."""

    effort: Effort | None = None


class SystemMessage(OpenSchema):
    """Instructions in the middle of a history. They stay in their place."""

    role: Literal["system"]
    content: Annotated[
        list[Annotated[_SystemBlock, _BY_TYPE]],
        Field(fail_fast=True),
        _text_or_blocks(_SystemBlock),
    ] = Field(default_factory=list)
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig | None = None


InputMessage = UserMessage | AssistantMessage | SystemMessage
InputMessages = Annotated[
    list[Annotated[InputMessage, ChosenBy("role")]], Field(min_length=1, fail_fast=True)
]
