"""Writes calls in a family's markup, for a template that leaves them to a reply's text."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

from gateway.chat.families import Calls, Delimiter, known_families, spellings
from gateway.chat.rendering.entries import Call

_CAPTURE = re.compile(r"\{(\w+)\}")
_CALL_TOKEN = re.compile("tool.?call", re.IGNORECASE)


def hermes_markup() -> Calls:
    """More open models have seen it than any other."""
    calls = known_families()["hermes"].calls
    assert calls is not None
    return calls


def own_markup(added_tokens: Collection[str], listing: str) -> Calls | None:
    """The markup that a model will write, or None if it has one that we do not know.

    `listing` is its template's prompt with tools. It is empty if the template lists none.
    """
    families = known_families().values()
    markups = [hermes_markup(), *(family.calls for family in families if family.calls)]
    for markup in markups:
        opening = (
            spellings(markup.wrapper.open)[0].strip().removesuffix("[") if markup.wrapper else ""
        )
        if opening and (opening in added_tokens or opening in listing):
            return markup
    return None if listing or any(map(_CALL_TOKEN.search, added_tokens)) else hermes_markup()


def write_calls(calls: list[Call], markup: Calls) -> str:
    texts = [_call(call, number, markup) for number, call in enumerate(calls)]
    separator = _filled(markup.separator)
    if markup.wrapper is None:
        return separator.join(texts)
    wrapped = texts if markup.wraps_each else [separator.join(texts)]
    start, end = _filled(markup.wrapper.open), _filled(markup.wrapper.close)
    return separator.join([start + text + end for text in wrapped])


def _call(call: Call, number: int, markup: Calls) -> str:
    arguments = call.arguments
    if isinstance(arguments, str):
        body = arguments
    elif markup.syntax in ("object", "json"):
        body = _json(arguments)
    else:
        pairs = [_argument(key, value, markup) for key, value in arguments.items()]
        body = (", " if markup.syntax == "literals" else "").join(pairs)
    if markup.syntax == "object":
        body = f'{{"name": {_json(call.name)}, "{_filled(markup.arguments_key)}": {body}}}'
    return _filled(markup.open, name=call.name, index=str(number)) + body + _filled(markup.close)


def _argument(key: str, value: Any, markup: Calls) -> str:
    is_string = isinstance(value, str)
    if markup.argument is None:
        quote = markup.quote
        return (
            key + markup.assign + (quote + value + quote if is_string and quote else _json(value))
        )
    kind = markup.string_type if is_string else markup.other_type
    opening = _filled(markup.argument.open, key=key, type=kind)
    return (
        opening + (value if is_string else _json(value)) + _filled(markup.argument.close, key=key)
    )


def _filled(delimiter: Delimiter, **values: str) -> str:
    return _CAPTURE.sub(lambda capture: values.get(capture[1], ""), spellings(delimiter)[0])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
