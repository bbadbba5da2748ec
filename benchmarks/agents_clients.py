"""The clients that play a case. Their clock runs `speed` times as fast as the real one."""

import asyncio
import itertools
import random
import re
import time
from dataclasses import dataclass, field

from benchmarks.agents_prompts import History, random_words, shrunk
from benchmarks.load import Connection

KEYS = ("first-crowd", "second-crowd")
_HAS_TEXT = re.compile(rb'"content": ?"[^"]')


@dataclass
class Tally:
    """What one crowd saw since the count began."""

    turns: int = 0
    runs: int = 0
    waits: list = field(default_factory=list)
    """For a first token. A request that still had none at the end gives its wait so far."""


class Clients:
    """Two with the same `salt` send the same text. With another, nothing cached is of use."""

    def __init__(self, case, ports, speed, salt):
        self._case, self._ports, self._speed, self._salt = case, ports, speed, salt
        self._counts_from = time.perf_counter()
        self.tallies = [Tally() for _ in case.crowds]

    def restart_count(self):
        self._counts_from = time.perf_counter()
        self.tallies = [Tally() for _ in self._case.crowds]

    async def play(self):
        """Until it is cancelled, or a batch has ended."""
        async with asyncio.TaskGroup() as group:
            for side, crowd in enumerate(self._case.crowds):
                shared = random_words(random.Random(f"{self._salt} {side}"), shrunk(crowd.shared))
                queue = enumerate(itertools.cycle(crowd.runs))
                for _ in range(crowd.clients):
                    group.create_task(self._client(side, shared, queue))

    async def _client(self, side, shared, queue):
        for number, run in queue:
            is_first = number < self._case.crowds[side].clients
            if is_first and not self._case.is_batch:
                run = run[random.Random(number).randrange(len(run)) :]
            history = History(shared, random.Random(f"{self._salt} {side} {number}"))
            replicas = random.Random(f"{side} {number}")
            for turn in run:
                await asyncio.sleep(turn.pause / self._speed)
                await self._ask(side, replicas.choice(self._ports), history.request(turn))
                self.tallies[side].turns += 1
            self.tallies[side].runs += 1
            if self._case.is_batch:
                return

    async def _ask(self, side, port, body):
        connection = await Connection.open(port)  # vLLM closes one that is idle for five seconds.
        try:
            reply = await connection.post("/v1/chat/completions", body, KEYS[side])
        finally:
            connection.close()
            self._count_wait(side, connection.reply)
        if b'"length"' not in reply.body:
            raise RuntimeError(f"A reply ended early: {reply.body[-300:]}")

    def _count_wait(self, side, reply):
        chunks = zip(reply.arrivals, reply.chunks, strict=True)
        first = next((at for at, chunk in chunks if _HAS_TEXT.search(chunk)), time.perf_counter())
        if first >= self._counts_from:
            self.tallies[side].waits.append((first - reply.sent) * self._speed)
