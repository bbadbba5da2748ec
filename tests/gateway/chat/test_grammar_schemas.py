"""Schemas as frameworks write them: each syntax takes their values, and no others."""

import datetime
import json
import re
from typing import Annotated, Literal

import pydantic
import pytest

from gateway.errors import BadRequestError
from tests.support.grammars import LIBRARIES, accepts, model_of, tool


def text_of(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{in_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(in_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


CALLS = {
    "hermes": lambda v: f'<tool_call>{{"name": "f", "arguments": {text_of({"v": v})}}}</tool_call>',
    "qwen3-coder": lambda v: (
        f"<tool_call>\n<function=f>\n<parameter=v>\n{text_of(v)}\n</parameter>\n</function>\n</tool_call>"
    ),
    "glm": lambda v: (
        f"<tool_call>f<arg_key>v</arg_key><arg_value>{text_of(v)}</arg_value></tool_call>"
    ),
    "gemma4": lambda v: f"<|tool_call>call:f{in_gemma({'v': v})}<tool_call|>",
}


def of_type(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def an_object(**properties):
    return {"type": "object", "properties": properties}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SHORT = TEXT | {"minLength": 1, "maxLength": 6}
NODE = an_object(name=SHORT, next={"allOf": [{"$ref": "#/$defs/N"}], "description": "More."})
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
SCHEMAS = {
    "not empty": (TEXT | {"minLength": 1}, ['<p>\n"a"\\', "é"], [""]),
    "short": (SHORT, ['a\n"', "a<b", "철수철수철a"], ["", "abcdefg"]),
    "short texts": (
        {"type": "array", "items": an_object(a=SHORT, b={}), "maxItems": 2},
        [[], [{"a": 'x"\n', "b": {"c": [1, None, "d"]}}, {"b": 1.5}]],
        [[{"a": ""}], [{"a": "abcdefg"}], [{}, {}, {}]],
    ),
    "recursive": (
        {"$ref": "#/$defs/N", "$defs": {"N": NODE}},
        [{"name": "a", "next": {"next": {"name": "b\n"}}}],
        [{"next": {"next": {"name": ""}}}],
    ),
    "URL": (of_type(pydantic.HttpUrl) | {"maxLength": 12}, ["http://a.b"], ["http://abcd.ef"]),
    "decimal": (TEXT | {"pattern": DECIMAL}, ["-1.50", ".5"], [".", "a"]),
    "duration": (of_type(datetime.timedelta), ["P1DT2H", "PT5M"], ["soon"]),
    "email": (TEXT | {"format": "email", "pattern": ZOD_EMAIL}, ["a.b@c.de"], ["a..b@c.de"]),
    "prefix": (TEXT | {"pattern": "^https://"}, ["https://a.b"], ["see https://"]),
    "infix": (TEXT | {"pattern": "b|^c$"}, ["abc", "c"], ["ac"]),
    "counted pattern": (
        of_type(Annotated[str, pydantic.Field(pattern="^[a-z][a-z0-9]*$", max_length=3)]),
        ["a", "a12"],
        ["a123", "1"],
    ),
    "unsigned": (WHOLE | {"minimum": 0, "maximum": 2**64 - 1}, [7], [-1]),
    "draft 4": (WHOLE | {"minimum": 0, "exclusiveMinimum": True, "required": True}, [1], [0]),
    "draft 7 tuple": ({"type": "array", "items": [WHOLE, TEXT]}, [[1, "a"]], [[1, 1]]),
    "OpenAPI": ({"type": "INTEGER", "nullable": True, "enum": None}, [1, None], [1.5]),
    "zod optional": ({"anyOf": [{"not": {}}, WHOLE]}, [1], [1.5]),
    "beside a reference": (
        {"$ref": "#/$defs/N", "minimum": 3, "$defs": {"N": WHOLE | {"minimum": 5}}},
        [5],
        [4],
    ),
    "one of two keys": (
        an_object(a=WHOLE, b=WHOLE) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": "x"}, 3],
    ),
    "intersection": (
        {"allOf": [an_object(a=WHOLE), an_object(b=WHOLE) | {"required": ["b"]}]},
        [{"a": 1, "b": 2}],
        [{"a": 1}, {"b": "x"}],
    ),
    "any keys": (an_object() | {"minProperties": 1}, [{"a": 1}], [{}]),
    "listed keys": (of_type(dict[Literal["a", "b"], int]), [{"a": 1}], [{"c": 1}, {"a": "x"}]),
}


def grammar_for(model, schema, is_strict=True):
    parameters = an_object(v=schema) | {"required": ["v"], "$defs": schema.get("$defs", {})}
    chat, prompt = model.request(tools=[tool("f", parameters, is_strict)], tool_choice="required")
    return chat, prompt, model.grammar(chat, prompt)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("family", CALLS)
def test_a_call_has_the_values_of_its_schema(library, family):
    model, faults = model_of(family, "special"), []
    for name, (schema, right, wrong) in SCHEMAS.items():
        chat, prompt, grammar = grammar_for(model, schema)
        for value in right + wrong:
            ids = model.encode(CALLS[family](value))
            is_taken = accepts(library(grammar, model.source, model.stop_ids), ids + model.stop_ids)
            if is_taken != (value in right):
                faults.append((name, value))
            elif is_taken:
                (call,) = model.parse(chat, prompt, ids).tool_calls
                assert json.loads(call.arguments) == {"v": value}, name
    assert not faults


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_answer_after_a_thought_has_the_values_of_its_schema(library):
    model = model_of("hermes", "special")
    schema = {"allOf": [an_object(a=SHORT), {"required": ["a"]}]}
    request = model.request("<think>", tools=[], answer_grammar={"json": json.dumps(schema)})
    for answer, fits in (('{\n  "a": "\\n"\n}', True), ('{"a": ""}', False), ("{}", False)):
        matcher = library(model.grammar(*request), model.source, model.stop_ids)
        assert accepts(matcher, model.encode(f"</think>{answer}") + model.stop_ids) == fits


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_wildcard_does_not_run_on_through_the_markup(library):
    model = model_of("glm", "special")
    *_, grammar = grammar_for(model, TEXT | {"pattern": "^.+$"})
    ids = model.encode(CALLS["glm"]("a</arg_value><arg_key>other</arg_key><arg_value>b"))
    assert not accepts(library(grammar, model.source, model.stop_ids), ids + model.stop_ids)


@pytest.mark.parametrize(
    ("family", "schema", "cause"),
    [
        ("hermes", of_type(set[int]), "uniqueItems"),
        ("hermes", WHOLE | {"multipleOf": 5, "minimum": 0}, "multipleOf"),
        ("hermes", WHOLE | {"multipleOf": 3600}, "multipleOf"),
        ("hermes", TEXT | {"pattern": r"^(?=.*\d)\w+$"}, "lookaround"),
        ("hermes", TEXT | {"pattern": r"^[\p{L} ]+$"}, "pattern"),
        ("hermes", TEXT | {"pattern": "^(ab)+$", "maxLength": 4}, "a length beside"),
        ("glm", {"allOf": [TEXT | {"pattern": "a"}, {"pattern": "b"}]}, "two of pattern"),
        ("gemma4", {"type": "object", "patternProperties": {"^a": WHOLE}}, "patternProperties"),
        ("gemma4", an_object(a=WHOLE, b=WHOLE) | {"maxProperties": 1}, "maxProperties"),
    ],
)
def test_what_no_grammar_can_enforce_is_refused_in_a_strict_tool(family, schema, cause):
    model = model_of(family, "special")
    with pytest.raises(BadRequestError, match=f"{cause}.*strict"):
        grammar_for(model, schema)
    grammar_for(model, schema, is_strict=False)


@pytest.mark.parametrize("family", CALLS)
def test_a_tag_has_nothing_that_stalls_xgrammar_on_a_real_vocabulary(family):
    """A counted wide class takes 10 s to compile. Tokens beside a bound take 100 ms a mask."""
    model = model_of(family, "special")
    tools = [tool("f", an_object(v=TEXT | {"maxLength": 200}, w=TEXT)), tool("g", None, False)]
    tag = model.grammar(*model.request("<think>", tools=tools))["structural_tag"]
    assert "max_chars" in tag
    assert not re.search(r"\[\^[^\]]*\]\{\d+,\d{3}|exclude_token|<\[\^", tag)
