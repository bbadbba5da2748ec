"""The rules of a reply, each on the syntaxes that it bears on."""

import json

import pytest

from gateway.chat.events import PartDelta
from gateway.chat.messages import Message, Reasoning, Text
from gateway.chat.parsing.base import TextOptions
from gateway.generation.options import ANY_JSON_OBJECT
from tests.support.replies import ASKED, replies_of, tool

ROME = ("find", {"city": "Rome"})
PING = ("ping", {})
OBJECT = '{"name": "find", "arguments": {"city": "Rome"}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
FUNCTION = "<function=find>\n<parameter=city>\nRome\n</parameter>\n</function>"
CODER = f"<tool_call>\n{FUNCTION}\n</tool_call>"
NS = "]<]minimax[>["


def hermes(arguments):
    return f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call>'


def coder(key, value):
    return CODER.replace("city", key).replace("Rome", value)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "Open a thought with `<think>` and end it with `</think>`."),
        ("hermes", "  plain <tool text \n"),
        ("hermes", 'a <tool_call>{"name": find}</tool_call> b'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "city": "Rome"}</tool_call>'),
        ("hermes", hermes('{"city": "Rome"}, "days": 2')),
        ("hermes", hermes('{"city": "say "hi" now"}')),
        ("hermes", hermes('{"days": NaN}')),
        ("hermes", hermes("[1]")),
        ("hermes", hermes('{"tags": ' + "[" * 200 + "]" * 200 + "}")),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"city": "Rome"</tool_call>'),
        ("hermes", OBJECT),
        ("hermes", f"```json\n{OBJECT}\n```"),
        ("hermes", "Use <tool_call> tags."),
        ("glm", "Use `<tool_call>` tags."),
        ("qwen3-coder", f"It reads {FUNCTION} there."),
        ("qwen3-coder", FUNCTION.replace("find", "unknown")),
        ("llama3", '{"name": "Bob", "age": 3}'),
        ("llama3", '{"name": "find", "age": 3}'),
        ("llama3", '{"name": "settings", "parameters": {}}'),
        ("llama3", f"It takes {OBJECT}"),
        ("lfm", "ping() checks the line."),
        ("gemma4", "<|tool_call>call:find{city:"),
        ("gemma4", "call:ping{} would do."),
        ("functionary", "<function=find> starts a call."),
        ("gpt-oss", "to be, with no header at all"),
    ],
)
def test_what_is_not_a_whole_call_is_content(family, text):
    assert replies_of(family).read(text) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", f"‹<think>›a‹</think>›‹<tool_call>›\n{OBJECT}\n‹</tool_call>›"),
        ("qwen3-coder", f"‹<tool_call>›\n{FUNCTION}\n‹</tool_call>›"),
        ("glm", "‹<tool_call>›ping‹</tool_call>›"),
        ("mistral-args", "‹[TOOL_CALLS]ping[ARGS]{}›"),
        ("gemma4", "‹<|tool_call>call:ping{}<tool_call|>›"),
        ("kimi-k3", '‹<|open|>tools<|sep|><|open|>call tool="ping"<|sep|><|close|>call<|sep|>›'),
        ("deepseek-v4", '‹<｜DSML｜tool_calls><｜DSML｜invoke name="ping"></｜DSML｜invoke>›'),
    ],
)
def test_a_marker_in_ordinary_tokens_is_text(family, text):
    spelled = text.replace("‹", "").replace("›", "")
    assert replies_of(family, special=True).read(text) == ("", spelled, [])
    assert replies_of(family).read(spelled)[2]


