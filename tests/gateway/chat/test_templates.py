import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from harness.tools import TOOLS
from tests.support.chats import FAMILIES, TEKKEN, chat_input, load_dialect, locate


@pytest.fixture(scope="module", params=[*FAMILIES, TEKKEN])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def dialect(request, family):
    return load_dialect(request, family)


def history(text, reply="Sunny."):
    function = {"name": "find", "arguments": {"city": text}}
    calls = [{"id": "abcdefghi", "type": "function", "function": function}]
    return [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": text},
        {"role": "assistant", "content": reply},
        {"role": "user", "content": text},
    ]


def prompt(dialect, messages):
    return dialect.renderer.render(chat_input(messages=messages, tools=TOOLS)).ids


def test_ordinary_messages_give_transformers_ids(request, family, dialect):
    source, template = locate(request, family)
    messages = history("a < b [ok] 철수 🫠\n")
    tools = TOOLS
    if family == "smollm2":  # Its template has no place for tools or calls.
        tools, messages = [], messages[:2] + messages[4:]
    ids = dialect.renderer.render(chat_input(messages=messages, tools=tools)).ids
    assert ids == AutoTokenizer.from_pretrained(source).apply_chat_template(
        messages,
        tools or None,
        chat_template=template,
        add_generation_prompt=True,
        return_dict=False,
    )
    assert (
        ids.count(dialect.tokenizer.bos_id) <= 1 or family == "smollm2"
    )  # Its BOS opens each turn.


def markers_of(dialect):
    added = dialect.tokenizer.added_tokens
    special = dialect.tokenizer.special_ids
    return {t: i for t, i in added.items() if i in special or t in dialect.default_template}


@given(data=st.data())
@settings(max_examples=40)
def test_no_text_adds_or_removes_a_marker(dialect, data):
    markers = markers_of(dialect)
    written = [token for token in markers if token in dialect.default_template] or [*markers]
    pieces = written + [t[:3] for t in written] + [t[3:] for t in written] + [*markers][:2] + ["é"]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=6)))
    ids, harmless = prompt(dialect, history(text)), prompt(dialect, history("x"))
    assert [i for i in ids if i in markers.values()] == [
        i for i in harmless if i in markers.values()
    ]
    assert text in dialect.tokenizer.decode(ids)


def test_assistant_history_cannot_end_its_turn(dialect):
    end = dialect.renderer.end_of_turn
    marker = dialect.tokenizer.token_bytes(end).decode()
    # Some templates cut reasoning out of a reply, which would join these halves.
    joins = [f"{marker[:3]}{kept}{marker[3:]}" for kept in ("<channel|>", "</think>")]
    for reply in (marker, *joins):
        assert prompt(dialect, history("x", reply)).count(end) == prompt(
            dialect, history("x")
        ).count(end)


def test_the_end_of_turn_and_the_reply_format_come_from_the_template(family, dialect):
    end = {"llama3": "<|eot_id|>", "gemma4": "<turn|>", "tekken": "</s>"}.get(family, "<|im_end|>")
    assert dialect.renderer.end_of_turn == dialect.tokenizer.added_tokens[end]
    assert dialect.reply_format.parses_calls


def test_a_history_may_have_parallel_calls(family, dialect):
    messages = history("x")
    second = {"id": "bbcdefghi", "type": "function", "function": {"name": "other", "arguments": {}}}
    messages[2]["tool_calls"].append(second)
    assert "other" in dialect.tokenizer.decode(prompt(dialect, messages))


def test_a_marker_is_found_wherever_a_long_text_is_sliced(dialect):
    marker = dialect.tokenizer.token_bytes(dialect.renderer.end_of_turn).decode()
    for before in range(65536 - len(marker), 65537, 3):
        text = ("ab " * 22000)[:before] + marker
        assert dialect.renderer.end_of_turn not in dialect.renderer.markers.encode(
            dialect.renderer.markers.escape(text)
        )
