import json
import re
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from transformers import AutoTokenizer

from detok import Tokenizer
from gateway.chat.events import MessageBuilder, PartDelta, PartEnd, PartStart
from gateway.chat.forced_calls import forced_call_grammar
from gateway.chat.messages import Reasoning, Text
from gateway.chat.rendering.base import Prompt
from gateway.chat.rendering.template import TemplateContext
from harness.tools import TOOLS
from tests.support.chats import chat_input, load_dialect, make_dialect

OSLO, ROME = {"city": "Oslo; 철", "days": 2}, {"city": "Rome"}
REQUEST = chat_input(messages=[{"role": "user", "content": "?"}], tools=TOOLS)
dialect_of = cache(make_dialect)


def as_json(arguments, key="arguments"):
    return json.dumps({"name": "find", key: arguments}, ensure_ascii=False)


def xml(arguments):
    tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=find>\n{tags}</function>\n</tool_call>"


REPLIES = {
    "hermes": f"<think>\nhm a<b\n</think>\n\nOk.\n<tool_call>\n{as_json(OSLO)}\n</tool_call>\n"
    f"<tool_call>{as_json(ROME)}</tool_call>",
    "qwen3-coder": f"<think>hm a<b</think>Ok.\n\n{xml(OSLO)}\n{xml(ROME)}",
    "llama3": f"Ok.<|python_tag|>{as_json(OSLO, 'parameters')}; {as_json(ROME, 'parameters')}",
    "mistral": f"Ok.[TOOL_CALLS][{as_json(OSLO)}, {as_json(ROME)}]",
    "mistral-args": f"[THINK]hm a<b[/THINK]Ok.[TOOL_CALLS]find[ARGS]{json.dumps(OSLO)}"
    f"[TOOL_CALLS]find[ARGS]{json.dumps(ROME)}",
    "gemma4": '<|channel>thought\nhm a<b\n<channel|>Ok.<|tool_call>call:find{city:<|"|>Oslo; 철<|"|>,'
    'days:2}<tool_call|><|tool_call>call:find{city:<|"|>Rome<|"|>}<tool_call|>',
}


def parse(dialect, pieces, is_whole=True):
    parser, builder = (
        dialect.plan_parsing(REQUEST, Prompt([], ""), True).make_parser(),
        MessageBuilder(),
    )
    for piece in pieces:
        builder.add(parser.feed([], piece))
    builder.add(parser.finish([], "", is_whole=is_whole))
    message = builder.message()
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    return message.reasoning, message.text, calls


def split(data, text):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=len(text))))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("name", REPLIES)
@given(data=st.data())
@settings(max_examples=30)
def test_a_reply_parses_alike_however_it_is_split(toy, name, data):
    text = REPLIES[name]
    expected = ("hm a<b" if "hm" in text else "", "Ok.", [("find", OSLO), ("find", ROME)])
    for pieces in ([text], list(text), split(data, text)):
        assert parse(dialect_of(toy, None, name), pieces) == expected


@pytest.mark.parametrize(
    ("name", "text", "is_whole"),
    [
        ("hermes", "Open a thought with `<think>` and go on.", True),
        ("hermes", "  plain <tool text \n", True),
        ("hermes", 'a <tool_call>{"name": find}</tool_call> b', True),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>', True),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>', True),
        ("hermes", f"<tool_call>{as_json(ROME)}", False),
        ("qwen3-coder", xml(OSLO)[:60], False),
        ("llama3", '{"name": "Bob", "age": 3}', True),
        ("llama3", f"It takes {as_json(ROME, 'parameters')}", True),
        ("gemma4", "<|tool_call>call:find{city:", True),
    ],
)
def test_what_is_not_a_whole_call_is_content(toy, name, text, is_whole):
    for pieces in ([text], list(text)):
        assert parse(dialect_of(toy, None, name), pieces, is_whole) == ("", text, [])


def test_a_models_own_response_template_comes_first(toy_folder):
    source = AutoTokenizer.from_pretrained(toy_folder)
    source.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "thinking": {"open": "((", "close": "))"},
            "tool_calls": {"open": "@", "close": "@", "content": "json", "repeats": True},
            "content": {"close": "<|im_end|>"},
        },
    }
    text = f"((hm))Ok.@{as_json(ROME)}@"
    assert parse(make_dialect(Tokenizer(source)), list(text)) == ("hm", "Ok.", [("find", ROME)])


