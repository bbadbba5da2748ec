"""The sink of a reply that runs with no client. It keeps every event for those who come later."""

from __future__ import annotations

import asyncio
from collections import deque
from contextlib import suppress

from gateway.errors import ApiError, internal_error
from gateway.generation.generation import Generation
from gateway.generation.job import Update, Usage
from gateway.http.sinks.kept_stream import KeptStream, StreamKeeper
from gateway.pacing import take_turn
from gateway.serving.encoding import Answer
from gateway.serving.long_values import MARK

_EVENT_END = b"\n\n"


class BackgroundReply(KeptStream):
    """Keeps each event by itself, so that its place in the log is its sequence number.

    It never expires while it runs. An event with long values waits for `catch_up`, and so do all
    that follow it.
    """

    most_memory = 1 / 4
    least_seconds = 600
    past_the_end = ("starting_after is past the response's last event.", "starting_after")
    when_dropped = "Those events are no longer kept. Retrieve the response without stream."

    def __init__(
        self, keeper: StreamKeeper, owner: str, generation: Generation, answer: Answer
    ) -> None:
        super().__init__(keeper, owner, generation)
        self.is_generating = True
        self.is_settled = asyncio.Event()
        """Set once its end is stored and its last event is kept."""
        self._answer = answer
        self._waiting: deque[bytes] = deque()
        self._has_news = asyncio.Event()

    @property
    def held_seconds(self) -> float | None:
        return self._generation.held_seconds

    async def start(self) -> None:
        """Raises if the job is refused at once."""
        self.keeper.add(self)
        self._add(self._answer.waiting())
        await self._generation.start(self)
        if self.error:
            raise self.error

    def stop(self, error: ApiError) -> None:
        self._generation.end(error)

    def usage(self) -> Usage:
        return self._generation.billable(self._generation.usage() | self._answer.more_usage())

    def mark_streaming(self) -> None:
        self._generation.mark_streaming()

    async def catch_up(self, seconds: float) -> bool:
        """Wait at most so long for news, and keep what waits. False once generating is over."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_news.wait()
        self._has_news.clear()
        await self._keep_waiting_events()
        return self.is_generating

    async def keep_ending(self, ending: bytes) -> None:
        self._waiting += ending.split(_EVENT_END)[:-1]
        await self._keep_waiting_events()
        self.unnumbered = 1  # An ending closes with [DONE].

    def settle(self) -> None:
        """Let its readers finish. From here on it holds nothing but its events."""
        self.stop(internal_error())
        self._generation.dispose()
        del self._answer
        self.has_ended = self.may_expire = True
        self.keeper.mark_delivered(self)
        self.is_settled.set()
        for reader in self.readers:
            reader.on_writable()

    def parting_events(self, error: ApiError) -> bytes:
        raise error

    def update(self, update: Update) -> None:
        """The encoder leaves the last item's end to `ending`, which waits for the store."""
        self._add(self._answer.encoder.event(update))

    def close(self, error: ApiError | None) -> None:
        self.is_generating, self.error = False, error
        self._has_news.set()

    def tick(self, now: float) -> None:
        """A keep-alive is a numbered event, so every reader gets it, now or later."""
        if [reader for reader in self.readers if reader.is_quiet(now)]:
            self._add(self._answer.waiting())

    def _add(self, events: bytes) -> None:
        for event in events.split(_EVENT_END)[:-1]:
            if self._waiting or MARK in event:
                self._waiting.append(event)
                self._has_news.set()
            else:
                self._keep(event + _EVENT_END)

    async def _keep_waiting_events(self) -> None:
        while self._waiting:
            pieces = []
            for piece in self._answer.encoder.long_values.fill_in(self._waiting[0]):
                pieces.append(piece)
                await take_turn()
            self._waiting.popleft()
            self._keep(b"".join([*pieces, _EVENT_END]))
