"""One request and its reply: who asked, what came of it, and the ways to read and answer."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from starlette.requests import HTTPConnection
from starlette.types import Message, Receive, Scope, Send

from gateway.budget import Budget
from gateway.caller import Hold
from gateway.errors import ApiError, disconnected
from gateway.generation.job import Usage
from gateway.http import chunk_writer
from gateway.http.connection import SCOPE_KEY, Connection
from gateway.http.limits import HttpLimits
from gateway.pacing import take_turn
from gateway.serving.json_text import new_id
from gateway.serving.rates.limits import Charge
from gateway.team import ANYONE
from gateway.tracing.context import NO_TRACE, TraceContext

if TYPE_CHECKING:
    from gateway.tracing.spans import Span

_REQUEST_ID = re.compile(r"[!-~]{1,200}")
_SECONDS_TO_READ_MORE = 5e-4
"""What the next pass of the loop spends on a socket that has more of a body."""


class Exchange:
    """One HTTP or WebSocket request, with the means to read its body and send its reply.

    It is the `Caller` that the lower layers see.
    """

    __slots__ = (
        "_held",
        "_receive",
        "_send",
        "adapter",
        "arrived",
        "budget",
        "charge",
        "has_valid_key",
        "headers",
        "held_seconds",
        "id",
        "is_admin",
        "is_detached",
        "key_digest",
        "limits",
        "model",
        "outcome",
        "outlives_reply",
        "scope",
        "span",
        "status",
        "team",
        "usage",
        "user",
        "work_size",
    )

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, budget: Budget, limits: HttpLimits
    ) -> None:
        self.budget = budget
        self.limits = limits
        self.scope = scope
        self.arrived = monotonic()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.header(b"x-request-id")
        self.id = given if _REQUEST_ID.fullmatch(given) else new_id()
        self.team = ANYONE
        self.key_digest = ""
        self.has_valid_key: Callable[[], bool] = lambda: True
        """For a WebSocket, which may outlive its key. It also brings `team` up to date."""
        self.model = self.adapter = ""
        self.user = ""
        """The client's name for whoever it asks for."""
        self.is_admin = False
        """It came with the admin key, on a route that takes that."""
        self.span: Span | None = None
        self.work_size = 0
        self.status = 0
        self.outcome = "ok"
        self.usage: Usage = {}
        """What its team is billed for."""
        self.charge: Charge | None = None
        """What it has taken from its team's rates, if the team has any."""
        self.held_seconds: float | None = None
        """How long the scheduler held it, if it did."""
        self.outlives_reply = False
        """Its work goes on after the reply. Whoever ends that work must account for it."""
        self.is_detached = False
        """Its work is wanted even if its client has left."""
        self._held = 0
        self._receive = receive
        self._send = send
        scope["tokenwire.exchange"] = self

    @staticmethod
    def of(request: HTTPConnection) -> Exchange:
        exchange: Exchange = request.scope["tokenwire.exchange"]
        return exchange

    @property
    def connection(self) -> Connection:
        connection: Connection = self.scope[SCOPE_KEY]
        return connection

    @property
    def owner(self) -> str:
        return self.team.owner

    @property
    def trace_context(self) -> TraceContext:
        if self.span:
            return self.span.context
        if b"traceparent" not in self.headers:
            return NO_TRACE
        states = [value for name, value in self.scope["headers"] if name == b"tracestate"]
        return TraceContext.checked(
            self.header(b"traceparent"), b",".join(states).decode("latin-1")
        )

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def check_connected(self) -> None:
        if self.connection.writer.is_closed and not self.is_detached:
            raise disconnected()

    def hold(self, size: int) -> None:
        """Count bytes against the memory budget until the request ends. Raises if it is full."""
        self.budget.take(self.owner, size, self._held)
        self._held += size

    @contextmanager
    def holding(self) -> Iterator[Hold]:
        """Give a function that counts bytes against the budget until the block ends.

        They count for at most a quarter of the budget, so that nothing is too large ever to fit.
        The function also raises once the client has left.
        """
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self.check_connected()
            if size := min(size, self.budget.capacity // 4 - held):
                self.budget.take(self.owner, size, held)
                held += size

        try:
            yield hold
        finally:
            self.budget.give_back(self.owner, held)

    def release(self) -> None:
        if self._held:
            self.budget.give_back(self.owner, self._held)
            self._held = 0

    async def read_body(self) -> bytearray:
        limit = self.limits.max_body_bytes
        declared = int(self.headers.get(b"content-length", 0))
        body, has_more = bytearray(), True
        while max(declared, len(body)) <= limit:
            if not has_more:
                self.work_size = len(body)
                if body.startswith(codecs.BOM_UTF8):
                    del body[: len(codecs.BOM_UTF8)]
                return body
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise disconnected()
            self.hold(len(message["body"]))
            body += message["body"]
            has_more = message["more_body"]
            await take_turn(_SECONDS_TO_READ_MORE * has_more)
        raise ApiError(413, "body_too_large", f"The body is over {limit} bytes.")

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            own_id = self.id.encode()
            ids = (b"x-request-id", own_id), (b"request-id", own_id)  # OpenAI's and Anthropic's.
            message["headers"] = [*message["headers"], *ids]
        if self.scope["type"] != "http" or not self.connection.transport.is_closing():
            await self._send(message)

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        if self.charge and status == 200:
            headers = {**headers, **self.charge.headers}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self.send({"type": "http.response.start", "status": status, "headers": pairs})

    async def add(self, body: bytes) -> None:
        """Wait while the client is behind, then send part of a body."""
        chunk_writer.flush()
        await self.send({"type": "http.response.body", "body": body, "more_body": True})

    async def end(self, body: bytes = b"") -> None:
        chunk_writer.flush()
        await self.send({"type": "http.response.body", "body": body})

    async def reply(self, body: bytes, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        length = {"content-type": "application/json", "content-length": str(len(body))}
        await self.start(status, length | dict(headers))
        await self.end(body)
