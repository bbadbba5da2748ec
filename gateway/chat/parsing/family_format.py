"""The `ReplyFormat` that a family's data describes."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache, partial

from detok import Tokenizer
from gateway.chat.families import Family, spellings
from gateway.chat.messages import ChatInput
from gateway.chat.parsing.base import ParsingPlan, TextOptions
from gateway.chat.parsing.layout import Layout, LayoutReader, Place
from gateway.chat.parsing.marks import Marks
from gateway.chat.parsing.parser import ReplySyntax
from gateway.chat.parsing.plain import PLAIN_PARSING
from gateway.chat.parsing.shapes import Shape
from gateway.chat.rendering.base import Prompt

_TAG = re.compile(r"<[^<>{}]+(?:>|=)|\[[/A-Z_]+\]")
_MARKUP_LETTERS = 256
"""More than a template writes between the start of a thought and the end of its message."""


class FamilyFormat:
    """One family's format on one tokenizer."""

    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        delimiters = family.delimiters()
        self._tokenizer = tokenizer
        self.marks = marks = Marks(tokenizer, delimiters)
        self._tags = {*marks.tokens, *_TAG.findall("\0".join(delimiters))}
        self._layout = cache(partial(Layout, family, marks))
        # Its patterns take long to compile, and the other layouts reuse most of them.
        self._layout(with_calls=True, is_strict=False, is_typed=False)
        thought = family.reasoning
        self._thought_opens = [s.strip() for s in spellings(thought.open)] if thought else []
        self._thought_closes = [s.strip() for s in spellings(thought.close)] if thought else []
        self.parses_calls = family.calls is not None
        self.markers: Collection[str] = marks.tokens

    def opens_reasoning(self, chat: ChatInput, prompt: Prompt) -> bool:
        return self.place_after(chat, prompt) in ("thought", "mid-thought")

    def plan_parsing(self, chat: ChatInput, prompt: Prompt, options: TextOptions) -> ParsingPlan:
        with_calls = chat.may_call or chat.forces_call
        layout = self._layout(
            with_calls=with_calls,
            is_strict=chat.constrains_calls or chat.answer_grammar is not None,
            is_typed=chat.answer_grammar is not None,
        )
        if not layout.at_boundary:
            return PLAIN_PARSING
        tools = {tool.name: Shape(tool.parameters) for tool in chat.tools if with_calls}
        return ReplySyntax(
            tokenizer=self._tokenizer,
            marks=self.marks,
            read=LayoutReader(layout, tools, self.place_after(chat, prompt)).read,
            prompt_ids=prompt.ids,
            options=options,
            tags=self._tags,
            max_calls=None if chat.parallel_calls else 1,
            holds_space=bool(layout.in_text),
        ).plan()

    def place_after(self, chat: ChatInput, prompt: Prompt) -> Place:
        """Where the reply starts."""
        ending = prompt.ending[-_MARKUP_LETTERS:].rstrip()
        if ending.endswith(tuple(self._thought_opens)):
            return "thought"
        if not chat.continues_last_message:
            return "boundary"
        last = chat.messages[-1]
        reply = prompt.ending[-(len(last.text) + len(last.reasoning) + _MARKUP_LETTERS) :]
        opened = max(map(reply.rfind, self._thought_opens), default=-1)
        if opened > max(map(reply.rfind, self._thought_closes), default=-1):
            return "mid-thought"
        is_closed = ending.endswith(tuple(self._thought_closes))
        return "text" if last.text.strip() and not is_closed else "boundary"
