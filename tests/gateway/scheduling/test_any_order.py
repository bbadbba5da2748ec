"""A whole scheduler under seeded calls, in any order that the dispatcher can make them."""

import random

import pytest

from gateway.engines.base import CacheReport
from gateway.scheduling import cache as cache_module
from gateway.scheduling.scheduler import Scheduler
from tests.support.scheduling import StatedEngine, ids, ticket_of

CAPACITY, MAX_HOLD = 10_000, 50


class Chaos:
    """Its engines have the hits that the scheduler expects, so that it goes on holding."""

    def __init__(self, seed):
        self.chance, self.scheduler, self.now = random.Random(seed), Scheduler(MAX_HOLD), 0.0
        self.all = [StatedEngine(f"e{i}", ["tuned"] * (i % 2)) for i in range(1 + seed % 3)]
        self.ready = list(self.all)
        self.totals = dict.fromkeys(self.all, 0)
        self.hits, self.cached = dict.fromkeys(self.all, 0), {}
        self.has_others = seed % 4 == 3
        self.keys = self.chance.choice([1, 2, 30])
        self.prompts = [(ids(run + 1, 2000), None) for run in range(10 * len(self.all))]
        self.held, self.prefilling, self.decoding = {}, [], []
        self.holds = 0

    def send(self):
        chance = self.chance
        prompt, adapter = self.prompts[run := chance.randrange(len(self.prompts))]
        if chance.random() < 0.1:
            prompt, adapter = prompt[: chance.choice([1, 64, 900])], chance.choice([None, "tuned"])
        elif len(prompt) < 3000:
            more = ids(chance.randrange(99, 999), chance.choice([0, 1, 200]))
            prompt = prompt[: len(prompt) - chance.choice([0, 0, 0, 3])] + more
            self.prompts[run] = prompt, adapter
        owner, priority = str(chance.randrange(self.keys)), chance.choice([0, 0, 1])
        engines = [e for e in self.ready if adapter is None or adapter in e.adapters]
        for _ in range(chance.choice([1, 1, 1, 3]) if engines else 0):
            ticket = ticket_of(prompt, owner, adapter=adapter, priority=priority)
            self.scheduler.place(ticket, engines, self.now, may_wait=chance.random() < 0.95)
            if ticket.engine is None:
                self.held[ticket] = self.now
                self.holds += 1
            else:
                self._started(ticket, engines)

    def _started(self, ticket, engines):
        assert ticket.engine in engines
        assert ticket.request.adapter in (None, *ticket.engine.adapters)
        ticket.engine.load += 1
        self.cached[ticket] = self.scheduler._stays[ticket][1].guess.cached
        self.prefilling.append(ticket)

    def begin(self):
        if self.prefilling:
            self.decoding.append(ticket := self.prefilling.pop(0))
            self.totals[ticket.engine] += ticket.length * (1 + self.has_others)
            self.hits[ticket.engine] += self.cached[ticket] * (1 + self.has_others)
            self.scheduler.begin(ticket, self.now)

    def finish(self):
        if self.decoding:
            self.end(self.chance.choice(self.decoding))

    def cancel(self):
        if tickets := [*self.held, *self.prefilling]:
            self.end(self.chance.choice(tickets))

    def end(self, ticket):
        if self.held.pop(ticket, None) is None:
            (self.prefilling if ticket in self.prefilling else self.decoding).remove(ticket)
            ticket.engine.load -= 1
        output = self.chance.choice([0, 1, 300])
        cached = self.chance.choice([None, self.cached.get(ticket)])
        for _ in range(2):
            self.scheduler.end(ticket, self.now, output, cached)

    def tick(self):
        self.now += self.chance.choice([0, 0.001, 1, 10])
        for engine in self.ready:
            counts = self.totals[engine], self.hits[engine], engine.load
            engine.report = CacheReport(CAPACITY, *counts)
        self.scheduler.observe(self.ready, self.now)

    def upset(self):
        engine = self.chance.choice(self.all)
        absurd = CacheReport(*self.chance.choices([0, 1, CAPACITY, 1 << 62], k=4))
        engine.report = self.chance.choice([None, absurd, absurd])
        self.totals[engine] *= self.chance.randrange(2)
        self.ready = [engine for engine in self.all if self.chance.random() < 0.8]
        self.scheduler.observe(self.ready, self.now)

    def release(self):
        while ticket := self.scheduler.release(self.ready, self.now):
            del self.held[ticket]
            if ticket.engine is not None:
                self._started(ticket, self.ready)

    def check(self, has_reports):
        assert all(self.now < since + MAX_HOLD for since in self.held.values())
        figures = self.scheduler.figures()
        assert figures.held == len(self.held) and figures.working_set >= 0
        for engine in self.ready if has_reports else []:
            if not engine.load and not engine.report.requests:
                assert all(t.request.adapter not in (None, *engine.adapters) for t in self.held)


@pytest.mark.parametrize("seed", range(6))
def test_nothing_waits_too_long_or_for_an_idle_engine_or_stays_counted(seed, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_BYTES", [30_000, 1 << 20][seed % 2])
    chaos = Chaos(seed)
    steps = [chaos.send, chaos.begin, chaos.finish, chaos.cancel, chaos.tick, chaos.upset]
    for step in chaos.chance.choices(steps, [25, 30, 30, 5, 15, 0.5], k=1000):
        step()
        if chaos.chance.random() < 0.7:
            chaos.release()
            chaos.check(has_reports=step == chaos.tick)
    for ticket in [*chaos.held, *chaos.prefilling, *chaos.decoding]:
        chaos.end(ticket)
    chaos.scheduler.observe(chaos.ready, chaos.now + 1e6)
    assert chaos.holds and chaos.scheduler.figures()[:2] == (0, 0)
