"""Prometheus metrics. Recording is plain arithmetic; the client library runs only on a scrape."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.generation.admission import Admission
from gateway.generation.counters import BOUNDS, Counters, Histogram
from gateway.serving.models import Models

_SCHEDULER = {
    "running": "Requests that the engine's scheduler is running.",
    "waiting": "Requests in the engine's queue.",
    "kv_cache_usage": "The share of the engine's KV cache in use.",
}


class Metrics(Collector):
    """Shows the counters, and the state of the streams and engines, to Prometheus."""

    def __init__(
        self, counters: Counters, admission: Admission, models: Models, stored_replies: Counter[str]
    ) -> None:
        self.requests: Counter[tuple[str, str]] = Counter()
        """By route and outcome."""
        self._counters = counters
        self._admission = admission
        self._models = models
        self._stored_replies = stored_replies
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        counters = self._counters
        yield _histogram(
            "tokenwire_time_to_first_token_seconds",
            "From a request's arrival to its first id.",
            counters.first_token,
        )
        yield _histogram(
            "tokenwire_token_gap_seconds", "Between a stream's steps.", counters.token_gap
        )
        yield CounterMetricFamily("tokenwire_prompt_tokens", "Prompt ids.", counters.prompt_tokens)
        yield CounterMetricFamily(
            "tokenwire_completion_tokens", "Sampled ids.", counters.completion_tokens
        )
        yield GaugeMetricFamily("tokenwire_streams", "Choices in flight.", self._admission.streams)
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
        for result, count in counters.failovers.items():
            failovers.add_metric((result,), count)
        yield failovers
        stored = CounterMetricFamily(
            "tokenwire_stored_replies", "What became of replies to store.", labels=("result",)
        )
        for result, count in self._stored_replies.items():
            stored.add_metric((result,), count)
        yield stored
        yield from self._engines()

    def _engines(self) -> Iterator[Metric]:
        loads: Counter[str] = Counter()
        engines = [engine for model in self._models for engine in model.pool.ready]
        for model in self._models:
            loads.update(dict.fromkeys(model.pool.expected, 0))
            for engine in (*model.pool.ready, *model.pool.leaving):
                loads[engine.name] += engine.load
        ready = {engine.name for engine in engines}
        yield _by_engine("up", "1 if it takes work.", {name: name in ready for name in loads})
        yield _by_engine("streams", "This gateway's streams on it.", dict(loads))
        for key, description in _SCHEDULER.items():
            values = {engine.name: stats[key] for engine in engines if (stats := engine.stats())}
            yield _by_engine(key, description, values)


def _histogram(name: str, description: str, seconds: Histogram) -> Metric:
    buckets = zip((*map(str, BOUNDS), "+Inf"), accumulate(seconds.counts), strict=True)
    return HistogramMetricFamily(name, description, buckets=list(buckets), sum_value=seconds.total)


def _by_engine(key: str, description: str, values: dict[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"tokenwire_engine_{key}", description, labels=("engine",))
    for name, value in values.items():
        gauge.add_metric((name,), value)
    return gauge
