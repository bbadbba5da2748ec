"""How a chat's encoder lets most tokens go past it: it gives their event once, with gaps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

# JSON escapes control characters, so nothing else in an event can be taken for these.
ID_GAP: Any = Raw(b"\x00")
TEXT_GAP: Any = Raw(b"\x01")
NUMBER_GAP: Any = Raw(b"\x03")


@dataclass(frozen=True, slots=True)
class OpenPart:
    """What an encoder does when one id adds some text to the open part, and nothing else."""

    event: bytes
    """It has the text's gap, which stands for a whole JSON string. Any gap may be repeated."""
    numbers: Iterator[int] | None = None
    """Gives each event's number. The encoder numbers its other events from the same iterator."""
    keep: Callable[[str], object] | None = None
    """Is given each text, for an encoder that repeats the whole part later."""
