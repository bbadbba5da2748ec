"""Turns a family's delimiters into patterns, and groups them into the choices that a reader has.

Every pattern is bounded in length, so the text that is held back for one is too. None ends in
something optional, so more text cannot change a match.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import regex

from gateway.chat.families import Delimiter, spellings
from gateway.chat.parsing.marks import ANY_MARK, CUT, END, ENDS, Marks, has_mark

LetterSearch = Callable[..., re.Match[str] | None]
"""The `search` of a pattern for one letter. It must find both ends of a reply."""

_SPACE = r"\s{0,64}+"
_GO_ON = f"(?!{CUT})"
"""Where a literal directly follows a lazy repeat, `regex` finds partial matches that are none."""
_WORD = rf"""[^\s\p{{Ps}}\p{{Pe}}<,\u3002\uff0c{ANY_MARK}]{{1,256}}+"""
"""A name with no delimiter on one side. Prose is held back only while it could be one."""
_PIECES = re.compile(r"(\{(?:name|key|type|index|any)\}|\s+)")


@dataclass(frozen=True, slots=True)
class Pattern:
    """One spelling of a delimiter, or of several in a row."""

    source: str
    first_letter: str
    """Empty if it has no fixed one."""
    has_marker: bool = False
    may_be_cut: bool = False
    """Its beginning counts for it, where a limit ends the reply."""

    @property
    def ends_with_name(self) -> bool:
        return self.source.endswith(_WORD + ")")

    @property
    def stands_out(self) -> bool:
        """Whether it starts as prose seldom does, so that it is looked for all through a text."""
        return self.first_letter == "<" or has_mark(self.first_letter)

    def then(self, other: Pattern) -> Pattern:
        """Both, perhaps with white space between them."""
        if not (self.source and other.source):
            return self if self.source else other
        has_marker = self.has_marker or other.has_marker
        return Pattern(self.source + _SPACE + other.source, self.first_letter, has_marker)

    def before(self, followers: Iterable[Pattern]) -> Pattern:
        """Only where one of `followers` comes next, which stays unread."""
        followers = list(followers)
        source = f"{self.source}(?P<end>){_SPACE}{any_of(followers).source}"
        first_letter = self.first_letter if self.source else followers[0].first_letter
        return Pattern(source, first_letter, self.has_marker)

    def after_newline(self) -> Pattern:
        return Pattern("\n" + self.source, "\n", self.has_marker)


def literal(text: str) -> Pattern:
    return Pattern(regex.escape(text), text[:1], has_mark(text))


NOTHING, AT_END, AT_CUT = literal(""), literal(END), literal(CUT)


def any_of(patterns: Iterable[Pattern]) -> Pattern:
    sources = [p.source for p in patterns] or ["(?!)"]
    return Pattern(f"(?:{'|'.join(sources)})", "")


def in_a_row(firsts: Iterable[Pattern], seconds: list[Pattern]) -> list[Pattern]:
    return [first.then(second) for first in firsts for second in seconds]


def even_if_cut(patterns: Iterable[Pattern]) -> list[Pattern]:
    return [replace(pattern, may_be_cut=True) for pattern in patterns]


def patterns_of(delimiter: Delimiter, marks: Marks | None) -> list[Pattern]:
    """One for each spelling, without the white space at its edges. No marks make it all text."""
    texts = [text.strip() for text in spellings(delimiter)]
    return list(dict.fromkeys(_compile(marks.mark(text) if marks else text) for text in texts))


def _compile(text: str) -> Pattern:
    pieces = [piece for piece in _PIECES.split(text) if piece]
    source = ""
    for number, piece in enumerate(pieces):
        if piece.isspace():
            source += _SPACE
        elif piece == "{index}":
            source += r"\d{1,9}"
        elif piece == "{any}":
            source += f"[^\n{ENDS}{text[-1] if has_mark(text[-1]) else ''}]{{0,64}}?{_GO_ON}"
        elif not _PIECES.fullmatch(piece):
            source += regex.escape(piece)
        elif number in (0, len(pieces) - 1) or pieces[number + 1].isspace():
            source += f"(?P<{piece[1:-1]}>{_WORD})"
        else:
            source += rf"(?P<{piece[1:-1]}>[^\n{ANY_MARK}]{{1,256}}?){_GO_ON}"
    is_open_ended = not pieces or _PIECES.fullmatch(pieces[0])
    return Pattern(source, "" if is_open_ended else text[0], has_mark(text))


def letter_search(character_class: str) -> LetterSearch:
    return re.compile(f"[{character_class}{ENDS}]").search


class Choices:
    """What may come next, as patterns with labels. The first that matches wins."""

    __slots__ = ("could_match", "find_first_letter", "matchers", "may_be_cut")

    def __init__(self, **labelled: Iterable[Pattern]) -> None:
        pairs = [(label, p) for label, group in labelled.items() for p in group if p.source]
        self.matchers = [(label, regex.compile(p.source).match) for label, p in pairs]
        self.may_be_cut = [p.may_be_cut for _, p in pairs]
        self.could_match = regex.compile(any_of(p for _, p in pairs).source).match
        self.find_first_letter = letter_search(
            re.escape("".join({p.first_letter for _, p in pairs}))
        )

    def __bool__(self) -> bool:
        return bool(self.matchers)
