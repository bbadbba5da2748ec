"""Which engine a choice's ids come from, and how they keep coming when that engine fails.

Before its first id a request is simply sent elsewhere. After that it is moved: its prompt plus its
output become the new prompt. A request with sampler state that this would lose is replayed from the
start instead, if it is sure to repeat itself, and the ids already sent are checked and skipped.
A structural tag is state only inside constrained text. Elsewhere the request moves with what is
left of the tag. `resume_from` is a move whose first engine belonged to another request.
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
    Grammar,
    Listener,
    Sampling,
)
from gateway.engines.tags.refusals import explained
from gateway.engines.tags.remainder import remainder
from gateway.errors import (
    BadRequestError,
    EngineFailedError,
    PromptTooLongError,
    UnavailableError,
    no_engine,
)
from gateway.generation.dispatcher import Submission, Waiter
from gateway.generation.job import Provenance, WeightSpan
from gateway.generation.runtime import Runtime
from gateway.pacing import has_turn

_CONTEXT_LENGTH = re.compile(r"maximum (?:model length of|context length is) ([0-9]{1,9})")
"""As vLLM words its refusals of a long prompt."""


def why_it_cannot_move(sampling: Sampling) -> str | None:
    """The sampler state that a move would lose, in words for an error, or None if it has none."""
    if sampling.structured_outputs:
        return "a grammar"
    if sampling.presence_penalty or sampling.frequency_penalty:
        return "the presence and frequency penalties"
    return None if sampling.seed is None else "a seeded sampler"


class FailoverRequest:
    """One choice's request to the pool, across every engine that it is given to."""

    __slots__ = (
        "_broken",
        "_hint",
        "_length_at_last_break",
        "_length_at_submit",
        "_moves_left",
        "_output",
        "_owner",
        "_request",
        "_rest_of_grammar",
        "_runtime",
        "_submission",
        "_tried",
        "_weights",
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
        self._request = request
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
        self._weights: str | None = None
        """The version of the weights that made the output so far, once an engine has failed."""
        self._length_at_last_break: int | None = None
        """How long the output was when an engine last broke."""
        self._rest_of_grammar: tuple[int, Grammar | None] = 0, None
        """For an output of this length. A stalled stream asks for it every second."""
        self.to_replay = 0
        """How many ids the present engine has yet to repeat before it gives a new one."""

    @property
    def _engine(self) -> Engine | None:
        return self._submission.ticket.engine if self._submission else None

    def open(self, listener: Listener, waiter: Waiter) -> None:
        """Only a request with no output yet may be held. One that resumes is a move."""
        if not (engines := self._candidates()):
            raise no_engine()
        self._submit(engines, listener, None if self._output else waiter)

    def hear(self, delta: Delta) -> None:
        """As `Dispatcher.hear`, for the present engine."""
        assert self._submission is not None
        self._runtime.dispatcher.hear(self._submission, delta)

    def close(self) -> None:
        if submission := self._submission:
            given = len(submission.ticket.request.prompt) - len(self._request.prompt)
            self._runtime.dispatcher.end(submission, len(self._output) - given - self.to_replay)

    def recover(self, failure: Failure, listener: Listener) -> str:
        """Go on with another engine and say how, or raise the error that ends the stream."""
        if failure.fault is Fault.REFUSED:
            raise _refusal(failure.message, self._request)
        if failure.fault is Fault.LOCAL:  # Any other engine would be as far out of reach.
            raise UnavailableError("overloaded", failure.message)
        assert self._engine is not None
        self._engine.suspect.set()
        if self._output:
            self._weights = self._weights or self._engine.weight_version
        engines = self._candidates()
        if obstacle := self._obstacle(failure.fault, engines):
            message = f"{failure.message} {obstacle}"
            if failure.fault is Fault.UNAVAILABLE:
                raise UnavailableError("no_engine", message)
            raise EngineFailedError(message)
        if failure.fault is Fault.BROKE:
            self._moves_left -= 1
            self._broken.add(self._engine)
            self._length_at_last_break = len(self._output)
        self._submit(engines, listener)
        return "replayed" if self.to_replay else "moved" if self._output else "resubmitted"

    def retry_without_logprobs(self, failure: Failure, listener: Listener) -> bool:
        """Whether an engine refused to give logprobs, and the request is now sent without them."""
        request = self._request
        is_about_them = failure.fault is Fault.REFUSED and "logprob" in failure.message.lower()
        if not is_about_them or request.sampling.logprobs is None or self._engine is None:
            return False
        self._request = replace(request, sampling=replace(request.sampling, logprobs=None))
        self._submit([self._engine], listener)
        return True

    def can_leave(self) -> bool:
        """Whether giving up on the engine now would not end the stream, and is called for."""
        if self._engine is not None and self._engine.paused:
            return False
        is_followed = self._rest_of_grammar[0] == len(self._output)
        if self._request.sampling.structured_outputs and not (is_followed or has_turn()):
            return False  # All streams stall together, and each tag takes milliseconds to follow.
        return not self._obstacle(Fault.BROKE, self._candidates())

    def leave(self, failure: Failure) -> None:
        """Give up on the engine. The listener hears of `failure` in its turn."""
        if self._submission and self._engine:
            self._engine.give_up(self._submission.id, failure)

    def skip_replayed(self, delta: Delta) -> Delta:
        """`delta` without the ids that the client already has."""
        count = min(self.to_replay, len(delta.token_ids))
        start = len(self._output) - self.to_replay
        self.to_replay -= count
        if delta.token_ids[:count] != self._output[start : start + count].tolist() or (
            delta.finish_reason and self.to_replay
        ):
            raise EngineFailedError("The engine failed, and another did not repeat its output.")
        infos = delta.infos and delta.infos[count:]
        return replace(delta, token_ids=delta.token_ids[count:], infos=infos)

    def provenance(self) -> Provenance:
        engine, length = self._engine, len(self._output)
        spans = [WeightSpan(engine.weight_version if engine else None, 0, length)] if length else []
        return Provenance(spans, engine.logprobs_mode if engine else None)

    def check_weights(self) -> None:
        """A stock vLLM names its weights only as a request ends, so look again then."""
        if self._engine and not self._engine.has_weights(self._weights):
            raise EngineFailedError(
                "The engine failed, and the one that took over has other weights."
            )

    def _candidates(self) -> list[Engine]:
        if len(self._output) > self._length_at_submit:  # The earlier ones have had time to recover.
            self._tried.clear()
        tried = [*self._tried, self._engine] if self._engine else self._tried
        return self._runtime.pool.candidates(self._request, tried, self._weights)

    def _obstacle(self, fault: Fault, engines: list[Engine]) -> str | None:
        """Why the request cannot go on with one of `engines`, or None if it can."""
        sampling = self._request.sampling
        repeats_itself = sampling.temperature == 0 or sampling.seed is not None
        if self._output and not repeats_itself and (state := self._lost_state()):
            return f"The stream cannot go on elsewhere, as that would restart {state}."
        if not engines:
            return "No other engine can take it."
        # A request that two engines broke on at the same place may be what breaks them.
        suspect = self._length_at_last_break == len(self._output) and len(engines) == 1
        too_many = len(self._broken | {self._engine}) > self._runtime.max_moves
        if fault is Fault.BROKE and (self._moves_left < 1 or too_many or suspect):
            return "The request has seen too many engines fail to be tried again."
        return None

    def _lost_state(self) -> str | None:
        """As `why_it_cannot_move`, for the place that the output has reached."""
        sampling, output = self._request.sampling, self._output
        grammar = sampling.structured_outputs
        if not grammar:
            return why_it_cannot_move(sampling)
        if state := why_it_cannot_move(replace(sampling, structured_outputs=None)):
            return state
        if self._rest_of_grammar[0] != len(output):
            rest = remainder(grammar, output, self._runtime.tokenizer.token_bytes)
            self._rest_of_grammar = len(output), rest
        return None if self._rest_of_grammar[1] else why_it_cannot_move(sampling)

    def _submit(
        self, engines: list[Engine], listener: Listener, waiter: Waiter | None = None
    ) -> None:
        if left := self._engine:
            self._tried.append(left)
            self.close()
        request, output = replace(self._request), self._output
        self._length_at_submit = len(output)
        if output:
            request.sampling = sampling = replace(request.sampling, prompt_logprobs=None)
            if self._lost_state():
                self.to_replay = len(output)
            else:
                sampling.structured_outputs = self._rest_of_grammar[1]
                request.prompt = request.prompt + output.tolist()
                sampling.max_tokens -= len(output)
                sampling.min_tokens = max(0, sampling.min_tokens - len(output))
        self._submission = Submission(request, self._owner, self._hint)
        self._runtime.dispatcher.submit(self._submission, engines, listener, waiter)


def _refusal(said: str, request: EngineRequest) -> BadRequestError:
    """An engine that has restarted may have a shorter context than the gateway knows of yet."""
    message = explained(said, request.sampling.structured_outputs)
    found = _CONTEXT_LENGTH.search(said)
    if found and len(request.prompt) >= int(found[1]):
        return PromptTooLongError(message, None, len(request.prompt), int(found[1]))
    return BadRequestError(message, code="engine_refused")
