"""A model of one engine's prefix cache, made from the requests that it was sent.

Prompts form a tree, so that a shared prefix counts once. A leaf is a history, and the next turn of
its run extends it. As in vLLM, what a request is using cannot be evicted, and the rest goes least
recently used first, from its end. So each segment of the tree moves through four stages:

    in use -> expected back -> stale -> evicted

The first two are the working set. An evicted segment is remembered, to know its run when it
returns.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from gateway.scheduling.sketch import SAMPLE_BYTES, common_bytes, tokens_in

MAX_BYTES = 8 << 20
"""The memory of one model, not counting the requests in flight."""
_SEGMENT_BYTES = 500
_SHARED_BY = 4
"""A prefix of this many histories, such as a system prompt, belongs to no run."""


class Segment:
    """A stretch of ids that the same histories have in common."""

    __slots__ = (
        "cached",
        "children",
        "histories",
        "is_diverted",
        "last_used",
        "length",
        "owner",
        "parent",
        "samples",
        "start",
        "tokens",
        "users",
    )

    def __init__(self, parent: Segment | None, start: int, samples: bytes, owner: str) -> None:
        self.parent = parent
        self.children: dict[bytes, Segment] = {}
        """By their first sample."""
        self.start = start
        """Where `samples` begin in a sketch."""
        self.samples = samples
        self.owner = owner
        self.length = 0
        """Of the whole prompt that it was the end of."""
        self.tokens = 0
        """With the output that followed it."""
        self.cached = 0
        """Those of `tokens` that have not been evicted."""
        self.users = 0
        """The running requests whose prompts include it."""
        self.histories = 0
        """How many have begun at or after it."""
        self.last_used = 0.0
        self.is_diverted = False
        """Whether its run was sent here on purpose, although its hash names another engine."""

    def path(self) -> Iterator[Segment]:
        """Itself, and then back to the prompt's start."""
        segment = self
        while segment.parent is not None:
            yield segment
            segment = segment.parent


class Match(NamedTuple):
    """How a prompt starts like earlier ones. The counts are tokens from the prompt's start."""

    last: Segment
    """The last segment that it agrees with, perhaps only in part."""
    agreed_bytes: int
    """Of the sketch: what some earlier prompt started with."""
    shared_bytes: int
    """Of the sketch: what many histories start with."""
    known: int
    """Sent before, whether or not they are still cached."""
    cached: int
    in_working_set: int
    """Cached, and either in use or expected back."""
    is_next_turn: bool
    """Whether it extends the history `last`, perhaps with that one's end rewritten."""

    @property
    def own(self) -> int:
        """The known tokens after those that are shared."""
        return max(self.known - tokens_in(self.shared_bytes), 0)


