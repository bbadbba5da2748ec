"""Replies that are cut, malformed or written with a slip, on every family that can have the fault."""

import json

import pytest

from gateway.chat.events import PartDelta
from gateway.chat.families import known_families
from gateway.chat.parsing.base import TextOptions
from tests.support.replies import WITH_CALLS, around_a_value, replies_of, tool, written

FAMILIES = known_families()
WITH_TAGS = [name for name in WITH_CALLS if FAMILIES[name].calls.argument]
PING = ("ping", {})


def call(family, value):
    return value.join(around_a_value(family))


def found(*values):
    return [("find", {"text": value}) for value in values]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B",
        ),
        ("muse", " to=self<|message|>A<|eom|><|start|>assistant to=user<|message|>B"),
        (
            "kimi-k3",
            "<|open|>think<|sep|>A<|close|>think<|sep|><|open|>response<|sep|>B<|close|>response<|sep|>",
        ),
        ("gemma4", "<|channel>thought\nA<channel|>B"),
    ],
)
def test_a_limit_inside_a_header_leaves_no_piece_of_it(family, text):
    replies = replies_of(family)
    ids = replies.ids(text)
    for end in range(len(ids) + 1):
        cut = replies.tokenizer.decode(ids[:end], skip_special_tokens=False)
        reasoning, content, _ = replies.read(cut, is_whole=False)
        assert (reasoning, content.strip()) == ("A" * ("A" in cut), "B" * ("B" in cut))


def test_a_limit_keeps_text_that_only_might_have_become_markup():
    assert replies_of("functionary").read("a <fun", is_whole=False)[1] == "a <fun"


@pytest.mark.parametrize("family", WITH_CALLS)
def test_a_limit_in_the_markup_after_a_value_adds_nothing_to_a_stream(family):
    replies, (start, end) = replies_of(family), around_a_value(family)
    argument = FAMILIES[family].calls.argument
    closed = len(
        replies.ids(
            start + "x" + (written(argument.close) if argument else end[:1] * (end[0] == '"'))
        )
    )
    ids = replies.ids(call(family, "x"))
    for length in range(closed, len(ids)):
        cut = replies.tokenizer.decode(ids[:length], skip_special_tokens=False)
        ((_, name, arguments),) = replies.parts(cut, is_whole=False, is_streamed=True)
        assert name == "find" and '{"text": "x"}'.startswith(arguments), cut


@pytest.mark.parametrize("family", WITH_CALLS)
def test_a_special_token_is_kept_in_a_value_and_skipped_after_it(family):
    replies, thought = replies_of(family), FAMILIES[family].reasoning
    text = call(family, "a<|other|>")
    assert replies.read(text + "<|other|>Done.") == ("", "Done.", found("a<|other|>"))
    if thought and not FAMILIES[family].next_message:
        assert replies.read(f"{written(thought.open)}So<|other|>.{text}") == (
            "So.",
            "",
            found("a<|other|>"),
        )


@pytest.mark.parametrize("family", ["gpt-oss", "inkling", "muse"])
def test_a_call_ends_a_thought_whose_message_has_no_end(family):
    text = f"{written(FAMILIES[family].reasoning.open)}So.\n{call(family, 'x')}"
    reasoning, content, calls = replies_of(family).read(text)
    assert (reasoning.split()[0], content, calls) == ("So.", "", found("x"))


@pytest.mark.parametrize("family", [name for name in WITH_TAGS if name != "minimax-m3"])
def test_a_value_may_quote_several_calls(family):
    value = f"So:\n{call(family, 'a')}\n{call(family, 'b')}\nis how."
    opened = f"It starts:\n{around_a_value(family)[0]}a"
    for values in ([value, "c"], [opened, "c", "d"]):
        text = "".join(call(family, each) for each in values)
        assert replies_of(family).read(text) == ("", "", found(*values))


