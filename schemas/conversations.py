"""The reply of `GET /conversations/{id}`."""

from __future__ import annotations

from pydantic import BaseModel

from schemas.common import FinishReason


class TurnSpan(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """Where one reply lies in its branch, and why it ended."""

    start: int
    """`token_ids[start:end]` is what the model sampled in this turn."""
    end: int
    finish_reason: FinishReason


class Branch(BaseModel, extra="forbid", use_attribute_docstrings=True):
    """One path through a conversation, as a training sample.

    `token_ids`, `mask` and `logprobs` have one entry for each token.
    """

    token_ids: list[int]
    mask: list[int]
    """1 where the model sampled the id, else 0."""
    logprobs: list[float | None]
    """0.0 where `mask` is 0. Null in a stored response whose engine gave none."""
    turns: list[TurnSpan]


class Conversation(BaseModel, extra="forbid"):
    """A stored conversation. It has one branch for each reply that no later turn follows."""

    branches: list[Branch]
