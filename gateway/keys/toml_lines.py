"""Finds the line of a value in a valid TOML text, which `tomllib` does not tell. It is one pass."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"'''
    r"""|'''.*?'{3,5}|'[^']*'|#[^\n]*|[^\s"'#\[\]{}=,]+|[^ \t]""",
    re.DOTALL,
)
_DEPTHS = {"[": 1, "{": 1, "]": -1, "}": -1}

_Token = tuple[str, int, int]
"""Its text, its place in the text, and how many brackets are open before it."""


def line_of(text: str, path: Sequence[str | int]) -> int:
    """The line of the value at `path`: some names, and perhaps a place in a list.

    For a value inside an inline table it is the line where that starts.
    """
    names = [step for step in path if isinstance(step, str)]
    table: list[str] = []
    for tokens in _statements(text):
        words, start = [word for word, _, _ in tokens], tokens[0][1]
        if words[0] == "[":
            found = table = _names_in("".join(words))
            if table[: len(names)] != names:
                continue
        elif table[:1] in ([], names[:1]):
            found = table + _names_in("".join(words[: words.index("=")]) + "=0")
            if found[: len(names)] != names[: len(found)]:
                continue
        else:
            continue
        if found == names and isinstance(place := path[-1], int):
            items = [at for word, at, depth in tokens if depth == 1 and word != ","]
            start = items[place]
        return text.count("\n", 0, start) + 1
    return 1


def _statements(text: str) -> Iterator[list[_Token]]:
    """Each header, and each name with its value."""
    tokens: list[_Token] = []
    depth = 0
    for match in _TOKEN.finditer(text + "\n"):
        word = match[0]
        if word != "\n" and word[0] != "#":
            tokens.append((word, match.start(), depth))
            depth += _DEPTHS.get(word, 0)
        elif tokens and not depth:
            yield tokens
            tokens = []


def _names_in(statement: str) -> list[str]:
    value: Any = tomllib.loads(statement)
    names = []
    while value and isinstance(value, dict):
        ((name, value),) = value.items()
        names.append(name)
    return names
