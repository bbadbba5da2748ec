import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.settings import Settings
from harness.scripted import CUT, HANG
from harness.servers import eventually, redis_server
from harness.tools import TOOLS
from schemas.conversations import Conversation
from tests.gateway.conversations.client import END, Client
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import refusal


@pytest.fixture
def client(gateway, engine, ids):
    engine.script = [*ids("up"), END]
    return Client(gateway)


def test_turns_extend_and_add_up_to_a_sample(client, engine):
    assert [client.say("a"), client.say("a", "up", "b", max_tokens=1)] == ["started", "extended"]
    (branch,) = Conversation(**client.request("GET").json()).branches
    sampled = [(branch.token_ids[t.start : t.end], t.finish_reason) for t in branch.turns]
    assert sampled == [(engine.script, "stop"), (engine.script[:1], "length")]
    assert client.post("a").json()["choices"][0]["logprobs"] is None
    assert client.request("DELETE").status_code == 204
    refusal(client.request("GET"), 404)


@pytest.mark.parametrize(
    ("texts", "options", "shape"),
    [
        (("a", "up", "b"), {}, [2, 2]),
        (("a", "up", "edited", "up", "c"), {}, [2, 2]),
        (("a", "edited", "b"), {}, [1, 2]),
        (("a", "up", "b", "up", "c"), {"tools": TOOLS}, [1, 2]),
        (("a", "up", "b", "up", "c"), {"n": 2}, [3, 3]),
        (("a", "up", "b", "up", "c"), {"reasoning_effort": "none"}, [1, 2]),
    ],
    ids=["retry", "edited user", "edited reply", "changed tools", "n", "changed effort"],
)
def test_branches(client, texts, options, shape):
    client.say("a")
    client.say("a", "up", "b")
    assert client.say(*texts, **options) == "branched"
    assert client.shape() == shape


def test_concurrent_turns_branch(client, engine):
    client.say("a")
    engine.core_frozen = True
    with ThreadPoolExecutor() as pool:
        outcomes = pool.map(lambda text: client.say("a", "up", text), "bc")
        eventually(lambda: engine.running == 2)
        engine.core_frozen = False
    assert (sorted(outcomes), client.shape()) == (["branched", "extended"], [2, 2])


def test_replies_that_say_the_same_are_told_apart_by_their_reasoning(client, engine, ids, toy):
    for thought in ("red", "blue"):
        engine.script = [*ids(f"<think>{thought}</think>up"), END]
        client.say("a")
    reply = {"role": "assistant", "content": "up", "reasoning": "red"}
    client.say(messages=[{"role": "user", "content": "a"}, reply, {"role": "user", "content": "b"}])
    assert "red" in toy.decode(engine.last["token_ids"])


def test_a_prefilled_reply_is_extended(client):
    client.say("a", "Go ", continue_final_message=True)
    assert client.say("a", "Go up", "b") == "extended"


def test_a_failed_or_abandoned_turn_stores_nothing(client, engine, gateway):
    engine.script = [7, 0.02, CUT]
    assert "engine_failed" in client.post("a", stream=True).text
    engine.script = [7, HANG]
    body = json.dumps({"messages": [{"role": "user", "content": "a"}], "stream": True})
    with socket.create_connection(("127.0.0.1", gateway.port)) as raw:
        head = f"POST {client.path}/v1/chat/completions HTTP/1.1\r\ncontent-length: {len(body)}"
        raw.sendall(f"{head}\r\n\r\n{body}".encode())
        raw.recv(100)
    eventually(lambda: engine.running == 0)
    refusal(client.request("GET"), 404)


def test_a_conversation_keeps_to_its_key_and_its_engine(new_engine, new_gateway, ids):
    engines = [new_engine() for _ in range(3)]
    for engine in engines:
        engine.script = [*ids("up"), END]
    gateway = new_gateway(engines, "--api-key", "ann", "--api-key", "bo")
    ann, bo = Client(gateway, "same", "ann"), Client(gateway, "same", "bo")
    for turns in range(6):
        ann.say(*["a", "up"] * turns, "a")
    assert sorted(len(engine.requests) for engine in engines) == [0, 0, 6]
    refusal(bo.request("GET"), 404)
    refusal(bo.request("DELETE"), 404)
    assert ann.shape() == [6]


