"""`GET /conversations/{id}`."""

from __future__ import annotations

from pydantic import BaseModel

from schemas.common import FinishReason


class TurnSpan(BaseModel, extra="forbid", use_attribute_docstrings=True):
    start: int
    """`token_ids[start:end]` is what the model sampled in this turn."""
    end: int
    finish_reason: FinishReason


class Branch(BaseModel, extra="forbid", use_attribute_docstrings=True):
    token_ids: list[int]
    mask: list[int]
    """1 where the model sampled the id, else 0."""
    logprobs: list[float]
    """0.0 where `mask` is 0."""
    turns: list[TurnSpan]


class Conversation(BaseModel, extra="forbid"):
    branches: list[Branch]
