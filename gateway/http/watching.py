"""Tells whoever works on a request that its client has left, with no task of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from gateway.errors import disconnected
from gateway.http.exchange import Exchange


class WatchConnection:
    """A `with` block that is told when its client leaves, or can be written to again.

    It raises if the client has left already. A connection has one watcher, so an inner block takes
    over from an outer one, which is not told again.
    """

    __slots__ = ("_exchange", "on_disconnect", "on_writable")

    def __init__(
        self,
        exchange: Exchange,
        on_disconnect: Callable[[], object],
        on_writable: Callable[[], object] | None = None,
    ) -> None:
        self._exchange = exchange
        self.on_disconnect = on_disconnect
        self.on_writable = on_writable

    def __enter__(self) -> None:
        self._exchange.check_connected()
        self._exchange.connection.watcher = self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        connection = self._exchange.connection
        if connection.watcher is self:
            connection.watcher = None


class CancelOnDisconnect(WatchConnection):
    """Cancels the running task when its client leaves, and makes an `ApiError` of that."""

    __slots__ = ("_task",)

    def __init__(self, exchange: Exchange) -> None:
        task = asyncio.current_task()
        assert task is not None
        super().__init__(exchange, task.cancel)
        self._task = task

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        connection = self._exchange.connection
        was_ours = connection.watcher is self and connection.writer.is_closed
        super().__exit__(kind)
        if was_ours and kind is asyncio.CancelledError:
            self._task.uncancel()
            raise disconnected() from None
