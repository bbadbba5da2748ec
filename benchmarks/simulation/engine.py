"""vLLM's queue and prefix cache in arithmetic, with a step's time from the stand-in's cost model.

The figures are for a 32B dense model in FP8 on two H100s. They were not measured on a GPU.
"""

import math
from collections import OrderedDict, deque
from dataclasses import dataclass

from gateway.engines.base import CacheReport

STEP, PER_PREFILLED, PER_PREFILLED_AND_EARLIER, PER_READ = 12e-3, 53e-6, 0.00175e-6, 0.027e-6
STEP_TOKENS, MOST_RUNNING = 8192, 1024


@dataclass(eq=False)
class Work:
    """One request. Its first `shared` tokens are always cached, and take no room."""

    run: object
    shared: int
    prompt: int
    repeated: int
    output: int
    on_first: object = None
    on_end: object = None
    computed: int = 0
    made: int = 0
    cached: int | None = None


@dataclass(eq=False)
class Idle:
    """Cached tokens that no request is using."""

    tokens: int


class SimulatedEngine:
    """First come first served, chunked prefill, preemption, and eviction of the oldest tail."""

    def __init__(self, clock, name, capacity, stated_capacity):
        self.name = name
        self.prompt_tokens = self.cached_tokens = 0
        self.report = None
        self._clock = clock
        self._capacity = self._free = capacity
        self._stated_capacity = stated_capacity
        self._waiting, self._running = deque(), []
        self._idle, self._idle_by_run, self._idle_tokens = OrderedDict(), {}, 0
        self._steps = None
        """Those under way: when they began, what each takes, how many, and the prefill chunks."""

    def make_report(self):
        requests = len(self._waiting) + len(self._running)
        self.report = CacheReport(
            self._stated_capacity, self.prompt_tokens, self.cached_tokens, requests
        )

    def submit(self, work):
        self._waiting.append(work)
        if self._steps is None:
            self._begin()
            return
        began, seconds, count, chunks = self._steps
        if (fewer := math.floor((self._clock.now - began) / seconds) + 1) < count:
            self._run(began, seconds, fewer, chunks)

    def _take(self, tokens):
        self._free -= tokens
        while self._free < 0 and self._idle:
            oldest = next(iter(self._idle))
            evicted = min(oldest.tokens, -self._free)
            oldest.tokens -= evicted
            self._idle_tokens -= evicted
            self._free += evicted
            if not oldest.tokens:
                del self._idle[oldest]

    def _let_go(self, work):
        self._running.remove(work)
        idle = self._idle_by_run[work.run] = Idle(work.computed - work.shared)
        self._idle[idle] = None
        self._idle_tokens += idle.tokens
        self._free += work.prompt + work.made - work.computed

    def _admit(self, work):
        own = work.prompt + work.made - work.shared
        if own > self._free + self._idle_tokens and self._running:
            return False
        idle = self._idle_by_run.pop(work.run, None) or Idle(0)
        hit = max(0, min(idle.tokens, work.repeated - work.shared, own - 1))
        idle.tokens -= hit
        self._idle_tokens -= hit
        self._take(own - hit)
        work.computed = work.shared + hit
        if work.cached is None:
            work.cached = work.computed
        self._running.append(work)
        return True

    def _begin(self):
        while self._free < 0 and len(self._running) > 1:
            preempted = self._running[-1]
            self._let_go(preempted)
            preempted.repeated = preempted.computed
            self._waiting.appendleft(preempted)
            self._take(0)
        budget, seconds, chunks, count = STEP_TOKENS, STEP, {}, 64
        for work in self._to_schedule():
            if left := work.prompt + work.made - work.computed:
                tokens = chunks[work] = min(left, budget)
                earlier = work.computed + tokens / 2
                seconds += tokens * (PER_PREFILLED + PER_PREFILLED_AND_EARLIER * earlier)
                budget, count = budget - tokens, 1
                if not budget:
                    break
            else:
                seconds += PER_READ * work.computed
                count = min(count, work.output - work.made)
        if self._running:
            self._run(self._clock.now, seconds, count, chunks)
        else:
            self._steps = None

    def _to_schedule(self):
        yield from list(self._running)
        while self._waiting and len(self._running) < MOST_RUNNING and self._admit(self._waiting[0]):
            yield self._waiting.popleft()

    def _run(self, began, seconds, count, chunks):
        steps = self._steps = began, seconds, count, chunks
        self._clock.at(began + seconds * count, lambda: self._steps is steps and self._finish())

    def _finish(self):
        _, _, count, chunks = self._steps
        calls, made = [], 0
        for work in list(self._running):
            work.computed += chunks.get(work, 0)
            if work.computed < work.prompt + work.made:
                continue
            if not work.made:
                self.prompt_tokens += work.prompt
                self.cached_tokens += work.cached
                calls.append(work.on_first)
            work.made += count
            work.computed += count
            made += count
            if work.made >= work.output:
                self._let_go(work)
                calls.append(work.on_end)
        self._take(made)
        for call in calls:
            call()
        self._begin()
