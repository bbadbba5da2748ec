"""A file of keys that may change while the gateway runs.

Each look opens the path anew and compares the text. So it does not matter how the file was
changed: in place, by a rename, or by a swap of a link above it, with or without a new time or size.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from gateway.errors import StartupError
from gateway.files import read_text
from gateway.keys.entries import BadFileError

log = logging.getLogger(__name__)

T = TypeVar("T")

_Reading = tuple[str, str]
"""The file's text, and why it could not be read. One of them is empty."""


class WatchedFile(Generic[T]):
    """Keeps what the last good version of a file said. A bad first version stops the process."""

    def __init__(self, path: Path, parse: Callable[[str], T]) -> None:
        self.path = path
        self.is_ok = True
        """The file, as last judged, is the one in force."""
        self._parse = parse
        self._judged = self._previous = self._read()
        try:
            self.value = self._value_of(self._judged)
        except ValueError as error:
            raise StartupError(str(error)) from None

    def look(self) -> bool:
        """Read the file, which blocks. Returns whether `value` is new.

        A text counts once two looks in a row have found it. Half of a file may well be valid: it
        may end before a team's limits, or within a key.
        """
        previous, self._previous = self._previous, (reading := self._read())
        if reading != previous or reading == self._judged:
            return False
        self._judged = reading
        try:
            self.value = self._value_of(reading)
        except ValueError as error:
            log.error("%s. The last good version stays in force.", error)
            self.is_ok = False
        else:
            self.is_ok = True
        return self.is_ok

    def _read(self) -> _Reading:
        try:
            return read_text(self.path), ""
        except OSError as error:
            return "", f"{self.path} cannot be read: {error.strerror}"
        except ValueError as error:
            return "", str(error)

    def _value_of(self, reading: _Reading) -> T:
        text, problem = reading
        if problem:
            raise ValueError(problem)
        if not text.strip():
            raise ValueError(f"{self.path} holds no key, and not even a comment")
        if "\0" in text:  # As UTF-16 has, and a file whose blocks were never written.
            raise ValueError(f"{self.path} is not UTF-8 text")
        try:
            return self._parse(text)
        except BadFileError as error:
            place = f", line {error.line}" if error.line else ""
            raise ValueError(f"{self.path}{place}: {error}") from None
