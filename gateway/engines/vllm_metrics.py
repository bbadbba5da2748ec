"""Reads a stock vLLM's `CacheReport` from its `/metrics`, with either front end.

vLLM adds a whole prompt to `vllm:prompt_tokens_total` once, at its first id, and the part that it
did not compute to `vllm:prompt_tokens_cached_total`, whichever tier that came from. Its
`vllm:prefix_cache_*` counters will not do: they leave out other tiers, and prompts that are scored.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from time import monotonic

import aiohttp

from gateway.engines.base import CacheReport
from gateway.engines.remote import Server
from gateway.engines.timing import fair_timeout
from gateway.pacing import take_turn

MAX_PAGE_BYTES = 16 << 20
"""Each data-parallel rank adds about 55 kB."""

_MAX_LINE_BYTES = 1 << 16
_MAX_VALUE = 2**53
_TIMEOUT_SECONDS = 5.0
_OFTEN_SECONDS = 0.1
_RARELY_SECONDS = 15.0
_MISSES_FORGIVEN = 2

# A page has 500 lines for each rank, of which five matter. This makes no object of the others.
_SAMPLE = re.compile(
    rb"\nvllm:(cache_config_info|prompt_tokens(?:_cached)?_total|num_requests_(?:running|waiting))"
    rb"(\{.*\})? +(\S+)"
)
_CONTROL_CALLS = re.compile(
    rb'\nhttp_requests_total\{(?=.*status="2).*handler="/(pause|sleep|resume|wake_up)".*\} +(\S+)'
)
_LABEL = re.compile(rb'[{,] ?(engine|enable_prefix_caching|kv_cache_size_tokens)="(\w*)"')


class MetricsPage:
    """Takes a page in pieces, and adds up its ranks. It raises `ValueError` at an odd one."""

    def __init__(self) -> None:
        self._sums: Counter[bytes] = Counter()
        self._capacities: dict[bytes | None, int] = {}
        """By rank, as several API servers may each state the same cache."""
        self.open_pauses = 0
        """The calls that have paused the server, less those that have resumed it."""
        self._size = 0
        self._rest = b"\n"
        """The start of a line whose end has not come, with the break before it."""

    def feed(self, data: bytes) -> None:
        self._size += len(data)
        text = self._rest + data
        end = text.rindex(b"\n")
        self._rest = text[end:]
        if self._size > MAX_PAGE_BYTES or len(self._rest) > _MAX_LINE_BYTES:
            raise ValueError("The page is too long.")
        for name, labels, value in _SAMPLE.findall(text, 0, end):
            if name == b"cache_config_info":
                self._add_cache(dict(_LABEL.findall(labels)))
            else:
                self._sums[name] += _count(value)
        for route, value in _CONTROL_CALLS.findall(text, 0, end):
            self.open_pauses += _count(value) * (1 if route in (b"pause", b"sleep") else -1)

    def finish(self) -> CacheReport:
        self.feed(b"\n")
        if not self._capacities:
            raise ValueError("The page tells of no cache.")
        sums = self._sums
        prompt_tokens = _count(sums[b"prompt_tokens_total"])
        return CacheReport(
            capacity=_count(sum(self._capacities.values())),
            prompt_tokens=prompt_tokens,
            # The page is written while steps go on, so the two are not of the same moment.
            cached_tokens=min(prompt_tokens, sums[b"prompt_tokens_cached_total"]),
            requests=_count(sums[b"num_requests_running"] + sums[b"num_requests_waiting"]),
        )

    def _add_cache(self, labels: dict[bytes, bytes]) -> None:
        size = labels.get(b"kv_cache_size_tokens", b"")
        is_on = labels.get(b"enable_prefix_caching", b"").lower() != b"false"
        self._capacities[labels.get(b"engine")] = _count(size) if is_on and size.isdigit() else 0


def _count(value: bytes | int) -> int:
    number = float(value)
    if not 0 <= number < _MAX_VALUE:
        raise ValueError("A value is not a count.")
    return int(number)


class MetricsReader:
    """Keeps one server's latest report. A server that gives none is served all the same."""

    def __init__(self, server: Server) -> None:
        self.report: CacheReport | None = None
        self.open_pauses = 0
        self._server = server
        self._misses = 0
        self._asked_at = -math.inf

    def is_due(self, *, in_use: bool) -> bool:
        """A page costs its server some milliseconds, so one of little use is read rarely."""
        is_useful = in_use and self._misses <= _MISSES_FORGIVEN
        return monotonic() - self._asked_at >= (_OFTEN_SECONDS if is_useful else _RARELY_SECONDS)

    async def refresh(self) -> None:
        """One slow or lost reply leaves the last report, so that a scheduler keeps its course."""
        self._asked_at = monotonic()
        try:
            async with fair_timeout(_TIMEOUT_SECONDS):
                self.report, self._misses = await self._read(), 0
        except (aiohttp.ClientError, OSError, ValueError):
            self._misses += 1
            if self._misses > _MISSES_FORGIVEN:
                self.report = None

    async def _read(self) -> CacheReport:
        page = MetricsPage()
        async with await self._server.request("GET", "/metrics") as response:
            response.raise_for_status()
            async for data in response.content.iter_chunked(_MAX_LINE_BYTES):
                await take_turn()
                page.feed(data)
        self.open_pauses = page.open_pauses
        return page.finish()
