"""Templates that write no calls, whose models have a markup for them all the same."""

import json

import pytest

from gateway.errors import BadRequestError
from harness.tools import TOOLS
from tests.gateway.chat.test_histories import Model, said, tool_round
from tests.support.chats import chat_input, make_dialect
from tests.support.stand_ins import stand_in

PLAIN = "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}<end>{% endfor %}<turn>assistant "
LISTING = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}" + PLAIN
LFM = ("<|tool_call_start|>", "<|tool_call_end|>")


def dialect_with(template, tokens, reply_format=None):
    tokenizer = stand_in(dict.fromkeys(("<turn>", "<end>", *tokens), True), eos_token="<end>")
    opened = template.replace(
        "<turn>assistant ", "{{ '<turn>assistant ' * add_generation_prompt }}"
    )
    return make_dialect(tokenizer, opened, reply_format)


@pytest.mark.parametrize("template", [LISTING, PLAIN])
def test_the_vocabulary_shows_the_markup(template):
    dialect = dialect_with(template, LFM)
    assert dialect.format_name == "lfm"
    model = Model(dialect)
    prompt = model.text(tool_round({"city": "Cork", "days": 2}), tools=TOOLS)
    assert '<|tool_call_start|>[find(city="Cork", days=2)]<|tool_call_end|><end>' in prompt
    assert "<tool_call>" not in prompt
    assert ("<turn>tool Sunny." in prompt) == (template is LISTING)

    start = dialect.tokenizer.added_tokens[LFM[0]]
    assert model.ids(tool_round({LFM[0]: LFM[0]}, result=LFM[0])).count(start) == 1


def test_the_listing_shows_the_markup():
    assert dialect_with("Call them in <tool_call>. " + LISTING, ()).format_name == "hermes"


@pytest.mark.parametrize(("template", "tokens"), [(LISTING, ()), (PLAIN, ("<|tool_call|>",))])
def test_an_unknown_markup_is_refused_with_the_option_that_helps(template, tokens):
    dialect = dialect_with(template, tokens)
    chat = {"messages": [said("user", "?")], "tools": TOOLS}
    dialect.check(chat_input(**chat, tool_choice="required"))
    with pytest.raises(BadRequestError, match="--reply-format"):
        dialect.check(chat_input(**chat))


def test_a_chosen_format_also_writes_the_history(tmp_path):
    wrapper = {"open": "<|tool_call|>[", "close": "]"}
    calls = {"syntax": "object", "wrapper": wrapper, "separator": ", "}
    (path := tmp_path / "format.json").write_text(json.dumps({"calls": calls}))
    prompt = Model(dialect_with(LISTING, ["<|tool_call|>"], str(path))).text(tool_round({"a": 1}))
    assert '<|tool_call|>[{"name": "find", "arguments": {"a": 1}}]<end>' in prompt


def test_a_chosen_format_is_the_one_that_is_described():
    prompt = Model(dialect_with(PLAIN, (), "qwen3-coder")).text([said("user", "?")], tools=TOOLS)
    assert "<function=find>\n<parameter=city>\n...\n</parameter>\n</function>" in prompt
