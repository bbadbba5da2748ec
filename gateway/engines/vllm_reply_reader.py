"""Turns a stock vLLM's reply into its engine's deltas, as the bytes arrive."""

from __future__ import annotations

from time import monotonic

import aiohttp

from gateway.engines.base import FAILED_ENDINGS, Delta, Engine, Failure, Fault, why_it_cannot_move
from gateway.engines.body_reader import BodyReader
from gateway.engines.vllm_experts import ExpertsReader
from gateway.engines.vllm_marks import Output
from gateway.engines.vllm_replies import (
    MAX_CHUNK_BYTES,
    PIECE_BYTES,
    Chunk,
    decode_chunk,
    failure_of,
)
from gateway.engines.vllm_requests import PendingRequest
from gateway.engines.vllm_watch import Watch

_OTHER_LINES = (b":", b"event:", b"id:", b"retry:")


class ReplyReader(BodyReader):
    """One reply, as events or as a single chunk.

    vLLM counts the cached ids in an event after the one that finishes the output. So the last delta
    waits for that event, or for the end of the reply, which `expect_end` keeps near.
    """

    __slots__ = (
        "_cached_tokens",
        "_engine",
        "_failure",
        "_id",
        "_last",
        "_marks",
        "_output",
        "_prompt_scores",
        "_rest",
        "_spans",
        "_started",
        "_watch",
        "_width",
        "experts",
    )

    def __init__(self, engine: Engine, watch: Watch, pending: PendingRequest) -> None:
        super().__init__()
        self._watch, self._marks = watch, watch.marks
        can_move = not why_it_cannot_move(pending.request.sampling)
        self._output = Output(pending.request.id, can_restart=can_move)
        self._spans: list[tuple[int, str | None]] = []
        self._started = monotonic()
        self._failure: Failure | None = None
        self._engine = engine
        self._id = pending.request.id
        self._width = pending.request.sampling.logprobs
        self._prompt_scores = pending.prompt_scores
        self._cached_tokens = pending.cached_tokens
        self.experts = ExpertsReader(engine, self._id if pending.request.wants_experts else None)
        self._last: Delta | None = None
        self._rest = bytearray()
        """The start of a line whose end has not come."""

    async def relay(self, reply: aiohttp.ClientResponse | Chunk) -> Failure | None:
        """Deliver all of it. Returns the failure that it ended with, if that may be a pause."""
        self._marks.open(self._output)
        try:
            try:
                if isinstance(reply, Chunk):
                    self.on_chunk(reply)
                else:
                    await self.read(reply)
            finally:
                self._deliver_last()
            await self._watch.settle(self._output)
        finally:
            self._marks.close(self._output)
        return self._failure

    def _deliver_last(self, cached_tokens: int | None = None) -> None:
        if (delta := self._last) is not None:
            self._last, known = None, self._cached_tokens
            delta.cached_tokens = cached_tokens if known is None else known
            self._marks.take_last(self._output, delta, self._spans)

    def on_body(self, data: bytes) -> None:
        lines = data.split(b"\n")
        last = lines.pop()
        if self._rest and lines:
            lines[0] = b"".join((self._rest, lines[0]))
            self._rest.clear()
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):
                self.on_chunk(decode_chunk(line[5:]))
            elif line:
                self._on_other_line(line.strip())
        if last:
            self._rest += last
            if len(self._rest) > PIECE_BYTES:
                self.experts.cut_from(self._rest)
            if len(self._rest) > MAX_CHUNK_BYTES:
                raise ValueError(f"A line is over {MAX_CHUNK_BYTES} bytes long.")

    def _on_other_line(self, line: bytes) -> None:
        if line in (b"data: [DONE]", b"data:[DONE]"):
            self._deliver_last()
            self.expect_end()
        elif line and not line.startswith(_OTHER_LINES):  # To skip it might be to skip an id.
            raise ValueError("A line is not an event.")

    def on_chunk(self, chunk: Chunk) -> None:
        if self._last is not None:
            self._deliver_last(chunk.cached_tokens)
            return
        if not chunk.choices:
            if error := chunk.error:
                self._end_with(failure_of(error.code, error.message))
            return
        choice = chunk.choices[0]
        delta = Delta(self._id, choice.token_ids or [])
        if self._width is not None:
            delta.infos = choice.infos(self._width)
        if choice.sampling_mask:
            delta.infos = choice.with_masks(delta.infos)
        if choice.routed_experts is not None:
            self.experts.feed(choice.routed_experts)
        if self._prompt_scores is not None and delta.token_ids:
            delta.prompt_scores, self._prompt_scores = self._prompt_scores, None
        if (reason := choice.finish_reason) is None:
            self._marks.take(self._output, delta)
            return
        self._spans = [
            (span.start, span.version and self._engine.version_named(span.version))
            for span in choice.weight_versions or ()
        ]
        if self._spans and (version := self._spans[-1][1]):
            self._watch.on_last_chunk(version, self._started)
        if failure := FAILED_ENDINGS.get(reason):
            self._marks.take_last(self._output, delta, self._spans)
            self._end_with(failure)
        else:
            delta.finish_reason, self._last = reason, delta
            self.expect_end()

    def _end_with(self, failure: Failure) -> None:
        if failure.fault is Fault.UNAVAILABLE:
            self._failure = failure
        else:
            self._engine._fail(self._id, failure)
        self.expect_end()