def test_a_value_goes_on_however_long_after_it_has_quoted_the_end_of_a_call():
    value = "\n</parameter>\n</function>" + "<" * 5000
    assert replies_of("qwen3-coder").read(call("qwen3-coder", value))[2] == found(value)


@pytest.mark.parametrize("family", WITH_TAGS)
def test_a_missing_closing_tag_is_made_up_for(family):
    calls, (start, end) = FAMILIES[family].calls, around_a_value(family)
    closing = written(calls.argument.close)
    city = written(calls.argument.open, key="city", type=calls.string_type)
    rest = written(calls.argument.close, key="city") + end.removeprefix(closing)
    read = replies_of(family).read
    assert read(f"{start}a\n{city}b{rest}") == ("", "", [("find", {"text": "a", "city": "b"})])
    assert read(f"{start}a\n{end.removeprefix(closing).lstrip()}") == ("", "", found("a"))


@pytest.mark.parametrize(
    "family",
    [
        name
        for name in WITH_CALLS
        if FAMILIES[name].calls.syntax in ("json", "object")
        and name not in ("functionary", "llama3", "mistral")
    ]
    + ["gemma4"],
)
def test_a_string_that_is_never_closed_does_not_swallow_the_next_call(family):
    calls, (start, end) = FAMILIES[family].calls, around_a_value(family)
    text = (
        start
        + "a"
        + end.removeprefix(calls.quote or '"')
        + written(calls.separator)
        + call(family, "b")
    )
    assert replies_of(family).read(text)[2] == found("b")
    broken, whole = replies_of(family).parts(text, is_streamed=True)
    assert "b" not in broken[2] and json.loads(whole[2]) == {"text": "b"}


@pytest.mark.parametrize("bad", ['{"name": oops}', '{"name": "find", "arguments": {"a" 1}}'])
def test_a_good_call_follows_a_bad_one_in_a_list(bad):
    text = f'[TOOL_CALLS][{bad}, {{"name": "ping", "arguments": {{}}}}]'
    assert replies_of("mistral").read(text) == ("", f"[TOOL_CALLS][{bad}", [PING])
    assert replies_of("mistral").parts(text, is_streamed=True)[1:] == [("call", "ping", "{}")]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("glm", "The tag is <tool_call>."),
        ("glm", '<tool_call>{"name":"ping"}</tool_call>'),
        ("mistral-args", '[TOOL_CALLS]find[ARGS]{"city": "Rome"}, "days": 2}'),
        ("hermes", '<tool_call>{"name": "find", "arguments": {"city": "Rome"} "days": 2}'),
        ("gemma4", "So:\ncall:ping{} would do."),
        ("lfm", "See [ping()] there."),
    ],
)
def test_no_call_is_guessed_at(family, text):
    assert replies_of(family).read(text) == ("", text, [])


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("hermes", '<tool_call>\n```json\n{"name": "ping"}\n```\n</tool_call>', "", [PING]),
        (
            "qwen3-coder",
            "<tool_call><function=find><parameter=text>\na\n</tool_call>",
            "",
            found("a"),
        ),
        ("mistral-args", '[TOOL_CALLS]find{"text": "a"}', "", found("a")),
        ("kimi-k2", "<|tool_call_begin|>ping<|tool_call_argument_begin|>{}", "", [PING]),
        ("deepseek-v3", call("deepseek-v3", "a").replace("\n```<", "<"), "", found("a")),
        (
            "minimax-m2",
            call("minimax-m2", "a").replace('"find"', "find").replace('"', "'"),
            "",
            found("a"),
        ),
        ("gemma4", "<|tool_call>call:ping{}}<tool_call|>", "", [PING]),
        ("gemma4", "On it.\n\ncall:ping{}<tool_call|>", "On it.", [PING]),
        ("lfm", "On it.\n[ping()]<|tool_call_end|>", "On it.", [PING]),
        ("lfm", "<|tool_call_start|>ping()<|tool_call_end|>", "", [PING]),
        (
            "lfm",
            '<|tool_call_start|>[find(text="""a "b"\n""", tags=("", 2))]<|tool_call_end|>',
            "",
            [("find", {"text": 'a "b"\n', "tags": ["", 2]})],
        ),
        ("inkling", '<|content_text|>So<|content_invoke_tool_json|>{"name": "ping"}', "So", [PING]),
        ("inkling", 'So<|content_invoke_tool_json|>{"name": "ping"}', "So", [PING]),
    ],
)
def test_further_slips_are_read_as_meant(family, text, content, calls):
    assert replies_of(family).read(text) == ("", content, calls)


