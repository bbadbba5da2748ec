"""Stores one reply for its protocol. Failing to never fails the request."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from gateway.conversations.chain import Chain
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.recorder import Recorder
from gateway.errors import ApiError
from gateway.generation.job import Usage
from gateway.pacing import take_turn
from gateway.serving.json_text import to_json
from gateway.serving.keeping import Keeping
from gateway.serving.long_values import LongValues
from gateway.threads import run_sized


@dataclass(slots=True, kw_only=True)
class KeptTurn:
    """A turn whose reply is being generated, and will be stored. Each write replaces the last."""

    keeping: Keeping
    chain: Chain
    turn: OpenTurn
    is_exact: bool
    """False if the prompt was truncated, so that no later one may extend it."""
    recorder: Recorder
    long_values: LongValues
    """The encoder's."""
    work_size: int
    more: dict[str, Any] = field(default_factory=dict)
    """Documents to store beside the protocol's."""

    @property
    def id(self) -> str:
        return self.keeping.id

    async def commit(self, usage: Usage) -> None:
        keeping = self.keeping

        def turn_fields() -> dict[str, bytes]:
            (reply,) = self.recorder.replies()
            return self.chain.turn_fields(
                self.turn, keeping.messages, keeping.carried, reply, is_exact=self.is_exact
            )

        try:
            fields = await run_sized(self.work_size + self.recorder.work_size(), turn_fields)
        except ApiError:
            keeping.is_kept = False
        else:
            documents = await self._documents(usage)
            keeping.is_kept = await self.chain.keep(self.id, documents, fields, keeping.referable)

    async def keep_unfinished(self, usage: Usage) -> bool:
        """Store the documents of a reply that is running or has failed. No turn can follow it."""
        return await self.chain.keep(self.id, await self._documents(usage), {})

    async def _documents(self, usage: Usage) -> dict[str, bytes]:
        documents = {}
        for name, value in {**self.keeping.documents(usage), **self.more}.items():
            pieces = []
            for piece in self.long_values.fill_in(to_json(value)):
                pieces.append(piece)
                await take_turn()
            documents[name] = b"".join(pieces)
        return documents
