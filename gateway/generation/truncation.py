"""Cutting a prompt to a length that its request gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Truncation:
    """How long a prompt may be, and which end of a longer one goes."""

    max_ids: int | None
    """None is as many as leave room for one id of output."""
    side: Literal["left", "right"]
    by_messages: bool = False
    """A chat that does not fit loses its oldest messages, and is not cut between ids."""

    def cut(self, ids: list[int], context_length: int, added: Sequence[int] = ()) -> list[int]:
        """`ids` itself if it fits. `added` are the ids that the tokenizer put around a text.

        Those stay, as in vLLM, unless there are too many of them.
        """
        limit = context_length - 1 if self.max_ids is None else self.max_ids
        if len(ids) <= limit:
            return ids
        if len(added) > limit:
            added = ()
        before = 0
        while before < len(added) and ids[before] == added[before]:
            before += 1
        start = before if self.side == "left" else limit - (len(added) - before)
        return ids[:start] + ids[start + len(ids) - limit :]