def test_a_full_store_refuses_new_conversations_and_idle_ones_expire(stack, monkeypatch, toy, ids):
    gateway = stack.enter_context(MemoryGateway(toy, conversation_bytes=24000))
    gateway.engines[0].script = [*ids("up"), END]
    first = Client(gateway)
    first.say("a")
    statuses = [Client(gateway).post("a").status_code for _ in range(60)]
    assert statuses[0] == 200 and statuses[-1] == 503
    assert first.say("a", "up", "b" * 80) == "extended"
    assert refusal(first.post("a", "up", "c" * 80), 413).code == "conversation_too_large"
    later = time.monotonic() + Settings().conversation_timeout
    monkeypatch.setattr("gateway.conversations.memory_store.monotonic", lambda: later)
    assert Client(gateway).say("a") == "started"
    refusal(first.request("GET"), 404)


@pytest.mark.tools
def test_replicas_share_a_store(new_engine, new_gateway, ids):
    engine = new_engine()
    engine.script = [*ids("up"), END]
    with redis_server() as redis:
        store = ("--store", f"redis://127.0.0.1:{redis.port}")
        one, two = (Client(new_gateway([engine], *store), "shared") for _ in range(2))
        one.say("a")
        assert two.say("a", "up", "b", stream=True) == "extended"
        one.gateway.kill()
        one.gateway.start().ready()
        assert one.say("a", "up", "b", "up", "c") == "extended"
        assert two.shape() == [3]

        redis.kill()
        assert refusal(two.post("a"), 503).code == "store_down"
        assert two.gateway.http.post("/v1/generate", json={"prompt": "a"}).status_code == 200
        redis.start()
        eventually(lambda: two.post("a").status_code == 200)
        assert one.request("DELETE").status_code == 204


@pytest.mark.tools
def test_a_full_redis_refuses_new_conversations(new_engine, new_gateway):
    with redis_server("--maxmemory", "100kb") as redis:
        gateway = new_gateway([new_engine()], "--store", f"redis://127.0.0.1:{redis.port}")
        assert refusal(Client(gateway).post("a"), 503).code == "store_full"


def test_more_of_a_cut_reply_keeps_its_ids(client, engine, ids):
    engine.script = [*ids("u"), *ids("p")]
    client.say("a", max_tokens=2)
    before = engine.last["token_ids"] + engine.script
    assert client.say("a", "up", continue_final_message=True, max_tokens=2) == "extended"
    assert engine.last["token_ids"] == before
    assert client.say("a", "upup", "b", max_tokens=2) == "extended"


def test_a_reply_that_was_cut_while_thinking_goes_on(client, engine, ids):
    def go_on(reasoning):
        reply = {"role": "assistant", "content": None, "reasoning": reasoning}
        messages = [{"role": "user", "content": "a"}, reply]
        return client.post(messages=messages, continue_final_message=True, max_tokens=2)

    engine.script = [*ids("<think>"), *ids("u"), *ids("p")]
    client.say("a", max_tokens=3)
    for reasoning in ("up", "upup"):
        before = engine.last["token_ids"] + engine.script
        engine.script = engine.script[-2:]
        assert go_on(reasoning).json()["choices"][0]["message"]["reasoning"] == "up"
        assert engine.last["token_ids"] == before
    assert go_on("edited").headers.get("x-conversation-turn") != "extended"


def test_a_call_is_recorded_whichever_fields_are_sent(client, engine, ids):
    engine.script = [*ids('<tool_call>{"name":"find","arguments":{}}</tool_call>'), END]
    client.say("a", tools=TOOLS, fields=["token_ids"])
    (branch,) = client.request("GET").json()["branches"]
    assert branch["turns"][0]["finish_reason"] == "tool_calls"


def test_the_model_can_be_looked_up(client, gateway):
    assert gateway.http.get(f"{client.path}/v1/models/toy").json()["id"] == "toy"