@pytest.mark.parametrize(
    "header",
    [
        "analysis ",
        "analysis<|constrain|>json",
        "analysis to=assistant",
        "commentary to=assistant<|channel|>analysis",
    ],
)
def test_a_message_to_no_tool_is_no_call(header):
    text = f"<|channel|>{header}<|message|>A<|end|><|start|>assistant<|channel|>final to=user<|message|>B"
    assert replies_of("gpt-oss").parts(text, is_streamed=True) == [
        ("reasoning", "", "A"),
        ("text", "", "B"),
    ]


def test_a_channel_without_its_name_is_a_thought():
    assert replies_of("gemma4").read("<|channel>A<channel|>B") == ("A", "B", [])


@pytest.mark.parametrize(("family", "opening"), [("inkling", "<|content_text|>"), ("lfm", "")])
def test_text_without_spaces_is_not_held_back_as_a_name(family, opening):
    replies = replies_of(family)
    events = replies.parser("", TextOptions(is_streamed=True)).feed(
        replies.ids(f"{opening}你好。世界"), ""
    )
    assert "".join(e.text for e in events if isinstance(e, PartDelta)) == "你好。世界"


@pytest.mark.parametrize(
    ("parameters", "value", "expected"),
    [
        ({"properties": {"text": {"type": ["integer", "string"]}}}, "1.10", '"1.10"'),
        ({"properties": {"text": {"type": ["number", "string"]}}}, "1.10", "1.10"),
        ({"patternProperties": {"^t": {"type": "string"}}}, "1", '"1"'),
        ({"if": {}, "then": {"properties": {"text": {"type": "string"}}}}, "1", '"1"'),
    ],
)
def test_more_of_a_schema_gives_a_value_its_type(parameters, value, expected):
    find = tool("find")
    find.parameters.update(parameters)
    parts = replies_of("glm").parts(call("glm", value), chat={"tools": [find]})
    assert parts == [("call", "find", f'{{"text": {expected}}}')]


def test_a_string_streams_however_it_starts():
    replies, tools = replies_of("glm"), [tool("find", text={"type": ["string", "null"]})]
    parser = replies.parser("", TextOptions(is_streamed=True), tools=tools)
    events = parser.feed(replies.ids(around_a_value("glm")[0] + " " * 70 + "y" * 99), "")
    assert "y" * 99 in "".join(e.text for e in events if isinstance(e, PartDelta))


def test_long_arguments_inside_a_string_are_whole():
    arguments = {"tags": ["a"] * 4000}
    text = f'<tool_call>{{"name": "find", "arguments": {json.dumps(json.dumps(arguments))}}}'
    assert replies_of("hermes").read(text)[2] == [("find", arguments)]


@pytest.mark.parametrize(
    "family", [n for n in WITH_CALLS if FAMILIES[n].reasoning and not FAMILIES[n].text]
)
def test_under_a_grammar_a_call_in_a_thought_may_quote_its_end(family):
    thought, read = FAMILIES[family].reasoning, replies_of(family).read
    value, chat = f"a{written(thought.close)}b", {"allowed_tools": frozenset(["find"])}
    rehearsed = f"So.{call(family, value)}"
    text = written(thought.open) + rehearsed
    assert read(text, chat=chat) == ("So.", "", found(value))
    assert read(f"{text}{written(thought.close)}No.", chat=chat) == (rehearsed, "No.", [])
