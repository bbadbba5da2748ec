"""Reads arguments that stand between tags, and passes them on as a JSON object.

Nothing escapes a tag inside a value. So a value's closing tag counts only before something that
may follow a value, and a missing one is made up for only where no other reading is likely.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from json.encoder import encode_basestring

from gateway.chat.parsing.cursor import Cursor, Emit, Found, MalformedError, Reading
from gateway.chat.parsing.json_values import MAX_DEPTH, Notation, ValueReader
from gateway.chat.parsing.marks import ENDS
from gateway.chat.parsing.shapes import ANY_KIND, Kinds, Shape
from gateway.chat.parsing.tag_patterns import TagSyntax
from gateway.chat.parsing.tag_values import TagValue

_STRING: Kinds = frozenset({"string"})
_MOST_PLACES_AHEAD = 4096
"""Where a tag could start. To go back over more at once would hold the event loop."""


class TagArguments:
    """Reads the arguments of one reply's calls."""

    def __init__(self, syntax: TagSyntax, cursor: Cursor, emit: Emit) -> None:
        self._syntax = syntax
        self._cursor = cursor
        self._emit = emit
        self._may_look_past_calls = True
        """False once that was in vain, as doing it for every call would be quadratic."""

    def read(self, shape: Shape) -> Reading[None]:
        """Up to and including the call's closing tag, if it has one."""
        syntax, cursor = self._syntax, self._cursor
        keys: set[str] = set()
        self._emit("{")
        while (found := (yield from self._next_tag())).label == "opens":
            key = self._start_member(found, shape, is_first=not keys)
            keys.add(key)
            if syntax.calls.syntax == "elements":
                yield from self._element(
                    key, shape.member(key), 1, partial(_is_still_to_come, shape, keys)
                )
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
                if (yield from self._has_really_ended(found, value, is_quoting=is_quoting)):
                    return
                is_quoting = False
                continue
            if found.label == "quoted_call":
                is_quoting = True
            elif not found.captures.get("key") or (found.label == "end" and not is_quoting):
                return
            else:
                key = self._syntax.key_in(found, shape.properties)
                if _is_still_to_come(shape, keys, key):
                    return
            yield from self._keep(found, value)
        value.give_as_string()
        raise MalformedError

    def _keep(self, tag: Found, value: TagValue) -> Reading[None]:
        """For a tag that has turned out to be part of the value."""
        value.add(tag.text)
        if not tag.text:  # Or it would be found again.
            value.add((yield from self._cursor.peek()))
            self._cursor.skip()

    def _has_really_ended(
        self, closing: Found, value: TagValue, *, is_quoting: bool
    ) -> Reading[bool]:
        """A value that only quotes the end of a call closes again before another call starts.

        If it `is_quoting` a whole call, it may quote more, so their tags are counted off in pairs.
        """
        cursor, choices = self._cursor, self._syntax.after_likely_end
        looks_past_calls = is_quoting and self._may_look_past_calls
        ahead: list[str] = []
        open_calls = 0
        for _ in range(_MOST_PLACES_AHEAD):
            letter = yield from cursor.read_to(choices.find_first_letter, ahead.append)
            found = yield from cursor.match(choices)
            label, text = (found.label, found.text) if found else ("", "")
            if label in ("end_of_call", "end_of_value") and not open_calls:
                cursor.unread(text)
                break
            if letter in ENDS or (found and not looks_past_calls):
                cursor.unread("".join([*ahead, text]))
                self._may_look_past_calls &= not looks_past_calls
                return True
            if label == "call_with_values":
                open_calls += 1
            elif label == "end_of_call":
                open_calls -= 1
            else:  # A call's opening may start inside its wrapper's.
                cursor.unread(text)
                cursor.skip()
                text = letter
            ahead.append(text)
        value.add("".join([closing.text, *ahead]))
        return False

    def _element(
        self, key: str, shape: Shape, depth: int, is_next: Callable[[str], bool] | None = None
    ) -> Reading[None]:
        """An element whose opening tag has been read.

        An argument may lack its closing tag. It has `is_next`, which knows the keys still to come.
        """
        syntax, cursor = self._syntax, self._cursor
        first = yield from cursor.match(syntax.first_child)
        if first and first.label == "child" and shape.kinds != _STRING:
            is_item = first.captures["key"] == "item" and "item" not in shape.properties
            is_list = "array" in shape.kinds and (is_item or "object" not in shape.kinds)
            yield from self._children(key, shape, depth, is_list=is_list)
            return
        value = TagValue(shape.kinds, syntax.marks, self._emit)
        while found := (yield from cursor.read_until(syntax.in_element, value.add)):
            if found.label == "close":
                has_ended = syntax.key_in(found, [key]) == key
            else:
                has_ended = is_next is not None and (
                    found.label == "unclosed" or is_next(syntax.key_in(found, ()))
                )
            if has_ended:
                value.end()
                return
            yield from self._keep(found, value)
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


def _is_still_to_come(shape: Shape, keys: Collection[str], key: str) -> bool:
    """Only such a key shows that the value before it has ended without its closing tag."""
    return key in shape.properties and key not in keys
