"""Which engine a choice's ids come from, and how they keep coming when that engine fails.

Before its first id a request is simply sent elsewhere. After that it is moved: its prompt plus its
output become the new prompt. A request with sampler state that this would lose is replayed from the
start instead, if it is sure to repeat itself, and the ids already sent are checked and skipped.
A structural tag is state only inside constrained text. Elsewhere the request moves with what is
left of the tag. `resume_from` is a move whose first engine belonged to another request.

A request that a pause ends goes on in the same ways, but no engine has failed it. Whenever all the
engines that could take it are paused, it waits.
"""

from __future__ import annotations

import re
from array import array

from msgspec.structs import replace

from gateway.engines.base import (
    Delta,
    Engine,
    EngineRequest,
    Failure,
    Fault,
    Listener,
    Origin,
)
from gateway.engines.tags.refusals import explained
from gateway.errors import (
    BadRequestError,
    EngineFailedError,
    PromptTooLongError,
    UnavailableError,
    no_engine,
)
from gateway.generation.continuation import Continuation
from gateway.generation.dispatcher import Submission, seconds_to_start
from gateway.generation.job import Provenance
from gateway.generation.lineage import Lineage
from gateway.generation.runtime import Runtime
from gateway.generation.waiting import Wait, Waiter
from gateway.pacing import has_turn
from gateway.scheduling.pool import trusted

_CONTEXT_LENGTH = re.compile(r"maximum (?:model length of|context length is) ([0-9]{1,9})")
"""As vLLM words its refusals of a long prompt."""
_MAX_FRUITLESS_PAUSES = 64
"""An engine that ends a request this often with no new id is failing it, whatever it says."""


