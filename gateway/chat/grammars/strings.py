"""A string that a family writes bare between two delimiters, with no quotes or escapes."""

from __future__ import annotations

from gateway.chat.grammars.markup import Markup
from gateway.chat.grammars.schemas import Schema, SchemaError, count
from gateway.engines.tags.formats import (
    Format,
    either,
    ended_by,
    in_class,
    letters,
    literal,
    parts_of,
    regex,
    sequence,
)

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-][0-2][0-9]:[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "-".join(f"[0-9a-fA-F]{{{size}}}" for size in (8, 4, 4, 4, 12)),
    "ipv4": r"\.".join([_BYTE] * 4),
    "email": r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+\.[A-Za-z0-9.-]+",
}
"""Any other `format` only describes the string, as JSON Schema allows."""


def bare_string(markup: Markup, schema: Schema, close: str, closing: Format) -> Format:
    """The string and the delimiter after it. `closing` is `close` with its blanks filled in."""
    if "enum" in schema:
        return sequence(either(*map(literal, schema["enum"])), closing)
    if pattern := schema.get("pattern") or _FORMATS.get(str(schema.get("format"))):
        if not isinstance(pattern, str):
            raise SchemaError("has a pattern of the wrong type")
        first, *rest = parts_of(closing)
        return sequence(ended_by(regex(_unanchored(pattern)), first), *rest)
    least, most = count(schema, "minLength") or 0, count(schema, "maxLength")
    if least > 1 or most is not None:
        # Letters can be counted only in a class, which must stop short of the delimiter.
        first_letter = close.strip()[0]
        banned = in_class(first_letter) if first_letter.isascii() else first_letter
        return sequence(letters(f"^{banned}", least, most), closing)
    start = [markup.one_token()] if least else []
    return sequence(*start, markup.text_until(close), closing)


def _unanchored(pattern: str) -> str:
    """A grammar matches the whole string anyway."""
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    return pattern.removeprefix("^")[: -1 if is_anchored else None]
