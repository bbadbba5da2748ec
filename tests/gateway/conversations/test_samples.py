"""Conversations and stored replies as a trainer gets them, in either store."""

import json
from functools import partial
from hashlib import sha256

import pytest

from gateway.conversations.sample_tree import MAX_METADATA_BYTES
from gateway.engines.base import Delta, TokenInfo
from gateway.engines.experts import ExpertRows
from schemas.conversations import Conversation, ConversationList
from tests.gateway.conversations.client import END, Client, user
from tests.gateway.conversations.responder import Responder
from tests.gateway.conversations.stores import *  # noqa: F403
from tests.gateway.conversations.stores import serving
from tests.support.experts import decoded, routing
from tests.support.sse import refusal

ANN, BO = (sha256(key).hexdigest() for key in (b"ann", b"bo"))


@pytest.fixture
def gateway(toy, store):
    with serving(toy, store, api_key=["ann", "bo"], admin_key="root") as gateway:
        yield gateway


@pytest.fixture
def engine(gateway):
    return gateway.engines[0]


def call(gateway, key, method, path, body=None, **query):
    headers = {"authorization": f"Bearer {key}"}
    return gateway.http.request(method, path, json=body, params=query, headers=headers)


@pytest.fixture
def ann(gateway):
    return partial(call, gateway, "ann")


@pytest.fixture
def admin(gateway):
    return partial(call, gateway, "root")


def exported(caller, name, **query):
    response = caller("GET", f"/conversations/{name}", **query)
    assert response.status_code == 200, response.text
    return Conversation(**response.json())


def lines(admin, **query):
    response = admin("GET", "/conversations", export=True, **query)
    assert response.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in response.text.splitlines()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("base", ["/conversations/a", ""])
def test_a_branch_says_which_weights_sampled_each_id(gateway, engine, ann, base, stream):
    client = Responder(gateway, "ann", base)
    engine.logprobs_mode = "processed_logprobs"
    gateway.call(lambda: engine.note_weights("1"))
    first = client.say("a", stream=stream)
    engine.script = [20, 21, lambda: engine.note_weights("2"), 22, END]
    last = client.say("b", first, stream=stream)
    (branch,) = exported(ann, "a" if base else last["id"]).branches
    spans = [(s.version, branch.token_ids[s.start : s.end]) for s in branch.weight_versions]
    assert spans[1:] == [("1", [20, 21]), ("2", [22, END])]
    assert (spans[0][0], sum(len(ids) for _, ids in spans)) == ("1", sum(branch.mask))
    assert branch.logprobs_mode == "processed_logprobs"
    one, two = branch.turns
    assert (one.parent, two.parent) == (None, one.id)
    assert [one.response_id, two.response_id] == [first["id"], last["id"]]


def test_turns_that_differ_in_their_logprobs_leave_the_branch_no_kind(gateway, engine, ann):
    client = Client(gateway, "a", "ann")
    engine.logprobs_mode = "raw_logprobs"
    client.say("a")
    engine.logprobs_mode = "processed_logprobs"
    client.say("a", "up", "b")
    (branch,) = exported(ann, "a").branches
    assert branch.logprobs_mode is None
    assert [turn.logprobs_mode for turn in branch.turns] == ["raw_logprobs", "processed_logprobs"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": [user("a")], "max_tokens": 9}),
        ("responses", {"input": "a", "max_output_tokens": 9}),
        ("messages", {"messages": [user("a")], "max_tokens": 9, "model": "toy"}),
    ],
)
def test_a_turn_has_the_id_settings_and_metadata_of_its_request(ann, path, body):
    metadata = {"user_id": "æpromptĀ 철\n"}
    body = body | {"temperature": 0.7, "metadata": metadata}
    reply = ann("POST", f"/conversations/a/v1/{path}", body).json()
    ((turn,),) = (branch.turns for branch in exported(ann, "a").branches)
    assert (turn.response_id, turn.metadata, turn.adapter) == (reply["id"], metadata, None)
    settings = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "max_tokens": 9, "seed": None}
    assert turn.sampling.items() >= settings.items()


def test_each_choice_has_its_seed_and_shares_the_rest(gateway, engine, ann):
    engine.adapters = {"tuned"}
    Client(gateway, "a", "ann").say("a", n=2, seed=5, model="tuned", metadata={"k": 1}, stop="zz")
    turns = [branch.turns[0] for branch in exported(ann, "a").branches]
    assert [turn.sampling["seed"] for turn in turns] == [r.sampling.seed for r in engine.requests]
    assert [(t.adapter, t.metadata, t.sampling["stop"]) for t in turns] == [
        ("tuned", {"k": 1}, ["zz"])
    ] * 2


