"""What the layers below HTTP may know of the client that they work for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from gateway.team import Team
from gateway.tracing.context import TraceContext

if TYPE_CHECKING:
    from gateway.tracing.spans import Span

Hold = Callable[[int], None]
"""Counts bytes against the memory budget before they are used. It raises to stop the work.

A thread may call it with 0, which only asks whether to go on.
"""


class Caller(Protocol):
    """The client of one request: who it is, whether it is still there, and its use of memory."""

    id: str
    """The request's, which the client may have chosen and may use again."""
    span: Span | None
    """None unless traces are on."""
    team: Team
    key_digest: str
    """Of its own API key, or "". That was its owner before the key joined a team."""
    is_admin: bool
    """Whether it sent the admin key, to a route that takes it."""
    model: str
    """The first served name of the model that it asked for, once that is found."""
    adapter: str
    """The name of the LoRA adapter that it asked for, once that is found."""
    arrived: float
    """When the request came, by `time.monotonic`."""
    work_size: int
    """How much work its body is, in the unit of `run_sized`."""

    @property
    def owner(self) -> str:
        """Its team's `owner`."""

    @property
    def trace_context(self) -> TraceContext:
        """For engines: that of its span, or else the one that the client sent."""

    def check_connected(self) -> None:
        """Raise if the client has left."""

    def hold(self, size: int) -> None:
        """Count bytes against the memory budget until the request ends. Raises if it is full."""

    def holding(self) -> AbstractContextManager[Hold]:
        """Count bytes only until the block ends."""
