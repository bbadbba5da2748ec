"""Reads a run of tool calls, in any of the syntaxes that a family may name."""

from __future__ import annotations

from collections.abc import Mapping

from gateway.chat.families import Calls, spellings
from gateway.chat.parsing.call_patterns import CallPatterns, tool_name_in
from gateway.chat.parsing.cursor import Cursor, Found, MalformedError, Reading
from gateway.chat.parsing.json_calls import ObjectCall, read_json_arguments
from gateway.chat.parsing.json_values import Notation, ValueReader
from gateway.chat.parsing.marks import Marks, has_mark
from gateway.chat.parsing.parts import Parts
from gateway.chat.parsing.patterns import (
    AT_END,
    NOTHING,
    Choices,
    Pattern,
    any_of,
    even_if_cut,
    in_a_row,
    literal,
)
from gateway.chat.parsing.shapes import Shape
from gateway.chat.parsing.tag_calls import TagArguments
from gateway.chat.parsing.tag_patterns import TagSyntax

CALL_LABELS = ("call", "bare", "unwrapped", "unopened")
_UNKNOWN_TOOL = Shape(None)
_FIRST_KEY = Pattern(r'\{\s{0,64}"\w', "{")
"""No string of valid JSON holds this, so it shows that a string has lost its closing quote."""
_NAME_MEMBER = Pattern(r'\{\s{0,8}"name"\s?:\s?"[^"]{1,256}"\s?,', "{")
_SHUT_OUT = Choices(member=[Pattern(r'(?P<end>)\s{0,64},\s{0,64}"', "")])
"""After whole arguments, it shows that a stray brace has closed them too early."""


class CallSyntax:
    """One family's calls on one tokenizer. `openings` has the ways in which one may start:

    * `call`: as the family writes it.
    * `bare`: as the family writes it, with no markup at all. It must name a tool of the request.
    * `unwrapped`: without its wrapper. It must start a line, and name a tool of the request.
    * `unopened`: the same where only the wrapper would stand out. Its closing half must follow.
    * `quoted`: with the wrapper's marker spelled in ordinary tokens. That is text.
    """

    def __init__(
        self, calls: Calls, marks: Marks, message_ends: list[Pattern], *, is_strict: bool
    ) -> None:
        """If it `is_strict`, a call without its wrapper would be a way around the grammar."""
        self.calls = calls
        self.marks = marks
        self.is_strict = is_strict
        p = CallPatterns(calls, marks)
        is_literals = calls.syntax == "literals"
        ends = [x for x in [*p.closes, *p.wrapper_closes] if x.has_marker or "<" in x.source]
        next_call = any_of([*p.separators, NOTHING]).then(any_of([*p.firsts, *p.opens]))
        if is_literals:
            lost_quote = [] if is_strict else in_a_row(ends, p.firsts)
            self.notation = Notation.of_literals(marks, calls.quote, ends, lost_quote)
        else:
            lost_quote = in_a_row(ends or [NOTHING], [next_call.then(_FIRST_KEY)])
            self.notation = Notation(marks, lost_quote=Choices(end=[NOTHING.before(lost_quote)]))
        self.tags = None
        if calls.argument:
            self.tags = TagSyntax(calls, marks, message_ends, is_strict=is_strict)

        clear_closes = [x for x in p.wrapper_closes if x.has_marker or "<" in x.source]
        marked_up = [x for x in p.firsts if x.source]
        without_wrapper = p.opens if clear_closes and not is_strict else []
        spelled = CallPatterns(calls, None).firsts if without_wrapper else []
        self.openings = {
            "call": p.confirmed(marked_up),
            "quoted": [
                x.then(literal("{" if calls.syntax == "object" else ""))
                for x in spelled
                if x not in p.firsts
            ],
            "bare": p.confirmed([x for x in p.firsts if not x.source]),
            "unwrapped": p.confirmed([x for x in without_wrapper if x.stands_out]),
            "unopened": p.confirmed([x for x in without_wrapper if not x.stands_out]),
        }
        self.wrapper_close = Choices(close=clear_closes)

        further = p.confirmed(in_a_row([*p.separators, NOTHING], p.opens))
        last_separators = [x.before([*p.wrapper_closes, AT_END]) for x in p.separators]
        self.after_call = Choices(
            close=even_if_cut([] if is_literals else p.closes),
            wrapper_close=even_if_cut(p.wrapper_closes),
            **{"bare" if self.openings["bare"] else "call": further},
            stray=even_if_cut(p.strays + last_separators),
        )
        self.after_wrapper = Choices(wrapper_close=clear_closes)
        self.no_arguments = Choices(
            end=[NOTHING.before([*ends, *marked_up, *message_ends, AT_END])]
        )
        self.is_list = calls.syntax == "object" and not ends
        """Nothing but a separator stands between two calls."""
        arguments_key = any_of(literal(f'"{key}"') for key in spellings(calls.arguments_key))
        next_items = in_a_row(p.separators, [_NAME_MEMBER.then(arguments_key)])
        self.end_of_broken_call = Choices(
            close=ends,
            next_item=[NOTHING.before([x]) for x in next_items if self.is_list],
            other=[NOTHING.before([x]) for x in [*marked_up, *message_ends] if x.stands_out],
        )


