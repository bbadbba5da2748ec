"""One choice's routed experts: a row for each id of its prompt and output, but for the last.

Rows that came before a move are kept. The next engine routes all the earlier ids again, and its
rows fill only what is missing. A stock vLLM tells rows only as it ends a request, so for an output
that a stop string has cut it is asked once more, to read the same ids.

Rows that were made again count only if the same weights made them. A choice that cannot have all
of its rows has none.
"""

from __future__ import annotations

import io
import logging
from array import array
from collections.abc import Callable

from msgspec.structs import replace

from gateway.engines.base import Delta, Engine, EngineRequest, Sampling
from gateway.engines.experts import NPY_HEADER_BYTES, ExpertRows
from gateway.generation.dispatcher import new_request_id
from gateway.generation.job import Job, Provenance
from schemas.limits import MAX_EXPERT_BYTES

log = logging.getLogger(__name__)


class RoutedExperts:
    """Joins the rows of each engine that has had a request into one `.npy` file."""

    __slots__ = (
        "_asked",
        "_file",
        "_given",
        "_job",
        "_kind",
        "_made_again_before",
        "_output",
        "_request",
        "_request_id",
        "_rows",
        "moved_at",
    )

    def __init__(self, job: Job, request: EngineRequest, output: array[int]) -> None:
        self._job = job
        self._request = request
        self._output = output
        self._file: io.BytesIO | None = io.BytesIO()
        """None once the rows are known to be of no use."""
        self._kind: ExpertRows | None = None
        self._rows = 0
        self._request_id = ""
        self._given = 0
        """How many rows the engine has given for `_request_id`."""
        self._made_again_before = 0
        """Up to this id of the output, some rows are not from the engine that sampled their ids."""
        self._asked: tuple[Engine, str] | None = None
        self.moved_at = len(job.resume_from)
        """How long the output was when the present engine got the request."""

    def add(self, request_id: str, rows: ExpertRows) -> None:
        if (file := self._file) is None:
            return
        if request_id != self._request_id:
            self._request_id, self._given = request_id, 0
            if self._rows < self._rows_for(self.moved_at):
                self._made_again_before = self.moved_at
        if self._kind is None:
            self._kind = rows.with_data(b"")
            file.write(bytes(NPY_HEADER_BYTES))
        new = memoryview(rows.data)[(self._rows - self._given) * rows.row_bytes :]
        self._given += len(rows)
        self._rows = max(self._rows, self._given)
        if rows.with_data(b"") != self._kind:
            self._give_up("their shape has changed")
        elif file.tell() + len(new) > MAX_EXPERT_BYTES:
            self._give_up(f"they are over {MAX_EXPERT_BYTES} bytes")
        else:
            self._job.extra_bytes += file.write(new)

    def finish(
        self, provenance: Provenance, engine: Engine | None, then: Callable[[], None]
    ) -> None:
        """Put the file in `provenance`, and call `then`: at once, or once the engine answers."""
        if engine is not None and self._kind is not None:
            engine.gives_experts = True
        if engine is not None and self._can_ask(engine, provenance):
            self._ask(engine, provenance, then)
            return
        again = self._made_again_before
        versions = {span.version for span in provenance.weight_versions if span.start <= again}
        if not again or (len(versions) == 1 and None not in versions):
            provenance.routed_experts = self._npy()
        then()

    def cancel(self) -> None:
        if self._asked is not None:
            (engine, request_id), self._asked = self._asked, None
            engine.abort(request_id)

    def _rows_for(self, outputs: int) -> int:
        start = self._request.sampling.routed_experts_prompt_start
        return len(self._request.prompt) + max(outputs, 1) - 1 - start

    def _can_ask(self, engine: Engine, provenance: Provenance) -> bool:
        is_cut = bool(self._job.stop) and self._rows < self._rows_for(len(self._output))
        may_answer = engine.gives_experts and not (engine.paused or engine.exited.done())
        return is_cut and may_answer and self._file is not None and _made_all(engine, provenance)

    def _ask(self, engine: Engine, provenance: Provenance, then: Callable[[], None]) -> None:
        """It passes the scheduler by, as the engine has just had these ids and has them cached."""

        def listener(delta: Delta, now: float) -> None:
            if delta.routed_experts is not None:
                self.add(delta.request_id, delta.routed_experts)
            if delta.finish_reason or delta.failure:
                self._asked = None
                if delta.finish_reason and self._request_id != delta.request_id:
                    engine.gives_experts = False  # It has been restarted without them.
                elif delta.finish_reason and _made_all(engine, provenance):
                    provenance.routed_experts = self._npy()
                then()

        request = self._request
        start = request.sampling.routed_experts_prompt_start
        # A vLLM that tells sampling masks takes no request without a top-k.
        sampling = Sampling(max_tokens=1, top_k=1, routed_experts_prompt_start=start)
        prompt = request.prompt + self._output[:-1].tolist()
        request = replace(request, id=new_request_id(), prompt=prompt, sampling=sampling)
        self._asked = engine, request.id
        engine.submit(request, listener)

    def _npy(self) -> bytes | None:
        file, kind, wanted = self._file, self._kind, self._rows_for(len(self._output))
        if file is None or kind is None:
            return None
        # Only a stop string ends an output before its engine does.
        if self._rows < wanted or (self._given > wanted and not self._job.stop):
            self._give_up(f"there are {self._given} rows for {wanted} ids")
            return None
        file.truncate(NPY_HEADER_BYTES + wanted * kind.row_bytes)
        file.seek(0)
        file.write(kind.npy_header(wanted))
        self._file = None
        return file.getvalue()  # It hands its buffer over, with no copy.

    def _give_up(self, reason: str) -> None:
        log.warning("An output has no routed experts, as %s.", reason)
        self._file = None


def _made_all(engine: Engine, provenance: Provenance) -> bool:
    """Whether the weights that the engine has now sampled the whole output."""
    return {span.version for span in provenance.weight_versions} == {engine.weight_version}