def test_a_shared_turn_can_be_masked_in_all_branches_but_one(gateway, engine, ann):
    client = Client(gateway, "a", "ann")
    client.say("a")
    client.say("a", "up", "b", n=3)
    size = len(engine.script)
    assert [sum(b.mask) for b in exported(ann, "a").branches] == [2 * size] * 3
    once = exported(ann, "a", mask_shared=True).branches
    assert [sum(b.mask) for b in once] == [2 * size, size, size]
    assert all(b.mask[b.turns[1].start :] == [1] * size for b in once)


@pytest.mark.parametrize("base", ["/conversations/a", ""])
def test_metadata_is_merged_into_a_conversation_or_a_turn(gateway, ann, admin, base):
    client = Responder(gateway, "ann", base)
    first = client.say("a", metadata={"step": "0"})
    last = client.say("b", first)
    name = "a" if base else last["id"]
    path = f"/conversations/{name}/metadata"
    ann("POST", path, {"metadata": {"reward": 0, "drop": 1, "big": 10**30}})
    merged = admin("POST", path, {"metadata": {"reward": 0.5, "drop": None}}).json()
    assert merged == {"metadata": {"reward": 0.5, "big": 10**30}}
    ann("POST", path, {"metadata": {"reward": 1}, "turn": first["id"]})
    turn_id = exported(ann, name).branches[0].turns[1].id
    ann("POST", path, {"metadata": {"judge": ["a\nb"]}, "turn": turn_id})

    client.say("c", last)
    assert client.turns == ["started", "extended", "extended"]
    conversation = exported(ann, name)
    assert conversation.metadata == merged["metadata"]
    assert [turn.metadata for turn in conversation.branches[0].turns] == [
        {"step": "0", "reward": 1},
        {"judge": ["a\nb"]},
        {},
    ]
    assert refusal(ann("POST", path, {"metadata": {}, "turn": "x"}), 404).code == "turn_not_found"
    refusal(call(gateway, "bo", "POST", path, {"metadata": {"reward": 9}}), 404)


