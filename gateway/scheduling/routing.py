"""The order in which a request prefers the engines.

A run stays where its history is. A new one is hashed onto the engines by its first ids of its own,
after any prefix that many runs share. Replicas learn the same shared prefixes and hash alike, so
they agree without talking to each other.
"""

from __future__ import annotations

from hashlib import blake2b
from typing import NamedTuple

from gateway.engines.base import Engine
from gateway.scheduling.cache import Match
from gateway.scheduling.gate import Gate
from gateway.scheduling.sketch import SAMPLE_BYTES
from gateway.scheduling.ticket import Ticket

_BLOCK_BYTES = 8 * SAMPLE_BYTES
"""Replicas may differ by a few ids on where a shared prefix ends, so that is rounded to this."""
# An engine's load may reach factor * mean + slack. Leaving a cached prefix behind costs a prefill,
# so a request that has one accepts a busier engine.
_BOUND = (1.25, 2)
_BOUND_WITH_PREFIX = (1.5, 8)


class Option(NamedTuple):
    """An engine that could take a request, and what it has of the prompt."""

    engine: Engine
    gate: Gate
    match: Match
    is_diverted: bool = False


def in_order(ticket: Ticket, options: list[Option]) -> list[Option]:
    """Those that the request should go to, best first. The rest are a last resort."""
    if len(options) <= 1:
        return options
    shared = max([option.match.shared_bytes for option in options])
    own_ids = ticket.sketch[: (shared // _BLOCK_BYTES + 2) * _BLOCK_BYTES]
    mean_load = sum([option.engine.load for option in options]) / len(options)

    def within(bound: tuple[float, int], some: list[Option]) -> list[Option]:
        # A gate that holds requests limits its engine's load by itself.
        most = bound[0] * mean_load + bound[1]
        return [option for option in some if option.gate.is_holding or option.engine.load <= most]

    if not all(option.gate.hits.is_alone for option in options):
        return [_agreed(_hashed(own_ids, within(_BOUND_WITH_PREFIX, options)))]

    best = max(options, key=lambda option: (option.match.cached, option.match.known))
    has_history = best.match.agreed_bytes > shared and best.match.cached > best.match.known / 2
    home = within(_BOUND_WITH_PREFIX, [best]) if has_history else []
    if home and best.gate.is_cheap(ticket, best.match):
        return home
    key = own_ids if ticket.hint is None else ticket.hint.encode()
    others = _hashed(key, [option for option in within(_BOUND, options) if option not in home])
    others.sort(key=lambda option: option.gate.need(ticket, option.match) > option.gate.room)
    return home + others


def _agreed(order: list[Option]) -> Option:
    """The choice that another replica, which may get the next turn, would make as well.

    That is the first by the hash. Only a new run is diverted from it, and only when that engine is
    holding, which all replicas see alike and which lasts.
    """
    best = max(order, key=lambda option: option.match.known)
    if best.match.is_next_turn:
        return best if best.match.last.is_diverted else order[0]
    if order[0].gate.is_holding:
        for option in order:
            if option.gate.takes_more_runs:
                return option._replace(is_diverted=True)
    return order[0]


def _hashed(key: bytes, options: list[Option]) -> list[Option]:
    """Rendezvous hashing: when an engine leaves, only its own keys move."""
    short = blake2b(key, digest_size=8).digest()
    return sorted(options, key=lambda option: blake2b(short + option.engine.name.encode()).digest())
