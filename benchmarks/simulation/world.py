"""Clients, gateways and engines on one simulated clock. Only the scheduler is the real code."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from benchmarks.agent_runs import CACHE_TOKENS
from benchmarks.simulation.engine import SimulatedEngine, Work
from gateway.engines.base import EngineRequest, Sampling
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.ticket import Ticket


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events, self._order = [], itertools.count()

    def at(self, time, call):
        heapq.heappush(self._events, (time, next(self._order), call))

    def run(self, until):
        while self._events and not until():
            self.now, _, call = heapq.heappop(self._events)
            call()


class Prompt:
    """Ids that are made only when they are read. Each stretch of a run has a range of its own."""

    def __init__(self, stretches=()):
        self._stretches = stretches
        """Where each starts and ends, and what is added to a position to give its id."""

    def __len__(self):
        return self._stretches[-1][1]

    def __getitem__(self, part):
        start, stop, step = part.indices(len(self))
        ids = []
        for first, end, offset in self._stretches:
            if first < stop and end > start:
                first = max(start, first + (start - first) % step)
                ids += range(first + offset, min(end, stop) + offset, step)
        return ids

    def then(self, kept, length, offset):
        earlier = [(a, min(b, kept), c) for a, b, c in self._stretches if a < kept]
        return Prompt([*earlier, (kept, length, offset)])


class EngineView:
    """An engine as one gateway knows it."""

    adapters = ()

    def __init__(self, engine):
        self.engine, self.name, self.load = engine, engine.name, 0

    def cache_report(self):
        return self.engine.report


class Gateway:
    """Does with a scheduler what the real gateway's dispatcher does."""

    def __init__(self, clock, engines, max_hold, has_counts):
        self.scheduler = Scheduler(max_hold)
        self.holds = self.requests = 0
        self._clock, self._has_counts = clock, has_counts
        self._engines = [EngineView(engine) for engine in engines]
        self._held = {}
        self._wakes_at = None

    def send(self, work, prompt, owner):
        ticket = Ticket(EngineRequest(prompt=prompt, sampling=Sampling(max_tokens=1 << 20)), owner)
        self.scheduler.place(ticket, self._engines, self._clock.now, may_wait=True)
        self.requests += 1
        if ticket.engine is None:
            self.holds += 1
            self._held[ticket] = work
            self._release()
        else:
            self._submit(ticket, work)

    def tick(self):
        self.scheduler.observe(self._engines, self._clock.now)
        self._release()

    def _submit(self, ticket, work):
        view, on_first, on_end = ticket.engine, work.on_first, work.on_end

        def first():
            self.scheduler.begin(ticket, self._clock.now)
            on_first()
            self._release()

        def end():
            view.load -= 1
            cached = work.cached if self._has_counts else None
            self.scheduler.end(ticket, self._clock.now, work.made, cached)
            on_end()
            self._release()

        view.load += 1
        work.on_first, work.on_end = first, end
        view.engine.submit(work)

    def _release(self):
        while self._held and (ticket := self.scheduler.release(self._engines, self._clock.now)):
            self._submit(ticket, self._held.pop(ticket))
        if (due := self.scheduler.next_deadline) not in (None, self._wakes_at):
            self._wakes_at = due
            self._clock.at(due, lambda: self._wakes_at == due and self._release())


@dataclass
class Result:
    seconds: float = 0.0
    turns: int = 0
    runs: int = 0
    computed: int = 0
    holds: int = 0
    requests: int = 0
    """Like `holds`, from the start of the warm-up."""
    waits: list = field(default_factory=list)
    """For each crowd, in order. A request that still waits at the end has its wait so far."""


class World:
    """One case. With `max_hold` 0 the gateways only route, which is the peer of every ratio."""

    report_interval = 1

    def __init__(self, case, max_hold, *, has_counts=False, true_capacity=CACHE_TOKENS, seed=0):
        self._case, self.clock, self._chance = case, Clock(), random.Random(seed)
        capacity = true_capacity - sum(crowd.shared for crowd in case.crowds)
        self._engines = [
            SimulatedEngine(self.clock, f"engine-{index}", capacity, CACHE_TOKENS)
            for index in range(case.engines)
        ]
        self.gateways = [
            Gateway(self.clock, self._engines, max_hold, has_counts) for _ in range(case.replicas)
        ]
        self._runs = [itertools.cycle(crowd.runs) for crowd in case.crowds]
        self._waiting = {}
        self._start_counting()

    def play(self, seconds, warm_up):
        """A batch is counted from its start to its end, whatever the times given."""
        clock, case = self.clock, self._case
        self._tick()
        for index, crowd in enumerate(case.crowds):
            for _ in range(crowd.clients):
                self._start_run(index, anywhere=not case.is_batch)
        if case.is_batch:
            warm_up = 0
            clock.run(lambda: self._result.runs == case.crowds[0].clients)
        else:
            clock.at(warm_up, self._start_counting)
            clock.run(lambda: clock.now >= warm_up + seconds)
        result = self._result
        for crowd, sent in self._waiting.values():
            result.waits[crowd].append(clock.now - sent)
        result.seconds = clock.now - warm_up
        result.holds = sum(gateway.holds for gateway in self.gateways)
        result.requests = sum(gateway.requests for gateway in self.gateways)
        return result

    def _start_counting(self):
        self._result = Result(waits=[[] for _ in self._case.crowds])

    def _tick(self):
        for gateway in self.gateways:  # With the reports of a second ago.
            gateway.tick()
        for engine in self._engines:
            engine.make_report()
        self.clock.at(self.clock.now + self.report_interval, self._tick)

    def _start_run(self, crowd, anywhere=False):
        turns = next(self._runs[crowd])
        if anywhere:  # So that the first minutes are like the later ones.
            first, *rest = turns[self._chance.randrange(len(turns)) :]
            turns = [first._replace(repeated=0), *rest]
        self._next_turn(crowd, iter(turns), Prompt([(0, self._case.crowds[crowd].shared, crowd)]))

    def _next_turn(self, crowd, run, prompt):
        clock, shared = self.clock, self._case.crowds[crowd].shared
        if (turn := next(run, None)) is None:
            self._result.runs += not crowd
            if not self._case.is_batch:
                self._start_run(crowd)
            return
        length = max(turn.prompt, shared + 1)
        repeated = min(max(turn.repeated, shared), length - 1)
        prompt = prompt.then(repeated, length, self._chance.randrange(1 << 30))
        work = Work(run, shared, length, repeated, max(turn.output, 1))

        def send():
            self._waiting[work] = crowd, clock.now
            self._chance.choice(self.gateways).send(work, prompt, f"key-{crowd}")

        def end():
            if not crowd:
                self._result.turns += 1
                self._result.computed += length - work.cached
            self._next_turn(crowd, run, prompt)

        work.on_first = lambda: self._result.waits[crowd].append(
            clock.now - self._waiting.pop(work)[1]
        )
        work.on_end = end
        clock.at(clock.now + turn.pause, send)
