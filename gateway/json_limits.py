"""Counts the values in JSON text without parsing it.

A parser holds the GIL until it is done, even in a thread, and its time and memory follow the number
of values more than the bytes. So that number is bounded first, a slice of the text at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

from gateway.errors import BadRequestError

MAX_TOKEN_IDS = 1_100_000
MAX_VALUES = 100_000
"""Other than token ids. The key of an object's member counts as a value too."""
MAX_DIGITS = 400

_SLICE_BYTES = 1 << 18
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789eE", b"000000000..")
"""It also makes an exponent look like a fraction."""


@dataclass(frozen=True, slots=True)
class ValueCount:
    """How many values a JSON text holds."""

    total: int
    compound: int
    """Strings, arrays and objects, which cost several times what a number does."""


def count_values(text: bytes | bytearray) -> ValueCount:
    """Exact for valid JSON, but that an empty array or object counts twice in the total.
    A fraction or an exponent adds two, as such a number is slow to write into a prompt.

    Raises for a number that is too long, since the time to parse one grows with its square.
    """
    quotes = containers = separators = fractions = 0
    escape = digits = b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = escape + text[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        outside_strings = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        separators += outside_strings.count(b",") + outside_strings.count(b":")
        zeroed = outside_strings.translate(_DIGITS_AS_ZEROS)
        fractions += (digits[-1:] + zeroed).count(b"0.")
        digits = digits[-MAX_DIGITS:] + zeroed
        if b"0" * (MAX_DIGITS + 1) in digits:
            raise BadRequestError(f"A number may have at most {MAX_DIGITS} digits.")
    return ValueCount(1 + containers + separators + 2 * fractions, containers + quotes // 2)


def too_many_values(where: str, param: str | None = None) -> BadRequestError:
    message = (
        f"{where} may hold at most {MAX_VALUES} JSON values, not counting token ids. "
        "A number with a fraction counts as three."
    )
    return BadRequestError(message, param, "too_many_values")
