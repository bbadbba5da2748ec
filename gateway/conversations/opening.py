"""Finds a new turn's place in a tree, and then makes its prompt. No I/O.

The place takes only the heads of the records, and the prompt only the ids of one branch.
"""

from __future__ import annotations

from functools import partial

from msgspec.structs import replace

from gateway.chat.dialect import Dialect
from gateway.chat.messages import ChatInput, Message, Tool
from gateway.chat.rendering.base import CannotExtendError, Prompt
from gateway.conversations.additions import after_addition
from gateway.conversations.digests import first_key, thought_of, top_marks
from gateway.conversations.matching import Matches
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.reasons import why_branched
from gateway.conversations.turns import Tree


class Place:
    """Where a chat goes on: after `parent`, whose reply ends the first `_count` messages."""

    def __init__(
        self, tree: Tree, chat: ChatInput, adapter: str | None, top: ChatInput | None = None
    ) -> None:
        """`top` stands for `chat` in the digest of what a template writes once, at the top."""
        self._tree, self._chat = tree, chat
        self._prefill = chat.messages[-1] if chat.continues_last_message else None
        self._complete = complete = len(chat.messages) - (self._prefill is not None)
        self._matches = matches = _matches(tree, top or chat, adapter, chat.messages)
        self._top_marks = partial(top_marks, top or chat, adapter)
        self._cut = matches.cut_reply() if self._prefill else None
        found = (self._cut, complete) if self._cut else matches.parent(complete)
        self.parent = found[0] if found else None
        self._count = found[1] if found else 0

    def open(self, dialect: Dialect) -> OpenTurn:
        """Extend the parent, whose ids the tree must now have, or else render the chat whole."""
        tree, chat, parent, count = self._tree, self._chat, self.parent, self._count
        reason = None
        if (parent_id := parent.id if parent else None) in tree.parents:
            top = b"" if parent else self._top_marks()
            reason = why_branched(tree, self._matches, top, parent_id, count, self._complete)
        if parent is None:
            return self._turn(dialect.renderer.render(chat), 0, reason)

        ids = tree.ids_to(parent)
        try:
            turn = self._turn(self._extended(ids, dialect), count, reason)
        except CannotExtendError as error:
            return self._turn(dialect.renderer.render(chat), 0, str(error))
        turn.parent, turn.inherited, turn.inherits_experts = parent.id, len(ids), parent.has_experts
        if (cut := self._cut) and (prefill := self._prefill):
            has_thought = len(cut.details) > len(prefill.tool_calls)
            if has_thought and not thought_of(prefill):
                turn.dropped_thought = cut.details[:1]
        return turn

    def _extended(self, ids: list[int], dialect: Dialect) -> Prompt:
        chat, parent = self._chat, self.parent
        if self._cut:
            return Prompt.of_ids(ids, dialect.tokenizer, chat)
        if parent and (addition := self._matches.additions.get(parent.id)):
            sampled = ids[-max(len(self._tree.ids_of(parent).sampled) // 4, 1) :]
            new = after_addition(dialect, chat, self._count, sampled, addition)
        else:
            new = dialect.renderer.extend(chat, self._count, ids[-1])
        return Prompt(ids + new.ids, new.ending)

    def _turn(self, prompt: Prompt, count: int, reason: str | None) -> OpenTurn:
        matches, complete = self._matches, self._complete
        return OpenTurn(
            prompt=prompt,
            asked=matches.keys[complete],
            marks=b"".join(matches.marks[count:complete]),
            steps=matches.steps(count, complete),
            top=b"" if count else self._top_marks(),
            prefill=self._prefill,
            branched_because=reason,
        )


def _matches(tree: Tree, top: ChatInput, adapter: str | None, messages: list[Message]) -> Matches:
    """If nothing matches, the tools are tried as another protocol spells them.

    Only chat completions keeps a tool's `strict: false`, which means the same as no such field.
    """
    key = first_key(top, adapter)
    matches = Matches(tree, key, messages)
    if tree.turns and top.tools and not matches.has_any:
        for field_of_loose in ({}, {"strict": False}):
            tools = [tool if tool.is_strict else _loose(tool, field_of_loose) for tool in top.tools]
            other = first_key(replace(top, tools=tools), adapter)
            if other != key and (alike := Matches(tree, other, messages)).has_any:
                return alike
    return matches


def _loose(tool: Tool, fields: dict[str, bool]) -> Tool:
    function = {key: value for key, value in tool.definition["function"].items() if key != "strict"}
    return replace(tool, definition=tool.definition | {"function": function | fields})
