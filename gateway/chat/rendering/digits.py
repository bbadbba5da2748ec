"""Keeps the digits of a number such as 1.10, which a template would write as Python's float does.

The template gets another float that stands for the number, and its text is swapped back afterwards.
"""

from __future__ import annotations

import json
import re
import secrets
from typing import Any

_START = f"7.{secrets.randbelow(10**7):07d}"
"""No client knows it, so no client's text is taken for a stand-in."""
_STAND_IN = re.compile(re.escape(_START) + r"(\d{6})1e-20")
"""Fifteen digits, which is as many as every float keeps."""


class KeptDigits:
    """The numbers of one history."""

    def __init__(self) -> None:
        self._numbers: list[str] = []

    def keep(self, text: str, value: Any) -> Any:
        """`value`, which was parsed from the JSON `text`, with stand-ins where it needs them."""
        return json.loads(text.strip(), parse_float=self._float) if _has_float(value) else value

    def restore(self, rendered: str) -> str:
        if not self._numbers:
            return rendered
        return _STAND_IN.sub(lambda match: self._numbers[int(match[1])], rendered)

    def _float(self, digits: str) -> float:
        if repr(number := float(digits)) == digits:
            return number
        self._numbers.append(digits)
        return float(f"{_START}{len(self._numbers) - 1:06d}1e-20")


def _has_float(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_float, value.values()))
    return any(map(_has_float, value)) if isinstance(value, list) else isinstance(value, float)
