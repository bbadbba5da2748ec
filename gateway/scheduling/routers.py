"""Which engine gets a request: the one likeliest to hold its prefix, unless that one is too busy.

A prompt is a chain of hashes, one for each block of ids. We follow the chain to the last block
that we have routed before, and go where that went. But a block that many prompts continue
differently, such as the end of a system prompt, says nothing about where this one belongs. Then
the next block is hashed onto the engines. Replicas learn the same shared blocks and hash alike, so
they agree without talking to each other.
"""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b
from typing import Protocol

from gateway.engines.base import Engine, EngineRequest

_BLOCK = 32
_REMEMBERED_BLOCKS = 1 << 17  # 4 million tokens, in about 20 MB
_ROUTED_IDS = 1 << 18  # Prompts that agree for this long belong together, however they go on.
_SHARED_AFTER = 4  # different continuations
# An engine's load may reach factor * mean + slack. Leaving a cached prefix behind costs a prefill,
# so a request that has one accepts a busier engine.
_BOUND = (1.25, 2)
_BOUND_WITH_PREFIX = (1.5, 8)


class Router(Protocol):
    """Picks one of the engines that could take a request."""

    def choose(
        self, engines: Sequence[Engine], request: EngineRequest, affinity: str | None
    ) -> Engine:
        """Requests with the same `affinity` should get the same engine."""


class PrefixRouter:
    """Sends a prompt to the engine that last got its prefix, which is likely to have it cached."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, tuple[str, int]] = OrderedDict()
        """For each block, the engine that last got it and how many ways it has been continued."""
        self._last: tuple[EngineRequest, list[int]] | None = None
        """The last request and its chain, as the choices of one prompt come in a row."""

    def choose(
        self, engines: Sequence[Engine], request: EngineRequest, affinity: str | None
    ) -> Engine:
        chain = self._chain_of(request) if affinity is None else [zlib.crc32(affinity.encode())]

        blocks = self._blocks
        known = len(chain)
        while known and chain[known - 1] not in blocks:
            known -= 1
        is_new = known < len(chain)
        name, forks = blocks[chain[known - 1]] if known else ("", 0)
        preferred = [
            engine for engine in _within(_BOUND_WITH_PREFIX, engines) if engine.name == name
        ]
        if preferred and not (is_new and forks >= _SHARED_AFTER):
            (engine,) = preferred
        else:
            key = chain[known] if is_new else chain[-1]
            engine = max(_within(_BOUND, engines), key=lambda engine: _weight(key, engine.name))

        if known:
            blocks[chain[known - 1]] = (engine.name, forks + is_new)
            blocks.move_to_end(chain[known - 1])
        blocks.update(dict.fromkeys(chain[known:], (engine.name, 0)))
        while len(blocks) > _REMEMBERED_BLOCKS:
            blocks.popitem(last=False)
        return engine

    def _chain_of(self, request: EngineRequest) -> list[int]:
        if self._last is not None:
            last, chain = self._last
            same_cache = (last.adapter, last.cache_salt) == (request.adapter, request.cache_salt)
            if last.prompt is request.prompt and same_cache:
                return chain
        self._last = request, _chain(request)
        return self._last[1]


class RoundRobinRouter:
    """Takes the engines in turn."""

    def __init__(self) -> None:
        self._turn = 0

    def choose(
        self, engines: Sequence[Engine], request: EngineRequest, affinity: str | None
    ) -> Engine:
        self._turn += 1
        return engines[self._turn % len(engines)]


def _within(bound: tuple[float, int], engines: Sequence[Engine]) -> list[Engine]:
    factor, slack = bound
    limit = factor * sum(engine.load for engine in engines) / len(engines) + slack
    return [engine for engine in engines if engine.load <= limit]


def _chain(request: EngineRequest) -> list[int]:
    # Unlike that of a string, the hash of a tuple of integers is the same in every process.
    link = zlib.crc32(f"{request.adapter} {request.cache_salt}".encode())
    prompt = request.prompt
    return [
        link := hash((link, *prompt[start : start + _BLOCK]))
        for start in range(0, min(len(prompt), _ROUTED_IDS), _BLOCK)
    ]


def _weight(key: int, engine: str) -> bytes:
    """Rendezvous hashing: when an engine leaves, only its own keys move."""
    return blake2b(f"{key} {engine}".encode(), digest_size=8).digest()