def test_metadata_has_a_limit(gateway, ann):
    client, half = Client(gateway, "a", "ann"), "x" * (MAX_METADATA_BYTES // 2)
    assert refusal(client.post("a", metadata={"a": half * 2}), 400).param == "metadata"
    path = "/conversations/a/metadata"
    refusal(ann("POST", path, {"metadata": {"a": 1}}), 404)
    client.say("a")
    assert ann("POST", path, {"metadata": {"a": half}}).status_code == 200
    assert refusal(ann("POST", path, {"metadata": {"b": half}}), 400).param == "metadata"
    assert exported(ann, "a").metadata == {"a": half}

    path = f"/conversations/{Responder(gateway, 'ann').say('a')['id']}/metadata"
    statuses = [ann("POST", path, {"metadata": {"a": half}}).status_code for _ in range(8)]
    assert statuses == [200] * 7 + [413]


def test_an_admin_lists_every_keys_conversations_by_prefix(gateway, admin):
    for key, name in [("bo", "r*:2"), ("ann", "r*:1"), ("bo", "r*:1"), ("ann", "rx:1")]:
        Client(gateway, name, key).say("a")
    Client(gateway, "other:toy:r*:3", "ann").say("a")
    found, after = [], ""
    while after is not None:
        reply = admin("GET", "/conversations", prefix="r*:", limit=2, after=after)
        page = ConversationList(**reply.json())
        found.append([(each.id, each.owner) for each in page.data])
        after = page.next
    assert found == [sorted([("r*:1", ANN), ("r*:1", BO)]), [("r*:2", BO)]]
    assert len(admin("GET", "/conversations").json()["data"]) == 5
    assert refusal(admin("GET", "/conversations", limit=0), 400).param == "limit"
    assert "'prefix'" in refusal(admin("GET", "/conversations", prefx="r"), 400).message


def test_a_long_page_has_each_name_once_and_in_order(gateway, admin, monkeypatch):
    names = [(f"{number * 7 % 3000:04}", ANN) for number in range(3000)]

    async def scan(namespace, prefix):
        for start in range(0, len(names), 500):
            yield names[start : start + 600]

    monkeypatch.setattr(gateway.parts.conversations.store, "names", scan)
    page = ConversationList(**admin("GET", "/conversations", limit=2000).json())
    rest = ConversationList(**admin("GET", "/conversations", after=page.next).json())
    assert [(each.id, each.owner) for each in page.data + rest.data] == sorted(names)
    assert (len(page.data), rest.next) == (2000, None)


def test_an_admin_tells_two_keys_apart_and_a_holder_sees_only_its_own(gateway, ann, admin):
    for key in ("ann", "bo"):
        Client(gateway, "same", key).say(key)
    Client(gateway, "only", "bo").say("a")
    assert exported(admin, "only").owner == BO
    assert refusal(admin("DELETE", "/conversations/same"), 409).code == "several_owners"
    assert exported(admin, "same", owner=ANN) == exported(ann, "same")
    assert exported(admin, "same", owner=BO).branches != exported(ann, "same").branches
    refusal(ann("GET", "/conversations"), 401)
    refusal(ann("GET", "/conversations/only"), 404)
    for method in ("GET", "DELETE"):
        refusal(ann(method, "/conversations/only", owner=BO), 403)
    assert admin("DELETE", "/conversations/same", owner=BO).status_code == 204
    assert exported(admin, "same").owner == ANN


def test_an_export_of_many_goes_on_past_one_that_is_damaged_or_gone(gateway, admin, monkeypatch):
    monkeypatch.setattr("schemas.conversations.MAX_PAGE", 3)
    for name in "abcde":
        Client(gateway, name, "ann").say("a", n=2)
    whole = [admin("GET", f"/conversations/{name}").json() for name in "abcde"]
    store = gateway.parts.conversations.store
    read = store.read

    async def read_after_harm(name, hold):
        if name.endswith(":b"):
            await store.force(name, b"\xc1 damaged")
            await store.delete(name[:-1] + "c")
        return await read(name, hold)

    monkeypatch.setattr(store, "read", read_after_harm)
    a, b, c, *rest = lines(admin)
    assert [a, *rest] == [whole[0], *whole[3:]]
    assert (b["id"], b["error"]["code"]) == ("b", "conversation_unreadable")
    assert (c["id"], c["error"]["code"]) == ("c", "conversation_not_found")
    assert lines(admin, prefix="none") == []


def test_chains_of_replies_are_listed_exported_and_deleted_by_their_first(gateway, admin):
    client = Responder(gateway, "ann")
    first, second, _ = client.chain("a", "b", "c")
    client.say("fork", first)
    gone, kept = client.chain("a", "b")
    client.request("DELETE", gone)
    body = {"model": "toy", "max_tokens": 9, "messages": [user("a")], "thread": {"type": "create"}}
    thread = call(gateway, "bo", "POST", "/v1/messages", body).json()

    assert lines(admin) == []
    shapes = {
        line["id"]: [len(branch["turns"]) for branch in line["branches"]]
        for line in lines(admin, kind="replies")
    }
    assert shapes == {first["id"]: [2, 3], kept["id"]: [2], thread["id"]: [1]}
    assert [line["owner"] for line in lines(admin, kind="replies", prefix="msg_")] == [BO]
    assert admin("DELETE", f"/conversations/{first['id']}").status_code == 204
    assert not client.has(second)
    assert len(admin("GET", "/conversations", kind="replies").json()["data"]) == 2


def with_experts_and_masks(request):
    ids = [20 + (request.sampling.seed or 0), 21, END]
    for i in ids[:-1]:
        yield Delta("", [i], None, [TokenInfo(-0.5, [], None, [i, i + 1])])
    rows = ExpertRows.of(routing(request.prompt + ids, layers=64))
    yield Delta("", [END], "stop", [TokenInfo(-0.5, [])], routed_experts=rows)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("base", ["/conversations/a", ""])
def test_experts_and_masks_are_exported(gateway, engine, ann, base, stream):
    client = Responder(gateway, "ann", base)
    last = client.say("a")  # The next turn has the experts that this one lacks.
    (before,) = exported(ann, "a" if base else last["id"]).branches
    assert (before.routed_experts, before.sampling_masks) == (None, None)
    engine.script = with_experts_and_masks
    for text in "bcd":
        last = client.say(text, last, stream=stream)
    (branch,) = exported(ann, "a" if base else last["id"]).branches
    assert decoded(branch.routed_experts) == routing(branch.token_ids, layers=64).tolist()
    expected = [None] * len(branch.token_ids)
    for turn in branch.turns[1:]:
        expected[turn.start : turn.end] = [[20, 21], [21, 22], None]
    assert branch.sampling_masks == expected


def test_experts_take_room_once_however_many_turns_and_choices_repeat_them(toy, store):
    # A row takes 256 bytes, so that the first prompt's take over half of a conversation's room.
    with serving(toy, store, conversation_bytes=16 * 450_000) as gateway:
        gateway.engines[0].script = with_experts_and_masks
        client = Client(gateway, "a")
        messages = client.grow([user("x" * 1000)], n=4, seed=1)
        for _ in range(10):
            messages = client.grow([*messages, user("b")], "extended")
        branches = client.request("GET").json()["branches"]
    assert len(branches) == 4
    for branch in branches:
        assert decoded(branch["routed_experts"]) == routing(branch["token_ids"], 0, 64).tolist()