@pytest.mark.shared
@pytest.mark.parametrize("family", ["qwen3", "qwen2.5", "llama3", "tekken", "gemma4"])
def test_a_call_as_the_real_template_writes_it(request, family):
    dialect = load_dialect(request, family)
    call = {"id": "abcdefghi", "function": {"name": "find", "arguments": OSLO}}
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    rendered = dialect.renderer.template.render(messages, TemplateContext(TOOLS, {}, False))
    ids = dialect.tokenizer.encode(
        dialect.reply_format.template.truncate_past_last_anchor(rendered), add_special_tokens=False
    )
    end = next(
        position for position, token_id in enumerate(ids) if token_id in dialect.renderer.eos_ids
    )
    pieces = map(dialect.tokenizer.stream(keep=dialect.reply_format.special_ids).push, ids[:end])
    assert parse(dialect, pieces) == ("", "", [("find", OSLO)])


def test_the_schema_of_required_calls_keeps_each_tools_references():
    def tool(name, kind):
        parameters = {"properties": {"x": {"$ref": "#/$defs/X"}}, "$defs": {"X": {"type": kind}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    tools = [tool("a", "integer"), tool("b", "string")]
    grammar = forced_call_grammar(
        chat_input(messages=[{"role": "user"}], tools=tools, tool_choice="required")
    )
    is_valid = jsonschema.Draft202012Validator(json.loads(grammar["json"])).is_valid
    assert is_valid([{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": {"x": "1"}}])
    assert not is_valid([{"name": "b", "arguments": {"x": 1}}])
    assert not is_valid([])


def test_gemmas_own_spellings(toy):
    text = '<|tool_call>call:find{a-b:None,$ref:[None,<|"|>x,y:None<|"|>]}<tool_call|>'
    assert parse(dialect_of(toy, None, "gemma4"), [text])[2] == [
        ("find", {"a-b": None, "$ref": [None, "x,y:None"]})
    ]


def parts_in(events):
    """Each part's kind, name and text. Fails unless each starts, grows and ends before the next."""
    parts, is_open = [], False
    for event in events:
        assert is_open != isinstance(event, PartStart)
        if isinstance(event, PartStart):
            assert bool(event.call_id) == bool(event.name) == (event.kind == "call")
            parts.append([event.kind, event.name, ""])
        assert event.kind == parts[-1][0]
        if isinstance(event, PartDelta):
            parts[-1][2] += event.text
        is_open = not isinstance(event, PartEnd)
    assert not is_open
    return parts


def parts_of(message):
    kinds = {Text: "text", Reasoning: "reasoning"}
    return [
        [kinds[type(p)], "", p.text] if type(p) in kinds else ["call", p.name, p.arguments]
        for p in message.parts
    ]


@pytest.mark.parametrize("name", [*REPLIES, "think", "none", "forced"])
@given(data=st.data(), is_whole=st.booleans())
@settings(max_examples=60)
def test_events_are_well_formed_and_fold_to_the_collected_message(toy, name, data, is_whole):
    """For replies that are whole, cut, or put together from stretches of a whole one."""
    dialect, chat = dialect_of(toy, None, name if name != "forced" else None), REQUEST
    whole = REPLIES.get(name, REPLIES["hermes"])
    if name == "forced":
        chat, whole = replace(chat, tool_choice="required"), f"[{as_json(OSLO)}, {as_json(ROME)}]"
    words = re.findall(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", whole, re.DOTALL)
    places = st.integers(0, len(words))
    stretches = st.just(whole) | st.builds(lambda a, b: "".join(words[a:b]), places, places)
    text = "".join(data.draw(st.lists(stretches, max_size=3)))
    reading = dialect.plan_parsing(chat, Prompt([], ""), True)

    parser, (*pieces, last) = reading.make_parser(), split(data, text)
    events = [event for piece in pieces for event in parser.feed([], piece)]
    streamed = parts_in(events + parser.finish([], last, is_whole=is_whole))
    collected = MessageBuilder()
    collected.add(reading.make_parser().finish([], text, is_whole=is_whole))
    assert streamed == parts_of(collected.message())
    assert parser.has_called == any(kind == "call" for kind, _, _ in streamed)