class CallReader:
    """Reads the calls of one reply."""

    def __init__(
        self, syntax: CallSyntax, tools: Mapping[str, Shape], parts: Parts, cursor: Cursor
    ) -> None:
        self._syntax = syntax
        self._tools = tools
        self._parts = parts
        self._cursor = cursor
        self._tags = syntax.tags and TagArguments(syntax.tags, cursor, parts.arguments)
        self._is_started = False
        """Whether the call that is being read has its name."""

    def read(self, opening: Found) -> Reading[bool]:
        """The call that starts with `opening`, and those that follow it. False if it was text."""
        found: Found | None = opening
        while found:
            if not (yield from self._read_one(found)):
                return False
            found = yield from self._next_opening()
        return True

    def _next_opening(self) -> Reading[Found | None]:
        """Skip the markup after a call."""
        choices = self._syntax.after_call
        while True:
            self._parts.text((yield from self._cursor.space()))
            found = yield from self._cursor.match(choices)
            if found is None or found.label in CALL_LABELS:
                return found
            self._parts.delimiter()
            if found.label == "wrapper_close":
                choices = self._syntax.after_wrapper

    def _read_one(self, opening: Found) -> Reading[bool]:
        """False if what follows is text, and not the markup after a call."""
        cursor, parts = self._cursor, self._parts
        self._is_started = False
        cursor.start_recording(opening.text)
        start = cursor.position - len(opening.text)
        try:
            yield from self._name_and_arguments(opening)
            if opening.label == "unopened":
                yield from cursor.space()
                if not (closing := (yield from cursor.match(self._syntax.wrapper_close))):
                    raise MalformedError
                cursor.unread(closing.text)
        except MalformedError:
            end = None
            is_listed = self._syntax.is_list and opening.label == "call"
            if cursor.position == start:
                cursor.skip()  # Or the same opening would be found again.
            elif is_listed or (self._is_started and opening.label != "unopened"):
                end = yield from self._rest_of_broken_call()
            stays = parts.give_up_call(cursor.stop_recording())
            return stays or (end is not None and end.label == "next_item")
        cursor.stop_recording()
        parts.end_call()
        return True

    def _name_and_arguments(self, opening: Found) -> Reading[None]:
        syntax, cursor, emit = self._syntax, self._cursor, self._parts.arguments
        calls, label = syntax.calls, opening.label
        may_be_prose = label in ("unwrapped", "unopened") and not has_mark(opening.text)
        if may_be_prose and not (self._parts.is_at_line_start or opening.text.startswith("\n")):
            raise MalformedError
        known_names = self._tools if may_be_prose or label == "bare" else None

        def start_call(name: str) -> None:
            self._is_started = True
            if calls.syntax == "object" and (header := opening.captures.get("name")):
                self._parts.text("" if header == name else header)  # It was text after all.
            self._parts.start_call(name, is_certain=label != "unopened")

        if calls.syntax == "object":
            keys = spellings(calls.arguments_key)
            yield from ObjectCall(cursor, syntax.notation, keys, start_call, emit).read(known_names)
            return
        name = tool_name_in(opening, self._tools, calls)
        if known_names is not None and name not in known_names:
            raise MalformedError
        start_call(name)
        if self._tags:
            yield from self._tags.read(self._tools.get(name, _UNKNOWN_TOOL))
        elif calls.syntax == "literals":
            close = spellings(calls.close)[0]
            yield from ValueReader(cursor, syntax.notation, emit).members(calls.assign, close)
        elif (yield from cursor.match(syntax.no_arguments)):
            emit("{}")
        else:
            yield from read_json_arguments(cursor, syntax.notation, emit)
            if not syntax.is_strict and (yield from cursor.match(_SHUT_OUT)):
                raise MalformedError

    def _rest_of_broken_call(self) -> Reading[Found | None]:
        """JSON goes on as it is written. Other syntaxes have no JSON for what follows a fault."""
        syntax, parts = self._syntax, self._parts
        goes_on = self._is_started and syntax.calls.syntax in ("json", "object")

        def emit(text: str) -> None:
            if goes_on:
                parts.arguments(syntax.marks.spell(text))

        return self._cursor.read_until(syntax.end_of_broken_call, emit)