@pytest.mark.parametrize(
    ("family", "text", "calls"),
    [
        ("hermes", f"<tool_call>{OBJECT}", [ROME]),
        ("hermes", f"{OBJECT}\n</tool_call>", [ROME]),
        ("hermes", f"<tool_call>{OBJECT[:-1]}</tool_call>", [ROME]),
        ("hermes", f"<tool_call>{OBJECT}}}</tool_call></tool_call>", [ROME]),
        ("hermes", f"<tool_call>{OBJECT}\n{OBJECT}</tool_call>", [ROME, ROME]),
        ("hermes", f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", [ROME, ROME]),
        ("hermes", f"<tool_call>{OBJECT}\n{HERMES}", [ROME, ROME]),
        ("hermes", '<tool_call>{"arguments": {"city": "Rome"}, "name": "find"}', [ROME]),
        ("hermes", f'<tool_call>{{"type": "function", "function": {OBJECT}}}', [ROME]),
        ("hermes", hermes("{'city': 'Rome',}"), [ROME]),
        ("hermes", hermes('{city: "Rome"}'), [ROME]),
        ("hermes", hermes("null"), [("find", {})]),
        ("hermes", hermes('{"a": "\\d\t", "b": None}'), [("find", {"a": "\\d\t", "b": None})]),
        ("mistral", f"[TOOL_CALLS] [ {OBJECT} , {OBJECT} ,]", [ROME, ROME]),
        ("mistral-args", "[TOOL_CALLS]ping[ARGS][TOOL_CALLS]ping[CALL_ID]a1[ARGS]", [PING, PING]),
        ("llama3", f"{OBJECT};", [ROME]),
        ("qwen3-coder", FUNCTION, [ROME]),
        ("qwen3-coder", CODER.replace("</function>", ""), [ROME]),
        ("qwen3-coder", CODER.replace("</parameter>\n", "") * 2, [ROME, ROME]),
        ("qwen3-coder", CODER.replace("\n</function>\n</tool_call>", "") * 2, [ROME, ROME]),
        ("qwen3-coder", CODER.replace("=find", '="find"').replace("\n", ""), [ROME]),
        ("glm", "<tool_call>find<arg_key>city</arg_key><arg_value>Rome</tool_call>", [ROME]),
        ("kimi-k2", "<|tool_call_begin|>functions.ping:0<|tool_call_argument_begin|>{}", [PING]),
        ("gemma4", "call:find{city:Rome}<tool_call|>", [ROME]),
        ("lfm", '<|tool_call_start|>[find(city = "\\x52ome", ),]<|tool_call_end|>', [ROME]),
        ("gpt-oss", "<|channel|>analysis to=functions.ping code<|message|>{}", [PING]),
        ("gpt-oss", "<|channel|>commentary to=functions.ping<|message|>{}", [PING]),
    ],
)
def test_a_slip_with_one_meaning_is_read_as_meant(family, text, calls):
    assert replies_of(family).read(text) == ("", "", calls)


@pytest.mark.parametrize(
    "value",
    [
        "a</parameter>b",
        "a\n</parameter>\n</function>\nb",
        f"Like this:\n{CODER}\nand so on.",
        "<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>",
        "a\n<parameter=undeclared>\nb",
        "<think>a</think><|other|>",
        "\n",
    ],
)
def test_a_value_may_hold_any_markup(value):
    replies = replies_of("qwen3-coder", special=True)
    found = replies.read(f"{coder('text', value)}\n{CODER}\nDone.")
    assert found == ("", "Done.", [("find", {"text": value}), ROME])


DEFINITIONS = {"$defs": {"n": {"enum": [1, 2]}, "loop": {"anyOf": [{"$ref": "#/$defs/loop"}]}}}


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ("number", "0.10000000000000000001", "0.10000000000000000001"),
        ("integer", "9007199254740993", "9007199254740993"),
        ("integer", " 7 ", "7"),
        ("integer", "soon", '"soon"'),
        ("boolean", "FALSE", "false"),
        ("string", "1", '"1"'),
        ("array", "['a', None]", '["a", null]'),
        ("array", "[1, ", '"[1, "'),
        ("array", "", "[]"),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "true", '"true"'),
        ({"type": "string", "nullable": True}, "null", "null"),
        ({"allOf": [{"type": ["string", "integer"]}, {"type": "string"}]}, "1", '"1"'),
        ({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]}, "2", "2"),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"const": "true"}, "true", '"true"'),
        ({"$ref": "#/$defs/loop"}, "1", "1"),
        ({"$ref": "#/nowhere/0"}, "a", '"a"'),
        ({}, '{"a": 1}', '{"a": 1}'),
        ({}, "{a: 1}", '"{a: 1}"'),
        ({}, "007", '"007"'),
    ],
)
def test_a_value_between_tags_takes_its_type_from_the_whole_schema(schema, written, expected):
    find = tool("find", x=schema)
    find.parameters.update(DEFINITIONS)
    parts = replies_of("qwen3-coder").parts(coder("x", written), chat={"tools": [find]})
    assert parts == [("call", "find", f'{{"x": {expected}}}')]


