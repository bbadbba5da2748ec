"""All clients' sockets together: how many there may be, and how much they may buffer."""

from __future__ import annotations

import heapq
import resource
from collections.abc import Iterable
from operator import attrgetter
from time import monotonic

from gateway.budget import Budget
from gateway.http.client_socket import ClientSocket
from gateway.http.limits import HttpLimits

_OWN_FILES = 256
"""File descriptors kept for health checks, the store, the resolver and the model's files."""
_IDLE_ALLOWANCE = 8192
_SEARCH_INTERVAL = 0.1


def most_connections(max_streams: int, *, relays_streams: bool) -> int:
    """As many as leave the file descriptors that the gateway needs for itself."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    files -= min(_OWN_FILES, files // 4)
    if relays_streams:  # A stream may take a second socket.
        files -= min(max_streams, files // 2)
    return min(files, max_streams + _IDLE_ALLOWANCE)


class Clients:
    """Makes room for new connections, and keeps what sockets buffer within the budget."""

    def __init__(self, limits: HttpLimits, budget: Budget, capacity: int) -> None:
        self.limits = limits
        self.open_requests = 0
        """Those that a drain waits for: links, and HTTP requests on trusted connections."""
        self._budget = budget
        self._sockets: set[ClientSocket] = set()
        self._capacity = capacity
        self._next_search = 0.0

    def admit(self, socket: ClientSocket) -> bool:
        """False if there is no room, as every other connection is being served."""
        if len(self._sockets) >= self._capacity and monotonic() >= self._next_search:
            self._close_spare()
        if len(self._sockets) >= self._capacity:
            return False
        self._sockets.add(socket)
        return True

    def forget(self, socket: ClientSocket) -> None:
        self._sockets.discard(socket)

    def tick(self, seconds: float) -> None:
        limits = self.limits
        for socket in list(self._sockets):
            socket.tick(seconds, limits.request_timeout, limits.reader_timeout)

    def keep_within_budget(self) -> None:
        """Sockets may hold a quarter of the budget, and less as requests fill it."""
        budget = self._budget
        limit = max(budget.capacity // 8, min(budget.capacity // 4, budget.capacity - budget.held))
        holders = {socket: size for socket in self._sockets if (size := socket.held_bytes)}
        total = sum(holders.values())
        if total > limit:
            for socket in sorted(holders, key=lambda one: (one.is_trusted, -holders[one])):
                socket.abort()
                total -= holders[socket]
                if total <= limit:
                    break
        budget.in_sockets = total

    def with_undelivered(self, among: Iterable[ClientSocket] | None = None) -> list[ClientSocket]:
        """The trusted sockets whose clients have not received all that was written."""
        sockets = self._sockets if among is None else self._sockets.intersection(among)
        return [socket for socket in sockets if socket.is_trusted and socket.count_undelivered()]

    def close_all(self) -> int:
        """Take no more connections, and close these. Returns how many replies that cuts."""
        self._capacity, cut = 0, 0
        for socket in list(self._sockets):
            cut += socket.handler.is_replying or socket.get_write_buffer_size() > 0
            if not socket.is_closing():
                socket.handler.shutdown()
            socket.close_now()
        return cut

    def _close_spare(self) -> None:
        """Close the longest unused, many at a time, since finding them means looking at all."""
        spare = [socket for socket in self._sockets if not socket.is_trusted]
        if len(spare) <= self._capacity // 4:  # So few may be clients that have just arrived.
            spare += [socket for socket in self._sockets if socket.is_trusted and _is_idle(socket)]
        batch = self._capacity // 32 + 1
        if len(spare) < 2 * batch:
            spare = list({*spare, *(socket for socket in self._sockets if socket.is_stuck)})
        if len(spare) < 2 * batch:
            batch = (len(spare) + 1) // 2
            self._next_search = monotonic() + _SEARCH_INTERVAL
        for socket in heapq.nsmallest(batch, spare, key=attrgetter("used_at")):
            socket.close_now()
            self.forget(socket)


def _is_idle(socket: ClientSocket) -> bool:
    return not (socket.handler.is_serving or socket.get_write_buffer_size())
