"""Chats on a tokenizer that puts a space before each text that it encodes."""

import pytest

from tests.support.chats import make_dialect

PLAIN = (
    "{% for m in messages %}{{ '### ' + m.role + '\\n' + m.content + eos_token }}{% endfor %}"
    "{{ '### assistant\\n' if add_generation_prompt }}"
)

pytestmark = pytest.mark.shared


@pytest.mark.parametrize(("name", "family"), [("llama2", "hermes"), ("mistral-v3", "mistral")])
def test_described_tools_can_be_called(data, load, name, family):
    assert make_dialect(load(data / "tokenizers" / name), PLAIN).format_name == family


def test_the_templates_own_calls_are_proved(data, load):
    template = (data / "tokenizers/tekken/chat_template.jinja").read_text()
    assert make_dialect(load(data / "tokenizers/mistral-v3"), template).format_name == "mistral"
