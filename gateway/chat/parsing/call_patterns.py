"""The delimiters around a family's calls, as patterns."""

from __future__ import annotations

import re
from collections.abc import Collection

from gateway.chat.families import Calls
from gateway.chat.parsing.cursor import Found, MalformedError
from gateway.chat.parsing.marks import Marks
from gateway.chat.parsing.patterns import (
    AT_END,
    NOTHING,
    Pattern,
    in_a_row,
    literal,
    patterns_of,
)

_STRAY_TAG = Pattern(r"</[\w:]{1,32}>", "<")
_PLAUSIBLE_NAME = re.compile(r"\w[\w .:/@-]*")


class CallPatterns:
    """Each attribute is a list of spellings. With no marks, they are all ordinary text."""

    def __init__(self, calls: Calls, marks: Marks | None) -> None:
        wrapper, argument = calls.wrapper, calls.argument
        self.opens = patterns_of(calls.open, marks)
        self.closes = [p for p in patterns_of(calls.close, marks) if p.source]
        self.wrapper_opens = patterns_of(wrapper.open, marks) if wrapper else []
        self.wrapper_closes = patterns_of(wrapper.close, marks) if wrapper else []
        self.separators = [p for p in patterns_of(calls.separator, marks) if p.source]
        self.argument_opens = patterns_of(argument.open, marks) if argument else []
        self.argument_closes = patterns_of(argument.close, marks) if argument else []
        self.firsts = in_a_row(self.wrapper_opens or [NOTHING], self.opens)
        """From the start of a first call up to its arguments."""
        self.strays = [_STRAY_TAG if argument else literal("}")]
        """What models write by mistake after a whole call."""
        self._syntax = calls.syntax

    def confirmed(self, openings: list[Pattern]) -> list[Pattern]:
        """Where no marker shows that a call has started, its arguments must follow to show it."""
        if self._syntax == "literals":
            return openings
        followers = [literal("{")] if self._syntax in ("json", "object") else self.argument_opens
        if self._syntax != "object":
            followers = [*followers, *self.closes, AT_END]
        is_clear = self._syntax != "object"
        return [
            p if is_clear and p.has_marker and not p.ends_with_name else p.before(followers)
            for p in openings
        ]


def tool_name_in(found: Found, declared: Collection[str], calls: Calls) -> str:
    """A model may call a tool that it was not offered, but `<tool_call>.` in prose calls none."""
    name = name_in(found, "name", declared, calls)
    if name not in declared and not _PLAUSIBLE_NAME.fullmatch(name):
        raise MalformedError
    return name


def name_in(found: Found, capture: str, declared: Collection[str], calls: Calls) -> str:
    """A call's name or a key, without the quotes or spaces that a model may put around it."""
    name = found.captures[capture] or ""
    if calls.escapes_names:
        name = name.replace("&quot;", '"').replace("&amp;", "&")
    return name if name in declared else name.strip(" \"'") or name
