"""What a key has stored stays in use when the key joins a team, and when it is then replaced."""

import asyncio
import time

import pytest

from gateway.conversations.memory_store import MemoryStore
from gateway.conversations.stores import StoreDownError
from gateway.team import owner_of_team
from harness.servers import eventually
from tests.gateway.conversations.client import END, Client, user
from tests.gateway.conversations.responder import Responder
from tests.gateway.conversations.stores import *  # noqa: F403
from tests.gateway.conversations.stores import serving
from tests.support.sse import refusal
from tests.support.teams import change_teams, digest, finish, key, write_teams


@pytest.fixture
def start(stack, toy, tmp_path_factory):
    """Starts a replica with a file of its own, at which `ann` and `bo` are keys in any case."""

    def start(store, **teams):
        path = write_teams(tmp_path_factory.mktemp("teams") / "teams.toml", **teams)
        options = {"teams": path, "api_key": ["ann", "bo"], "admin_key": "admin"}
        return stack.enter_context(serving(toy, store, **options))

    return start


def join(gateway, **teams):
    change_teams(gateway, **teams)
    finish(gateway, gateway.parts.conversations.joining.wait())


def in_thread(gateway, name, previous=None):
    thread = (
        {"type": "continue", "previous_message_id": previous} if previous else {"type": "create"}
    )
    body = {"model": "toy", "max_tokens": 9, "messages": [user("a")], "thread": thread}
    reply = gateway.http.post("/v1/messages", json=body, headers=key(name))
    assert reply.status_code == 200, reply.text
    return reply.json()["id"], reply.headers["x-conversation-turn"]


def listed(gateway, **query):
    found = gateway.http.get("/conversations", params=query, headers=key("admin")).json()["data"]
    return [(entry["id"], entry["team"]) for entry in found]


def test_all_that_a_key_stored_opens_with_the_key_that_replaces_it(start, store):
    gateway = start(store, red=["red"])
    history = Client(gateway, "run", "ann").grow([user("a")])
    *_, last = chain = Responder(gateway, "ann").chain("a", "b")
    (teams_own,) = Responder(gateway, "red").chain("c")
    message, _ = in_thread(gateway, "ann")

    change_teams(gateway, red=["red", "ann"])
    change_teams(gateway, red=["new"], blue=["ann"])
    client, responder = Client(gateway, "run", "new"), Responder(gateway, "new")
    client.grow([*history, user("b")], "extended")
    assert client.shape() == [2]
    assert all(map(responder.has, [*chain, teams_own]))
    assert responder.shape(responder.say("c", last)) == [3] and responder.turns == ["extended"]
    assert in_thread(gateway, "new", message)[1] == "extended"
    assert listed(gateway) == listed(gateway, team="red") == [("run", "red")]
    assert (chain[0]["id"], "red") in listed(gateway, kind="replies")

    assert listed(gateway, team="blue") == listed(gateway, team="blue", kind="replies") == []
    refusal(Client(gateway, "run", "ann").request("GET"), 404)
    assert not Responder(gateway, "ann").has(last)

    assert client.request("DELETE").status_code == 204 and listed(gateway) == []
    assert responder.request("DELETE", chain[0]).status_code == 200 and not responder.has(chain[0])


def test_a_key_that_stands_alone_again_has_nothing_of_its_team(start, store):
    gateway = start(store)
    Client(gateway, "run", "ann").say("a")
    join(gateway, red=["ann", "red"])
    (response,) = Responder(gateway, "red").chain("a")
    time.sleep(0.01)  # Redis tells the two changes apart by the millisecond.
    join(gateway, red=["red"])
    assert not Responder(gateway, "ann").has(response)
    assert Client(gateway, "run", "ann").say("b") == "started"
    assert listed(gateway, team="red") == [("run", "red")] and len(listed(gateway)) == 2


def test_two_keys_that_had_one_id_each_keep_their_conversation(start, store):
    gateway = start(store)
    clients = [Client(gateway, "run", name) for name in ("ann", "bo")]
    histories = [client.grow([user(str(i))]) for i, client in enumerate(clients)]
    join(gateway, red=["ann", "bo"])
    for client, history in zip(clients, histories, strict=True):
        client.grow([*history, user("more")], "extended")
        assert client.shape() == [2]


def test_turns_that_are_under_way_as_their_key_joins_are_stored_for_the_team(start, store, ids):
    gateway = start(store)
    history = Client(gateway, "run", "ann").grow([user("a")])
    (first,) = Responder(gateway, "ann").chain("a")
    (engine,), chat = gateway.engines, "/conversations/run/v1/chat/completions"
    engine.script = [1.0, *ids("up"), END]
    running = [
        gateway.start(chat, {"messages": [*history, user("b")]}, key("ann")),
        gateway.start(
            "/v1/responses", {"input": "b", "previous_response_id": first["id"]}, key("ann")
        ),
    ]

    async def both_run():
        while engine.load < 2:
            await asyncio.to_thread(time.sleep, 0.001)

    finish(gateway, both_run())
    join(gateway, red=["ann", "red"])
    gateway.pass_time(1)
    assert [reply.finish().status_code for reply in running] == [200, 200]
    assert Client(gateway, "run", "red").shape() == Responder(gateway, "red").shape(first) == [2]


