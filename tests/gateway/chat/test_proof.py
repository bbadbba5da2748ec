"""The reply format that start-up picks, for templates that no family's data describes."""

import gc
import json
import weakref

import pytest

from detok import Tokenizer
from tests.support.chats import make_dialect
from tests.support.memory_gateway import MemoryGateway
from tests.support.replies import Replies, tool
from tests.support.stand_ins import family_source, stand_in_source
from tests.support.templates import TEMPLATES, load_template

MARKERS = dict.fromkeys(["<|turn|>", "<|done|>", "<|stop|>", "<|answer|>", "<|muse|>"], True)
HERMES_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
TOOLS = [{"type": "function", "function": {"name": "find"}}]
OWN_TEMPLATE = {
    "start_anchor": "<|turn|>assistant\n",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|stop|>"},
        "tool_calls": {"open": "@", "close": "@", "content": "json", "repeats": True},
        "content": {"close": "<|done|>"},
    },
}


def model(thought="", answer="", call=HERMES_CALL, response_template=None):
    """`thought` has %s for the reasoning, and `answer` comes before the text."""
    reasoning = thought.replace("%s", "{{ m.reasoning_content }}")
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        "{% if m.reasoning_content %}" + reasoning + "{% endif %}"
        "{% if m.role == 'assistant' and m.content %}" + answer + "{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}" + call + "{% endfor %}<|done|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    source = stand_in_source(MARKERS, template, eos_token="<|done|>")
    source.response_template = response_template
    return Tokenizer(source, speed_up=False)


def ask(tokenizer, reply, settings=None, **body):
    with MemoryGateway(tokenizer, **settings or {}) as gateway:
        gateway.engines[0].script = tokenizer.encode(reply + "<|done|>")
        body["messages"] = [{"role": "user", "content": "?"}]
        answer = gateway.http.post("/v1/chat/completions", json=body).json()
    return answer.get("error") or answer["choices"][0]["message"]


def test_unknown_delimiters_of_reasoning_are_learned_and_do_not_end_the_turn():
    tokenizer = model("<|muse|>%s<|stop|><|turn|>assistant", "<|answer|>")
    message = ask(tokenizer, "<|muse|>Hm.<|stop|><|turn|>assistant<|answer|>Six.")
    assert (message["reasoning"], message["content"]) == ("Hm.", "Six.")


def test_one_familys_calls_go_with_anothers_reasoning():
    tokenizer = model("[THINK]%s[/THINK]")
    message = ask(tokenizer, '[THINK]Hm.[/THINK]<tool_call>{"name": "find"}', tools=TOOLS)
    assert (message["reasoning"], message["tool_calls"][0]["function"]["name"]) == ("Hm.", "find")


def test_reasoning_that_cannot_be_told_from_the_answer_is_refused(caplog):
    tokenizer = model("%s")
    assert "--reply-format" in ask(tokenizer, "Hm.Six.")["message"]
    assert "--reply-format" in caplog.text
    assert ask(tokenizer, "Hm.Six.", {"reply_format": "none"})["content"] == "Hm.Six."


def test_calls_that_cannot_be_parsed_are_refused_unless_they_are_forced(caplog):
    tokenizer = model(call="<tool_call>{{ c.function.name }} ~ {{ c.function.arguments | tojson }}")
    assert "--reply-format" in ask(tokenizer, "", tools=TOOLS)["message"]
    assert "--reply-format" in caplog.text
    assert ask(tokenizer, "Six.")["content"] == "Six."
    forced = ask(
        tokenizer, '[{"name": "find", "arguments": {}}]', tools=TOOLS, tool_choice="required"
    )
    assert forced["tool_calls"][0]["function"] == {"name": "find", "arguments": "{}"}


@pytest.mark.parametrize("as_option", [False, True])
def test_a_response_template_is_honoured(tmp_path, as_option):
    path = tmp_path / "format.json"
    path.write_text(json.dumps(OWN_TEMPLATE))
    tokenizer = model(response_template=None if as_option else OWN_TEMPLATE)
    dialect = make_dialect(tokenizer, None, str(path) if as_option else None)
    read = Replies(dialect.reply_format, tokenizer).read
    text = '<|muse|>Hm ‹<|stop|>› so.<|stop|>A.@{"name": "find", "arguments": {"a": 1}}@B. @oops@'
    assert read(text) == ("Hm <|stop|> so.", "A.\nB. @oops@", [("find", {"a": 1})])
    special = '<|muse|>Hm<|answer|>.<|stop|>@{"name": "find", "arguments": {"a": "<|answer|>"}}@'
    assert read(special) == ("Hm.", "", [("find", {"a": "<|answer|>"})])
    assert read(text, stop=["so", "B"])[:2] == ("Hm <|stop|> so.", "A.\n")


def test_a_dialect_lets_go_of_its_tokenizer_with_no_collection():
    dialect = make_dialect(model(response_template=OWN_TEMPLATE))
    tokenizer = weakref.ref(dialect.tokenizer)
    gc.collect()
    del dialect
    assert tokenizer() is None


def test_our_parser_stands_in_for_a_response_template_that_says_the_same():
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True}
    own = OWN_TEMPLATE | {"fields": {"tool_calls": calls, "content": {}}}
    assert make_dialect(model(response_template=own)).format_name == "hermes"


FORMATS = {
    **dict.fromkeys(["hermes3", "qwq", "qwen3", "qwen2.5"], "hermes"),
    **dict.fromkeys(["qwen3.5", "nemotron-3"], "qwen3-coder"),
    **dict.fromkeys(["gemma4-newer", "gemma4-older"], "gemma4"),
    "deepseek-v4/v3.2": "deepseek-v3.2",
    "mistral": "mistral-args",
    "nemo": "mistral",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_real_template_proves_its_own_family(data, name):
    folder = name.partition("/")[0]
    expected = FORMATS.get(name) or FORMATS.get(folder, folder)
    assert make_dialect(*load_template(data, name)).format_name == expected


def test_a_response_template_has_exact_values_and_may_look_ahead():
    calls = {
        "open_pattern": r"@(?P<name>\w+):",
        "close_pattern": r";(?:!|(?=@))",
        "repeats": True,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"(?P<key>\w+)=(?P<value>[^ ]*)"},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer = model(
        response_template=OWN_TEMPLATE | {"fields": {"tool_calls": calls, "content": {}}}
    )
    find = tool("find", id="number", at={"$ref": "#/$defs/at"})
    find.parameters["$defs"] = {"at": {"type": "array"}}
    parts = Replies(make_dialect(tokenizer).reply_format, tokenizer).parts
    assert parts("@find:id=9007199254740993;@find:at=[1];!", chat={"tools": [find]}) == [
        ("call", "find", '{"id": 9007199254740993}'),
        ("call", "find", '{"at": [1]}'),
    ]


@pytest.mark.shared
@pytest.mark.parametrize("family", ["gpt-oss", "minimax-m3"])
def test_a_family_stands_in_for_its_own_response_template(data, family):
    folder = data / "families" / family
    source = family_source(folder, (folder / "chat_template.jinja").read_text())
    source.response_template = json.loads((folder / "trial-response-template.json").read_text())
    assert make_dialect(Tokenizer(source, speed_up=False)).format_name == family