def test_a_type_in_the_markup_comes_before_the_schema():
    parameter = '<｜DSML｜parameter name="{}" string="{}">3</｜DSML｜parameter>'
    inside = parameter.format("days", "true") + parameter.format("city", "false")
    text = f'<｜DSML｜tool_calls><｜DSML｜invoke name="find">{inside}</｜DSML｜invoke>'
    assert replies_of("deepseek-v4").read(text)[2] == [("find", {"days": "3", "city": 3})]


def test_elements_follow_the_schema_at_every_depth():
    inner = {"type": "object", "properties": {"item": {"type": "string"}, "all": {"type": "array"}}}
    tags = "<x>", "<item>1", "</item>", "<all>", "</all>", "</x>", "</invoke>"
    text = NS + NS.join(["<tool_call>", '<invoke name="find">', *tags])
    found = replies_of("minimax-m3").read(text, chat={"tools": [tool("find", x=inner)]})
    assert found[2] == [("find", {"x": {"item": "1", "all": []}})]


def test_json_passes_letter_for_letter():
    arguments = '{"a":1.10,\n "b" : [1e400, -0], "c": "\\u00e9\\/"}'
    assert replies_of("hermes").parts(hermes(arguments)) == [("call", "find", arguments)]


@pytest.mark.parametrize(
    ("family", "text", "so_far"),
    [
        ("hermes", HERMES[:-16], '{"city": "Rome'),
        ("qwen3-coder", CODER[:-38], '{"city": "Rome'),
        ("qwen3-coder", CODER[:-25], '{"city": "Rome"'),
        ("gemma4", '<|tool_call>call:find{city:<|"|>Ro', '{"city": "Ro'),
    ],
)
def test_a_cut_call_stays_a_call_only_in_a_stream(family, text, so_far):
    parts = replies_of(family).parts
    assert parts(f"So.\n{text}", is_whole=False) == [("text", "", f"So.\n{text}")]
    streamed = parts(f"So.\n{text}", is_whole=False, is_streamed=True)
    assert streamed == [("text", "", "So."), ("call", "find", so_far)]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", hermes('{"days": 1 2}')),
        ("hermes", hermes('{"days": 1}, "city": "Rome"')),
        ("hermes", '<tool_call>{"name": "find", "city": "Rome"}</tool_call>'),
        ("gemma4", "<|tool_call>call:find{days:1 2}<tool_call|>"),
        ("qwen3-coder", coder("tags", "[" + "1, " * 500)),
    ],
)
def test_a_malformed_call_in_a_stream_never_has_valid_arguments(family, text):
    ((_, name, arguments),) = replies_of(family).parts(text, is_streamed=True)
    assert name == "find" and arguments
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


@pytest.mark.parametrize("schema", ["string", {"type": ["string", "null"]}, {}, "array"])
def test_a_long_value_between_tags_streams(schema):
    replies, value = replies_of("qwen3-coder"), "[" * (schema == "array") + '"line",\n' * 200
    parser = replies.parser("", TextOptions(is_streamed=True), tools=[tool("find", x=schema)])
    events = parser.feed(replies.ids(f"<tool_call><function=find><parameter=x>\n{value}"), "")
    assert "".join(e.text for e in events if isinstance(e, PartDelta)).count("line") == 200


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>So.\n{HERMES}\n{HERMES}\n", ("So.", "", [ROME, ROME])),
        (f"<think>{HERMES} or\n{HERMES}", (f"{HERMES} or", "", [ROME])),
        (f"<think>{HERMES} or not", (f"{HERMES} or not", "", [])),
        (f"<think>{HERMES}</think>", (HERMES, "", [])),
        (f"<think>{HERMES[:-18]}</think>No.", (HERMES[:-18], "No.", [])),
        (f"<think>So.\n{HERMES[:-18]}", (f"So.\n{HERMES[:-18]}", "", [])),
    ],
)
def test_only_a_call_that_ends_an_unclosed_thought_is_a_call(text, expected):
    assert replies_of("hermes").read(text) == expected


