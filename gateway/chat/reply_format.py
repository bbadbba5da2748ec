"""How a model family writes reasoning and tool calls. Each family is a JSON file in `formats/`."""

from __future__ import annotations

import json
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import regex
from transformers.utils.chat_parsing.response_templates import load_response_template

from detok import Tokenizer
from gateway.errors import StartupError
from gateway.settings import read_text

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_FOLDER = Path(__file__).with_name("formats")


class Family(msgspec.Struct, forbid_unknown_fields=True):
    response_template: dict[str, Any]
    """In transformers' format."""
    signs: list[str] = []
    """A chat template that has all of these is of this family. The family with the most wins."""
    ends_turn: list[str] = []
    """Tokens with which the model may end a turn, in place of the one that the template writes."""
    hands_over: list[str] = []
    """Tokens with which the model stops for a tool's result, and leaves its turn open."""
    rewrites: list[tuple[str, str]] = []
    """Patterns and replacements that turn a call into something that the template can parse."""


class Delimiters:
    """A response template, recast so that parsing can never raise.

    Each tool call closes as its raw text, delimiters included. It is parsed apart, so that a
    malformed one can still be given as content.
    """

    def __init__(self, template: dict[str, Any], *, with_calls: bool) -> None:
        compiled = load_response_template(template).fields
        fields: dict[str, Any] = {}
        for name, field in template["fields"].items():
            if name != "tool_calls":
                kept = ("open", "open_pattern", "close", "close_pattern")
                fields[name] = {key: field[key] for key in kept if key in field}
            elif with_calls:
                opens, closes = compiled[name].open_re, compiled[name].close_re
                fields[name] = {
                    "open_pattern": f"(?P<_open>{opens.pattern})(?P<_close>)",
                    **({"close_pattern": f"(?P<_close>{closes.pattern})"} if closes else {}),
                    "content_args": {"strip": False},
                    "transform": ["{_open}", "{content}", "{_close}"],
                }
        self.template = load_response_template(template | {"fields": fields})
        self.has_calls = "tool_calls" in fields
        self._patterns = [
            pattern
            for field in self.template.fields.values()
            for pattern in (field.open_re, field.close_re)
            if pattern is not None
        ]
        self.is_inert = lru_cache(1 << 16)(self._is_inert)

    def _is_inert(self, text: str) -> bool:
        """Whether no delimiter can start in `text`."""
        matches = (pattern.search(text, partial=True) for pattern in self._patterns)
        return all(match is None or match.start() == len(text) for match in matches)


class ReplyFormat:
    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        template = family.response_template
        fields = template["fields"]
        self.template = load_response_template(template)
        self._rewrites = [(regex.compile(old, regex.DOTALL), new) for old, new in family.rewrites]
        self.parses_calls = "tool_calls" in fields
        self._reasoning = next(
            (self.template.fields[n] for n in REASONING_FIELDS if n in fields), None
        )
        self._with_calls = Delimiters(template, with_calls=True)
        self._without_calls = Delimiters(template, with_calls=False)

        added = tokenizer.added_tokens
        self.ends_turn = frozenset(added[token] for token in family.ends_turn if token in added)
        self.hands_over = frozenset(added[token] for token in family.hands_over if token in added)
        delimiting = _tokens_in(fields, tokenizer)
        self.keep = frozenset(added[token] for token in delimiting) & tokenizer.special_ids
        of_turns = [fields.get("content"), self.template.start_anchor_re.pattern]
        self.markers = delimiting - _tokens_in([*of_turns, tokenizer.named_tokens], tokenizer)
        """The tokens that mark reasoning and calls, and have no part in marking turns."""

    def delimiters(self, *, with_calls: bool) -> Delimiters | None:
        """None if all that the model writes would be content."""
        if with_calls:
            return self._with_calls
        fields = self._without_calls.template.fields.values()
        return self._without_calls if any(field.open_re for field in fields) else None

    def opened_by(self, prompt: str) -> str:
        """The delimiter with which `prompt` leaves the reply inside a region, or ""."""
        anchors = list(self.template.start_anchor_re.finditer(prompt, max(0, len(prompt) - 65536)))
        # With no anchor to say where the reply starts, it may be anywhere near the end.
        replies = [prompt[anchors[-1].end() :]] if anchors else [prompt[-n:] for n in range(1, 32)]
        for reply, field in product(replies, self._without_calls.template.fields.values()):
            opens = list(field.open_re.finditer(reply)) if field.open_re else []
            if opens and not (field.close_re and field.close_re.search(reply, opens[-1].end())):
                return str(opens[-1][0])
        return ""

    def rewrite_call(self, text: str) -> str:
        for pattern, replacement in self._rewrites:
            text = pattern.sub(replacement, text)
        return text

    def opens_reasoning(self, delimiter: str) -> bool:
        return bool(delimiter and self._reasoning and self._reasoning.open_re.fullmatch(delimiter))


def _tokens_in(value: Any, tokenizer: Tokenizer) -> set[str]:
    text = json.dumps(value, ensure_ascii=False).replace("\\", "")
    return {token for token in tokenizer.added_tokens if token in text and not token.isspace()}


def choose_format(
    choice: str | None, chat_template: str, tokenizer: Tokenizer
) -> ReplyFormat | None:
    """`choice` is `--reply-format`. Without it, the model's own template comes before ours."""
    families = {path.stem: _read_family(path) for path in sorted(_FOLDER.glob("*.json"))}
    if choice == "none":
        return None
    if choice in families:
        family = families[choice]
    elif choice is not None:
        if not Path(choice).is_file():
            names = ", ".join([*families, "none"])
            raise StartupError(f"--reply-format must be a JSON file or one of: {names}.")
        family = _read_family(Path(choice))
    else:
        fitting = [f for f in families.values() if all(sign in chat_template for sign in f.signs)]
        if not (fitting or tokenizer.response_template):
            return None
        family = max(fitting, key=lambda family: len(family.signs), default=Family({}))
        family.response_template = tokenizer.response_template or family.response_template
    try:
        return ReplyFormat(family, tokenizer)
    except (ValueError, KeyError, AttributeError) as error:
        raise StartupError(
            f"The response template is not usable; see --reply-format. {error}"
        ) from None


def _read_family(path: Path) -> Family:
    try:
        data = json.loads(read_text(path))
        return msgspec.convert({"response_template": data} if "fields" in data else data, Family)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a reply format: {error}") from None
