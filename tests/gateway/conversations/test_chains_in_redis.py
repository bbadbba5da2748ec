"""Stored responses on two replicas that share a real Redis."""

import contextlib

import pytest
import redis

from harness.scripted import ScriptedVllm
from harness.servers import redis_server, tokenwire
from tests.gateway.conversations.client import END, Client
from tests.gateway.conversations.responder import Responder, long_history
from tests.support.sse import refusal

pytestmark = pytest.mark.tools

DOCUMENTED_RIGHTS = "reset on nopass ~tokenwire:conversation:* +@all -@dangerous"


@pytest.fixture(scope="module")
def replicas(toy_folder, toy):
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(redis_server())
        admin = stack.enter_context(redis.Redis("127.0.0.1", server.port))
        admin.execute_command(f"ACL SETUSER gateway {DOCUMENTED_RIGHTS}")
        engine = stack.enter_context(ScriptedVllm(toy_folder, toy))
        store = f"redis://gateway:unused@127.0.0.1:{server.port}"
        arguments = ["--upstream", engine.url, "--store", store]
        gateways = [stack.enter_context(tokenwire(*arguments)) for _ in range(2)]
        yield admin, engine, [gateway.ready() for gateway in gateways]
        assert not any("Traceback" in gateway.log for gateway in gateways)


@pytest.fixture
def admin(replicas):
    admin = replicas[0]
    admin.config_set("maxmemory", 0)
    admin.execute_command(f"ACL SETUSER gateway {DOCUMENTED_RIGHTS}")
    admin.flushall()
    return admin


@pytest.fixture
def engine(replicas, ids):
    engine = replicas[1]
    engine.reset()
    engine.script = [*ids("<think>hm</think>u"), *ids("p"), END]
    return engine


@pytest.fixture
def gateways(replicas, admin, engine):
    return replicas[2]


def test_any_replica_serves_any_turn(gateways, engine):
    one, two = map(Responder, gateways)
    first = one.say("a")
    second = two.say("b", first, stream=True)
    last = one.say("c", second)
    two.say("fork", first)
    assert (one.turns, two.turns) == (["started", "extended"], ["extended", "branched"])
    (branch,) = two.branches(last)
    sampled = [branch["token_ids"][turn["start"] : turn["end"]] for turn in branch["turns"]]
    assert (sampled, one.shape(first)) == ([engine.script] * 3, [2, 3])
    assert one.request("GET", second).json() == second
    assert len(two.request("GET", last, "/input_items").json()["data"]) == 7
    assert two.request("DELETE", last).status_code == 200
    assert not one.has(last)


@pytest.mark.parametrize("rights", ["+info", "-info"])
def test_a_full_redis_fails_no_response_and_no_conversation(gateways, admin, rights):
    admin.execute_command(f"ACL SETUSER gateway {rights}")
    client, named = Responder(gateways[0]), Client(gateways[1])
    named.say("a")
    admin.config_set("maxmemory", admin.info("memory")["used_memory"] + 2_000_000)
    large = [client.say(long_history(45_000), truncation="auto") for _ in range(30)]
    assert all(response["store"] for response in large)
    assert [client.has(large[0]), client.has(large[-1])] == [False, True]

    admin.config_set("maxmemory", admin.info("memory")["used_memory"] - 200_000)
    assert named.say("a", "up", "b") == "extended"
    assert Client(gateways[1]).say("a") == "started"
    assert (named.shape(), client.has(large[-1])) == ([2], True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_store_that_is_down_fails_only_what_needs_it(gateways, admin, stream):
    client = Responder(gateways[0])
    first = client.say("a")
    admin.execute_command("ACL SETUSER gateway -@all")
    response = client.say("a", stream=stream)
    assert (response["status"], response["store"]) == ("completed", False)
    for reply in (client.post("b", first), client.request("GET", first)):
        assert refusal(reply, 503).code == "store_down"
    assert gateways[0].metric("tokenwire_stored_replies_total", result="failed") > 0
