"""What is counted about generations. It is plain arithmetic, which only a scrape reads."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict

from gateway.generation.ledger import Ledger

BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075),
    *(0.1, 0.15, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0),
    *(160.0, 300.0, 450.0, 600.0),
)


class Histogram:
    """Durations in seconds, in the buckets of `BOUNDS`.

    The step loop adds to the two fields itself, to save a call for each token.
    """

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds


class Latencies:
    """One model's histograms."""

    def __init__(self) -> None:
        self.first_token = Histogram()
        self.token_gap = Histogram()
        self.holds = Histogram()


class Counters:
    """Totals since the process started. Nothing but the metrics depends on them."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.latencies: defaultdict[str, Latencies] = defaultdict(Latencies)
        """By a model's first name, so that one that leaves and returns goes on with its own."""
        self.failovers = dict.fromkeys(("resubmitted", "moved", "replayed", "failed"), 0)
