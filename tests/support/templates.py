"""Every chat template in the outside data, each with a stand-in for its tokenizer."""

import json
from functools import cache

import pytest

from tests.support.stand_ins import family_tokenizer, stand_in

_FAMILIES = {
    "deepseek-v3.1": [],
    "deepseek-v4": ["v3.2"],
    "deepseek-v4.1": [],
    "gemma4": [],
    "glm": ["glm-4.5", "glm-4.7"],
    "gpt-oss": [],
    "inkling": [],
    "kimi-k2": [],
    "kimi-k3": [],
    "lfm": [],
    "minimax-m2": [],
    "minimax-m3": [],
    "mistral": ["medium-3.5", "ministral-3"],
    "muse": ["spark"],
    "nemotron-3": ["nano"],
    "qwen3.5": ["qwen3-coder-next", "qwen3.5", "qwen3.6"],
}
_OTHERS = {
    "hermes3": ("templates/NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "qwen3"),
    "qwq": ("templates/Qwen-QwQ-32B", "qwen3"),
    "qwen3-coder": ("templates/Qwen3-Coder", "qwen3"),
    "gemma4-newer": ("templates/gemma4-31b-newer", "gemma4"),
    "gemma4-older": ("tokenizers/gemma4/chat_template", "gemma4"),
    "llama3": ("tokenizers/llama3/chat_template", "llama3"),
    "qwen3": ("tokenizers/qwen3/chat_template", "qwen3"),
    "qwen2.5": ("tokenizers/qwen3/qwen2.5-template", "qwen3"),
    "nemo": ("tokenizers/tekken/chat_template", "tekken"),
}
_NAMES = [*_FAMILIES, *(f"{f}/{n}" for f, names in _FAMILIES.items() for n in names), *_OTHERS]
TEMPLATES = [pytest.param(name, marks=pytest.mark.shared) for name in _NAMES]


def load_template(data, name):
    """The tokenizer and the template's source."""
    if name in _OTHERS:
        path, tokenizer = _OTHERS[name]
        return _stand_in_for(data / "tokenizers" / tokenizer), (data / f"{path}.jinja").read_text()
    family, _, file = name.partition("/")
    folder = data / "families" / family
    return family_tokenizer(folder), (folder / f"{file or 'chat_template'}.jinja").read_text()


@cache
def _stand_in_for(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    config = json.loads((folder / "tokenizer_config.json").read_text())
    named = {name: config.get(name) for name in ("bos_token", "eos_token")}
    return stand_in({token["content"]: token["special"] for token in added}, **named)
