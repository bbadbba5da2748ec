"""Says why a request starts a branch, in words that fit a header. None is a client's own text."""

from __future__ import annotations

from gateway.conversations.digests import MARK_BYTES, NO_MARK, TOP_PARTS
from gateway.conversations.matching import Matches
from gateway.conversations.turns import Tree, Turn

ALREADY_ANSWERED = "that turn already has a reply after it"


def why_branched(
    tree: Tree, matches: Matches, top: bytes, parent: str | None, count: int, complete: int
) -> str:
    """Compares the messages from `count` up to `complete` with each turn that follows `parent`."""
    others = [turn for turn in reversed(tree.turns.values()) if turn.parent == parent]
    requests = [turn for turn in others if not turn.prompt_of] or others
    if parent is None:
        alike = [turn for turn in requests if turn.top in (top, b"")]
        if not alike:
            changed = min((_changed_parts(top, turn.top) for turn in requests), key=len)
            return f"the stored turns have other {' and '.join(changed)}"
        requests = alike

    steps = matches.steps(count, complete)

    def agreeing(turn: Turn) -> tuple[int, bool]:
        """How many messages agree with its request's, and whether it had no more than those."""
        if (end := matches.counts.get(turn.asked)) is not None:
            return end, True
        return count + _shared_marks(steps, turn.steps), False

    closest = max(requests, key=agreeing)
    index, has_all = agreeing(closest)

    def named(index: int) -> str:
        return f"messages[{index}] ({matches.messages[index].role})"

    if not has_all:
        if index >= complete:
            return "the stored turn has more messages before its reply"
        if parent is None and not closest.top:  # It does not say which.
            return "the stored turns have other messages, tools or options"
        return named(index) + (" differs" if closest.steps else " or a later one differs")
    for place, mark in enumerate(_split(closest.marks), index - len(closest.marks) // MARK_BYTES):
        if place >= 0 and matches.marks[place] not in (mark, NO_MARK):
            is_reply = matches.messages[place].role == "assistant"
            return named(place) + (" has other reasoning" if is_reply else " answers another call")
    if index >= complete:
        return "these messages already have a reply" if parent is None else ALREADY_ANSWERED
    if any(turn.key == matches.keys[index + 1] for turn in others):
        return f"{named(index)} has other reasoning"
    return f"{named(index)} differs from the stored reply"


def _changed_parts(top: bytes, other: bytes) -> list[str]:
    parts = zip(TOP_PARTS, _split(top), _split(other), strict=False)
    return [name for name, ours, theirs in parts if ours != theirs]


def _shared_marks(first: bytes, second: bytes) -> int:
    count = 0
    for start in range(0, min(len(first), len(second)), MARK_BYTES):
        if not second.startswith(first[start : start + MARK_BYTES], start):
            break
        count += 1
    return count


def _split(marks: bytes) -> list[bytes]:
    return [marks[start : start + MARK_BYTES] for start in range(0, len(marks), MARK_BYTES)]