class CacheModel:
    """Each call costs time in proportion to the forks on a prompt's path, not to its length."""

    def __init__(self) -> None:
        self.capacity = 0
        """In tokens. With 0, which means unknown, nothing is evicted until it is forgotten."""
        self.working_set = 0
        self.by_owner: Counter[str] = Counter()
        """The working set's tokens. An owner with none has no entry."""
        self._root = Segment(None, 0, b"", "")
        self._expected: OrderedDict[Segment, None] = OrderedDict()
        self._stale: OrderedDict[Segment, None] = OrderedDict()
        self._evicted: OrderedDict[Segment, None] = OrderedDict()
        self._cached = 0
        self._bytes = 0

    def idle_tokens(self) -> int:
        """Those of the working set that no request is using."""
        return sum(segment.cached for segment in self._expected)

    def match(self, sketch: bytes, length: int) -> Match:
        segment, agreed, shared = self._root, 0, 0
        cached = in_working_set = length
        is_whole = True
        while is_whole and (child := segment.children.get(sketch[agreed : agreed + SAMPLE_BYTES])):
            segment, before = child, tokens_in(agreed)
            is_whole = sketch.startswith(segment.samples, agreed)
            agreed += (
                len(segment.samples) if is_whole else common_bytes(segment.samples, sketch[agreed:])
            )
            if segment.histories >= _SHARED_BY:
                shared = agreed
            if segment.cached < segment.tokens:
                cached = min(cached, before + segment.cached)
            if not (segment.users or segment in self._expected):
                in_working_set = min(in_working_set, before)
        known = min(tokens_in(agreed), length)
        cached = min(cached, known)
        # It must end at an idle leaf, and keep four fifths of what only that leaf has.
        is_next_turn = (
            not (segment.users or segment.children)
            and segment.parent is not None
            and (is_whole or length > segment.length)
            and segment.length - known <= (known - tokens_in(segment.start)) // 4
        )
        return Match(
            segment, agreed, shared, known, cached, min(in_working_set, cached), is_next_turn
        )

    def enter(self, match: Match, sketch: bytes, length: int, output: int, owner: str) -> Segment:
        """A request starts, and may make `output` ids. Give the result to `leave`."""
        segment, agreed = match.last, match.agreed_bytes
        if not match.is_next_turn:
            if agreed < segment.start + len(segment.samples):
                segment = self._split(segment, agreed)
            if agreed < len(sketch):
                parent, segment = segment, Segment(segment, agreed, b"", owner)
                parent.children[sketch[agreed : agreed + SAMPLE_BYTES]] = segment
                self._bytes += _SEGMENT_BYTES
                for each in segment.path():
                    each.histories += 1
        for each in segment.path():
            self._use(each)
        tokens = segment.tokens
        if segment.users == 1 and not segment.children:
            self._bytes += len(sketch) - segment.start - len(segment.samples)
            segment.samples, segment.length = sketch[segment.start :], length
            tokens = length - tokens_in(segment.start)
        self._resize(segment, tokens + output)
        self._evict()
        return segment

    def leave(self, segment: Segment, reserved: int, output: int, now: float) -> None:
        """A request ends. It made `output` ids, where `enter` was told of `reserved`."""
        # Only a history keeps its output. Or a prompt that is always in use would grow for ever.
        is_history = segment.users == 1 and not segment.children
        self._resize(segment, segment.tokens - reserved + (output if is_history else 0))
        for each in segment.path():
            each.users -= 1
            each.last_used = now
            if not each.users:
                self._expected[each] = None
        self._evict()

    def give_up_on(self, used_before: float) -> None:
        """Histories that have been idle since before this time are no longer expected back."""
        while self._expected and next(iter(self._expected)).last_used < used_before:
            self._make_stale()

    def clear(self) -> None:
        """The engine has dropped its cache, and computes again only what is in use.

        The rest is forgotten, not evicted, as no lack of room lost it and holding would not help.
        """
        while self._expected:
            self._make_stale()
        for queue in (self._evicted, self._stale):
            while queue:
                self._forget(queue.popitem()[0])

    def _make_stale(self) -> None:
        segment, _ = self._expected.popitem(last=False)
        self._count(segment, -segment.cached)
        self._stale[segment] = None

    def _use(self, segment: Segment) -> None:
        if not segment.users:
            if segment in self._expected:
                del self._expected[segment]
            else:
                self._stale.pop(segment, None)
                self._evicted.pop(segment, None)
                self._count(segment, segment.cached)
            self._resize(segment, segment.tokens)
        segment.users += 1

    def _resize(self, segment: Segment, tokens: int) -> None:
        """For a segment of the working set, all of which is then cached."""
        self._count(segment, tokens - segment.cached)
        self._cached += tokens - segment.cached
        segment.tokens = segment.cached = tokens

    def _count(self, segment: Segment, tokens: int) -> None:
        self.working_set += tokens
        self.by_owner[segment.owner] += tokens
        if not self.by_owner[segment.owner]:
            del self.by_owner[segment.owner]

    def _split(self, tail: Segment, at: int) -> Segment:
        """Cut off a segment's head, which the caller must use at once, as it is in no queue."""
        assert tail.parent is not None
        cut = at - tail.start
        head = Segment(tail.parent, tail.start, tail.samples[:cut], tail.owner)
        head.tokens = min(tokens_in(at) - tokens_in(tail.start), tail.tokens)
        head.cached = min(head.tokens, tail.cached)
        head.users, head.histories = tail.users, tail.histories
        tail.parent.children[head.samples[:SAMPLE_BYTES]] = head
        tail.parent, tail.start, tail.samples = head, at, tail.samples[cut:]
        tail.tokens -= head.tokens
        tail.cached -= head.cached
        head.children[tail.samples[:SAMPLE_BYTES]] = tail
        if tail in self._expected:
            self._expected[head] = None
        self._bytes += _SEGMENT_BYTES
        return head

    def _evict(self) -> None:
        while self.capacity and self._cached > self.capacity and (self._stale or self._expected):
            queue = self._stale or self._expected
            oldest = next(iter(queue))
            tokens = min(oldest.cached, self._cached - self.capacity)
            oldest.cached -= tokens
            self._cached -= tokens
            if queue is self._expected:
                self._count(oldest, -tokens)
            if not oldest.cached:
                del queue[oldest]
                self._evicted[oldest] = None
        while self._bytes > MAX_BYTES and (self._evicted or self._stale or self._expected):
            if not (self._evicted or self._stale):
                self._make_stale()
            # A segment is let go after those that follow it, so the oldest has no children.
            self._forget((self._evicted or self._stale).popitem(last=False)[0])

    def _forget(self, segment: Segment) -> None:
        assert segment.parent is not None
        del segment.parent.children[segment.samples[:SAMPLE_BYTES]]
        self._cached -= segment.cached
        self._bytes -= len(segment.samples) + _SEGMENT_BYTES
