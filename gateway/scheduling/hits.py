"""Checks the model of an engine's cache against the hits that the engine reports."""

from __future__ import annotations

from operator import add
from typing import NamedTuple

from gateway.engines.base import CacheReport

# Evidence ages with the prompt tokens that have passed since, in multiples of the cache's size.
_HALF_LIFE = 2
_HALF_LIFE_OF_SHARE = 8
_DOUBT_LASTS = 32
# These are parts of the prompts' tokens.
_LOSS = 0.05
_REUSE = 0.2
_ALONE = 0.8
# `usable` moves by gain * (the part of sure hits that missed - tolerated) for each cache's worth.
_GAIN = 0.5
_TOLERATED = 0.01
_LEAST_USABLE = 0.5


class Guess(NamedTuple):
    """What the model said of a prompt, or the sum for many. Each counts tokens from the start."""

    shared: float
    """Cached, and common to many runs."""
    sure: float
    """Cached, and not about to be evicted while the request queues in the engine."""
    cached: float
    known: float
    """Sent before, whether or not it is still cached."""
    length: float


class HitRecord:
    """Compares recent guesses with real hits.

    A request's own count of cached tokens is the best evidence. Without those, the engine's totals
    stand in, although they include its other clients.
    """

    def __init__(self) -> None:
        self.is_losing = False
        """Whether the model and the engine agree that histories are being computed again."""
        self.reuse = 0.0
        """Of the tokens after shared prefixes, the part that was sent before."""
        self.is_alone = True
        """Whether this gateway sends about all of the engine's prompt tokens."""
        self.share = 1.0
        """The part that it sends, or 1 if it is alone."""
        self.usable = 1.0
        """The part of the stated size that hits bear out. Dropped reasoning also takes room."""
        self.has_counts = False
        self._with_counts = 0.0
        """The part of recent requests that came with one."""
        self._keeps_more = False
        self._doubt = 0.0
        """Above 0 if the engine lately lost much that it had room for, by its stated size."""
        self._last: CacheReport | None = None
        self._guessed = Guess(0, 0, 0, 0, 0)
        self._counted = self._hit = self._own = self._all = 0.0

    @property
    def can_gain(self) -> bool:
        """Whether histories come back, to a cache that behaves as the model does."""
        return self.reuse > _REUSE and self._doubt <= 0 and not self._keeps_more

    def prefilled(self, guess: Guess) -> bool:
        """True if the guess should wait for its count, and be given to `ended`."""
        self._own += guess.length
        if not self.has_counts:
            self._guessed = Guess._make(map(add, self._guessed, guess))
        return self.has_counts

    def ended(self, guess: Guess | None, cached_tokens: int | None) -> None:
        """A stock vLLM gives no count for a request that the gateway ended, as at a stop string."""
        self._with_counts += ((cached_tokens is not None) - self._with_counts) / 4
        self.has_counts = self._with_counts > 0.5
        if guess is not None and cached_tokens is not None:
            self._guessed = Guess._make(map(add, self._guessed, guess))
            self._counted += guess.length
            self._hit += cached_tokens

    def read(self, report: CacheReport) -> float:
        """Judge anew. Returns this gateway's part of what was computed again since the last."""
        last, self._last = self._last, report
        if last is None or not report.capacity or report.prompt_tokens < last.prompt_tokens:
            self._age(float("inf"))
            return 0
        prompts = report.prompt_tokens - last.prompt_tokens
        hits = report.cached_tokens - last.cached_tokens
        self._all += prompts
        if not self.has_counts:
            self._counted += prompts
            self._hit += hits
        lost = 0.0
        if self._guessed.length and self._counted and self._all:
            self.is_alone = self._own > _ALONE * self._all
            self.share = 1.0 if self.is_alone else max(self._own / self._all, 0.01)
            self._judge(report.capacity, prompts)
            # What is new to this gateway includes the turns that other replicas took.
            new = (1 - self._guessed.known / self._guessed.length) * self.share
            lost = (prompts * (1 - new) - hits) * self.share
        self._age(prompts / report.capacity)
        return lost

    def _judge(self, capacity: int, prompts: int) -> None:
        shared, sure, cached, known, _ = (part / self._guessed.length for part in self._guessed)
        hit = self._hit / self._counted
        self.is_losing = known - max(hit, cached) > _LOSS
        self.reuse = (known - shared) / (1 - shared) if shared < 1 else 0.0
        # Other replicas keep histories in use, so with those, unforeseen hits are no surprise.
        self._keeps_more = self.is_alone and hit - cached > max(_LOSS, known - hit)
        if sure - shared > _LOSS and self._all > capacity:  # Or there is too little to tell by.
            missed = (sure - hit) / (sure - shared)
            step = _GAIN * (missed - _TOLERATED) * min(prompts / capacity, 1)
            self.usable = min(max(self.usable - step, _LEAST_USABLE), 1.0)
            self._doubt = _DOUBT_LASTS if self.usable == _LEAST_USABLE and missed > 0.5 else 0

    def _age(self, caches: float) -> None:
        self._doubt = max(self._doubt - caches, 0)
        kept = 0.5 ** (caches / _HALF_LIFE)
        self._guessed = Guess._make(part * kept for part in self._guessed)
        self._counted *= kept
        self._hit *= kept
        kept = 0.5 ** (caches / _HALF_LIFE_OF_SHARE)
        self._own *= kept
        self._all *= kept
