"""What is known of each model family, as data: one JSON file each, with the keys of `Family`.

A delimiter is written as the model writes it, with three additions:

* White space in it may be any white space, or none. At the edge of a value it is exact instead.
* `{name}`, `{key}` and `{type}` stand for what the model fills in, `{index}` for digits, and
  `{any}` for a few words that do not matter.
* It may be a list. The parser takes every spelling, and a grammar writes the first.

Where part of a delimiter is an added token of the model, only that token matches there.
"""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, Literal

import msgspec

from gateway.errors import StartupError
from gateway.files import read_text

_FOLDER = Path(__file__).parent

Delimiter = str | list[str]


def spellings(delimiter: Delimiter) -> list[str]:
    """The usual one comes first."""
    return [delimiter] if isinstance(delimiter, str) else delimiter


class Span(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The delimiters around something."""

    open: Delimiter
    close: Delimiter


class Calls(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A tool call is `wrapper.open`, `open`, the arguments, `close`, `wrapper.close`."""

    syntax: Literal["object", "json", "literals", "tags", "elements"]
    """How the arguments are written.

    * `object`: one JSON object holds the name too. In the others, `open` has the name.
    * `json`: a JSON object.
    * `literals`: keys and values as in a programming language, up to the first letter of `close`.
    * `tags`: each value between the delimiters of `argument`. A list or an object is JSON there.
    * `elements`: as `tags`, but lists and objects are nested `argument`s.
    """
    open: Delimiter = ""
    close: Delimiter = ""
    wrapper: Span | None = None
    wraps_each: bool = False
    """Each call has its own wrapper, where others share one."""
    separator: Delimiter = ""
    """Between two calls, or between their wrappers if each has one."""

    arguments_key: Delimiter = "arguments"
    """For `object`."""
    assign: str = ":"
    """For `literals`: between a key and its value."""
    quote: str = ""
    """For `literals`: what stands on both sides of a string that has no escapes."""
    argument: Span | None = None
    """For `tags` and `elements`."""
    string_type: str = ""
    """The `{type}` of a string. Where the markup has no type, the tool's schema gives it."""
    escapes_names: bool = False
    """Names and keys have `&amp;` and `&quot;`, as attributes do in XML."""
    other_type: str = ""
    """The `{type}` that a grammar writes for any other value, if not its name in JSON Schema."""
    sorts_keys: bool = False
    """The template sorts the arguments. A grammar takes that order as well as the schema's."""


class Family(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How one family's prompts are rendered and its replies are parsed."""

    renderer: str = "jinja"
    """A name in `gateway.chat.dialect.RENDERERS`."""
    reasoning: Span | None = None
    thinks_anywhere: bool = False
    """A thought may start in the middle of a text. Otherwise its tags are text there."""
    text: Span | None = None
    """For a family that has markup around its answer."""
    next_message: str = ""
    """For a family whose reply is several messages: what starts each but the first."""
    calls: Calls | None = None
    response_template: dict[str, Any] = {}
    """In transformers' notation. If it is given, it replaces the keys above, but for `renderer`."""
    ends_turn: list[str] = []
    """Tokens with which the model may end a turn, in place of the one that the template writes."""
    hands_over: list[str] = []
    """Tokens with which the model stops for a tool's result, and leaves its turn open."""
    last_words: str = ""
    """Markup that a grammar allows after the text or the calls, just before the turn ends."""
    grammar_takes: dict[str, list[str]] = {}
    """Further spellings that a grammar allows, each of which the parser must take. The keys are
    `reasoning.open`, `text.open`, `wrapper.open`, `open`, `argument.open`, `true`, `false`, `null`.
    """

    def delimiters(self) -> list[str]:
        """Every spelling of every one."""
        found: list[Delimiter] = [self.next_message]
        spans = [self.reasoning, self.text]
        if calls := self.calls:
            found += [calls.open, calls.close, calls.separator, calls.quote]
            spans += [calls.wrapper, calls.argument]
        found += [side for span in spans if span for side in (span.open, span.close)]
        return [text for delimiter in found for text in spellings(delimiter) if text]


@cache
def known_families() -> dict[str, Family]:
    return {path.stem: _read(path) for path in sorted(_FOLDER.glob("*.json"))}


def named_family(choice: str) -> Family:
    """`choice` is `--reply-format`."""
    families = known_families() | {"none": Family()}
    if choice in families:
        return families[choice]
    if not Path(choice).is_file():
        raise StartupError(f"--reply-format must be a JSON file or one of: {', '.join(families)}.")
    return _read(Path(choice))


def _read(path: Path) -> Family:
    try:
        data = json.loads(read_text(path))
        return msgspec.convert({"response_template": data} if "fields" in data else data, Family)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a reply format: {error}") from None
