"""One choice of a generation: deltas in, updates out. Stops and finish reasons exist only here."""

from __future__ import annotations

import logging
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Protocol

from msgspec.structs import replace

from gateway.caller import Caller
from gateway.engines.base import Delta, Engine, Failure, Fault, TokenInfo
from gateway.errors import ApiError, BadRequestError, EngineFailedError, internal_error
from gateway.generation.counters import BOUNDS
from gateway.generation.experts import RoutedExperts
from gateway.generation.failover import FailoverRequest
from gateway.generation.job import Job, Sink, TokenFastPath, Update
from gateway.generation.options import StopWatcher
from gateway.generation.runtime import Runtime
from gateway.generation.waiting import Waiter

log = logging.getLogger(__name__)

_NO_INFO = TokenInfo(0.0, [])
_BYTES_PER_MASK_ID = 4
_STALLED = Failure(Fault.BROKE, "The engine stopped sending.")


@lru_cache(64)
def _shared_set(*token_ids: int) -> frozenset[int]:
    return frozenset(token_ids)


class ChoiceOwner(Waiter, Protocol):
    """The generation that a choice belongs to."""

    job: Job
    runtime: Runtime
    caller: Caller
    arrived: float
    broken: set[Engine]
    """The engines that broke under any of its choices."""

    def finish_choice(self, update: Update) -> None: ...


