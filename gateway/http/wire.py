"""Wire formats turn a generation's updates into bytes. Here are the seam and the native one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Protocol

from detok import Tokenizer
from gateway.errors import ApiError
from gateway.generation.job import Update
from gateway.http.exchange import new_id, to_json
from gateway.http.pieces import LongValues

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache, no-transform",
    "x-accel-buffering": "no",  # nginx holds a stream back under TLS or gzip without it.
    "transfer-encoding": "chunked",
}


class WireFormat(Protocol):
    """One reply's format. Unless `has_fast_path`, it gets each update once, or all of them merged."""

    has_fast_path: bool
    """After a choice's first, an event depends only on its ids and text, and changes nothing.

    Then most events are made by an `EventTemplate`, and the format never sees them.
    """

    long_values: LongValues
    """Fills in the marks that the bytes and values below may hold."""

    def event(self, update: Update) -> bytes:
        """Empty if there is nothing to say."""

    def ending(self, usage: dict[str, int], error: ApiError | None) -> bytes: ...

    def choice(self, update: Update) -> dict[str, Any]:
        """One choice of a collected reply, from all of its updates merged."""

    def collected(self, choices: Any, usage: dict[str, int]) -> dict[str, Any]:
        """The whole reply, around the list of its choices or a mark for it."""


def bytes_of(tokenizer: Tokenizer, token_ids: list[int], long_values: LongValues) -> Any:
    each = (list(tokenizer.token_bytes(token_id)) for token_id in token_ids)
    return long_values.list(each, len(token_ids), 4)


class NativeFormat:
    __slots__ = (
        "_bytes",
        "_extras",
        "_ids",
        "_logprobs",
        "_text",
        "_tokenizer",
        "_top",
        "has_fast_path",
        "long_values",
    )

    def __init__(
        self, tokenizer: Tokenizer, fields: Collection[str], top_logprobs: int, choices: int = 1
    ) -> None:
        self.long_values = LongValues(choices)
        self._tokenizer = tokenizer
        self._ids = "token_ids" in fields
        self._text = "text" in fields
        self._logprobs = "logprobs" in fields
        self._bytes = "bytes" in fields
        self._top = top_logprobs
        self._extras = self._logprobs or self._bytes or self._top > 0
        self.has_fast_path = not self._extras

    def event(self, update: Update) -> bytes:
        if self._ids or self._extras or update.text or update.finish_reason:
            return b"data: %b\n\n" % to_json(self.choice(update))
        return b""

    def ending(self, usage: dict[str, int], error: ApiError | None) -> bytes:
        if error is not None:
            return b"event: error\ndata: %b\n\n" % to_json(error.body())
        return b"event: done\ndata: %b\n\n" % to_json({"usage": usage})

    def collected(self, choices: Any, usage: dict[str, int]) -> dict[str, Any]:
        return {"id": f"gen-{new_id()}", "choices": choices, "usage": usage}

    def choice(self, update: Update) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": update.index}
        if self._ids:
            choice["token_ids"] = update.token_ids
        if self._text:
            choice["text"] = update.text
        if self._extras:
            scores = update.infos or ()
            if self._logprobs:
                logprobs = (score.logprob for score in scores)
                choice["logprobs"] = self.long_values.list(logprobs, len(scores), self._top + 1)
            if self._top:
                tops = (
                    [{"token_id": token_id, "logprob": logprob} for token_id, logprob in score.top]
                    for score in scores
                )
                choice["top_logprobs"] = self.long_values.list(tops, len(scores), self._top + 1)
            if self._bytes:
                choice["bytes"] = bytes_of(self._tokenizer, update.token_ids, self.long_values)
        if update.finish_reason:
            choice["finish_reason"] = update.finish_reason
            if update.stop_reason is not None:
                choice["stop_reason"] = update.stop_reason
        return choice
