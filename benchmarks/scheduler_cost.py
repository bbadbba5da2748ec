"""The scheduler's CPU for one request, from its arrival to its end, and the memory that it keeps.

python -m benchmarks.scheduler_cost

Each prompt extends one of 64 runs' last, and is decoded afresh, as a request's ids are.
"""

import random
import statistics
import time
import tracemalloc

import msgspec

from benchmarks.load import table
from gateway.engines.base import CacheReport, EngineRequest, Sampling
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.ticket import Ticket

RUNS, TURNS = 64, 6


class Engine:
    load = 0

    def __init__(self, index, capacity):
        self.name, self._report = f"engine-{index}", CacheReport(capacity, 0, 0, 0)

    def cache_report(self):
        return self._report


def start(count, capacity):
    scheduler, engines = Scheduler(480), [Engine(index, capacity) for index in range(count)]
    scheduler.observe(engines, 0)
    return scheduler, engines


def serve(scheduler, engines, prompt, now):
    """The seconds that it took. It never waits, so they are CPU time."""
    request = EngineRequest(prompt=prompt, sampling=Sampling(max_tokens=100))
    began = time.perf_counter()
    ticket = Ticket(request, "")
    scheduler.place(ticket, engines, now, may_wait=True)
    scheduler.begin(ticket, now)
    scheduler.end(ticket, now, 10, None)
    return time.perf_counter() - began


def microseconds(length, count):
    chance = random.Random(0)
    scheduler, engines = start(count, 2 * RUNS * length + 100_000)
    shared = chance.choices(range(100_000), k=length // 10)
    runs = [shared + chance.choices(range(100_000), k=length - len(shared)) for _ in range(RUNS)]
    seconds = []
    for turn in range(TURNS * RUNS):
        run = runs[turn % RUNS]
        run += chance.choices(range(100_000), k=length // 100 + 1)
        seconds.append(
            serve(scheduler, engines, msgspec.json.decode(msgspec.json.encode(run)), turn)
        )
    return 1e6 * statistics.median(seconds[RUNS:])


def megabytes(requests):
    chance = random.Random(0)
    tracemalloc.start()
    scheduler, engines = start(1, 10**9)
    for turn in range(requests):
        serve(scheduler, engines, [chance.randrange(1 << 30)] * 200, turn)
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return size / 1e6


def main():
    counts = (1, 4, 32)
    table(
        ["Tokens of the prompt", *(f"Engines: {count} (µs)" for count in counts)],
        [
            [f"{length:,}", *(f"{microseconds(length, count):.0f}" for count in counts)]
            for length in (40, 10_000, 100_000, 300_000)
        ],
    )
    table(
        ["Different prompts", "MB kept for one engine"],
        [[f"{requests:,}", f"{megabytes(requests):.1f}"] for requests in (10_000, 100_000)],
    )


if __name__ == "__main__":
    main()
