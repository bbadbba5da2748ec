"""A job in flight: it starts the choices, counts their usage, and ends exactly once."""

from __future__ import annotations

import asyncio

from gateway.caller import Caller
from gateway.engines.base import Engine
from gateway.errors import ApiError, internal_error
from gateway.generation.choice import Choice
from gateway.generation.dispatcher import seconds_to_submit
from gateway.generation.job import Job, Sink, Update, Usage, usage_of
from gateway.generation.runtime import Runtime
from gateway.pacing import take_turn

CLIENT_LEFT = frozenset({"disconnected", "cancelled"})
"""The codes of the errors with which a client ends its own request."""
_ABORTS_AT_ONCE = 64


class Generation:
    """Runs a job's choices, and tells one sink of their updates and of the end.

    Making one touches nothing else, and can be long work for a long job.
    """

    __slots__ = (
        "_choices",
        "_is_billable",
        "_open",
        "_output_at_end",
        "_while_held",
        "arrived",
        "broken",
        "caller",
        "held_choices",
        "held_seconds",
        "job",
        "runtime",
        "sink",
    )

    sink: Sink

    def __init__(self, job: Job, runtime: Runtime, caller: Caller) -> None:
        self.job = job
        self.runtime = runtime
        self.arrived = caller.arrived
        self.broken: set[Engine] = set()
        self.caller = caller
        self.held_choices = 0
        self.held_seconds: float | None = None
        """The longest hold that any of its choices has come out of."""
        self._while_held: asyncio.Task[None] | None = None
        self._open = 0
        self._output_at_end = 0
        self._is_billable = False
        self._choices = [Choice(self, index) for index in range(len(job.requests))]

    async def start(self, sink: Sink) -> None:
        """Raises if the job is not admitted. From then on, errors go to the sink.

        A job of one choice never waits. With more, the sink may be called before this returns.
        """
        if span := self.caller.span:
            span.note_sampling(self.job.requests[0].sampling, self.job.choices_per_prompt)
        self.runtime.admission.admit(self.caller.team, self.job)
        self.runtime.admission.running.add(self)
        self.sink = sink
        self._open = len(self._choices)
        seconds = seconds_to_submit(self.job.engine_bytes / self._open)
        try:
            for position, choice in enumerate(self._choices):
                if position:
                    await take_turn(seconds)
                if self.has_ended:
                    break
                choice.start(sink)
        except ApiError as error:
            self.end(error)
        except BaseException:
            self.end(internal_error())
            raise

    @property
    def has_ended(self) -> bool:
        return not self._open

    def dispose(self) -> None:
        """Break the reference cycles, so that memory goes back without a collection."""
        self._choices.clear()
        self.job.requests.clear()
        self.job.while_held = None
        del self.sink

    def usage(self) -> Usage:
        completion = sum(len(choice.output) for choice in self._choices)
        return usage_of(self.job.prompt_tokens, completion, self._cached_tokens())

    def billable(self, usage: Usage) -> Usage:
        """What its team owes for a reply with this `usage`, once it has ended. It may be nothing.

        The ids of `resume_from` are billed as prompt, which they are to an engine. If they were
        free, a client could send its whole prompt that way.
        """
        if not self._is_billable:
            return {}
        if resumed := len(self.job.resume_from):
            own = usage_of(self.job.given_tokens, self._output_at_end, None)
            return usage | own | {"resumed_tokens": resumed}
        return usage

    def mark_streaming(self) -> None:
        """Its client now gets the output as it comes, so that counts even if an error follows."""
        account = self.caller.team.name, self.caller.model
        self.runtime.counters.ledger.follow(self.caller, account, self._progress)

    def _progress(self) -> tuple[int, int]:
        output = self._count_output() if self._open else self._output_at_end
        return (self.job.given_tokens if output else 0), output

    def _count_output(self) -> int:
        known = len(self.job.resume_from)
        return max(sum([len(choice.output) for choice in self._choices]) - known, 0)

    def _close_bill(self, *, owes_prompt: bool) -> None:
        """A request with output is billable. `owes_prompt` decides for one with none."""
        self._output_at_end = self._count_output()
        self._is_billable = owes_prompt or self._output_at_end > 0
        if on_end := self.job.on_end:
            on_end(self._output_at_end if self._is_billable else None)

    def _cached_tokens(self) -> int | None:
        """A prompt counts once, by its least count, as its choices find each other's work."""
        total, n = 0, self.job.choices_per_prompt
        for start in range(0, len(self._choices), n):
            least = len(self.job.requests[start].prompt)
            for choice in self._choices[start : start + n]:
                if choice.cached_tokens is None:
                    return None
                least = min(least, choice.cached_tokens)
            total += least
        return total

    def hold_began(self) -> None:
        if self.caller.span and not self.held_choices:
            self.caller.span.hold_began()
        self.held_choices += 1
        if self.job.while_held and not self._while_held:
            self._while_held = asyncio.create_task(self.job.while_held())

    def hold_ended(self, seconds: float) -> None:
        self.held_choices -= 1
        self.held_seconds = max(self.held_seconds or 0.0, seconds)
        if self.caller.span and not self.held_choices:
            self.caller.span.hold_ended(self.held_seconds)
        if self._while_held and not self.held_choices:
            self._while_held.cancel()
            self._while_held = None

    def finish_choice(self, update: Update) -> None:
        if span := self.caller.span:
            span.note_finish(update.index, update.finish_reason)
        self.sink.update(update)
        if self._open:  # Or the sink has just ended it.
            self._open -= 1
            self.runtime.admission.release(self.caller.owner, 1)
            if not self._open:
                self.runtime.admission.running.discard(self)
                self._close_bill(owes_prompt=True)
                self.sink.close(None)

    def end(self, error: ApiError) -> None:
        """Abort what is still running, and tell the sink why. Harmless once it has ended."""
        if self._open:
            has_reached_engine = self.held_choices < len(self._choices)
            self._close_bill(owes_prompt=has_reached_engine and error.code in CLIENT_LEFT)
            for choice in self._choices:
                choice.silence()
            _abort(self._choices.copy())
            self.runtime.admission.release(self.caller.owner, self._open)
            self.runtime.admission.running.discard(self)
            self._open = 0
            self.sink.close(error)

    def tick(self, now: float) -> None:
        for choice in self._choices:
            if self._open and not choice.finished:
                choice.check_for_stall(now, self.runtime.stall_timeout)
        if self._open:
            self.sink.tick(now)


def _abort(choices: list[Choice]) -> None:
    """A few in each pass of the loop, as each abort may close a connection."""
    for choice in choices[:_ABORTS_AT_ONCE]:
        choice.abort()
    if rest := choices[_ABORTS_AT_ONCE:]:
        asyncio.get_running_loop().call_soon(_abort, rest)
