"""Finds a model's chat templates, or makes one with the Python package of the model's makers.

A package only turns messages into text, as Jinja does. So escaping, adapting and extending a
history exist once.
"""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path

from detok import Tokenizer
from detok.files import ModelFiles
from gateway.chat.templates import deepseek
from gateway.files import read_text

log = logging.getLogger(__name__)

ENCODERS = {
    source: partial(deepseek.render, model_type) for model_type, source in deepseek.SOURCES.items()
}
"""The functions that run in place of Jinja, by the source that stands for each."""


def choose_templates(tokenizer: Tokenizer, file: Path | None) -> dict[str, str]:
    """By transformers' names: `default`, and perhaps `tool_use`. Empty if there is none."""
    source = read_text(file) if file else tokenizer.chat_template
    if source is None and tokenizer.files:
        source = _makers_template(tokenizer.files)
    named = source if isinstance(source, dict) else {"default": source or ""}
    usable = {name: named[name] for name in ("default", "tool_use") if named.get(name)}
    return usable and {"default": usable.get("tool_use", "")} | usable


def _makers_template(files: ModelFiles) -> str | None:
    """None if no installed package knows the model."""
    try:
        if (model_type := files.read_json("config.json").get("model_type")) in deepseek.ENCODINGS:
            return deepseek.template(model_type)
        if vocabulary := files.find("tekken.json"):
            return _mistral_template(vocabulary)
    except ModuleNotFoundError as error:
        log.warning(
            "This model's chats are encoded by %s: install tokenwire with the `encoders` extra.",
            error.name,
        )
    return None


def _mistral_template(vocabulary: Path) -> str:
    """mistral-common writes the template that matches its own encoder for this vocabulary."""
    from mistral_common.integrations.chat_templates import chat_templates

    return chat_templates.convert_tokenizer_to_chat_template(
        vocabulary, use_special_token_variables=False
    )
