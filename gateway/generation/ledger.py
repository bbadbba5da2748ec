"""What each team has used of each model since the process started.

A request is entered once, at its end, with the figures of its log line. Until then a scrape asks
each open stream how far it is. So the totals move during a long stream, and a token pays nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from gateway.generation.job import Usage

Account = tuple[str, str]
"""The names of a team and of a model."""
Progress = Callable[[], tuple[int, int]]
"""Gives the prompt and output tokens that a request is already sure to be billed for."""


@dataclass(slots=True)
class Totals:
    """One account's billed requests, and their tokens."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def copy(self) -> Totals:
        return Totals(self.requests, self.prompt_tokens, self.cached_tokens, self.completion_tokens)


class Ledger:
    """No total ever falls, also when its team or model is removed and returns."""

    def __init__(self) -> None:
        self._ended: defaultdict[Account, Totals] = defaultdict(Totals)
        self._open: dict[object, tuple[Account, Progress]] = {}

    def follow(self, request: object, account: Account, progress: Progress) -> None:
        """For a request whose client gets its output as it comes, and so pays however it ends."""
        self._open[request] = account, progress

    def is_followed(self, request: object) -> bool:
        return request in self._open

    def enter(self, request: object, account: Account, usage: Usage) -> None:
        """`usage` is empty for a request that is not billed."""
        self._open.pop(request, None)
        if usage:
            totals = self._ended[account]
            totals.requests += 1
            totals.prompt_tokens += usage["prompt_tokens"]
            totals.completion_tokens += usage["completion_tokens"]
            if details := usage.get("prompt_tokens_details"):
                totals.cached_tokens += details["cached_tokens"]

    def read(self) -> defaultdict[Account, Totals]:
        accounts = defaultdict(Totals, {key: t.copy() for key, t in self._ended.items()})
        for account, progress in self._open.values():
            prompt, output = progress()
            totals = accounts[account]
            totals.prompt_tokens += prompt
            totals.completion_tokens += output
        return accounts
