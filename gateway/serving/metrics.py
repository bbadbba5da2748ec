"""Prometheus metrics. Recording is plain arithmetic; the client library runs only on a scrape."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from gateway.generation.admission import Admission
from gateway.generation.counters import BOUNDS, Counters
from gateway.generation.ledger import Account, Totals
from gateway.keys.keyring import Keyring
from gateway.serving.models import Models
from gateway.serving.rates.limits import RateLimits
from gateway.serving.request_log import RequestLog
from gateway.team import ANYONE

MAX_ACCOUNTS_AT_ZERO = 1000
"""Each costs four series in every scrape, although most teams never use most models."""

_BY_MODEL = ("model",)
_BY_ENGINE = ("model", "engine")

# Each of these has a metric's name, the field that it shows, and its description.
_LATENCIES = (
    ("time_to_first_token_seconds", "first_token", "From a request's arrival to its first id."),
    ("token_gap_seconds", "token_gap", "Between a stream's steps."),
    ("hold_seconds", "holds", "Holds that have ended."),
)
_USAGE = (
    ("billed_requests", "requests", "Requests that have ended, and whose tokens were counted."),
    ("prompt_tokens", "prompt_tokens", "Prompt ids, the cached ones included."),
    ("cached_tokens", "cached_tokens", "Prompt ids that an engine did not have to compute."),
    ("completion_tokens", "completion_tokens", "Sampled ids."),
)
_SCHEDULER = {
    "running": "Requests that the engine's scheduler is running.",
    "waiting": "Requests in the engine's queue.",
    "kv_cache_usage": "The share of the engine's KV cache in use.",
}
_REPORTED = {
    "prompt_tokens": "Prompt ids that the engine has had, from all of its clients.",
    "cached_tokens": "Those of its prompt ids that the engine did not have to compute.",
}


@dataclass(eq=False)
class Snapshot(Collector):
    """The metrics at one moment. A thread may write them out, which is long work for many teams."""

    accounts: Mapping[Account, Totals]
    requests: Mapping[tuple[str, str, str, str], int]
    others: list[Metric]

    def render(self) -> bytes:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        for name, field, description in _USAGE:
            counts = {key: getattr(totals, field) for key, totals in self.accounts.items()}
            yield _counter(name, description, ("team", "model"), counts)
        labels = "route", "outcome", "team", "model"
        yield _counter("requests", "Requests that have ended.", labels, self.requests)
        yield from self.others


class Metrics:
    """Shows the counters, and the state of the streams and engines, to Prometheus."""

    def __init__(
        self,
        counters: Counters,
        admission: Admission,
        models: Models,
        *,
        stored_replies: Counter[str],
        request_log: RequestLog,
        keyring: Keyring,
        rates: RateLimits,
    ) -> None:
        self.requests: Counter[tuple[str, str, str, str]] = Counter()
        """By route, outcome, team and model."""
        self._counters = counters
        self._admission = admission
        self._models = models
        self._stored_replies = stored_replies
        self._request_log = request_log
        self._keyring = keyring
        self._rates = rates
        self._process = ProcessCollector(registry=None)

    def render(self) -> bytes:
        return self.snapshot().render()

    def snapshot(self) -> Snapshot:
        others = [*self._process.collect(), *self._others()]
        return Snapshot(self._accounts(), dict(self.requests), others)

    def _others(self) -> Iterator[Metric]:
        yield from self._latencies()
        yield GaugeMetricFamily("tokenwire_streams", "Choices in flight.", self._admission.streams)
        yield GaugeMetricFamily("tokenwire_tasks", "asyncio tasks.", len(asyncio.all_tasks()))
        yield _by_result(
            "failovers", "What became of streams whose engine failed.", self._counters.failovers
        )
        yield _by_result("stored_replies", "What became of replies to store.", self._stored_replies)
        description = "Lines of the request log that were lost."
        yield _counter("log_lines_dropped", description, (), {(): self._request_log.dropped})
        are_ok = {(option,): file.is_ok for option, file in self._keyring.files.items()}
        description = "1 while the file on disk is the one in force."
        yield _gauge("key_file_ok", description, ("option",), are_ok)
        description = "1 while this replica counts rates by itself, as the store has failed."
        is_alone = self._rates.counting.has_lost_store
        yield GaugeMetricFamily("tokenwire_rates_enforced_alone", description, is_alone)
        yield from self._scheduling()
        yield from self._engines()
        yield from self._caches()

    def _latencies(self) -> Iterator[Metric]:
        bounds = (*map(str, BOUNDS), "+Inf")
        for name, field, description in _LATENCIES:
            metric = HistogramMetricFamily(f"tokenwire_{name}", description, labels=_BY_MODEL)
            for model, latencies in self._counters.latencies.items():
                seconds = getattr(latencies, field)
                buckets = list(zip(bounds, accumulate(seconds.counts), strict=True))
                metric.add_metric((model,), buckets, seconds.total)
            yield metric

    def _accounts(self) -> Mapping[Account, Totals]:
        """An account shows as 0 before its first use, or `increase()` would miss that use."""
        accounts, unused = self._counters.ledger.read(), Totals()
        for account in islice(self._possible_accounts(), MAX_ACCOUNTS_AT_ZERO):
            accounts.setdefault(account, unused)
        return accounts

    def _possible_accounts(self) -> Iterator[Account]:
        """In the order of the teams' file, and then of the keys that stand alone."""
        names = {model.name: {*model.info.names, *model.pool.adapters} for model in self._models}
        for team in self._keyring.teams.values() if self._keyring.is_required else [ANYONE]:
            for model, all_names in names.items():
                if team.models is None or not all_names.isdisjoint(team.models):
                    yield team.name, model

    def _scheduling(self) -> Iterator[Metric]:
        figures = {(model.name,): model.dispatcher.figures() for model in self._models}
        held = {key: each.held for key, each in figures.items()}
        yield _gauge("held_requests", "Choices that are held now.", _BY_MODEL, held)
        waiting = {(model.name,): len(model.dispatcher.waiting) for model in self._models}
        description = "Choices that wait for an engine to resume or to join."
        yield _gauge("paused_requests", description, _BY_MODEL, waiting)
        if ratios := {key: f.working_set / f.capacity for key, f in figures.items() if f.capacity}:
            description = "Tokens that the traffic needs cached, over those that the engines hold."
            yield _gauge("working_set_ratio", description, _BY_MODEL, ratios)

    def _caches(self) -> Iterator[Metric]:
        reports = {
            (model.name, engine.name): report
            for model in self._models
            for engine in model.pool.ready
            if (report := engine.cache_report())
        }
        for field, description in _REPORTED.items():
            counts = {key: getattr(report, field) for key, report in reports.items()}
            yield _counter(f"engine_{field}", description, _BY_ENGINE, counts)
        sizes = {key: report.capacity for key, report in reports.items() if report.capacity}
        description = "Tokens that its KV cache holds."
        yield _gauge("engine_cache_capacity_tokens", description, _BY_ENGINE, sizes)

    def _engines(self) -> Iterator[Metric]:
        loads: Counter[tuple[str, str]] = Counter()
        ready = {(m.name, engine.name): engine for m in self._models for engine in m.pool.ready}
        for model in self._models:
            loads.update({(model.name, name): 0 for name in model.pool.expected})
            for engine in (*model.pool.ready, *model.pool.leaving):
                loads[model.name, engine.name] += engine.load
        are_up = {key: key in ready for key in loads}
        yield _gauge("engine_up", "1 if it takes work.", _BY_ENGINE, are_up)
        paused = {key: engine.paused for key, engine in ready.items()}
        yield _gauge("engine_paused", "1 if it is paused or asleep.", _BY_ENGINE, paused)
        yield _gauge("engine_streams", "This gateway's streams on it.", _BY_ENGINE, loads)
        for field, description in _SCHEDULER.items():
            values = {key: stats[field] for key, e in ready.items() if (stats := e.stats())}
            yield _gauge(f"engine_{field}", description, _BY_ENGINE, values)


def _by_result(name: str, description: str, counts: Mapping[str, int]) -> Metric:
    return _counter(name, description, ("result",), {(key,): n for key, n in counts.items()})


def _counter(
    name: str, description: str, labels: Sequence[str], values: Mapping[Any, float]
) -> Metric:
    return _filled(CounterMetricFamily(f"tokenwire_{name}", description, labels=labels), values)


def _gauge(
    name: str, description: str, labels: Sequence[str], values: Mapping[Any, float]
) -> Metric:
    return _filled(GaugeMetricFamily(f"tokenwire_{name}", description, labels=labels), values)


def _filled(metric: CounterMetricFamily | GaugeMetricFamily, values: Mapping[Any, float]) -> Metric:
    """Each key of `values` is a tuple of the labels' values."""
    for key, value in values.items():
        metric.add_metric(key, value)
    return metric
