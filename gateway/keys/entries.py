"""A key as an operator writes it, in an option or in a file: as itself, or as `sha256:HEX`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from hashlib import sha256

LINE_ENDS = (b"", b"\n", b"\r\n")
"""What may have followed a key into its digest: `echo KEY | sha256sum` adds a line end."""

_PREFIX = "sha256:"
_HEX = re.compile(r"\s*([0-9a-f]{64})(\s+\*?-)?")
_STANDARD_INPUT = ("-", "*-")
"""What `sha256sum` prints after the digest."""
_OF_NOTHING = {sha256(end).hexdigest() for end in LINE_ENDS}


class BadFileError(ValueError):
    """What is wrong with a file of keys. It quotes nothing, as any text there may be a key."""

    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


def is_digest(entry: str) -> bool:
    return entry.lstrip()[: len(_PREFIX)].lower() == _PREFIX


def digest_of(entry: str) -> str:
    """The key's SHA-256 in lower-case hex. A `ValueError` does not quote the entry."""
    if not (entry := entry.strip()):
        raise ValueError("a key is empty")
    if not is_digest(entry):
        return sha256(entry.encode()).hexdigest()
    if not (found := _HEX.fullmatch(entry[len(_PREFIX) :].lower())):
        raise ValueError("sha256: must be followed by 64 hex digits")
    if found[1] in _OF_NOTHING:
        raise ValueError("this is the digest of an empty key")
    return found[1]


def digests_of_words(words: Iterable[str]) -> list[str]:
    """For `--api-key`, whose value is split at spaces. `sha256sum`'s dash must not become a key."""
    digests, previous = [], ""
    for word in words:
        if not (word in _STANDARD_INPUT and is_digest(previous)):
            digests.append(digest_of(word))
        previous = word
    return digests


def parse_key_file(text: str) -> list[str]:
    """The digests of a file with one key to a line."""
    digests = []
    for number, line in enumerate(text.splitlines(), 1):
        if entry := re.split(r"(?:^|\s)#", line)[0].strip():
            try:
                digests.append(digest_of(entry))
            except ValueError as error:
                raise BadFileError(str(error), number) from None
    return digests
