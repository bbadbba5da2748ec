"""The formats that a structural tag is made of, and the way from a `Grammar` to one and back."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.engines.base import Grammar

Format = dict[str, Any]

EMPTY: Format = {"type": "const_string", "value": ""}

JSON_LARK = "// One JSON value.\n"
"""Starts a Lark grammar of which that is true, so that its end can be found in an output."""

MAX_JSON_SPACES = 32
"""Enough to indent deep JSON. With no limit, a small model may write nothing but white space."""


def literal(text: str) -> Format:
    return {"type": "const_string", "value": text}


def token(token_id: int) -> Format:
    return {"type": "token", "token": token_id}


def regex(pattern: str) -> Format:
    return {"type": "regex", "pattern": pattern}


def letters(characters: str, least: int, most: int | None) -> Format:
    """A run of one regex class.

    xgrammar scans the vocabulary for each counted letter, which takes about 50 ms if the class is
    wide. So only a narrow class should have a `most`. For others, see `at_most`.
    """
    return regex(f"[{characters}]{{{least},{'' if most is None else most}}}")


def in_class(characters: Iterable[str]) -> str:
    """`characters` as they stand between the brackets of a class, in any regex dialect."""
    return "".join(f"\\x{ord(x):02x}" if x.isascii() else x for x in sorted(set(characters)))


def at_most(most: int | None, text: Format) -> Format:
    """Free text of at most so many letters. In Lark, also a regex that may end after any letter."""
    return text if most is None else text | {"max_chars": most}


def json_value(schema: Any) -> Format:
    return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": MAX_JSON_SPACES}


def lark(text: str) -> Format:
    return {"type": "grammar", "syntax": "lark", "grammar": text}


def text_without(excluded: Iterable[str]) -> Format:
    """Any text that holds none of these, however they are spelled."""
    return {"type": "any_text", "excludes": sorted(set(excluded))}


def tokens_without(excluded: Iterable[int]) -> Format:
    """Any tokens but these. Their letters may still be spelled with other tokens."""
    return {"type": "any_tokens", "exclude_tokens": sorted(set(excluded))}


def ended_by(content: Format, end: Format) -> Format:
    """`content`, then a literal or token that is taken not to occur in it."""
    ending = end["value"] if end["type"] == "const_string" else end
    return {"type": "tag", "begin": "", "content": content, "end": ending}


def parts_of(form: Format) -> list[Format]:
    """What follows one another in a format."""
    match form:
        case {"type": "sequence", "elements": [_, *_] as parts}:
            return list(parts)
        case {"type": "const_string", "value": ""}:
            return []
    return [form]


def sequence(*forms: Format) -> Format:
    parts = [part for form in forms for part in parts_of(form)]
    return {"type": "sequence", "elements": parts} if len(parts) > 1 else [*parts, EMPTY][0]


def either(*forms: Format) -> Format:
    return forms[0] if len(forms) == 1 else {"type": "or", "elements": list(forms)}


def optional(form: Format) -> Format:
    return {"type": "optional", "content": form}


def repeated(form: Format) -> Format:
    """Any number of times, or not at all."""
    return {"type": "star", "content": form}


def at_least_once(form: Format) -> Format:
    return {"type": "plus", "content": form}


def as_grammar(form: Format) -> Grammar:
    tag = {"type": "structural_tag", "format": form}
    return {"structural_tag": msgspec.json.encode(tag).decode()}


def as_format(grammar: Grammar) -> Format:
    """Any kind of grammar as one format. Raises `ValueError` if it is not of its kind."""
    match grammar:
        case {"json": schema}:
            return json_value(msgspec.json.decode(schema))
        case {"regex": pattern}:
            return regex(pattern)
        case {"grammar": text}:
            is_ebnf = re.search(r"^[^#/\n]*::=", text, re.MULTILINE)
            return lark(text) | {"syntax": "ebnf"} if is_ebnf else lark(text)
        case {"structural_tag": text}:
            return _format_of_tag(msgspec.json.decode(text))
    return json_value({"type": "object"})


def _format_of_tag(tag: Any) -> Format:
    match tag:
        case {"structures": list(structures), "triggers": triggers}:  # The older form.
            tags = [_format_of_structure(structure) for structure in structures]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
        case {"format": {"type": str()} as form}:
            return dict(form)
    raise ValueError("it needs a format that has a type, or else structures and triggers")


def _format_of_structure(structure: Any) -> Format:
    match structure:
        case {"begin": begin, "schema": schema, "end": end}:
            return {"type": "tag", "begin": begin, "content": json_value(schema), "end": end}
    raise ValueError("each structure needs begin, schema and end")
