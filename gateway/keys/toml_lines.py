"""Finds the line of a value in a TOML text, which `tomllib` does not tell."""

from __future__ import annotations

import tomllib
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

_CLOSERS = ("", "]", "]}", '"""', "'''", '"""]', "''']")
"""What a text that is cut at a line's end may need, to be TOML again."""


def line_of(text: str, path: Sequence[str | int]) -> int:
    """The first line by which the text has a value at `path`. It parses log2(lines) prefixes."""
    lines = text.split("\n")

    def has_value(count: int) -> bool:
        for closer in _CLOSERS:
            with suppress(tomllib.TOMLDecodeError):
                return _has(tomllib.loads("\n".join([*lines[:count], closer])), path)
        return False

    return bisect_left(range(len(lines)), True, key=has_value)


def _has(value: Any, path: Sequence[str | int]) -> bool:
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return False
    return True
