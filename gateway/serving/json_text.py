"""The JSON text of replies, and the ids that they carry."""

from __future__ import annotations

import random
from typing import Any

import msgspec

_ids = random.Random()  # Our own, since vLLM seeds the global one alike in every replica.
_encode = msgspec.json.Encoder().encode


def to_json(value: Any) -> bytes:
    data = _encode(value)
    return data if data.isascii() else on_one_line(data)


def on_one_line(data: bytes) -> bytes:
    """Escapes the three characters of raw UTF-8 at which some readers of JSON split lines."""
    return (
        data.replace(b"\xc2\x85", b"\\u0085")
        .replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
    )


def new_id() -> str:
    """Unique, but no secret."""
    return _ids.randbytes(16).hex()
