"""Reads arguments that stand between tags, and passes them on as a JSON object.

Nothing escapes a tag inside a value. So a value's closing tag counts only before something that
may follow a value, and a missing one is made up for only where no other reading is likely.
"""

from __future__ import annotations

from collections.abc import Collection
from json.encoder import encode_basestring

from gateway.chat.families import Calls, spellings
from gateway.chat.parsing.call_patterns import CallPatterns, name_in
from gateway.chat.parsing.cursor import Cursor, Emit, Found, MalformedError, Reading
from gateway.chat.parsing.json_values import MAX_DEPTH, Notation, ValueReader
from gateway.chat.parsing.marks import Marks
from gateway.chat.parsing.patterns import (
    AT_CUT,
    AT_END,
    NOTHING,
    Choices,
    Pattern,
    any_of,
    in_a_row,
    literal,
)
from gateway.chat.parsing.shapes import ANY_KIND, Kinds, Shape
from gateway.chat.parsing.tag_values import TagValue

_STRING: Kinds = frozenset({"string"})


class TagSyntax:
    """The choices that a reader has inside one family's calls."""

    def __init__(
        self, calls: Calls, marks: Marks, message_ends: list[Pattern], *, is_strict: bool
    ) -> None:
        """If it `is_strict`, a grammar has written every tag, so none is missing or quoted."""
        assert calls.argument
        self.calls = calls
        self.marks = marks
        self.is_strict = is_strict
        self.skips_newline = spellings(calls.argument.open)[0].endswith("\n")
        p = CallPatterns(calls, marks)
        next_calls = p.confirmed([*p.firsts, *p.opens])
        unconfirmed = [*p.firsts, *p.opens]

        def at_edge(patterns: list[Pattern]) -> list[Pattern]:
            """With the newline that is markup, where the family writes one."""
            return [x.after_newline() for x in patterns if self.skips_newline] + patterns

        def unread(pattern: Pattern, followers: list[Pattern]) -> Pattern:
            """In place of a closing tag. Unless a marker shows it, it must start a line."""
            is_clear = pattern.has_marker and not self.skips_newline
            whole = pattern.then(any_of(followers)) if followers else pattern
            return (NOTHING if is_clear else literal("\n")).before([whole])

        ends = [*p.wrapper_closes, *unconfirmed, AT_END]
        self.between_values = Choices(
            close=p.closes,
            end=[NOTHING.before([end]) for end in ends],
            closes_element=p.argument_closes if calls.syntax == "elements" else [],
            opens=p.argument_opens,
        )
        last_words = [
            *in_a_row([NOTHING, *p.wrapper_closes], [*unconfirmed, AT_END]),
            *message_ends,
        ]
        closes = at_edge(p.argument_closes)
        self.in_value = Choices(
            end=[x.before([*p.argument_opens, *unconfirmed, AT_END, AT_CUT]) for x in closes],
            end_of_call=[x.before([*p.closes, *p.wrapper_closes]) for x in closes],
            next_key=[unread(x, []) for x in p.argument_opens],
            unclosed=[unread(x, last_words) for x in p.closes],
            quoted_call=[x for x in in_a_row(p.opens, p.argument_opens) if x.stands_out],
        )
        if is_strict:
            self.in_value = Choices(end=[x.before([*p.argument_opens, *p.closes]) for x in closes])
        self.after_likely_end = Choices(
            goes_on=[x.before([*p.argument_opens, *p.closes]) for x in closes],
            ended=[x for x in [*next_calls, *message_ends] if x.stands_out],
        )
        tags = [*p.argument_opens, *p.argument_closes]
        followers = [literal(x.first_letter) for x in tags] + [AT_END, AT_CUT]
        self.in_element = Choices(close=[x.before(followers) for x in p.argument_closes])
        self.first_child = Choices(
            empty=[NOTHING.before(p.argument_closes)], child=[NOTHING.before(p.argument_opens)]
        )

    def key_in(self, found: Found, declared: Collection[str]) -> str:
        return name_in(found, "key", declared, self.calls)


