"""The sink of a resumable stream, which its client reaches again at `/v1/streams/{id}`."""

from __future__ import annotations

import asyncio

from gateway.errors import ApiError, disconnected
from gateway.generation.generation import Generation
from gateway.generation.job import Update
from gateway.http.accounting import Accounting
from gateway.http.exchange import Exchange
from gateway.http.sinks.kept_stream import KeptStream, StreamKeeper
from gateway.http.sinks.stream_headers import HeaderGate
from gateway.http.watching import WatchConnection
from gateway.serving.encoding import ReplyEncoder
from gateway.serving.long_values import MARK


class ResumableReply(KeptStream):
    """Keeps each event with an `id:` line.

    Its request is counted and logged when the generation ends, whoever reads it.
    """

    def __init__(
        self,
        keeper: StreamKeeper,
        accounting: Accounting,
        exchange: Exchange,
        generation: Generation,
        encoder: ReplyEncoder,
    ) -> None:
        super().__init__(keeper, exchange.owner, generation)
        self._accounting = accounting
        self._encoder = encoder
        self._request: Exchange | None = exchange
        self._gate = HeaderGate(generation.job)

    async def open(self, exchange: Exchange) -> None:
        """Until the client has the address, a disconnect aborts as it does for any stream."""
        try:
            with WatchConnection(exchange, lambda: self._generation.end(disconnected())):
                self.keeper.add(self)
                await self._generation.start(self)
                await self._gate.wait()
                exchange.check_connected()
        except BaseException:
            self.discard(disconnected())
            raise
        self._generation.mark_streaming()
        self.may_expire = True
        exchange.outlives_reply = not self.has_ended

    def parting_events(self, error: ApiError) -> bytes:
        return self._encoder.ending({}, error)

    def update(self, update: Update) -> None:
        self._add(self._encoder.event(update))
        self._gate.heard(update.index)

    def close(self, error: ApiError | None) -> None:
        self.has_ended, self.error = True, error
        usage = self._generation.usage()
        assert self._request is not None
        request, self._request = self._request, None
        request.usage = self._generation.billable(usage)
        request.held_seconds = self._generation.held_seconds
        if request.outlives_reply:
            request.outcome = error.code if error else "ok"
            request.release()
            self._accounting.account(request)
        self._add(self._encoder.ending(usage, error))
        self._gate.ended(error)
        asyncio.get_running_loop().call_soon(self._generation.dispose)  # Only events are kept.

    def tick(self, now: float) -> None:
        if self._generation.held_choices:
            self._gate.held()
        for reader in self.readers:
            if reader.is_quiet(now):
                reader.send_comment()

    def _add(self, event: bytes) -> None:
        if MARK in event:
            event = b"".join(self._encoder.long_values.fill_in(event))
        if event:
            self._keep(b"id: %d\n%b" % (self.events.count + 1, event))
