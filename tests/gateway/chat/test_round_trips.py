"""Random turns, as each model's own template writes them, parse back exactly."""

import json
import random
from itertools import takewhile

import pytest
from msgspec.structs import replace

from gateway.chat.messages import ChatInput, Message, Reasoning, Text, Tool, ToolCall
from gateway.chat.parsing.base import TextOptions
from gateway.chat.rendering.base import Prompt
from tests.support.chats import make_dialect
from tests.support.replies import ASKED, parts_in
from tests.support.templates import TEMPLATES, load_template

PIECES = [
    *"{}[]()<>\"'\\,:;= \n\t&",
    *("Rome", "철수", "😀", "42", "null", "true", "None", "\\n", "\\u12", "</", "<b>", "```"),
    *("</parameter>", "</invoke>", "<tool_call>", "</tool_call>", "</think>", "[TOOL_CALLS]"),
]
KEYS = ["path", "item", "a-b", "x_1", "이름", "type", "name"]
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}


def random_text(chance, pieces=PIECES):
    return "".join(chance.choices(pieces, k=chance.randrange(6)))


def random_prose(chance, word):
    """With no marker: outside a value, the model means those."""
    return f"{word} {random_text(chance, PIECES[:-4])}."


def random_value(chance, depth=0):
    kind = chance.randrange(8 if depth < 2 else 6)
    if kind == 6:
        return [random_text(chance) for _ in range(chance.randrange(3))]
    if kind == 7:
        return random_object(chance, depth + 1)
    scalars = [chance.randrange(-(2**70), 2**70), chance.uniform(-9, 9), chance.random() < 0.5]
    return scalars[kind] if kind < 3 else random_text(chance)


def random_object(chance, depth=0):
    return {key: random_value(chance, depth) for key in chance.sample(KEYS, chance.randrange(4))}


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(v) for key, v in value.items()}}
    return {"type": TYPES[type(value)]} | ({"items": schema_of("")} if type(value) is list else {})


def random_turn(chance):
    """The request, and the reply's parts."""
    names = chance.sample(["write_file", "mcp__git-hub__ping", "a.b"], chance.randrange(3))
    calls = [ToolCall(f"abcdefgh{n}", name, random_object(chance)) for n, name in enumerate(names)]
    schemas = {call.name: schema_of(call.arguments) for call in calls} or {"f": schema_of({})}
    functions = [{"name": n, "description": "d", "parameters": s} for n, s in schemas.items()]
    tools = [
        Tool(f["name"], f["parameters"], {"type": "function", "function": f}) for f in functions
    ]
    parts = [Reasoning(random_prose(chance, "Hm"))] * chance.randrange(2)
    parts += [Text(random_prose(chance, "So"))] * (not calls or chance.randrange(2))
    return ChatInput(messages=ASKED, tools=tools, reasoning_effort="high"), (*parts, *calls)


def sampled_ids(dialect, chat, parts):
    """The prompt as far as the history agrees with it, and the reply up to its stop id."""
    render = dialect.renderer.render
    answered = replace(chat, messages=[*ASKED, Message("assistant", parts)], opens_reply=False)
    prompt, whole = render(chat).ids, render(answered).ids
    same = sum(
        1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))
    )
    ids = list(takewhile(lambda i: i not in dialect.renderer.eos_ids, whole[same:]))
    return Prompt.of_ids(whole[:same], dialect.tokenizer, chat), ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_turn_parses_back_exactly_both_streamed_and_collected(data, name):
    dialect, chance, checked = make_dialect(*load_template(data, name)), random.Random(name), 0
    for _ in range(25):
        chat, parts = random_turn(chance)
        prompt, ids = sampled_ids(dialect, chat, parts)
        written = dialect.tokenizer.decode(ids, skip_special_tokens=False)
        collected = dialect.plan_parsing(chat, prompt, TextOptions()).make_parser()
        found = parts_in(collected.finish(ids, "", is_whole=True))

        parser = dialect.plan_parsing(chat, prompt, TextOptions(is_streamed=True)).make_parser()
        cuts = sorted(chance.randrange(len(ids) + 1) for _ in range(chance.randrange(20)))
        steps = [ids[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        events = [event for step in steps for event in parser.feed(step, "")]
        assert parts_in(events + parser.finish([], "", is_whole=True)) == found, written

        # A template may leave a part out, or write it after the end of the turn.
        sent = Message("assistant", parts)
        calls = [(c.name, c.arguments) for c in sent.tool_calls if c.name in written]
        assert [(n, json.loads(text)) for kind, n, text in found if n] == calls, written
        said = {kind: text.strip() for kind, n, text in found if not n}
        if "So " not in said.get("reasoning", ""):  # gpt-oss has only that place beside a call.
            expected = {"reasoning": sent.reasoning, "text": sent.text}
            assert said == {k: v for k, v in expected.items() if v and v in written}, written
        checked += len(calls)
    assert checked > 5