class TagArguments:
    """Reads one call's arguments."""

    def __init__(self, syntax: TagSyntax, cursor: Cursor, emit: Emit) -> None:
        self._syntax = syntax
        self._cursor = cursor
        self._emit = emit

    def read(self, shape: Shape) -> Reading[None]:
        """Up to and including the call's closing tag, if it has one."""
        syntax, cursor = self._syntax, self._cursor
        keys: set[str] = set()
        self._emit("{")
        while (found := (yield from self._next_tag())).label == "opens":
            key = self._start_member(found, shape, is_first=not keys)
            keys.add(key)
            if syntax.calls.syntax == "elements":
                yield from self._element(key, shape.member(key), 1)
                continue
            if syntax.skips_newline and (yield from cursor.peek()) == "\n":
                cursor.skip()
            kinds = shape.member(key).kinds
            if stated := found.captures.get("type"):
                kinds = _STRING if stated == syntax.calls.string_type else ANY_KIND - _STRING
            if syntax.is_strict and "string" not in kinds and (yield from cursor.peek()) in "[{":
                # It is JSON, whose strings may hold the closing tag.
                yield from ValueReader(cursor, Notation(syntax.marks), self._emit).value()
                yield from cursor.space()
                yield from cursor.match(syntax.in_value)
                continue
            value = TagValue(kinds, syntax.marks, self._emit)
            yield from self._value(value, shape, keys)
            value.end()
        if found.label == "closes_element":
            raise MalformedError
        self._emit("}")

    def _next_tag(self) -> Reading[Found]:
        yield from self._cursor.space()
        if found := (yield from self._cursor.match(self._syntax.between_values)):
            return found
        raise MalformedError

    def _start_member(self, found: Found, shape: Shape, *, is_first: bool) -> str:
        key = self._syntax.key_in(found, shape.properties)
        self._emit(f"{'' if is_first else ', '}{encode_basestring(key)}: ")
        return key

    def _value(self, value: TagValue, shape: Shape, keys: set[str]) -> Reading[None]:
        cursor, is_quoting = self._cursor, False
        while found := (yield from cursor.read_until(self._syntax.in_value, value.add)):
            if found.label == "end_of_call":
                if (yield from self._has_really_ended(found, value)):
                    return
                is_quoting = False
                continue
            if found.label == "quoted_call":
                is_quoting = True
            elif not found.captures.get("key") or (found.label == "end" and not is_quoting):
                return
            else:  # Only a key that is still to come shows that this value has ended.
                key = self._syntax.key_in(found, shape.properties)
                if key in shape.properties and key not in keys:
                    return
            value.add(found.text)
            if not found.text:
                value.add((yield from cursor.peek()))
                cursor.skip()
        value.give_as_string()
        raise MalformedError

    def _has_really_ended(self, closing: Found, value: TagValue) -> Reading[bool]:
        """A value that only quotes the end of a call closes again before another call starts."""
        ahead: list[str] = []
        found = yield from self._cursor.read_until(self._syntax.after_likely_end, ahead.append)
        if found:
            self._cursor.unread(found.text)
        if found and found.label == "goes_on":
            value.add("".join([closing.text, *ahead]))
            return False
        self._cursor.unread("".join(ahead))
        return True

    def _element(self, key: str, shape: Shape, depth: int) -> Reading[None]:
        """An element whose opening tag has been read."""
        syntax, cursor = self._syntax, self._cursor
        first = yield from cursor.match(syntax.first_child)
        if first and first.label == "child" and shape.kinds != _STRING:
            is_item = first.captures["key"] == "item" and "item" not in shape.properties
            is_list = "array" in shape.kinds and (is_item or "object" not in shape.kinds)
            yield from self._children(key, shape, depth, is_list=is_list)
            return
        value = TagValue(shape.kinds, syntax.marks, self._emit)
        while found := (yield from cursor.read_until(syntax.in_element, value.add)):
            if syntax.key_in(found, [key]) == key:
                value.end()
                return
            value.add(found.text)
        value.give_as_string()
        raise MalformedError

    def _children(self, key: str, shape: Shape, depth: int, *, is_list: bool) -> Reading[None]:
        if depth == MAX_DEPTH:
            raise MalformedError
        self._emit("[" if is_list else "{")
        count = 0
        while (found := (yield from self._next_tag())).label == "opens":
            if is_list:
                self._emit(", " if count else "")
                child, child_shape = self._syntax.key_in(found, ()), shape.item(count)
            else:
                child = self._start_member(found, shape, is_first=not count)
                child_shape = shape.member(child)
            yield from self._element(child, child_shape, depth + 1)
            count += 1
        if found.label != "closes_element" or self._syntax.key_in(found, [key]) != key:
            raise MalformedError
        self._emit("]" if is_list else "}")
