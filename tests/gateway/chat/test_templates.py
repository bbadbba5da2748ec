import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from schemas.openai import ChatRequest
from tests.support.chats import FAMILIES, TEKKEN, TOOLS, load_chat, locate


@pytest.fixture(scope="module", params=[*FAMILIES, TEKKEN])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def chat(request, family):
    return load_chat(request, family)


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


def prompt(chat, messages):
    request = ChatRequest.model_validate_json(json.dumps({"messages": messages, "tools": TOOLS}))
    return chat.prompt(request.messages, chat.context(request, has_grammar=False)).ids


def test_ordinary_messages_give_transformers_ids(request, family, chat):
    source, template = locate(request, family)
    messages = history("a < b [ok] 철수 🫠\n")
    ids = prompt(chat, messages)
    assert ids == AutoTokenizer.from_pretrained(source).apply_chat_template(
        messages, TOOLS, chat_template=template, add_generation_prompt=True, return_dict=False
    )
    assert ids.count(chat.tokenizer.bos_id) <= 1 or family == "smollm2"  # Its BOS opens each turn.


def markers_of(chat):
    added = chat.tokenizer.added_tokens
    special = chat.tokenizer.special_ids
    return {t: i for t, i in added.items() if i in special or t in chat.template.source}


@given(data=st.data())
@settings(max_examples=40)
def test_no_text_adds_or_removes_a_marker(chat, data):
    markers = markers_of(chat)
    written = [token for token in markers if token in chat.template.source] or [*markers]
    pieces = written + [t[:3] for t in written] + [t[3:] for t in written] + [*markers][:2] + ["é"]
    text = "".join(data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=6)))
    ids, harmless = prompt(chat, history(text)), prompt(chat, history("x"))
    assert [i for i in ids if i in markers.values()] == [
        i for i in harmless if i in markers.values()
    ]
    assert text in chat.tokenizer.decode(ids)


def test_assistant_history_cannot_end_its_turn(chat):
    end = chat.template.end_of_turn
    marker = chat.tokenizer.token_bytes(end).decode()
    # Some templates cut reasoning out of a reply, which would join these halves.
    joins = [f"{marker[:3]}{kept}{marker[3:]}" for kept in ("<channel|>", "</think>")]
    for reply in (marker, *joins):
        assert prompt(chat, history("x", reply)).count(end) == prompt(chat, history("x")).count(end)


def test_the_end_of_turn_and_the_reply_format_come_from_the_template(family, chat):
    end = {"llama3": "<|eot_id|>", "gemma4": "<turn|>", "tekken": "</s>"}.get(family, "<|im_end|>")
    assert chat.template.end_of_turn == chat.tokenizer.added_tokens[end]
    assert bool(chat.format and chat.format.parses_calls) == (family != "smollm2")


def test_a_history_may_have_parallel_calls(family, chat):
    messages = history("x")
    second = {"id": "bbcdefghi", "type": "function", "function": {"name": "other", "arguments": {}}}
    messages[2]["tool_calls"].append(second)
    assert "other" in chat.tokenizer.decode(prompt(chat, messages)) or family == "smollm2"


def test_a_marker_is_found_wherever_a_long_text_is_sliced(chat):
    marker = chat.tokenizer.token_bytes(chat.template.end_of_turn).decode()
    for before in range(65536 - len(marker), 65537, 3):
        text = ("ab " * 22000)[:before] + marker
        assert chat.template.end_of_turn not in chat.template.markers.encode(
            chat.template.markers.escape(text)
        )
