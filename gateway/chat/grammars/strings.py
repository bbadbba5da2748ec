"""A string that a family writes bare between two delimiters, with no quotes or escapes."""

from __future__ import annotations

from gateway.chat.grammars.keywords import Schema
from gateway.chat.grammars.markup import Markup
from gateway.chat.grammars.regexes import stopping_at
from gateway.engines.tags.formats import (
    Format,
    at_most,
    either,
    ended_by,
    in_class,
    letters,
    literal,
    parts_of,
    regex,
    sequence,
    text_without,
)

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-][0-2][0-9]:[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]{1,4}"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_CLOCK = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "-".join(f"[0-9a-fA-F]{{{size}}}" for size in (8, 4, 4, 4, 12)),
    "ipv4": r"\.".join([_BYTE] * 4),
    "ipv6": f"({_HEX}:){{7}}{_HEX}|({_HEX}(:{_HEX}){{0,3}})?::({_HEX}(:{_HEX}){{0,2}})?",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "duration": f"P({_DAYS}({_CLOCK})?|{_CLOCK}|[0-9]+W)",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]*",
    "email": r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+\.[A-Za-z0-9.-]+",
}
"""Any other `format` only describes the string, as JSON Schema allows."""


def bare_string(
    markup: Markup, schema: Schema, close: str, key: str | Format = "", *, is_in_lark: bool
) -> Format:
    """The string and the delimiter `close` after it, which may name the `key`."""
    closing, first_letter = markup.exact(close, key=key), close.strip()[0]
    if "enum" in schema:
        return sequence(either(*map(literal, schema["enum"])), closing)
    if pattern := schema.get("pattern", "")[1:-1] or _FORMATS.get(schema.get("format", "")):
        end, *rest = parts_of(closing)
        return sequence(ended_by(regex(stopping_at(pattern, first_letter)), end), *rest)
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    text = markup.text_until(close)
    if text["type"] == "any_tokens" and least <= 1 and most is None:
        return sequence(*[markup.one_token()] * least, text, closing)
    first, both = in_class(first_letter), in_class(close.strip()[:2])
    text = text_without([markup.landmark(close)])
    if is_in_lark:  # xgrammar's Lark cannot exclude a text, so this excludes its first two letters.
        # In this form a mask takes 0.3 ms, and in others that mean the same 200 ms.
        text = regex(f"[^{first}]*([{first}]+[^{both}][^{first}]*)*[{first}]*")
    if not least and most is None:  # The parser needs no line break before the delimiter.
        return sequence(text, markup.exact(close.lstrip("\n"), key=key))
    if least == 1 and most is None:
        return sequence(regex(f"[^{first}]|[{first}][^{both}]"), text, closing)
    # Letters can be counted only in a class, which must stop short of the delimiter.
    start = [letters(f"^{first}", least, least)] if least else []
    if least == most:
        return sequence(*start, closing)
    return sequence(*start, at_most(most and most - least, text), closing)
