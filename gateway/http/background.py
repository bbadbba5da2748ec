"""Responses that run with no client: starting them, storing their end, and stopping them.

The store has each one from its start, so any replica can be polled. The request's own task lives
until the end, however early it replied. So the request is counted and logged once, with its usage,
its memory stays counted, and a drain waits for it.
"""

from __future__ import annotations

import asyncio
from contextlib import suppress
from time import monotonic

from gateway.conversations.conversations import Conversations
from gateway.conversations.leases import LEASE_SECONDS
from gateway.errors import ApiError, BadRequestError, UnavailableError, disconnected
from gateway.generation.job import Usage
from gateway.http.exchange import Exchange
from gateway.http.peers import ask_holder, delete_at_holder
from gateway.http.send_json import send_json
from gateway.http.sinks.background_reply import BackgroundReply
from gateway.http.sinks.resumable import ResumableStreams
from gateway.http.watching import WatchConnection
from gateway.protocols.stored_responses import OUTPUT, RESPONSE, STREAM, cancelled, lost
from gateway.serving.encoding import Answer
from gateway.serving.kept_turn import KeptTurn

_RENEWAL_SECONDS = 0.5
"""Of leases. It is also the longest that a cancel from another replica takes to be heard."""
_ASKING_SECONDS = 0.1
_MOST_UNUSED_SECONDS = 5


