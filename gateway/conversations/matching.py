"""Finds the stored turn that a request's messages go on from.

A turn matches if its key is that of some first messages, and if nothing on the way to it
contradicts them: no reasoning was edited, and each tool result answers the call that it did then.
Its reply may also have come back with an `Addition`.
It takes one pass over the turns, however many of them say the same.
"""

from __future__ import annotations

import re
from collections import defaultdict

from gateway.chat.messages import Message, Text
from gateway.conversations.additions import Addition
from gateway.conversations.digests import (
    MARK_BYTES,
    NO_MARK,
    details_of,
    keys_of,
    marks_of,
    stop_mark,
    thought_of,
)
from gateway.conversations.turns import Tree, Turn

_SPACE = re.compile(r"\s*")


class Matches:
    """The stored turns that agree with a request's messages."""

    def __init__(self, tree: Tree, first_key: bytes, messages: list[Message]) -> None:
        self.keys = keys_of(first_key, messages)
        self.marks = marks_of(messages)
        self._tree = tree
        self.messages = messages
        self.counts = {key: count for count, key in enumerate(self.keys)}
        self.additions: dict[str, Addition] = {}
        """By the id of each matching turn that has one."""
        self._texts: dict[int, str] = {}
        self._details: dict[int, tuple[bytes, set[bytes]]] = {}
        self._by_count: dict[int, list[Turn]] = defaultdict(list)
        """The matching turns, by the number of messages up to and including their reply."""
        self._evidence: dict[str, int] = {}
        """For each of them, how many reasonings and call ids on its path the client has too."""
        self._compare()

    @property
    def has_any(self) -> bool:
        return bool(self._by_count)

    def parent(self, most: int) -> tuple[Turn, int] | None:
        """The turn that ends the longest run of at most `most` messages, and that run's length."""
        count = max((count for count in self._by_count if count <= most), default=0)
        return (self._likeliest(self._by_count[count]), count) if count else None

    def steps(self, start: int, end: int) -> bytes:
        """A short key for each of these messages, which later tells the first that differs."""
        return b"".join(key[:MARK_BYTES] for key in self.keys[start + 1 : end + 1])

    def cut_reply(self) -> Turn | None:
        """The turn whose reply is the last message, if `max_tokens` ended it."""
        last = self.messages[-1]
        same = self._by_count.get(len(self.messages), ())
        cut = [t for t in same if t.finish_reason == "length" and t.id not in self.additions]
        if not last.text.strip():  # It was cut while thinking, so that is all it says.
            thought = details_of(last)
            cut = [turn for turn in cut if thought and turn.details == thought]
        return self._likeliest(cut) if cut else None

    def _compare(self) -> None:
        before_reply: dict[str, int] = {}  # As `_evidence`, but without the turn's own reply.
        for turn in self._tree.turns.values():
            count = self.counts.get(turn.key)
            evidence: int | None = 0
            if turn.parent is not None:
                # More of a cut reply stands for all of it, so the parent's part is not compared.
                goes_on = self.counts.get(self._tree.turns[turn.parent].key) in (None, count)
                evidence = (before_reply if goes_on else self._evidence).get(turn.parent)
            if evidence is None or not self._has_same_marks(turn):
                continue
            before_reply[turn.id] = evidence
            if count := count or self._count_with_addition(turn):
                thought, details = self._details_at(count - 1)
                if not thought or thought in turn.details:
                    self._evidence[turn.id] = evidence + len(details.intersection(turn.details))
                    self._by_count[count].append(turn)

    def _count_with_addition(self, turn: Turn) -> int:
        """The messages up to its reply, if that came back with a stop string after it. Else 0."""
        index = self.counts.get(turn.asked) if turn.stops else None
        if index is None or index == len(self.messages):
            return 0
        if index not in self._texts:
            reply = self.messages[index]
            is_plain = reply.role == "assistant" and not reply.tool_calls
            self._texts[index] = reply.text.strip() if is_plain else ""
        text, end = self._texts[index], turn.text_length
        if not (space := _SPACE.match(text, end)) or end >= len(text):
            return 0
        for length, digest in turn.stops:
            stop = text[space.end() : space.end() + length]
            if stop_mark(stop) == (length, digest):
                if keys_of(turn.asked, [Message("assistant", (Text(text[:end]),))])[-1] != turn.key:
                    return 0
                self.additions[turn.id] = Addition(space[0], stop, text, space.end() + length)
                return index + 1
        return 0

    def _has_same_marks(self, turn: Turn) -> bool:
        if not turn.marks:
            return True
        if (end := self.counts.get(turn.asked)) is None:
            return False
        sent = self.marks[end - len(turn.marks) // MARK_BYTES : end]
        return all(
            mark == NO_MARK or turn.marks.startswith(mark, number * MARK_BYTES)
            for number, mark in enumerate(sent)
        )

    def _details_at(self, index: int) -> tuple[bytes, set[bytes]]:
        if index not in self._details:
            reply = self.messages[index]
            self._details[index] = (thought_of(reply), set(details_of(reply)))
        return self._details[index]

    def _likeliest(self, candidates: list[Turn]) -> Turn:
        """Of replies that say the same, the one that the client has.

        Its reasoning and call ids tell. Without them it is from the request that the client made
        or went on from last, since a retry discards the reply before it. Of that request's choices
        it is the one after which these very messages were sent before, or the first unanswered.
        """
        if len(candidates) == 1:
            return candidates[0]
        tree = self._tree
        last_used: dict[str, int] = {}
        retried = set()
        for age, turn in enumerate(tree.turns.values()):
            last_used[turn.request] = age
            if turn.parent is not None:
                last_used[tree.turns[turn.parent].request] = age
                if turn.asked == self.keys[-1]:
                    retried.add(turn.parent)

        def likelihood(turn: Turn) -> tuple[bool, int, int, bool, bool]:
            is_unanswered = turn.id not in tree.parents
            is_whole, evidence = turn.id not in self.additions, self._evidence[turn.id]
            return is_whole, evidence, last_used[turn.request], turn.id in retried, is_unanswered

        return max(candidates, key=likelihood)
