"""Writes a format in Lark, which both llguidance and xgrammar read.

llguidance cuts text into lexemes greedily, and never takes a cut back. So free text is made one
lexeme with the literal that ends it, or it would swallow the start of that literal.

A format that occurs twice becomes one rule. So formats may even hold themselves, which JSON cannot.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from gateway.engines.tags import formats
from gateway.engines.tags.formats import Format

# Free white space lets a small model write nothing else until max_tokens.
_JSON_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_UNSUPPORTED_OPTIONS = ("any_order", "max_tokens")
_BOUNDED_RULE = re.compile(r"^r(\d+)\[max_chars=(\d+)\]: (.*)$", re.MULTILINE)


def to_lark(form: Format, read_ebnf: Callable[[str], str] | None = None) -> str:
    """Raises `ValueError` for what Lark cannot say. `read_ebnf` turns EBNF into Lark."""
    writer = _Writer(read_ebnf)
    try:
        start = writer.rule(form)
        while writer.unwritten:
            name, inner = writer.unwritten.pop()
            if _is_bounded_regex(inner):
                writer.lines.append(f"{name}[max_chars={int(inner['max_chars'])}]: {_text(inner)}")
            else:
                writer.lines.append(f"{name}: {writer.body(inner)}")
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"a format has a missing or wrong key: {error}") from None
    return "\n".join([f"start: {start}", *writer.lines])


def for_llguidance(lark: str) -> str:
    """Each library has its own way to bound a regex, and `to_lark` writes xgrammar's."""
    return _BOUNDED_RULE.sub(r"r\1: B\1\nB\1: \3 & /(?s:.{0,\2})/", lark)


def _is_bounded_regex(form: Format) -> bool:
    return form["type"] == "regex" and "max_chars" in form


class _Writer:
    def __init__(self, read_ebnf: Callable[[str], str] | None) -> None:
        self.lines: list[str] = []
        self.unwritten: list[tuple[str, Format]] = []
        self._read_ebnf = read_ebnf
        self._rules: dict[int, tuple[str, Format]] = {}
        """By identity. It holds each format, so that no other can get the same `id`."""
        self._lexemes: dict[str, str] = {}

    def rule(self, form: Format) -> str:
        """What stands for `form` in another rule."""
        match form:
            case {"type": "const_string", "value": str(text)}:
                return _quoted(text)
            case {"type": "token", "token": token}:
                return f"<[{_ids([token])}]>"
        if id(form) not in self._rules:
            self._rules[id(form)] = entry = f"r{len(self._rules)}", form
            self.unwritten.append(entry)
        return self._rules[id(form)][0]

    def body(self, form: Format) -> str:
        if options := [
            name for name in _UNSUPPORTED_OPTIONS if form.get(name) not in (None, False)
        ]:
            raise ValueError(f"{options[0]} is not supported")
        match form["type"]:
            case "sequence":
                return self._sequence(form["elements"])
            case "or":
                return " | ".join(map(self.rule, form["elements"]))
            case "optional" | "star" | "plus" as kind:
                return (
                    self.rule(form["content"]) + {"optional": "?", "star": "*", "plus": "+"}[kind]
                )
            case "repeat":
                most = "" if form["max"] < 0 else int(form["max"])
                return f"{self.rule(form['content'])}{{{int(form['min'])},{most}}}"
            case "regex" | "any_text":
                return self._sequence([form])
            case "exclude_token" | "any_tokens" as kind:
                excluded = _ids(form.get("exclude_tokens", []))
                repeat = "*" if kind == "any_tokens" else ""
                return (f"<[^{excluded}]>" if excluded else "<[*]>") + repeat
            case "json_schema":
                return _json(form)
            case "grammar":
                return self._grammar(form)
            case "tag":
                return self.rule(_spelled_out(form))
            case "triggered_tags":
                return self.rule(_triggered(form))
            case "tags_with_separator":
                return self.rule(_separated(form))
        raise ValueError(f"the format {str(form['type'])[:40]!r} is not supported")

    def _sequence(self, parts: list[Format]) -> str:
        words, at = [], 0
        while at < len(parts):
            part, at = parts[at], at + 1
            if part["type"] not in ("regex", "any_text") or _is_bounded_regex(part):
                words.append(self.rule(part))
                continue
            lexeme = _text(part)
            if at < len(parts) and parts[at]["type"] == "const_string":
                lexeme, at = f"{lexeme} {_quoted(parts[at]['value'])}", at + 1
            words.append(self._lexeme(lexeme))
        return " ".join(words)

    def _lexeme(self, definition: str) -> str:
        if definition not in self._lexemes:
            self._lexemes[definition] = name = f"T{len(self._lexemes)}"
            self.lines.append(f"{name}: {definition}")
        return self._lexemes[definition]

    def _grammar(self, form: Format) -> str:
        text = form["grammar"]
        if form.get("syntax") != "lark":
            if self._read_ebnf is None:
                raise ValueError("EBNF is not supported")
            text = self._read_ebnf(text)
        return f"%lark {{\n{text}\n}}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _ids(tokens: list[Any]) -> str:
    if not all(isinstance(token, int) for token in tokens):
        raise ValueError("a token must be given by its id")
    return ",".join(map(str, tokens))


