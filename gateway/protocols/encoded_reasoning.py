"""Reasoning as opaque text, which is the only form of a thought that some clients send back.

It is encoded and not encrypted, so every replica can read it with no key. A client that makes its
own gains nothing: it may send any reasoning as plain text too.
"""

from __future__ import annotations

from base64 import b64decode, b64encode

_PREFIX = "tw1."


def encode_reasoning(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def decode_reasoning(content: str) -> str | None:
    """None for what another server wrote."""
    if not content.startswith(_PREFIX):
        return None
    try:
        return b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