class FailoverRequest:
    """One choice's request to the pool, across every engine that it is given to."""

    __slots__ = (
        "_broken",
        "_continuation",
        "_fruitless_pauses",
        "_hint",
        "_length_at_last_break",
        "_length_at_submit",
        "_lineage",
        "_moves_left",
        "_output",
        "_owner",
        "_resumed",
        "_runtime",
        "_submission",
        "_tried",
        "_waiter",
        "to_replay",
    )

    def __init__(
        self,
        runtime: Runtime,
        request: EngineRequest,
        output: array[int],
        owner: str,
        hint: str | None,
        broken: set[Engine],
    ) -> None:
        self._runtime = runtime
        self._continuation = Continuation(request, output, runtime.tokenizer)
        self._output = output
        """The choice's own array, which grows as ids are sent."""
        self._owner = owner
        self._hint = hint
        self._moves_left = runtime.max_moves
        self._broken = broken
        """The engines that broke under any choice of this generation."""
        self._tried: list[Engine] = []
        """The engines that it has left."""
        self._submission: Submission | None = None
        self._length_at_submit = 0
        self._lineage = Lineage()
        self._resumed = 0
        """How many ids the client brought."""
        self._fruitless_pauses = 0
        self._length_at_last_break: int | None = None
        """How long the output was when an engine last broke."""
        self.to_replay = 0
        """How many ids the present engine has yet to repeat before it gives a new one."""

    @property
    def engine(self) -> Engine | None:
        """The one that has the request, or that ended it."""
        return self._submission.ticket.engine if self._submission else None

    @property
    def _request(self) -> EngineRequest:
        return self._continuation.request

    @property
    def _given(self) -> int:
        """How many ids of the output the present engine has as part of its prompt."""
        assert self._submission is not None
        return len(self._submission.ticket.request.prompt) - len(self._request.prompt)

    @property
    def may_be_frozen(self) -> bool:
        return self.engine is not None and self.engine.may_be_frozen

    def open(self, listener: Listener, waiter: Waiter) -> None:
        """The scheduler may hold only a request with no output yet. One that resumes is a move."""
        self._waiter = waiter
        self._resumed = self._length_at_submit = len(self._output)
        self._go_on(listener, may_hold=not self._output)

    def hear(self, delta: Delta) -> None:
        """As `Dispatcher.hear`, for the present engine."""
        assert self._submission is not None
        self._runtime.dispatcher.hear(self._submission, delta)

    def follow(self, origin: Origin | None = None) -> None:
        """Mark the output with what the engine was as it got the request, and with its news."""
        if not ((submission := self._submission) and (engine := self.engine)):
            return
        first, submission.origin = submission.origin, None
        start, length = self._length_at_submit, len(self._output)
        if first:
            self._lineage.mark_mode(start, None)
        for each in map(engine.origin_named, filter(None, (first, origin))):
            self._lineage.follow(each, given=self._given, first=start, length=length)

    def close(self) -> None:
        dispatcher = self._runtime.dispatcher
        dispatcher.waiting.remove(self)
        if submission := self._submission:
            dispatcher.end(submission, len(self._output) - self._given - self.to_replay)

    def is_interrupted(self, failure: Failure) -> bool:
        """Whether `failure` is only a pause."""
        has_grown = len(self._output) > self._length_at_submit
        is_fruitless = self._fruitless_pauses >= _MAX_FRUITLESS_PAUSES and not has_grown
        return self._runtime.pool.is_pause(failure, self.engine) and not is_fruitless

    def go_on_after_pause(self, failure: Failure, listener: Listener) -> None:
        """With any engine that runs, or with the first that resumes. Raises if it cannot."""
        if state := self._continuation.state_beyond_repair():
            message = f"The stream cannot go on after that, as it would restart {state}."
            raise UnavailableError("paused", f"{failure.message} {message}")
        has_grown = len(self._output) > self._length_at_submit
        self._fruitless_pauses = 0 if has_grown else self._fruitless_pauses + 1
        self._leave_engine(is_tried=False)
        self._go_on(listener)

    def recover(self, failure: Failure, listener: Listener) -> str:
        """Go on with another engine and say how, or raise the error that ends the stream."""
        if failure.fault is Fault.REFUSED:
            raise _refusal(failure.message, self._request)
        if failure.fault is Fault.LOCAL:  # Any other engine would be as far out of reach.
            raise UnavailableError("overloaded", failure.message)
        assert self.engine is not None
        self.engine.suspect.set()
        engines = self._candidates()
        if obstacle := self._obstacle(failure.fault, engines):
            message = f"{failure.message} {obstacle}"
            if failure.fault is Fault.UNAVAILABLE:
                raise UnavailableError("no_engine", message)
            raise EngineFailedError(message)
        if failure.fault is Fault.BROKE:
            self._moves_left -= 1
            self._broken.add(self.engine)
            self._length_at_last_break = len(self._output)
        self._leave_engine()
        self._go_on(listener, engines)
        if not self._output:
            return "resubmitted"
        is_replay = self.to_replay if self._submission else self._continuation.lost_state()
        return "replayed" if is_replay else "moved"

    def retry_without_logprobs(self, failure: Failure, listener: Listener) -> bool:
        """Whether an engine refused to give logprobs, and the request is now sent without them."""
        request = self._request
        is_about_them = failure.fault is Fault.REFUSED and "logprob" in failure.message.lower()
        if not is_about_them or request.sampling.logprobs is None or self.engine is None:
            return False
        sampling = replace(request.sampling, logprobs=None)
        self._continuation.request = replace(request, sampling=sampling)
        self._leave_engine(is_tried=False)
        self._go_on(listener)
        return True

    def can_leave(self) -> bool:
        """Whether giving up on the engine now would not end the stream, and is called for."""
        if self._continuation.is_costly and not has_turn():
            return False  # All streams stall together, and each tag takes milliseconds to follow.
        engines = trusted(self._candidates())
        return bool(engines) and not self._obstacle(Fault.BROKE, engines)

    def leave(self, failure: Failure) -> None:
        """Give up on the engine. The listener hears of `failure` in its turn."""
        if self._submission and self.engine:
            self.engine.give_up(self._submission.id, failure)

    def skip_replayed(self, delta: Delta, listener: Listener) -> Delta | None:
        """`delta` without the ids that the client already has.

        None if other weights did not repeat them, and the request has been moved instead.
        """
        count = min(self.to_replay, len(delta.token_ids))
        start = len(self._output) - self.to_replay
        self.to_replay -= count
        if delta.token_ids[:count] != self._output[start : start + count].tolist() or (
            delta.finish_reason and self.to_replay
        ):
            self.follow()
            versions = self._lineage.versions(self._resumed, len(self._output) + 1)
            if len(versions) == 1 or self._continuation.lost_state(with_seed=False):
                raise EngineFailedError("The engine failed, and another did not repeat its output.")
            self._leave_engine(is_tried=False)
            self._go_on(listener, may_replay=False)
            return None
        infos = delta.infos and delta.infos[count:]
        return replace(delta, token_ids=delta.token_ids[count:], infos=infos)

    def provenance(self) -> Provenance:
        self.follow()
        return self._lineage.provenance(len(self._output))

    def _candidates(self) -> list[Engine]:
        if len(self._output) > self._length_at_submit:  # The earlier ones have had time to recover.
            self._tried.clear()
        tried = [*self._tried, self.engine] if self.engine else self._tried
        engines = self._runtime.pool.candidates(self._request, tried)
        if not self._output or self._request.sampling.logprobs is None:
            return engines
        self.follow()
        modes = self._lineage.known_modes(len(self._output))
        return [e for e in engines if not (modes and e.logprobs_mode) or e.logprobs_mode in modes]

    def _obstacle(self, fault: Fault, engines: list[Engine]) -> str | None:
        """Why the request cannot go on with one of `engines`, or None if it can."""
        if state := self._continuation.state_beyond_repair():
            return f"The stream cannot go on elsewhere, as that would restart {state}."
        if not (engines or self._runtime.pool.joining):
            return "No other engine can take it."
        # A request that two engines broke on at the same place may be what breaks them.
        suspect = self._length_at_last_break == len(self._output) and len(engines) == 1
        too_many = len(self._broken | {self.engine}) > self._runtime.max_moves
        if fault is Fault.BROKE and (self._moves_left < 1 or too_many or suspect):
            return "The request has seen too many engines fail to be tried again."
        return None

    def _leave_engine(self, *, is_tried: bool = True) -> None:
        assert self.engine is not None
        self.follow()
        if len(self._output) > self._length_at_submit:
            self._tried.clear()
        if is_tried:
            self._tried.append(self.engine)
        self.close()
        self._submission, self.to_replay = None, 0
        self._length_at_submit = len(self._output)

    def _go_on(
        self,
        listener: Listener,
        engines: list[Engine] | None = None,
        *,
        may_hold: bool = False,
        may_replay: bool = True,
    ) -> None:
        """Give the request to an engine, now or when one runs again."""
        pool, engines = self._runtime.pool, engines or self._candidates()
        if pool.must_wait(engines):
            wait = Wait(
                self._waiter,
                lambda: pool.must_wait(self._candidates()),
                lambda: self._go_on(listener, may_hold=may_hold, may_replay=may_replay),
                seconds_to_start(self._request),
            )
            self._runtime.dispatcher.waiting.add(self, wait)
            return
        if not engines:
            raise no_engine()
        if spans := self._lineage.spans(len(self._output)):
            engines, last = trusted(engines), spans[-1].version
            engines = [engine for engine in engines if engine.weight_version == last] or engines
            versions = self._lineage.versions(self._resumed, len(self._output))
            # Other weights would not repeat the output.
            may_replay &= versions <= {None, engines[0].weight_version}
        request, self.to_replay = self._continuation.next_request(may_replay=may_replay)
        self._submission = Submission(request, self._owner, self._hint)
        waiter = self._waiter if may_hold else None
        self._runtime.dispatcher.submit(self._submission, engines, listener, waiter)


def _refusal(said: str, request: EngineRequest) -> BadRequestError:
    """An engine that has restarted may have a shorter context than the gateway knows of yet."""
    message = explained(said, request.sampling.structured_outputs)
    found = _CONTEXT_LENGTH.search(said)
    if found and len(request.prompt) >= int(found[1]):
        return PromptTooLongError(message, None, len(request.prompt), int(found[1]))
    return BadRequestError(message, code="engine_refused")
