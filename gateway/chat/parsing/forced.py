"""Reads a forced call that is plain JSON, as it is for a model with no call syntax that we know."""

from __future__ import annotations

from functools import partial

from detok import Tokenizer
from gateway.chat.families import Calls, Family, Span
from gateway.chat.messages import ChatInput, NamedTool
from gateway.chat.parsing.base import ParsingPlan, TextOptions
from gateway.chat.parsing.cursor import Cursor, MalformedError, Reading
from gateway.chat.parsing.family_format import FamilyFormat
from gateway.chat.parsing.json_calls import read_json_arguments
from gateway.chat.parsing.json_values import Notation
from gateway.chat.parsing.marks import Marks
from gateway.chat.parsing.parser import ReplySyntax
from gateway.chat.parsing.parts import Parts
from gateway.chat.parsing.patterns import Choices
from gateway.chat.rendering.base import Prompt

_LIST_OF_CALLS = Family(calls=Calls(syntax="object", wrapper=Span("[", "]"), separator=","))
_NO_DELIMITER = Choices()


class PlainJsonCalls:
    """The reply is the arguments of the tool that was named, or else a list of calls."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._marks = Marks(tokenizer, ())
        self._list_of_calls = FamilyFormat(_LIST_OF_CALLS, tokenizer)

    def plan_parsing(self, chat: ChatInput, prompt: Prompt, options: TextOptions) -> ParsingPlan:
        if not isinstance(chat.tool_choice, NamedTool):
            return self._list_of_calls.plan_parsing(chat, Prompt(prompt.ids, ""), options)
        return ReplySyntax(
            tokenizer=self._tokenizer,
            marks=self._marks,
            read=partial(self._read_arguments, chat.tool_choice.name),
            prompt_ids=prompt.ids,
            options=options,
        ).plan()

    def _read_arguments(self, name: str, parts: Parts, cursor: Cursor) -> Reading[None]:
        cursor.start_recording("")
        parts.start_call(name)
        try:
            yield from read_json_arguments(cursor, Notation(self._marks), parts.arguments)
            parts.end_call()
        except MalformedError:
            yield from cursor.read_until(_NO_DELIMITER, parts.arguments)
            parts.give_up_call(cursor.stop_recording())
        yield from cursor.read_until(_NO_DELIMITER, parts.text)
