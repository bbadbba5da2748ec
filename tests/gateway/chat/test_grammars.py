"""Which requests get a grammar, what is refused, and what particular grammars allow."""

import json

import pytest

from gateway.chat.grammars.replies import check_stop_ids
from gateway.chat.messages import Message, Text
from gateway.errors import BadRequestError
from tests.support.chats import chat_input, make_dialect
from tests.support.grammars import ANSWER, Xgrammar, accepts, local_grammar, model_of, tool

TYPED = {"json": json.dumps(ANSWER)}
libraries = pytest.mark.parametrize(
    "library", [pytest.param(Xgrammar, marks=pytest.mark.vllm), local_grammar]
)


def with_value(schema, is_strict=True, **root):
    return [tool("f", {"properties": {"v": schema}, "required": ["v"]} | root, is_strict)]


def takes(library, name, text, ending="", markers="special", **fields):
    """`\\0` in `text` parts the letters of a marker, so that they are ordinary tokens."""
    model = model_of(name, markers)
    grammar = model.grammar(*model.request(ending, **fields))
    ids = [token_id for piece in text.split("\0") for token_id in model.encode(piece)]
    return accepts(library(grammar, model.source, model.stop_ids), ids + model.stop_ids)


@pytest.mark.parametrize(
    ("is_strict", "choice", "has_grammar"),
    [
        (False, "auto", False),
        (True, "none", False),
        (True, "auto", True),
        (False, "required", True),
    ],
)
def test_only_a_strict_tool_or_a_choice_takes_a_grammar(toy, is_strict, choice, has_grammar):
    tools = [{"type": "function", "function": {"name": "f", "strict": is_strict}}]
    chat = chat_input(messages=[{"role": "user", "content": "a"}], tools=tools, tool_choice=choice)
    dialect = make_dialect(toy)
    assert bool(dialect.grammar(chat, dialect.renderer.render(chat))) == has_grammar


def test_an_answer_with_no_thought_before_it_keeps_its_own_grammar():
    model = model_of("hermes", "special")
    assert model.grammar(*model.request("</think>\n\n", tools=[], answer_grammar=TYPED)) == TYPED


def test_a_keyword_that_a_tag_would_pass_over_is_never_dropped():
    model = model_of("hermes", "special")
    unique = {"json": '{"type": "array", "uniqueItems": true}'}
    assert model.grammar(*model.request(tools=[], answer_grammar=unique)) == unique
    with pytest.raises(BadRequestError, match="uniqueItems"):
        model.grammar(*model.request("<think>", tools=[], answer_grammar=unique))


@pytest.mark.parametrize(("name", "marker"), [("hermes", "</tool_call>"), ("gemma4", '<|"|>')])
def test_a_stop_id_that_the_markup_needs_is_refused(name, marker):
    model = model_of(name, "special")
    grammar = model.grammar(*model.request())
    check_stop_ids(grammar, model.stop_ids)
    with pytest.raises(BadRequestError, match="markup"):
        check_stop_ids(grammar, model.encode(marker))


DOUBLING = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(40)}


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (with_value({"$ref": "#/$defs/gone"}), "refers to '#/\\$defs/gone'"),
        (with_value({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (with_value({"type": "text"}), "type 'text'"),
        (with_value({"type": "string", "maxLength": "3"}), "maxLength"),
        (with_value({"anyOf": {}}), "anyOf of the wrong type"),
        ([tool("f" * 5_000_000, None)], "over 4194304 bytes"),
        pytest.param(
            with_value({"$ref": "#/$defs/d0"}, **{"$defs": DOUBLING | {"d40": {"type": "null"}}}),
            "over 200000 parts",
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_has_no_grammar_is_refused(tools, cause):
    model = model_of("qwen3-coder", "special")
    with pytest.raises(BadRequestError, match=cause):
        model.grammar(*model.request(tools=tools))


@libraries
@pytest.mark.parametrize("markers", ["special", "ordinary"])
def test_a_marker_must_be_its_token_and_its_letters_are_text(library, markers):
    call = "<tool_call>f<arg_key>v</arg_key><arg_value>a</arg_value></tool_call>"
    forced = {
        "markers": markers,
        "tools": with_value({"type": "string"}),
        "tool_choice": "required",
    }
    assert takes(library, "glm", call, **forced)
    assert not takes(library, "glm", call.replace("<arg_key>", "<arg\0_key>"), **forced)
    assert takes(library, "glm", call.replace(">a<", "></arg\0_value><"), **forced)
    assert takes(library, "glm", "Write <tool\0_call>x.", markers=markers)
    assert not takes(library, "glm", "Write <tool_call>x.", markers=markers)


PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
CONTINUED = {"continues_last_message": True, "messages": [Message("assistant", (Text("So"),))]}


@libraries
@pytest.mark.parametrize(
    ("ending", "fields", "right", "wrong"),
    [
        ("", {"tool_choice": "required"}, f"<think>a</think>\n{PING}\n{PING}", f"a{PING}"),
        ("", {"tool_choice": "required"}, PING, " " * 20 + PING),
        ("<think>", {"tool_choice": "required"}, f"a</think>{PING}", "a</think>"),
        ("</think>", {"tool_choice": "required"}, PING, f"<think>a</think>{PING}"),
        ("So", CONTINUED | {"tool_choice": "required"}, PING, f"<think>a</think>{PING}"),
        ("", {"parallel_calls": False}, f"a{PING}", PING * 2),
        ("", {"allowed_tools": frozenset({"put"})}, "a", PING),
        ("", {"allowed_tools": frozenset()}, "a", PING),
        ("<think>", {"answer_grammar": TYPED}, 'a</think>{"hour": 6}', 'a</think>{"hour": 60}'),
        ("<think>", {"answer_grammar": {"regex": "a/b+"}}, "a</think>a/bb", "a</think>a/"),
        ("<think>", {"answer_grammar": {"grammar": 'root ::= "x"+'}}, "</think>xx", "</think>y"),
        ("<think>", {"answer_grammar": {"grammar": 'start: "x"+'}}, "</think>xx", "</think>y"),
        (
            "",
            {"tools": [tool("ping", {"required": ["a"]}, False), tool("f", None)]},
            PING,
            PING[:-1],
        ),
    ],
)
def test_the_layout_of_a_reply(library, ending, fields, right, wrong):
    assert takes(library, "hermes", right, ending, **fields)
    assert not takes(library, "hermes", wrong, ending, **fields)


@libraries
def test_a_clients_own_tag_follows_the_thought(library):
    structure = {"begin": "<f=a>", "schema": {"type": "integer"}, "end": "</f>"}
    tag = {"structural_tag": json.dumps({"structures": [structure], "triggers": ["<f="]})}
    fields = {"ending": "<think>", "tools": [], "answer_grammar": tag}
    assert takes(library, "hermes", "<f=b></think>So <f=a>1</f> or <f=a>2</f>.", **fields)
    assert not takes(library, "hermes", "</think>So <f=a>x</f>", **fields)


@libraries
def test_json_that_is_no_call_is_an_answer_where_calls_have_no_markup(library):
    assert takes(library, "llama3", '{"name": "Loire"}')
    assert takes(library, "llama3", '{"name": "ping", "parameters": {}}')
    assert not takes(library, "llama3", '{"name": "tree", "parameters": {}}')
    assert takes(library, "llama3", '{"hour": 6}', answer_grammar=TYPED)
