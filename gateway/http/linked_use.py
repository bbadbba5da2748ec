"""What one request on a link has used, by the rules that a `Generation` has for any other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

from gateway.generation.generation import CLIENT_LEFT
from gateway.generation.job import Usage, usage_of
from gateway.generation.ledger import Account


@dataclass(slots=True, eq=False, kw_only=True)
class LinkedUse:
    """The other gateway gets each id as it comes, so the ledger follows all of these."""

    id: str
    """That of the client's request. An earlier gateway sends only its own id for the choice."""
    traceparent: str | None
    account: Account
    adapter: str
    prompt_tokens: int
    on_end: Callable[[int | None], None] | None
    """Its job's."""
    output_tokens: int = 0
    cached_tokens: int | None = None
    has_reached_engine: bool = False
    arrived: float = field(default_factory=monotonic)

    def progress(self) -> tuple[int, int]:
        return (self.prompt_tokens if self.output_tokens else 0), self.output_tokens

    def usage(self, outcome: str) -> Usage:
        is_abandoned = outcome in CLIENT_LEFT and self.has_reached_engine
        if not (self.output_tokens or outcome == "ok" or is_abandoned):
            return {}
        return usage_of(self.prompt_tokens, self.output_tokens, self.cached_tokens)
