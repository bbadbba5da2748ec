"""How long a step takes, from the tokens that it holds."""

from __future__ import annotations

from typing import NamedTuple

from vllm_standin import TOKEN_US_ENV


class Cost(NamedTuple):
    """Microseconds that a request adds to a step."""

    prefill: float
    """For each token that is prefilled."""
    position: float
    """For each token before each of those."""
    read: float
    """For each token before the one that is decoded."""

    @classmethod
    def parse(cls, text: str) -> Cost:
        try:
            return cls(*map(float, text.split(",")))
        except (TypeError, ValueError):
            raise ValueError(f"{TOKEN_US_ENV} must be PREFILL,POSITION,READ: {text!r}") from None

    def seconds(self, start: int, count: int) -> float:
        """For `count` tokens that follow `start` computed ones. One token is a decode."""
        if count == 1:
            return self.read * start / 1e6
        return count * (self.prefill + self.position * (start + (count - 1) / 2)) / 1e6