class BackgroundResponses:
    """Those that this replica runs. A response's lease is named by the id of its kept stream."""

    def __init__(
        self,
        streams: ResumableStreams,
        conversations: Conversations,
        *,
        lifetime: float,
        peers: str | None,
    ) -> None:
        """The store keeps an unused response for `lifetime`. `peers` resolves to all replicas."""
        self._peers = peers
        self._streams = streams
        self._replies = conversations.replies
        self._leases = conversations.store.leases
        self._unused_seconds = min(lifetime / 3, _MOST_UNUSED_SECONDS)
        self._running: dict[str, BackgroundReply] = {}
        self._renewing: asyncio.Task[None] | None = None

    async def answer(self, exchange: Exchange, answer: Answer) -> None:
        """Reply at once, and return when the response has ended and is stored."""
        if (kept := answer.kept) is None:
            message = "background needs a store, and this server has none. See --store."
            raise BadRequestError(message, "background")
        generation = await answer.model.prepare(answer.job, exchange)
        self._streams.admit(exchange.owner)
        reply = BackgroundReply(self._streams, exchange.owner, generation, answer)
        at_start = kept.keeping.documents({})[RESPONSE] | {OUTPUT: []}
        await self._start(exchange, reply, kept)
        running = asyncio.create_task(self._run(exchange, reply, answer, kept))
        try:
            if answer.stream:
                await reply.read(exchange, 0, answer.headers)
            else:
                await send_json(exchange, at_start, kept.long_values, answer.headers)
        except ApiError:  # Its client has left, or has fallen too far behind.
            exchange.connection.transport.abort()
        finally:
            await running
        exchange.outcome = reply.error.code if reply.error else "ok"

    async def is_running(self, stream_id: str) -> bool:
        """On any replica. If not, the store has all that it will ever have of the response."""
        return stream_id in self._running or await self._leases.is_held(stream_id)

    async def cancel(self, stream_id: str) -> None:
        """Return once the response is not running."""
        if reply := self._running.get(stream_id):
            reply.stop(cancelled())
            await reply.is_settled.wait()
            return
        await self._leases.cancel(stream_id)
        while await self._leases.is_held(stream_id):
            await asyncio.sleep(_ASKING_SECONDS)

    async def forget(self, stream_id: str) -> None:
        """Stop it, and drop its events. On a replica that cannot be told, they expire unread."""
        await self.cancel(stream_id)
        if stream := self._streams.streams.get(stream_id):
            stream.discard(cancelled())
        elif self._peers and not stream_id.startswith(self._streams.tag):
            await delete_at_holder(self._peers, stream_id)

    async def stream(
        self, exchange: Exchange, response_id: str, stream_id: str, skipped: int
    ) -> None:
        """Send its events but for the first `skipped`, from whichever replica keeps them."""
        if stream := self._streams.streams.get(stream_id):
            await stream.read(exchange, skipped, {})
            return
        target = f"/v1/responses/{response_id}?stream=true&starting_after={skipped - 1}"
        if not (self._peers and await ask_holder(exchange, self._peers, stream_id, target)):
            message = (
                "This response's events are no longer kept, or are on a replica that --peers does "
                "not lead to. Retrieve it without stream."
            )
            raise ApiError(410, "events_dropped", message)

    async def _start(self, exchange: Exchange, reply: BackgroundReply, kept: KeptTurn) -> None:
        """Until the client has the id, a disconnect aborts as it does for any request."""
        kept.more[STREAM] = reply.id
        try:
            with WatchConnection(exchange, lambda: reply.stop(disconnected())):
                await reply.start()
                is_kept = await kept.keep_unfinished({})
                await self._leases.take(reply.id)
            if not is_kept:
                message = "The store has no room for this response, so nobody could retrieve it."
                raise UnavailableError("store_full", message)
        except BaseException:
            reply.discard(disconnected())
            raise
        self._running[reply.id] = reply
        if self._renewing is None or self._renewing.done():
            self._renewing = asyncio.create_task(self._renew_leases())

    async def _run(
        self, exchange: Exchange, reply: BackgroundReply, answer: Answer, kept: KeptTurn
    ) -> None:
        exchange.is_detached = True
        reply.mark_streaming()
        try:
            while await reply.catch_up(self._unused_seconds):
                await self._keep_in_store(reply, kept)
            usage = exchange.usage = reply.usage()
            exchange.held_seconds = reply.held_seconds
            reply.error = reply.error or await self._commit(reply, answer, kept, usage)
            ending = answer.encoder.ending(usage, reply.error)
            if reply.error:
                await self._keep_unfinished(reply, kept, usage)
            await reply.keep_ending(ending)
            with suppress(UnavailableError):  # Then it lapses.
                await self._leases.release(reply.id)
        finally:
            del self._running[reply.id]
            reply.settle()

    async def _keep_in_store(self, reply: BackgroundReply, kept: KeptTurn) -> None:
        """Use the response, so that neither it nor its chain expires. Put it back if it is gone."""
        with suppress(ApiError):
            found = await self._replies.documents(reply.owner, [(kept.id, STREAM)], lambda _: None)
            if not found and reply.is_generating:
                await self._keep_unfinished(reply, kept, {})

    async def _keep_unfinished(self, reply: BackgroundReply, kept: KeptTurn, usage: Usage) -> None:
        """Not without its lease, as another replica may then have deleted it."""
        with suppress(UnavailableError):
            if await self._renew(reply):
                await kept.keep_unfinished(usage)

    async def _commit(
        self, reply: BackgroundReply, answer: Answer, kept: KeptTurn, usage: Usage
    ) -> ApiError | None:
        """Store a finished response, or give the error with which it fails after all."""
        assert answer.commit is not None
        if not await self._has_lease(reply):
            return lost()
        try:
            await answer.commit(usage)
        except ApiError as error:
            return error
        if kept.keeping.is_kept:
            return None
        return UnavailableError("not_stored", "The response finished, but could not be stored.")

    async def _has_lease(self, reply: BackgroundReply) -> bool:
        """This waits for a store that is down, for as long as the lease could still be held."""
        deadline = monotonic() + LEASE_SECONDS
        while monotonic() < deadline:
            with suppress(UnavailableError):
                return await self._renew(reply)
            await asyncio.sleep(_RENEWAL_SECONDS)
        return False

    async def _renew(self, reply: BackgroundReply) -> bool:
        return await self._leases.renew([reply.id]) != ["lapsed"]

    async def _renew_leases(self) -> None:
        while self._running:
            running = list(self._running.values())
            with suppress(UnavailableError):
                states = await self._leases.renew([reply.id for reply in running])
                for reply, state in zip(running, states, strict=True):
                    if state != "held":
                        reply.stop(cancelled() if state == "cancelled" else lost())
            running.clear()
            await asyncio.sleep(_RENEWAL_SECONDS)
