"""Reads the replies of vLLM's `/inference/v1/generate`, in bounded memory and in short pieces."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy

from gateway.engines.base import (
    FAILED_ENDINGS,
    LOWEST_LOGPROB,
    PAUSED,
    Count,
    Failure,
    Fault,
    PackedScores,
    TokenId,
    TokenInfo,
    finite,
)

MAX_CHUNK_BYTES = 4 << 20
"""The longest event. vLLM merges steps when it is behind, so one may hold many ids."""

PIECE_BYTES = 1 << 16
_ROWS_START = re.compile(rb'"prompt_logprobs"\s*:\s*\[')
# No string can hold this, as a digit cannot follow the quote that ends one.
_BETWEEN_ROWS = re.compile(rb'\}\s*\}\s*(,)\s*\{\s*"\d')


class _Candidate(msgspec.Struct, gc=False):
    token_id: TokenId
    logprob: float | None = None


class _Position(_Candidate, gc=False):
    rank: Count | None = None
    top_logprobs: list[_Candidate] | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Position] | None = None


class _WeightVersion(msgspec.Struct, gc=False):
    version: str | None = None
    start: Count = 0


class _ChunkChoice(msgspec.Struct, gc=False):
    token_ids: list[TokenId] | None = None
    finish_reason: Literal["stop", "length", "repetition", "abort", "error"] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: Annotated[list[_WeightVersion], msgspec.Meta(max_length=1 << 14)] | None = None
    sampling_mask: list[list[TokenId]] | None = None
    routed_experts: Any = None

    def infos(self, width: int) -> list[TokenInfo]:
        positions = (self.logprobs and self.logprobs.content) or []
        if not width and len(positions) == 1:  # Each token of a turn that is recorded.
            return [TokenInfo(finite(positions[0].logprob), [], positions[0].rank)]
        return [_info_of(position, width) for position in positions]

    def with_masks(self, infos: list[TokenInfo] | None) -> list[TokenInfo] | None:
        """Where no logprobs were asked for, infos are made only to carry the masks."""
        masks = self.sampling_mask or []
        if len(masks) != len(self.token_ids or ()):
            return infos
        if infos is None:
            return [TokenInfo(0.0, [], None, mask) for mask in masks]
        for info, mask in zip(infos, masks, strict=False):
            info.sampling_mask = mask
        return infos


class _Ranked(msgspec.Struct, gc=False):
    logprob: float | None = None
    rank: TokenId | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens_details: _PromptDetails | None = None


class _Error(msgspec.Struct):
    message: str = ""
    code: int | str | None = None


_Rows = list[dict[TokenId, _Ranked] | None]


class Chunk(msgspec.Struct, gc=False):
    """An event or a whole reply. One front end writes null where the other leaves a field out."""

    choices: Annotated[list[_ChunkChoice], msgspec.Meta(max_length=1)] | None = None
    prompt_logprobs: _Rows | None = None
    error: _Error | None = None
    usage: _Usage | None = None

    @property
    def cached_tokens(self) -> int | None:
        """Only a server with `--enable-prompt-tokens-details` tells."""
        details = self.usage.prompt_tokens_details if self.usage else None
        return details.cached_tokens if details else None


decode_chunk = msgspec.json.Decoder(Chunk).decode
_decode_rows = msgspec.json.Decoder(_Rows).decode


class ScoredReply:
    """A reply with prompt scores, which may be over 100 MB. Its rows are cut out as they arrive."""

    def __init__(
        self, prompt: list[int], width: int, shorten: Callable[[bytearray], None] | None = None
    ) -> None:
        """`shorten` cuts whatever else may be long out of the reply so far."""
        self._shorten = shorten
        self._prompt = prompt
        self._width = width
        self._rows = 0
        self._ids = array("i")
        self._logprobs = array("d")
        self._ranks = array("i")
        self._buffer = bytearray()
        self._next_cut = PIECE_BYTES

    def feed(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if len(buffer) < self._next_cut:
            return
        if self._shorten:
            self._shorten(buffer)
        if start := _ROWS_START.search(buffer):
            near_end = max(start.end(), len(buffer) - PIECE_BYTES // 2)
            if gap := _BETWEEN_ROWS.search(buffer, near_end):
                self._add(_decode_rows(b"[" + buffer[start.end() : gap.start(1)] + b"]"))
                del buffer[start.end() : gap.end(1)]
        if len(buffer) > MAX_CHUNK_BYTES:
            raise ValueError(f"Over {MAX_CHUNK_BYTES} bytes came that are not rows of scores.")
        self._next_cut = len(buffer) + PIECE_BYTES

    def finish(self) -> tuple[Chunk, PackedScores]:
        chunk = decode_chunk(self._buffer)
        self._add(chunk.prompt_logprobs or [])
        if self._rows != len(self._prompt):
            raise ValueError(f"{self._rows} rows of scores came for {len(self._prompt)} ids.")
        shape = (-1, self._width + 1)
        ids, logprobs = (numpy.asarray(a).reshape(shape) for a in (self._ids, self._logprobs))
        return chunk, PackedScores.of(ids, logprobs, self._ranks)

    def _add(self, rows: _Rows) -> None:
        first, width = self._rows, self._width
        self._rows += len(rows)
        if self._rows > len(self._prompt):
            raise ValueError("More rows of scores came than the prompt has ids.")
        for position, row in enumerate(rows, first):
            if not position:
                continue  # Nothing predicts the first id.
            actual = self._prompt[position]
            if row is None or actual not in row:
                raise ValueError("A row of scores lacks the prompt's own id.")
            logprobs = {i: finite(entry.logprob) for i, entry in row.items()}
            likeliest = sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:width]
            ids = [actual, *likeliest, *[-1] * (width - len(likeliest))]
            self._ids.extend(ids)
            self._ranks.append(row[actual].rank or 0)
            self._logprobs.extend([logprobs.get(i, LOWEST_LOGPROB) for i in ids])


def _info_of(position: _Position, width: int) -> TokenInfo:
    """vLLM lists the actual id among the candidates, whether or not it is among the likeliest."""
    logprob, candidates = finite(position.logprob), position.top_logprobs
    if not (candidates and width):
        return TokenInfo(logprob, [], position.rank)
    distinct = {candidate.token_id: finite(candidate.logprob) for candidate in candidates}
    top = sorted(distinct.items(), key=lambda pair: -pair[1])[:width]
    return TokenInfo(logprob, top, position.rank)


def failure_of(status: int | str | None, message: str) -> Failure:
    if status in (400, 404, 413, 422):
        return Failure(Fault.REFUSED, message[:500] or "The engine refused this request.")
    if status == 503 and "is paused" in message:
        return PAUSED
    if status in (401, 403, 429, 503):
        return Failure(Fault.UNAVAILABLE, "The engine takes no requests at present.")
    return FAILED_ENDINGS["error"]