def _text(form: Format) -> str:
    if form["type"] == "regex":
        return _slashed(form["pattern"])
    most = form.get("max_chars")
    text = "/(?s:.*)/" if most is None else f"/(?s:.{{0,{int(most)}}})/"
    if not form.get("excludes"):
        return text
    excluded = " | ".join(map(_quoted, form["excludes"]))
    return f"({text} & ~(/(?s:.*)/ ({excluded}) /(?s:.*)/))"


def _slashed(pattern: str) -> str:
    escapes = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", "\r": r"\r", "\\\r": r"\r"}
    escaped = re.sub(r"\\.|[/\n\r]", lambda m: escapes.get(m[0], m[0]), pattern, flags=re.DOTALL)
    return f"/{escaped}/" if escaped else '""'


def _json(form: Format) -> str:
    if form.get("style", "json") != "json" or form.get("excludes"):
        raise ValueError("a JSON schema with a style or with excludes is not supported")
    schema = {} if form["json_schema"] is True else form["json_schema"]
    return "%json " + json.dumps({"x-guidance": _JSON_SPACING} | schema)


def _delimiter(value: Any) -> Format:
    return formats.literal(value) if isinstance(value, str) else value


def _spelled_out(tag: Format) -> Format:
    """A tag as a sequence. Free text in it cannot hold its end."""
    ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
    content = tag["content"]
    if content["type"] == "any_text":
        texts = [end for end in ends if end and isinstance(end, str)]
        content = content | {"excludes": content.get("excludes", []) + texts}
    elif content["type"] == "any_tokens":
        ids = [end["token"] for end in ends if isinstance(end, dict)]
        content = content | {"exclude_tokens": content.get("exclude_tokens", []) + ids}
    endings = [formats.sequence(content, _delimiter(end)) for end in ends]
    return formats.sequence(_delimiter(tag["begin"]), formats.either(*endings))


def _triggered(form: Format) -> Format:
    text = formats.text_without(form["triggers"] + form.get("excludes", []))
    tags = [_spelled_out(tag) for tag in form["tags"]]
    first = formats.either(*tags)
    after_text = formats.either(*[formats.sequence(text, tag) for tag in tags])
    if form.get("stop_after_first"):
        return first if form.get("at_least_one") else formats.either(after_text, text)
    rest = formats.sequence(formats.repeated(after_text), text)
    return formats.sequence(first, rest) if form.get("at_least_one") else rest


def _separated(form: Format) -> Format:
    tags = one = formats.either(*map(_spelled_out, form["tags"]))
    if not form.get("stop_after_first"):
        more = formats.repeated(formats.sequence(formats.literal(form["separator"]), one))
        tags = formats.sequence(one, more)
    return tags if form.get("at_least_one") else formats.optional(tags)
