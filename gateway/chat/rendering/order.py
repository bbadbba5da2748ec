"""Puts a history into an order of roles that a template takes, and leaves nothing out.

Each repair is local, so a history that grows keeps the prompt of its earlier turns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

from gateway.chat.rendering.entries import SYSTEM_ROLES, Call, Entry
from gateway.chat.rendering.shape import MessageShape

Neighbours = tuple[str, ...]
"""The kinds of messages in a row. See `Entry.kind`.

In a pair, `start` is the start of the history, and `system` its leading system messages. A later
system message is the middle of three, and is followed by `user`, `tool` or `reply`.
"""


@dataclass(frozen=True, slots=True)
class OrderRules:
    """Which neighbours are left as they are. All others are repaired."""

    allowed: frozenset[Neighbours]
    system_needs_last_user: bool = False
    """The template writes the system message only into a user message that ends the history."""
    allows_stray_results: bool = True
    """Results that do not follow their own call."""
    allows_empty_answers: bool = False


def arrange(
    entries: list[Entry], rules: OrderRules, shape: MessageShape, *, opens_reply: bool
) -> list[Entry]:
    if _is_plain(entries, rules):
        return entries
    leading = list(takewhile(lambda entry: entry.role in SYSTEM_ROLES, entries))
    rest = _results_after_calls(entries[len(leading) :], rules, shape)
    head = _leading(leading, rules)
    if head and head[0].role == "user":
        first = rest[:1] if rest and rest[0].role == "user" else []
        head, rest = [], [_merged(head + first), *rest[len(first) :]]
    previous = "system" if head else "start"
    rest = _alternating(_later_systems(rest, rules), previous, rules, shape)
    if not rest and opens_reply and (previous, "reply") not in rules.allowed:
        rest = [Entry("user")]
    if head and rest and rules.system_needs_last_user and rest[-1].role != "user":
        return _in_last_user_message(head, rest)
    return head + rest


def _is_plain(entries: list[Entry], rules: OrderRules) -> bool:
    """Whether it is a chat that needs no repair, as most are. This saves them the passes below."""
    kinds = ["start", *[entry.kind for entry in entries]]
    return kinds[-1] == "user" and "tool" not in kinds and rules.allowed.issuperset(pairwise(kinds))


def _in_last_user_message(system: list[Entry], entries: list[Entry]) -> list[Entry]:
    at = max((i for i, entry in enumerate(entries) if entry.role == "user"), default=None)
    start, end = (0, 0) if at is None else (at, at + 1)
    user = replace(_merged(system + entries[start:end]), role="user")
    return [*entries[:start], user, *entries[end:]]


def _leading(entries: list[Entry], rules: OrderRules) -> list[Entry]:
    """The system messages at the top. One user message, if the template has no such role."""
    runs: list[list[Entry]] = []
    for entry in entries:
        previous = runs[-1][0].role if runs else "start"
        roles = [role for role in (entry.role, "system") if (previous, role) in rules.allowed]
        if roles or not runs:
            runs.append([replace(entry, role=roles[0] if roles else "user")])
        else:
            runs[-1].append(entry)
    return list(map(_merged, runs))


def _results_after_calls(
    entries: list[Entry], rules: OrderRules, shape: MessageShape
) -> list[Entry]:
    """Move a result up to its call, where the template cannot have other messages between them."""
    others = [last := Entry("start")]
    results = defaultdict[Entry, list[Entry]](list)
    owners: dict[Call | None, Entry] = {}
    for entry in entries:
        if entry.role != "tool":
            if entry.role == "assistant" and last.role != "assistant":
                owners.clear()  # The model has replied since, so its earlier turns are settled.
            owners |= dict.fromkeys(entry.calls, entry)
            others.append(last := entry)
            continue
        owner = owners.get(entry.answers)
        can_move = entry.is_stored or not last.is_stored
        is_moved = can_move and _keeps_result_from_call(last, rules, shape)
        results[owner if owner and is_moved else last].append(entry)
    return [each for entry in others for each in (entry, *results[entry])][1:]


def _keeps_result_from_call(between: Entry, rules: OrderRules, shape: MessageShape) -> bool:
    if between.role in SYSTEM_ROLES:
        return not {("call", between.role, "tool"), ("user", "tool")} <= rules.allowed
    if between.calls:
        return shape.results_follow_own_call
    return (between.kind, "tool") not in rules.allowed


def _later_systems(entries: list[Entry], rules: OrderRules) -> Iterator[Entry]:
    """Each becomes user text, unless the template keeps it where it is."""
    previous = "start"
    waiting: list[Entry] = []
    for entry in [*entries, None]:
        if entry and entry.role in SYSTEM_ROLES:
            waiting.append(entry)
            continue
        following = entry.role if entry and entry.role != "assistant" else "reply"
        for system in waiting:
            roles = (
                r for r in (system.role, "system") if (previous, r, following) in rules.allowed
            )
            yield replace(system, role=next(roles, "user"))
        waiting.clear()
        if entry:
            previous = entry.kind
            yield entry


def _alternating(
    entries: Iterable[Entry], previous: str, rules: OrderRules, shape: MessageShape
) -> list[Entry]:
    """Merge neighbours that the template does not take, or put an empty message between them."""
    runs: list[list[Entry]] = []
    last_calls: set[Call] = set()
    for entry in entries:
        if entry.role in SYSTEM_ROLES:
            runs.append([entry])
            previous = ""  # `_later_systems` has seen to both of its sides.
            continue
        if entry.role == "tool":
            has_place = not previous or (previous, "tool") in rules.allowed
            if not has_place or not (entry.answers in last_calls or rules.allows_stray_results):
                entry = _as_user_text(entry)
        else:
            last_calls = set(entry.calls)
        if not previous or (previous, entry.kind) in rules.allowed:
            runs.append([entry])
        elif runs and _can_merge(runs[-1][-1], entry, shape):
            runs[-1].append(entry)
        elif entry.role == "user":
            runs += [[Entry("assistant")], [entry]]
        elif previous in ("user", "tool"):
            runs.append([entry])
        else:
            runs += [[Entry("user")], [entry]]
        previous = entry.kind
    return list(map(_merged, runs))


def _as_user_text(result: Entry) -> Entry:
    name = result.answers.name if result.answers else result.name
    text = f"The result of {name or 'a tool'}:\n{result.text}"
    return Entry("user", text, is_stored=result.is_stored)


def _can_merge(first: Entry, second: Entry, shape: MessageShape) -> bool:
    if first.role != second.role or first.is_stored != second.is_stored:
        return False
    if first.calls:
        return bool(second.calls) and not second.text and not shape.one_call_each
    return not second.calls or shape.text_beside_old_calls or not first.text.strip()


def _merged(run: list[Entry]) -> Entry:
    if len(run) == 1:
        return run[0]
    return replace(
        run[0],
        text="\n\n".join([entry.text for entry in run if entry.text]),
        reasoning="\n\n".join([entry.reasoning for entry in run if entry.reasoning]),
        calls=[call for entry in run for call in entry.calls],
    )
