"""The logprobs of a reply's text. This API has no place for those of reasoning, markup or calls.

A parser gives text and not ids, so each piece of text is looked for in the bytes of the ids.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from gateway.generation.job import Update
from gateway.protocols.common import token_name
from gateway.serving.encoding import ReplyContext
from gateway.serving.long_values import LongValues


class TokenScores:
    """Keeps the scores of every token compactly, and says which tokens spell a part's text."""

    def __init__(self, context: ReplyContext, width: int, *, ids_as_names: bool) -> None:
        self._tokenizer = tokenizer = context.tokenizer
        self._hidden_ids = tokenizer.special_ids if context.job.skip_special_tokens else ()
        self._width = width
        self._ids_as_names = ids_as_names
        self._ids = array("I")
        """For each token: its own id, and then those of the likeliest in its place."""
        self._logprobs = array("d")
        self._rows = array("Q", [0])
        """Where each token starts in those two."""
        self._bytes = bytearray()
        self._starts = array("Q", [0])
        """Where each token starts in `_bytes`."""
        self._bytes_read = 0
        self._tokens_read = 0

    def add(self, update: Update) -> None:
        for token_id, info in zip(update.token_ids, update.infos or (), strict=False):
            ids, logprobs = zip((token_id, info.logprob), *info.top[: self._width], strict=True)
            self._ids.extend(ids)
            self._logprobs.extend(logprobs)
            self._rows.append(len(self._ids))
            if token_id not in self._hidden_ids:
                self._bytes += self._tokenizer.token_bytes(token_id)
            self._starts.append(len(self._bytes))

    def read(self, text: str) -> range:
        """The positions of the tokens that spell the next text or reasoning."""
        data, start = text.encode(), self._bytes_read
        if not self._bytes.startswith(data, start):
            # Markup came between, and the parser may have changed the white space beside it.
            for candidate in (data, data.lstrip()):
                if (found := self._find(candidate)) is not None:
                    data, start = candidate, found
                    break
        first = max(bisect_right(self._starts, start) - 1, self._tokens_read)
        self._read_up_to(min(start + len(data), len(self._bytes)))
        return range(first, self._tokens_read)

    def skip(self, arguments: str) -> None:
        """Pass over a call's arguments, as far as the model wrote them in the same way."""
        data = arguments.encode()
        if (start := self._bytes.find(data, self._bytes_read)) >= 0:
            self._read_up_to(start + len(data))

    def entries(self, positions: Sequence[int], long_values: LongValues) -> Any:
        """The value of a `logprobs` field."""
        entries = map(self._entry, positions)
        return long_values.list(entries, len(positions), 2 * (self._width + 1))

    def _find(self, data: bytes) -> int | None:
        """Only at the start of a token, or a word could be found inside a delimiter."""
        at = self._bytes.find(data, self._bytes_read)
        while at >= 0:
            token_start = self._starts[bisect_right(self._starts, at) - 1]
            if not self._bytes[max(token_start, self._bytes_read) : at].strip():
                return at
            at = self._bytes.find(data, at + 1)
        return None

    def _read_up_to(self, end: int) -> None:
        self._bytes_read, self._tokens_read = end, bisect_left(self._starts, end)

    def _entry(self, position: int) -> dict[str, Any]:
        own, *likeliest = map(self._scored, range(*self._rows[position : position + 2]))
        return own | {"top_logprobs": likeliest}

    def _scored(self, index: int) -> dict[str, Any]:
        token_id = self._ids[index]
        data = self._tokenizer.token_bytes(token_id)
        name = f"token_id:{token_id}" if self._ids_as_names else token_name(data)
        return {"token": name, "logprob": self._logprobs[index], "bytes": list(data)}
