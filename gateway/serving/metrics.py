"""Prometheus metrics. Recording is plain arithmetic; the client library runs only on a scrape."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from gateway.scheduling.pool import Pool

BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0),
)
_SCHEDULER = {
    "running": "Requests that the engine's scheduler is running.",
    "waiting": "Requests in the engine's queue.",
    "kv_cache_usage": "The share of the engine's KV cache in use.",
}


class Histogram:
    """Seconds. The step loop adds to these two fields itself, to save a call for each token."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def family(self, name: str, description: str) -> Metric:
        buckets = zip((*map(str, BOUNDS), "+Inf"), accumulate(self.counts), strict=True)
        return HistogramMetricFamily(name, description, buckets=list(buckets), sum_value=self.total)


class Metrics(Collector):
    def __init__(self, pool: Pool) -> None:
        self.first_token = Histogram()
        self.token_gap = Histogram()
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.streams = 0
        self.requests: Counter[tuple[str, str]] = Counter()
        self.failovers = dict.fromkeys(("resubmitted", "moved", "replayed", "failed"), 0)
        self._pool = pool
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield self.first_token.family(
            "tokenwire_time_to_first_token_seconds", "From a request's arrival to its first id."
        )
        yield self.token_gap.family("tokenwire_token_gap_seconds", "Between a stream's steps.")
        yield CounterMetricFamily("tokenwire_prompt_tokens", "Prompt ids.", self.prompt_tokens)
        yield CounterMetricFamily(
            "tokenwire_completion_tokens", "Sampled ids.", self.completion_tokens
        )
        yield GaugeMetricFamily("tokenwire_streams", "Choices in flight.", self.streams)
        yield GaugeMetricFamily("tokenwire_tasks", "asyncio tasks.", len(asyncio.all_tasks()))

        requests = CounterMetricFamily(
            "tokenwire_requests", "Requests that have ended.", labels=("route", "outcome")
        )
        for labels, count in self.requests.items():
            requests.add_metric(labels, count)
        yield requests
        failovers = CounterMetricFamily(
            "tokenwire_failovers", "What became of streams whose engine failed.", labels=("result",)
        )
        for result, count in self.failovers.items():
            failovers.add_metric((result,), count)
        yield failovers
        yield from self._engines()

    def _engines(self) -> Iterator[Metric]:
        pool = self._pool
        loads = Counter(dict.fromkeys(pool.expected, 0))
        for engine in (*pool.ready, *pool.leaving):
            loads[engine.name] += engine.load
        ready = {engine.name for engine in pool.ready}
        yield _by_engine("up", "1 if it takes work.", {name: name in ready for name in loads})
        yield _by_engine("streams", "This gateway's streams on it.", dict(loads))
        for key, description in _SCHEDULER.items():
            values = {engine.name: stats[key] for engine in pool.ready if (stats := engine.stats())}
            yield _by_engine(key, description, values)


def _by_engine(key: str, description: str, values: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"tokenwire_engine_{key}", description, labels=("engine",))
    for name, value in values.items():
        gauge.add_metric((name,), value)
    return gauge
