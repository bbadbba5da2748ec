"""Every chat template in the outside data, each with a stand-in for its tokenizer."""

from functools import cache

import pytest

from tests.support.chats import make_dialect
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
    "hermes3": ("templates/NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "qwen3.5"),
    "qwq": ("templates/Qwen-QwQ-32B", "qwen3.5"),
    "qwen3-coder": ("templates/Qwen3-Coder", "qwen3.5"),
    "gemma4-newer": ("templates/gemma4-31b-newer", "gemma4"),
    "gemma4-older": ("tokenizers/gemma4/chat_template", "gemma4"),
    "llama3": ("tokenizers/llama3/chat_template", "llama3"),
    "qwen3": ("tokenizers/qwen3/chat_template", "qwen3.5"),
    "qwen2.5": ("tokenizers/qwen3/qwen2.5-template", "qwen3.5"),
    "nemo": ("tokenizers/tekken/chat_template", "mistral"),
}
_NAMES = [*_FAMILIES, *(f"{f}/{n}" for f, names in _FAMILIES.items() for n in names), *_OTHERS]
TEMPLATES = [pytest.param(name, marks=pytest.mark.shared) for name in _NAMES]


@cache
def dialect_of(data, name):
    return make_dialect(*load_template(data, name))


def load_template(data, name):
    """The tokenizer and the template's source."""
    if name in _OTHERS:
        path, family = _OTHERS[name]
        tokenizer = (
            _llama3() if family == "llama3" else family_tokenizer(data / "families" / family)
        )
        return tokenizer, (data / f"{path}.jinja").read_text()
    family, _, file = name.partition("/")
    folder = data / "families" / family
    return family_tokenizer(folder), (folder / f"{file or 'chat_template'}.jinja").read_text()


@cache
def _llama3():
    names = ("begin_of_text", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag")
    tokens = {f"<|{name}|>": True for name in names}
    return stand_in(tokens, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")
