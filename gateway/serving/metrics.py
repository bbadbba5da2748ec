"""Prometheus metrics. Recording is plain arithmetic; the client library runs only on a scrape."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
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
_REPORTED = {
    "prompt_tokens": "Prompt ids that the engine has had, from all of its clients.",
    "cached_tokens": "Those of its prompt ids that the engine did not have to compute.",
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
        yield from self._scheduling()
        yield from self._engines()
        yield from self._caches()

    def _scheduling(self) -> Iterator[Metric]:
        figures = [model.dispatcher.figures() for model in self._models]
        held = sum(each.held for each in figures)
        yield GaugeMetricFamily("tokenwire_held_requests", "Choices that are held now.", held)
        waiting = sum(len(model.dispatcher.waiting) for model in self._models)
        description = "Choices that wait for an engine to resume or to join."
        yield GaugeMetricFamily("tokenwire_paused_requests", description, waiting)
        yield _histogram("tokenwire_hold_seconds", "Holds that have ended.", self._counters.holds)
        if ratios := [each.working_set / each.capacity for each in figures if each.capacity]:
            description = "Tokens that the traffic needs cached, over those that the engines hold."
            yield GaugeMetricFamily("tokenwire_working_set_ratio", description, max(ratios))

    def _caches(self) -> Iterator[Metric]:
        reports = {
            engine.name: report
            for model in self._models
            for engine in model.pool.ready
            if (report := engine.cache_report())
        }
        for key, description in _REPORTED.items():
            counts = {name: getattr(report, key) for name, report in reports.items()}
            yield _by_engine(key, description, counts, CounterMetricFamily)
        sizes = {name: report.capacity for name, report in reports.items() if report.capacity}
        yield _by_engine("cache_capacity_tokens", "Tokens that its KV cache holds.", sizes)

    def _engines(self) -> Iterator[Metric]:
        loads: Counter[str] = Counter()
        engines = [engine for model in self._models for engine in model.pool.ready]
        for model in self._models:
            loads.update(dict.fromkeys(model.pool.expected, 0))
            for engine in (*model.pool.ready, *model.pool.leaving):
                loads[engine.name] += engine.load
        ready = {engine.name for engine in engines}
        yield _by_engine("up", "1 if it takes work.", {name: name in ready for name in loads})
        paused = {engine.name: engine.paused for engine in engines}
        yield _by_engine("paused", "1 if it is paused or asleep.", paused)
        yield _by_engine("streams", "This gateway's streams on it.", dict(loads))
        for key, description in _SCHEDULER.items():
            values = {engine.name: stats[key] for engine in engines if (stats := engine.stats())}
            yield _by_engine(key, description, values)


def _histogram(name: str, description: str, seconds: Histogram) -> Metric:
    buckets = zip((*map(str, BOUNDS), "+Inf"), accumulate(seconds.counts), strict=True)
    return HistogramMetricFamily(name, description, buckets=list(buckets), sum_value=seconds.total)


def _by_engine(
    key: str,
    description: str,
    values: Mapping[str, float],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    metric = kind(f"tokenwire_engine_{key}", description, labels=("engine",))
    for name, value in values.items():
        metric.add_metric((name,), value)
    return metric
