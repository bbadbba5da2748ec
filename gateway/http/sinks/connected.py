"""What the streamed and the collected reply share: each lives as long as its connection."""

from __future__ import annotations

import asyncio

from gateway.errors import ApiError, disconnected
from gateway.generation.backlog import Backlog
from gateway.generation.generation import Generation
from gateway.generation.job import TokenFastPath, Update, Usage
from gateway.http.exchange import Exchange
from gateway.http.watching import WatchConnection
from gateway.serving.encoding import Answer

# Estimates of memory, for the budget.
_BYTES_PER_WAITING_ID = 16
_BYTES_PER_WAITING_LOGPROB = 14


class ConnectedReply:
    """Ties a generation's life to its client's connection."""

    __slots__ = (
        "_answer",
        "_backlog",
        "_encoder",
        "_ended",
        "_exchange",
        "_generation",
        "_most_waiting",
        "_writer",
    )

    def __init__(self, exchange: Exchange, generation: Generation, answer: Answer) -> None:
        self._exchange = exchange
        self._answer = answer
        self._writer = exchange.connection.writer
        self._generation = generation
        self._encoder = answer.encoder
        self._backlog = Backlog()
        self._most_waiting = 0
        """The most ids that the backlog has had, all of which the budget has counted."""
        self._ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Start the generation, and return once the reply has been sent."""
        generation = self._generation
        with WatchConnection(self._exchange, self._abort):
            await generation.start(self)
            try:
                await self._respond()
            finally:
                self._abort()
                self._exchange.usage = generation.billable(self._usage())
                self._exchange.held_seconds = generation.held_seconds
                generation.dispose()

    async def _respond(self) -> None:
        raise NotImplementedError

    def update(self, update: Update) -> TokenFastPath | None:
        self._backlog.add(update)
        return None

    def close(self, error: ApiError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    def tick(self, now: float) -> None:
        try:
            self._count_backlog()
            if size := self._generation.job.extra_bytes:
                self._generation.job.extra_bytes = 0
                self._exchange.hold(size)
        except ApiError as error:
            self._generation.end(error)

    async def _wait_for_charge(self) -> None:
        """So that the client's next request finds this output counted, on whichever replica."""
        if charge := self._exchange.charge:
            await charge.settled()

    def _usage(self) -> Usage:
        return self._generation.usage() | self._answer.more_usage()

    def _abort(self) -> None:
        if not self._generation.has_ended:
            self._generation.end(disconnected())

    def _count_backlog(self) -> None:
        if self._answer.keeps_output:
            waiting = self._generation.usage()["completion_tokens"]
        else:
            waiting = self._backlog.count_ids() if self._backlog else 0
        if (more := waiting - self._most_waiting) > 0:
            self._most_waiting += more
            width = self._generation.job.requests[0].sampling.logprobs
            scores = 0 if width is None else width + 1
            self._exchange.hold(
                more * (_BYTES_PER_WAITING_ID + _BYTES_PER_WAITING_LOGPROB * scores)
            )
