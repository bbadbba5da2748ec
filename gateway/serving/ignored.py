"""The header that tells a client which parts of its request were ignored."""

from __future__ import annotations

from collections.abc import Sequence
from urllib.parse import quote

HEADER = "x-ignored-fields"
_MAX_NAME_LETTERS = 80
_MAX_BYTES = 1024
"""nginx allows 4 KB for all of a reply's headers."""


def ignored_header(names: Sequence[str]) -> dict[str, str]:
    """The names are a client's text, so they are percent-encoded. `...` ends a list that is cut."""
    shown: list[str] = []
    size = 0
    for name in dict.fromkeys(names):
        shown.append(quote(name[:_MAX_NAME_LETTERS], safe="[]:="))
        size += len(shown[-1]) + 2
        if size > _MAX_BYTES:
            shown[-1] = "..."
            break
    return {HEADER: ", ".join(shown)} if shown else {}
