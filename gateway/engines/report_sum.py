"""Adds up the cache reports of several engines, for a gateway that sees them as one."""

from __future__ import annotations

from collections.abc import Iterable

from gateway.engines.base import CacheReport, Engine


class ReportSum:
    """Its counters only grow, and only by work that was done, as engines join, leave or restart."""

    def __init__(self) -> None:
        self._parts: dict[Engine, CacheReport] = {}
        self._sum: CacheReport | None = None

    def read(self, engines: Iterable[Engine]) -> CacheReport | None:
        """The same object if there is no news. None if any has no report, as the sum would lie."""
        parts = {}
        for engine in engines:
            if (report := engine.cache_report()) is None:
                return None
            parts[engine] = report
        if not parts:
            return None
        before, last = self._parts, self._sum
        if len(parts) == len(before) and all(parts[key] is before.get(key) for key in parts):
            return last
        prompt_tokens, cached_tokens = (last.prompt_tokens, last.cached_tokens) if last else (0, 0)
        for engine, report in parts.items():
            earlier = before.get(engine, report) if last else CacheReport(0, 0, 0, 0)
            prompt_tokens += max(0, report.prompt_tokens - earlier.prompt_tokens)
            cached_tokens += max(0, report.cached_tokens - earlier.cached_tokens)
        capacity = sum(report.capacity for report in parts.values())
        requests = sum(report.requests for report in parts.values())
        self._parts = parts
        self._sum = CacheReport(capacity, prompt_tokens, cached_tokens, requests)
        return self._sum
