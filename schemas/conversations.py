"""The bodies and replies of the routes that give conversations to a trainer."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from schemas.base import Schema
from schemas.common import FinishReason

MAX_PAGE = 10_000

LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class TurnSpan(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """One reply: where it lies in its branch, how it was asked for, and why it ended."""

    id: str
    parent: str | None
    """The id of the turn before it."""
    response_id: str | None
    """The id that its client got. All choices of one request have the same."""
    start: int
    """`token_ids[start:end]` is what the model sampled in this turn."""
    end: int
    finish_reason: FinishReason
    adapter: str | None
    sampling: dict[str, Any] | None
    """The settings that the engine was given, with every default resolved."""
    logprobs_mode: LogprobsMode | None
    metadata: dict[str, Any]
    """That of its request, and then what was attached to the turn."""


class WeightVersion(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """The weights that sampled `token_ids[start:end]`."""

    version: str | None
    """Null if it is not known."""
    start: int
    end: int


class Branch(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """One path through a conversation, as a training sample.

    `token_ids`, `mask`, `logprobs` and `sampling_masks` have one entry for each token.
    """

    token_ids: list[int]
    mask: list[int]
    """1 where the model sampled the id, else 0."""
    logprobs: list[float | None]
    """0.0 for an id that was not sampled. Null in a stored response whose engine gave none."""
    logprobs_mode: LogprobsMode | None
    """Raw are the model's own, and processed those of the distribution that was sampled.

    Null if it is not known, or if the turns differ in it.
    """
    weight_versions: list[WeightVersion]
    """They cover the sampled ids."""
    sampling_masks: list[list[int] | None] | None
    """The ids that each was sampled from, if an engine gave them."""
    routed_experts: str | None
    """A base64 `.npy` file with a row for each id but the last, if the engines gave them."""
    turns: list[TurnSpan]


class ConversationName(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """Two teams may use one id, so only `id` and `owner` together name a conversation."""

    id: str
    owner: str
    """A digest that stands for its team. Empty if the server has no keys."""
    team: str | None
    """That team's name. Null if the server has no such team now."""


class Conversation(ConversationName):
    """A stored conversation. It has one branch for each reply that no later turn follows."""

    metadata: dict[str, Any]
    branches: list[Branch]


class ConversationList(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """One page of conversations, sorted by id."""

    data: list[ConversationName]
    next: str | None
    """The `after` of the next page, or null if this is the last."""


class Annotation(Schema):
    """A reward or other metadata, to merge into a conversation's or a turn's."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"metadata": {"reward": 1.0}}]})

    metadata: dict[str, Any]
    """Each key replaces the key of that name, and a null removes it."""
    turn: Annotated[str, Field(max_length=256)] | None = None
    """A turn's id, or a response's id, which stands for all of its choices."""


class MergedMetadata(BaseModel, extra="forbid"):
    """What the metadata is after the merge."""

    metadata: dict[str, Any]


class ExportQuery(BaseModel, extra="forbid"):
    """The query of one conversation's routes."""

    owner: Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")] | None = None
    team: Annotated[str, Field(max_length=256)] | None = None
    model: str | None = None
    mask_shared: bool = False


class ListQuery(BaseModel, extra="forbid"):
    """The query of `GET /conversations`."""

    model: str | None = None
    prefix: Annotated[str, Field(max_length=256)] = ""
    team: Annotated[str, Field(max_length=256)] | None = None
    kind: Literal["conversations", "replies"] = "conversations"
    after: Annotated[str, Field(max_length=2048)] = ""
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] | None = None
    export: bool = False
    mask_shared: bool = False
