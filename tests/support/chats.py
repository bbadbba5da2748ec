"""The gateway's chat machinery over any tokenizer and template, with no server."""

import pytest

from gateway.chat.dialect import Dialect
from gateway.protocols import openai_chat
from harness.servers import MODEL
from schemas.openai import ChatRequest


def real_family(name, tokenizer=None):
    """A parameter whose tests all go to one worker, as its tokenizer takes ten seconds to load."""
    return pytest.param(
        name, marks=[pytest.mark.shared, pytest.mark.xdist_group(tokenizer or name)]
    )


GEMMA, TEKKEN = real_family("gemma4"), real_family("tekken")
FAMILIES = [
    "toy",
    "smollm2",
    real_family("qwen3"),
    real_family("qwen2.5", tokenizer="qwen3"),
    real_family("llama3"),
    GEMMA,
]


def locate(request, family):
    """The family's tokenizer, and its template if that is not the tokenizer's own."""
    if family in ("toy", "smollm2"):
        return request.getfixturevalue("toy_folder") if family == "toy" else MODEL, None
    folder = request.getfixturevalue("data") / "tokenizers"
    if family == "qwen2.5":
        return folder / "qwen3", (folder / "qwen3/qwen2.5-template.jinja").read_text()
    return folder / family, None


def chat_input(**body):
    """The neutral form of an OpenAI chat request."""
    return openai_chat.decode(ChatRequest.model_validate(body)).chat


def make_dialect(tokenizer, template=None, reply_format=None):
    return Dialect(tokenizer, {"default": template or tokenizer.chat_template}, reply_format)


def load_dialect(request, family):
    source, template = locate(request, family)
    return make_dialect(request.getfixturevalue("load")(source), template)
