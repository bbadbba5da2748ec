import json

import pytest

from harness.tools import TOOLS

END_OF_TURN = 3
ASK = [{"role": "user", "content": "up"}]
UNCLOSED_CALL = '<tool_call>{"name": "find", "arguments": {}}'
NAMED = {"type": "function", "function": {"name": "find"}}


@pytest.fixture
def answer(gateway, engine, ids):
    """The choice of a collected reply in which the model writes `text`."""

    def ask(text, path="", **body):
        engine.script = [*ids(text), END_OF_TURN]
        body = {"messages": ASK, "tools": TOOLS} | body
        return gateway.http.post(f"{path}/v1/chat/completions", json=body).json()["choices"][0]

    return ask


def test_a_call_is_whole_once_its_arguments_are(answer):
    assert answer(UNCLOSED_CALL)["finish_reason"] == "tool_calls"
    cut = answer(UNCLOSED_CALL[:-2])
    assert (cut["message"]["content"], cut["finish_reason"]) == (UNCLOSED_CALL[:-2], "stop")


def test_a_reply_that_is_cut_after_a_call_ends_for_its_length(answer, ids):
    call = UNCLOSED_CALL + "</tool_call>"
    choice = answer(call + " one two", max_tokens=len(ids(call)) + 1)
    assert (len(choice["message"]["tool_calls"]), choice["finish_reason"]) == (1, "length")


def test_a_streamed_call_that_a_stop_cuts_is_no_call_to_run(gateway, engine, ids):
    engine.script = [*ids(UNCLOSED_CALL[:-2]), *ids("<think>"), END_OF_TURN]
    for stop in ({"stop": "<think>"}, {"stop_token_ids": ids("<think>")}):
        body = {"messages": ASK, "tools": TOOLS, "stream": True} | stop
        text = gateway.http.post("/v1/chat/completions", json=body).text
        assert '"name":"find"' in text and '"finish_reason":"stop"' in text


@pytest.mark.parametrize("tool_choice", [NAMED, "required"])
def test_a_forced_call_whole_and_cut(answer, engine, ids, toy, tool_choice):
    text = '<tool_call>{"name": "find", "arguments": {"city": "Rome"}}</tool_call>'
    whole = answer(text, tool_choice=tool_choice)
    (call,) = whole["message"]["tool_calls"]
    assert call["function"] == {"name": "find", "arguments": '{"city": "Rome"}'}
    assert whole["finish_reason"] == "tool_calls"
    assert "city" in engine.last.sampling.structured_outputs["structural_tag"]

    cut = answer(text, tool_choice=tool_choice, max_tokens=5)
    assert (cut["message"]["content"], cut["finish_reason"]) == (
        toy.decode(ids(text)[:5]),
        "length",
    )


def test_a_conversation_stays_on_one_engine(new_gateway):
    gateway = new_gateway(engines=4)
    for number in range(16):
        body = {"messages": [{"role": "user", "content": f"{number} " * 80}], "max_tokens": 1}
        gateway.http.post("/conversations/home/v1/chat/completions", json=body).raise_for_status()
    assert sorted(len(engine.requests) for engine in gateway.engines) == [0, 0, 0, 16]


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_records_every_id_of_a_reply_with_no_markup(new_gateway, stream):
    """Outside a conversation, most tokens of such a stream go around the parser."""
    gateway = new_gateway(reply_format="none")
    gateway.engines[0].script = output = [*[7] * 20, END_OF_TURN]
    body = {"messages": ASK, "stream": stream}
    gateway.http.post("/conversations/a/v1/chat/completions", json=body).raise_for_status()
    (branch,) = gateway.http.get("/conversations/a").json()["branches"]
    assert branch["token_ids"] == gateway.engines[0].last.prompt + output


def test_markers_in_names_tools_and_variables_stay_text(new_gateway, tmp_path, toy):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ tools | tojson }}{{ greeting }}"
        "{% for m in messages %}<|im_start|>{{ m.name }}{{ m.tool_call_id }}"
        "{{ m.reasoning_content }}{{ m.content }}<|im_end|>{% endfor %}"
    )
    gateway, marker = new_gateway(chat_template=template, reply_format="none"), "<|im_end|>"
    body = {
        "messages": [
            {"role": "user", "name": marker, "content": "up"},
            {"role": "assistant", "reasoning": marker, "content": "up"},
            {"role": "tool", "tool_call_id": marker, "content": "up"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "description": marker}}],
        "tool_choice": "none",
        "chat_template_kwargs": {"greeting": marker},
        "max_tokens": 1,
    }
    gateway.http.post("/v1/chat/completions", json=body).raise_for_status()
    prompt = gateway.engines[0].last.prompt
    assert prompt.count(END_OF_TURN) == len(body["messages"])
    assert toy.decode(prompt).count(marker) == json.dumps(body).count(marker)


def test_a_turns_options_are_refused_before_its_store_is_read(gateway, monkeypatch):
    monkeypatch.delattr(type(gateway.parts.conversations.store), "read")
    body = {"messages": ASK, "chat_template_kwargs": {"messages": []}}
    response = gateway.http.post("/conversations/a/v1/chat/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (
        400,
        "chat_template_kwargs",
    )


def test_the_finish_reason_does_not_depend_on_the_fields(answer):
    assert answer(UNCLOSED_CALL, fields=["token_ids"])["finish_reason"] == "tool_calls"


def test_a_stop_ends_the_generation_only_in_content(answer, ids):
    said = "<think>one two</think> three one"
    choice = answer(f"{said} two four five", stop=" two", fields=["text", "token_ids"])
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (
        "one two",
        "three one",
    )
    assert (choice["token_ids"], choice["stop_reason"]) == (ids(f"{said} two"), " two")