class Choice:
    """Turns one engine request's deltas into text, and decides where the output ends.

    Between steps the CPU's caches go cold, so a token's cost is mostly the objects that it touches.
    That is why this holds its own copy of what `_on_delta` needs.
    """

    __slots__ = (
        "_experts",
        "_fast_path",
        "_fast_path_ends",
        "_frozen_at",
        "_gap_histogram",
        "_generation",
        "_has_begun",
        "_has_masks",
        "_index",
        "_last_step",
        "_max_tokens",
        "_min_tokens",
        "_request",
        "_resumed_ending",
        "_sink",
        "_special_ids",
        "_stop_ids",
        "_stream",
        "_submitted_after",
        "_wait_histogram",
        "_wants_infos",
        "cached_tokens",
        "finished",
        "output",
    )

    def __init__(self, generation: ChoiceOwner, index: int) -> None:
        job, runtime = generation.job, generation.runtime
        tokenizer = runtime.tokenizer
        request = job.requests[index]
        self.output = array("I")
        self.finished = False
        self.cached_tokens: int | None = None
        """The first count that an engine gave. After a move, one may include output ids."""
        self._generation = generation
        self._index = index
        self._max_tokens = request.sampling.max_tokens
        self._min_tokens = request.sampling.min_tokens
        self._stop_ids = _shared_set(*request.sampling.stop_token_ids)
        self._wants_infos = request.sampling.logprobs is not None
        self._has_masks = False
        self._experts = RoutedExperts(job, request, self.output) if request.wants_experts else None
        self._fast_path: TokenFastPath | None = None
        self._fast_path_ends = self._max_tokens - 1
        """Below this length, only a stop id can end the output."""
        self._special_ids = tokenizer.special_ids
        self._request = FailoverRequest(
            runtime, request, self.output, generation.caller.owner, job.hint, generation.broken
        )
        self._wait_histogram = runtime.latencies.first_token
        self._gap_histogram = runtime.latencies.token_gap
        self._last_step = generation.arrived
        self._submitted_after = self._last_step
        """`_last_step` when the present engine got the request. Until it moves on, it is queued."""
        self._frozen_at = self._last_step
        """When its engine was last seen paused."""
        self._has_begun = False
        """Whether the scheduler has heard of the present engine's first id."""
        self._stream: StopWatcher | None = None
        if job.make_stop_watcher:
            self._stream = job.make_stop_watcher()
        elif job.wants_text or job.stop:
            self._stream = tokenizer.stream(
                request.prompt,
                skip_special_tokens=job.skip_special_tokens,
                stop=job.stop,
                min_tokens=self._min_tokens,
            )
        self._resumed_ending = self._resume(job.resume_from) if job.resume_from else None

    @property
    def _engine_name(self) -> str | None:
        return engine.name if (engine := self._request.engine) else None

    def start(self, sink: Sink) -> None:
        self._sink = sink
        if self._resumed_ending:
            self._finish(self._resumed_ending)
        else:
            self._request.open(self._on_delta, self._generation)

    def silence(self) -> None:
        """Pass nothing more to the sink, although the engine may still send."""
        self.finished, self._fast_path = True, None
        if self._experts is not None:
            self._experts.cancel()

    def abort(self) -> None:
        self._request.close()

    def check_for_stall(self, now: float, timeout: float) -> None:
        """Leave an engine that is healthy but has gone quiet on us, if that costs nothing."""
        if self._request.may_be_frozen:
            self._frozen_at = now
        started = self._last_step > self._submitted_after
        silence = now - max(self._last_step, self._frozen_at)
        if started and silence > timeout and self._request.can_leave():
            self._request.leave(_STALLED)

    def _resume(self, known: Sequence[int]) -> Update | None:
        """Take the ids that the client has. Return the last update, if they end the output."""
        update = self._take(list(known), None)
        if len(update.token_ids) < len(known):
            raise BadRequestError("resume_from goes on past the output's end.", "resume_from")
        # Whoever has the last id has had the last text with it.
        return replace(update, token_ids=[], text="") if update.finish_reason else None

    def _on_delta(self, delta: Delta, now: float) -> None:
        """The hot path, called by the step loop for each token of each stream."""
        try:
            if delta.routed_experts is not None and self._experts is not None:
                self._experts.add(delta.request_id, delta.routed_experts)
            ids = delta.token_ids
            if ids or delta.finish_reason:
                waits, wait = self._wait_histogram, now - self._last_step
                waits.counts[bisect_left(BOUNDS, wait)] += 1
                waits.total += wait
                self._wait_histogram, self._last_step = self._gap_histogram, now

                fast_path, output, stream = self._fast_path, self.output, self._stream
                if (
                    fast_path is not None
                    and len(ids) == 1
                    and delta.finish_reason is None
                    and len(output) < self._fast_path_ends
                    and (token_id := ids[0]) not in self._stop_ids
                ):
                    output.append(token_id)
                    text = "" if stream is None else stream.push(token_id)
                    if not fast_path.send(token_id, text, delta.infos):
                        self._pass_on(Update(self._index, ids, text), delta)
                elif not self._advance(delta):
                    return
            elif delta.origin:
                self._request.follow(delta.origin)
            if delta.failure and not self.finished:
                self._recover(delta.failure)
        except Exception as error:
            self._fail(error)

    def _on_delta_after_move(self, delta: Delta, now: float) -> None:
        """The next engine may first repeat the ids that the client has."""
        if self._request.to_replay and (delta.token_ids or delta.finish_reason):
            self._last_step = now
            self._request.hear(delta)
            try:
                rest = self._request.skip_replayed(delta, self._on_delta_after_move)
            except ApiError as error:
                self._generation.end(error)
                return
            if rest is None:
                self._submitted_after = self._last_step
                return
            delta = rest
        self._on_delta(delta, now)

    def _advance(self, delta: Delta) -> bool:
        """Take any delta that the fast path does not. False if it ended the output."""
        if self.finished:
            return False
        if not self._has_begun or delta.cached_tokens is not None:
            self._has_begun = True
            self._request.hear(delta)
            if (span := self._generation.caller.span) and delta.token_ids:
                span.first_token(self._engine_name)
        return self._pass_on(self._take(delta.token_ids, delta.finish_reason), delta)

    def _pass_on(self, update: Update, delta: Delta) -> bool:
        if delta.cached_tokens is not None and self.cached_tokens is None:
            self.cached_tokens = delta.cached_tokens
        update.prompt_scores = delta.prompt_scores
        if self._wants_infos:
            self._add_infos(update, delta)
        if self._generation.job.wants_masks:
            self._add_masks(update, delta)
        if update.finish_reason:
            self._finish(update)
            return False
        fast_path = self._sink.update(update)
        self._fast_path = None if self._has_masks else fast_path
        return True

    def _take(self, ids: list[int], reason: str | None) -> Update:
        """Add `ids` to the output, up to the one that ends it. `reason` is the engine's."""
        output, stream = self.output, self._stream
        end = len(output) + len(ids)
        text = ""
        stop_reason: str | int | None = None
        for token_id in ids:
            output.append(token_id)
            count = len(output)
            if (token_id in self._stop_ids and count > self._min_tokens) or (
                reason == "stop" and count == end and self._can_end(token_id)
            ):
                if token_id in self._stop_ids and token_id not in self._generation.job.eos_ids:
                    stop_reason = token_id
                if stream is not None and self._generation.job.include_stop:
                    text += stream.push(token_id)
                reason = "stop"
                break
            if stream is not None:
                text += stream.push(token_id)
                if stream.stopped is not None:
                    reason = "stop"
                    break
            if count >= self._max_tokens:
                reason = "length"
                break
        if reason is None:
            return Update(self._index, ids, text)

        if stream is not None:
            text += stream.flush()
            if stream.stopped is not None:
                reason, stop_reason = "stop", stream.stopped
                if self._generation.job.include_stop:
                    text += stream.stopped
        return Update(
            self._index, ids[: len(ids) - end + len(output)], text, None, reason, stop_reason
        )

    def _can_end(self, token_id: int) -> bool:
        """An engine may stop on an EOS that we do not know of, or a little before we would."""
        return token_id in self._stop_ids or token_id in self._special_ids

    def _add_infos(self, update: Update, delta: Delta) -> None:
        infos = (delta.infos or [])[: len(update.token_ids)]
        if len(infos) == len(update.token_ids):
            update.infos = infos
        elif self._generation.job.needs_logprobs:
            del self.output[len(self.output) - len(update.token_ids) :]  # Unsent, so not billed.
            raise EngineFailedError("The engine left out logprobs.")

    def _add_masks(self, update: Update, delta: Delta) -> None:
        """From the first id with a mask on, each has an info, also if its engine tells no masks."""
        infos, count = delta.infos or [], len(update.token_ids)
        if infos and infos[0].sampling_mask is not None:
            self._has_masks = True
            size = sum([len(info.sampling_mask or ()) for info in infos])
            self._generation.job.extra_bytes += _BYTES_PER_MASK_ID * size
        if self._has_masks and update.infos is None:
            update.infos = infos[:count] if len(infos) >= count else [_NO_INFO] * count

    def _finish(self, update: Update) -> None:
        if self._generation.job.scores_only:
            del self.output[:]
            infos: list[TokenInfo] | None = None if update.infos is None else []
            update = Update(self._index, [], "", infos, "length", None, update.prompt_scores)
        update.provenance = self._request.provenance()
        self.finished = True
        self._request.close()
        if self._experts is None:
            self._generation.finish_choice(update)
        else:
            then = partial(self._report_end, update)
            self._experts.finish(update.provenance, self._request.engine, then)

    def _report_end(self, update: Update) -> None:
        """It may be called from a later step than the one that ended the output."""
        try:
            self._generation.finish_choice(update)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """One stream's fault must not reach the step loop, which serves all."""
        if not isinstance(error, ApiError):
            log.error("A stream failed.", exc_info=error)
        self._generation.end(error if isinstance(error, ApiError) else internal_error())

    def _recover(self, failure: Failure) -> None:
        source, listener = self._engine_name, self._on_delta_after_move
        are_optional = not self._generation.job.needs_logprobs
        try:
            if self._request.is_interrupted(failure):
                self._request.go_on_after_pause(failure, listener)
            elif not (are_optional and self._request.retry_without_logprobs(failure, listener)):
                kind = self._request.recover(failure, listener)
                self._count_failover(kind, source, self._engine_name)
        except ApiError:
            if failure.fault in (Fault.UNAVAILABLE, Fault.BROKE):
                self._count_failover("failed", source, None)
            raise
        self._submitted_after = self._last_step
        self._has_begun, self._fast_path = False, None
        if self._experts is not None:
            self._experts.moved_at = len(self.output)

    def _count_failover(self, kind: str, source: str | None, target: str | None) -> None:
        self._generation.runtime.counters.failovers[kind] += 1
        if span := self._generation.caller.span:
            span.failover(
                kind,
                choice=self._index,
                output_tokens=len(self.output),
                source=source,
                target=target,
            )