def test_the_admin_names_a_team_where_several_have_an_id(start):
    gateway = start("memory", red=["red"], blue=["blue"])
    for name in ("red", "blue"):
        Client(gateway, "run", name).say(name)

    def read(name, **query):
        return gateway.http.get("/conversations/run", params=query, headers=key(name))

    assert "?team=" in refusal(read("admin"), 409).message
    export = read("admin", team="blue").json()
    assert (export["team"], export["owner"]) == ("blue", owner_of_team("blue"))
    assert read("blue", team="blue").json() == export
    refusal(read("red", team="blue"), 403)
    change_teams(gateway, red=["red"])
    assert listed(gateway, team="blue") == [("run", None)]


def test_a_key_that_is_listed_by_the_digest_of_its_line_brings_its_belongings(start):
    gateway = start("memory")
    (response,) = Responder(gateway, "ann").chain("a")
    join(gateway, red=["red", "sha256:" + digest("ann\n")])
    assert Responder(gateway, "ann").has(response) and Responder(gateway, "red").has(response)
    change_teams(gateway, red=["sha256:" + digest("ann\n")])
    keyring = gateway.parts.keyring
    assert ([*keyring.members], [*keyring.lone]) == ([digest("ann")], [digest("bo")])


def test_a_key_that_came_and_went_while_the_store_was_down_is_not_forgotten(start, monkeypatch):
    async def fail(*_):
        raise StoreDownError

    gateway = start("memory")
    Client(gateway, "run", "ann").say("a")
    with monkeypatch.context() as patch:
        patch.setattr(MemoryStore, "hand_over", fail)
        join(gateway, red=["ann"])
        join(gateway, red=["new"], blue=["ann"])
    assert Client(gateway, "run", "new").shape() == [1]


@pytest.mark.parametrize("seconds", [3, 600], ids=["hung", "large"])
def test_a_slow_store_holds_up_only_the_first_requests_after_a_join(start, monkeypatch, seconds):
    async def slow(*_):
        await asyncio.sleep(seconds)
        raise StoreDownError

    def is_answered_at_once():
        body = {"input": "a", "previous_response_id": "resp_" + "0" * 32}
        return gateway.start("/v1/responses", body, key("ann")).is_done

    gateway = start("memory")
    monkeypatch.setattr(MemoryStore, "hand_over", slow)
    change_teams(gateway, red=["ann"])
    assert not is_answered_at_once()
    gateway.pass_time(5)
    assert is_answered_at_once()


@pytest.mark.tools
def test_a_replica_that_has_not_heard_yet_works_on_the_same_data(start, shared_redis):
    behind = start(shared_redis.url)
    history = Client(behind, "run", "ann").grow([user("a")])
    (first,) = Responder(behind, "ann").chain("a")
    ahead = start(shared_redis.url, red=["ann", "red"])
    assert Client(ahead, "run", "red").shape() == [1]

    Client(behind, "run", "ann").grow([*history, user("b")], "extended")
    Responder(behind, "ann").say("b", first)
    assert Client(ahead, "run", "red").shape() == Responder(ahead, "red").shape(first) == [2]
    assert not Responder(behind, "bo").has(first)
    time.sleep(0.01)
    assert not Responder(start(shared_redis.url), "ann").has(first)


@pytest.mark.tools
def test_a_key_that_left_loses_its_team_on_a_replica_that_never_saw_it_join(start, shared_redis):
    behind, ahead = start(shared_redis.url), start(shared_redis.url)
    time.sleep(0.01)
    join(ahead, red=["ann", "red"])
    (secret,) = Responder(ahead, "red").chain("a")
    assert Responder(behind, "ann").has(secret)
    change_teams(ahead, red=["red"])
    eventually(lambda: ahead.settle() or not Responder(behind, "ann").has(secret))
    assert Responder(ahead, "red").has(secret)


@pytest.mark.tools
def test_redis_moves_long_chains_with_their_costs_and_lifetimes(start, shared_redis):
    gateway, prefix = start(shared_redis.url), "tokenwire:conversation:"
    ann, red, replies = digest("ann"), owner_of_team("red"), gateway.parts.conversations.replies
    Client(gateway, "run", "ann").say("a")

    async def keep_chain():
        for number in range(300):
            assert await replies.keep(ann, f"r{number}", f"r{number - 1}" if number else "", {})

    def costs(owner):
        places = (("reply-owners", owner), (f"costs:{owner}", ""))
        return [int(shared_redis.hget(prefix + name, field) or 0) for name, field in places]

    finish(gateway, keep_chain())
    before = costs(ann)
    join(gateway, red=["ann"])
    assert (costs(ann), costs(red)) == ([0, 0], before) and all(before)
    assert all(shared_redis.ttl(name) > 0 for name in shared_redis.scan_iter())
    assert len(finish(gateway, replies.use(red, "r299"))) == 300
