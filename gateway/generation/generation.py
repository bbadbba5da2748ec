"""A job in flight: its choices, its usage, and its one ending."""

from __future__ import annotations

from typing import TYPE_CHECKING

from detok import Tokenizer
from gateway.engines.base import Engine
from gateway.errors import ApiError
from gateway.generation.choice import Choice
from gateway.generation.job import Job, Sink, Update

if TYPE_CHECKING:
    from gateway.generation.traffic import Traffic


class Generation:
    __slots__ = ("_choices", "_open", "_owner", "arrived", "broken", "job", "sink", "traffic")

    sink: Sink

    def __init__(
        self, job: Job, tokenizer: Tokenizer, traffic: Traffic, owner: str, arrived: float
    ) -> None:
        self.job = job
        self.traffic = traffic
        self.arrived = arrived
        self.broken: set[Engine] = set()
        self._owner = owner
        self._open = 0
        self._choices = [Choice(self, index, tokenizer) for index in range(len(job.requests))]

    def start(self, sink: Sink) -> None:
        """Raises if the job is not admitted. From then on, errors go to the sink."""
        self.traffic.admit(self._owner, len(self._choices))
        self.traffic.active.add(self)
        self.traffic.metrics.prompt_tokens += self.job.prompt_tokens
        self.sink = sink
        self._open = len(self._choices)
        try:
            for choice in self._choices:
                choice.start(sink)
        except ApiError as error:
            self.end(error)

    @property
    def has_ended(self) -> bool:
        return not self._open

    def dispose(self) -> None:
        """Break the reference cycles, so that memory goes back without a collection."""
        self._choices.clear()
        self.job.requests.clear()
        del self.sink

    def usage(self) -> dict[str, int]:
        completion = sum(len(choice.output) for choice in self._choices)
        return {
            "prompt_tokens": self.job.prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": self.job.prompt_tokens + completion,
        }

    def finish_choice(self, update: Update) -> None:
        self.sink.update(update)
        if self._open:  # Or the sink has just ended it.
            self._open -= 1
            self.traffic.release(self._owner, 1)
            if not self._open:
                self.traffic.active.discard(self)
                self.sink.close(None)

    def end(self, error: ApiError) -> None:
        """Abort what is still running, and tell the sink why. Harmless once it has ended."""
        if self._open:
            for choice in self._choices:
                choice.abort()
            self.traffic.release(self._owner, self._open)
            self.traffic.active.discard(self)
            self._open = 0
            self.sink.close(error)

    def tick(self, now: float) -> None:
        for choice in self._choices:
            if self._open and not choice.finished:
                choice.check_for_stall(now, self.traffic.settings.stall_timeout)
        if self._open:
            self.sink.tick(now)
