"""What is known of each model family, as data: one JSON file each, with the keys of `Family`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from gateway.errors import StartupError
from gateway.files import read_text

_FOLDER = Path(__file__).parent


class Family(msgspec.Struct, forbid_unknown_fields=True):
    """How one family's prompts are rendered and its replies are parsed."""

    renderer: str = "jinja"
    """A name in `gateway.chat.dialect.RENDERERS`."""
    parser: str = "response-template"
    """A name in `gateway.chat.dialect.REPLY_FORMATS`."""
    response_template: dict[str, Any] = {}
    """What the `response-template` parser follows, in transformers' notation."""
    signs: list[str] = []
    """A chat template that has all of these is of this family. The family with the most wins."""
    ends_turn: list[str] = []
    """Tokens with which the model may end a turn, in place of the one that the template writes."""
    hands_over: list[str] = []
    """Tokens with which the model stops for a tool's result, and leaves its turn open."""
    rewrites: list[tuple[str, str]] = []
    """Patterns and replacements that turn a call into something that the template can parse."""


def choose_family(
    choice: str | None, chat_template: str, own_response_template: dict[str, Any] | None
) -> Family:
    """`choice` is `--reply-format`. Without it, the model's own template comes before ours."""
    families = {path.stem: _read(path) for path in sorted(_FOLDER.glob("*.json"))}
    if choice == "none":
        return Family(parser="plain")
    if choice in families:
        return families[choice]
    if choice is not None:
        if not Path(choice).is_file():
            names = ", ".join([*families, "none"])
            raise StartupError(f"--reply-format must be a JSON file or one of: {names}.")
        return _read(Path(choice))
    fitting = [f for f in families.values() if all(sign in chat_template for sign in f.signs)]
    family = max(fitting, key=lambda family: len(family.signs), default=Family(parser="plain"))
    if own_response_template:
        family.parser, family.response_template = "response-template", own_response_template
    return family


def _read(path: Path) -> Family:
    try:
        data = json.loads(read_text(path))
        return msgspec.convert({"response_template": data} if "fields" in data else data, Family)
    except (ValueError, TypeError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not a reply format: {error}") from None