@pytest.mark.parametrize(
    ("text", "content"),
    [(f"A.\n\n{HERMES}\nB.", "A.\n\nB."), (f"A.{HERMES} B.", "A. B."), (f"A.{HERMES}B.", "A.\nB.")],
)
def test_the_text_on_both_sides_of_a_call_stays_apart(text, content):
    assert replies_of("hermes").read(text) == ("", content, [ROME])


def test_each_channel_goes_to_its_part():
    messages = "analysis<|message|>a", "commentary<|message|>b", "analysis<|message|>c"
    last = "final <|constrain|>json<|message|>d"
    text = "<|end|><|start|>assistant".join(f"<|channel|>{m}" for m in (*messages, last))
    assert replies_of("gpt-oss", special=True).read(text) == ("a\nc", "b\nd", [])


@pytest.mark.parametrize(
    ("ending", "last", "expected"),
    [
        ("<think>\n", None, ("a", "b")),
        ("<think>\n\n</think>\n\n", None, ("", "a</think>b")),
        ("<think>So", (Reasoning("So"),), (" a", "b")),
        ("<think>So</think>It", (Reasoning("So"), Text("It")), ("", " a</think>b")),
    ],
)
def test_the_reply_starts_where_the_prompt_leaves_it(ending, last, expected):
    messages = [*ASKED, Message("assistant", last)] if last else ASKED
    chat = {"messages": messages, "continues_last_message": bool(last)}
    text = " a</think>b" if last else "a</think>b"
    assert replies_of("hermes").read(text, prompt=ending, chat=chat)[:2] == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": ["Rome"]}, ("Rome", "Go to ", [ROME])),
        ({"stop": ["Rome"], "include_stop": True}, ("Rome", "Go to Rome", [ROME])),
        ({"stop": ["Rome"], "min_tokens": 999}, ("Rome", "Go to Rome now.", [ROME, ROME])),
        ({"stop": ["</think>"]}, ("Rome", "", [])),
        ({"stop": ["\n</tool_call>"]}, ("Rome", "", [ROME])),
    ],
)
def test_a_stop_matches_content_unless_it_spells_a_delimiter(options, expected):
    text = f"<think>Rome</think>{HERMES}Go to Rome now.{HERMES}"
    assert replies_of("hermes").read(text, **options) == expected


def test_a_grammar_leaves_no_way_around_it():
    answer = f'{{"a": "{CODER}"}}'
    read = replies_of("qwen3-coder").read
    assert read(answer, chat={"answer_grammar": ANY_JSON_OBJECT}) == ("", answer, [])
    assert read(FUNCTION, chat={"allowed_tools": frozenset(["ping"])}) == ("", FUNCTION, [])


@pytest.mark.parametrize("is_streamed", [False, True])
def test_without_parallel_calls_only_the_first_is_given(is_streamed):
    chat = {"parallel_calls": False}
    assert replies_of("hermes").read(HERMES * 3, chat=chat, is_streamed=is_streamed)[1:] == (
        "",
        [ROME],
    )


def test_reasoning_tokens_count_the_thought_and_its_delimiters():
    replies = replies_of("hermes")
    parser = replies.parser()
    parser.finish(replies.ids("<think>abc</think>de"), "", is_whole=True)
    assert parser.reasoning_tokens == 5


@pytest.mark.parametrize(
    ("key", "value"),
    [("text", "a\n<parameter=city>\n</function>\n<function=ping>"), ("tags", [CODER])],
)
def test_under_a_grammar_no_tag_is_taken_to_be_missing(key, value):
    text = coder(key, value if key == "text" else json.dumps(value))
    found = replies_of("qwen3-coder").read(text, chat={"tool_choice": "required"})
    assert found[2] == [("find", {key: value})]
