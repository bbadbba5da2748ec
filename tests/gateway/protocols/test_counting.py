"""`/tokenize` under a conversation shows the prompt that the next turn really has."""

import pytest

END_OF_TURN = 3
ASK = [{"role": "user", "content": "up"}]
AGAIN = [*ASK, {"role": "assistant", "content": "down"}, {"role": "user", "content": "red"}]


@pytest.mark.parametrize("options", [{}, {"reasoning_effort": "high"}])
def test_kept_reasoning_is_counted(new_gateway, ids, options):
    gateway = new_gateway()
    (engine,) = gateway.engines

    def post(path, messages):
        return gateway.http.post(path, json={"messages": messages} | options)

    engine.script = [*ids("<think>" + "hm " * 50 + "</think>down"), END_OF_TURN]
    post("/conversations/kept/v1/chat/completions", ASK)
    shown = post("/conversations/kept/tokenize", AGAIN).json()
    assert shown["count"] >= post("/tokenize", AGAIN).json()["count"] + 50

    turn = post("/conversations/kept/v1/chat/completions", AGAIN)
    assert turn.headers["x-conversation-turn"] == "extended"
    assert shown["tokens"] == engine.last.prompt
    assert len(gateway.http.get("/conversations/kept").json()["branches"]) == 1


def test_counting_starts_no_conversation(gateway):
    body = {"messages": AGAIN}
    counted = gateway.http.post("/conversations/new/tokenize", json=body)
    assert counted.json() == gateway.http.post("/tokenize", json=body).json()
    assert gateway.http.get("/conversations/new").status_code == 404


def test_a_prompt_beyond_the_context_is_counted(gateway):
    body = {"messages": [{"role": "user", "content": "up " * 9000}], "count_only": True}
    reply = gateway.http.post("/conversations/long/tokenize", json=body).json()
    assert reply["count"] > reply["max_model_len"]
