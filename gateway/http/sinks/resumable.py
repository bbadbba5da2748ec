"""All kept streams: finding them, expiring them, and sharing their memory among teams.

Every team is sure of an equal share of `--resume-bytes`. It may use more while there is room, up to
half where there are several teams, and only that excess is ever taken back for another team.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from functools import partial

from gateway.errors import UnavailableError, disconnected
from gateway.http.accounting import Accounting
from gateway.http.exchange import Exchange
from gateway.http.sinks.kept_stream import KeptStream
from gateway.http.sinks.resumable_reply import ResumableReply
from gateway.http.step_queue import queue_step
from gateway.serving.encoding import Answer

_ADMITTED = 0.75
"""New streams may fill this part of a limit. The rest is for open ones to grow."""
_FREED_AT_ONCE = 1 / 64


def replica_tag(address: str) -> str:
    """What a stream's id starts with. It lets another replica find the holder."""
    return f"{zlib.crc32(address.strip('[]').encode()):08x}"


class TeamUsage:
    """One team's streams, oldest first, and their bytes."""

    def __init__(self) -> None:
        self.streams: dict[str, KeptStream] = {}
        self.delivered: dict[str, KeptStream] = {}
        """Those sent to their end, or stored. They are the first to make room."""
        self.size = 0


class ResumableStreams:
    """Holds each stream until it is deleted, expires, or has to make room."""

    def __init__(
        self, accounting: Accounting, *, max_bytes: int, timeout: float, address: str
    ) -> None:
        """`address` is this replica's among its peers."""
        self._accounting = accounting
        self._timeout = timeout
        self.tag = replica_tag(address)
        self.streams: dict[str, KeptStream] = {}
        self._size = 0
        self._limit = max_bytes
        self._team_limit = self._share = max_bytes
        self._batch = int(self._limit * _FREED_AT_ONCE) + 1
        self._by_owner: defaultdict[str, TeamUsage] = defaultdict(TeamUsage)

    def share_among(self, teams: int) -> None:
        self._team_limit = self._limit // 2 if teams > 1 else self._limit
        self._share = self._limit // max(teams, 1)

    @property
    def awaits_readers(self) -> bool:
        """Whether some stream has not been sent to its end, or a reply with one is still open."""
        return any(
            stream.readers or stream.id not in self._by_owner[stream.owner].delivered
            for stream in self.streams.values()
        )

    async def answer(self, exchange: Exchange, answer: Answer) -> None:
        generation = await answer.model.prepare(answer.job, exchange)
        self.admit(exchange.owner)
        stream = ResumableReply(self, self._accounting, exchange, generation, answer.encoder)
        await stream.open(exchange)
        await stream.read(exchange, 0, {"location": f"/v1/streams/{stream.id}"})

    def tick(self, seconds: float) -> None:
        for stream in self.streams.values():
            if stream.readers or not stream.may_expire:
                continue
            if stream.unread_for > max(self._timeout, stream.least_seconds):
                queue_step(partial(self._expire, stream))
            stream.unread_for += seconds

    def add(self, stream: KeptStream) -> None:
        self.streams[stream.id] = self._by_owner[stream.owner].streams[stream.id] = stream
        self.grow(stream, stream.size)

    def remove(self, stream: KeptStream) -> None:
        if self.streams.pop(stream.id, None):
            usage = self._by_owner[stream.owner]
            del usage.streams[stream.id]
            usage.delivered.pop(stream.id, None)
            self._count(usage, -stream.size)

    def mark_delivered(self, stream: KeptStream) -> None:
        if stream.id in self.streams:
            self._by_owner[stream.owner].delivered[stream.id] = stream

    def grow(self, stream: KeptStream, size: int) -> None:
        """Count bytes that a stream has added, and drop old events if that passes a limit."""
        if stream.id not in self.streams:
            return
        usage = self._by_owner[stream.owner]
        usage.size += size
        self._size += size
        if (excess := stream.events.size - int(self._limit * stream.most_memory)) > 0:
            self._count(usage, -stream.events.drop_oldest(excess + self._batch // 16))
        if usage.size > self._team_limit:
            self._shrink(usage, self._team_limit - self._batch)
        if self._size > self._limit:
            largest = max(self._by_owner.values(), key=lambda other: other.size)
            excess = self._size - self._limit + self._batch
            self._shrink(largest, max(largest.size - excess, self._share - self._share // 64))

    def admit(self, owner: str) -> None:
        """Make room for another stream of this team, or raise."""
        usage = self._by_owner[owner]
        if usage.size >= (most := int(self._team_limit * _ADMITTED)):
            self._forget_delivered(usage, most - self._batch)
        if self._size >= (full := int(self._limit * _ADMITTED)):
            for other in self._by_owner.values():
                floor = 0 if other is usage else self._share
                excess = self._size - full + self._batch
                self._forget_delivered(other, max(other.size - excess, floor))
        if usage.size >= most or (self._size >= full and usage.size >= self._share * _ADMITTED):
            message = "There is no room to keep another stream's events. Read or delete some."
            raise UnavailableError("overloaded", message)

    def _shrink(self, usage: TeamUsage, target: int) -> None:
        self._forget_delivered(usage, target)
        for stream in usage.streams.values():
            if usage.size <= target:
                break
            self._count(usage, -stream.events.drop_oldest(usage.size - target))

    def _forget_delivered(self, usage: TeamUsage, target: int) -> None:
        excess, spare = usage.size - target, []
        for stream in usage.delivered.values():
            if excess <= 0:
                break
            if not stream.readers:
                spare.append(stream)
                excess -= stream.size
        for stream in spare:
            self.remove(stream)

    def _expire(self, stream: KeptStream) -> None:
        if not stream.readers:
            stream.discard(disconnected())

    def _count(self, usage: TeamUsage, size: int) -> None:
        usage.size += size
        self._size += size
