"""A Redis keeps a model's conversations when its folder changes, and gives them to no other."""

import base64
import json
import subprocess

import pytest

from detok import Tokenizer
from gateway.conversations.namespaces import are_from
from gateway.conversations.turns import Turn, make_record
from tests.gateway.conversations import stored_chains
from tests.gateway.conversations.client import END, Client
from tests.gateway.conversations.responder import Responder
from tests.gateway.conversations.stored_runs import (
    FOLDER,
    KEYS,
    MODEL,
    TOOLS,
    as_in,
    export,
    play,
    running,
)
from tests.gateway.conversations.stores import *  # noqa: F403
from tests.gateway.conversations.stores import serving
from tests.support.toy import make_toy_model

pytestmark = pytest.mark.tools

LAST_WITH_PATHS = "92a1e28"
RUNS = json.loads((FOLDER / "74e1aea.json").read_text())
CHAINS = json.loads((stored_chains.CHAINS / "f6fc40e.json").read_text())
OLD_PATH = "example/frozen"
ADMIN = {"authorization": "Bearer root"}


@pytest.fixture(scope="module")
def frozen():
    return Tokenizer.load(MODEL)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """It has the same markers, and other words."""
    words = "up blue Hello sky user one two three four five assistant system yellow down"
    return Tokenizer.load(make_toy_model(tmp_path_factory.mktemp("other"), words))


@pytest.fixture
def serve(stack, shared_redis, frozen):
    def serve(path, tokenizer=frozen, **options):
        keys = {"api_key": KEYS, "admin_key": "root"}
        gateway = stack.enter_context(
            serving(tokenizer, shared_redis.url, path=path, **keys, **options)
        )
        gateway.engines[0].tokenizer = tokenizer
        return gateway

    return serve


def load_old(client, path=OLD_PATH, runs=RUNS):
    for key, records in runs["lists"].items():
        client.rpush(key.replace(OLD_PATH, path), *map(base64.b64decode, records))


def listed(gateway, **query):
    reply = gateway.http.get("/conversations", params=query, headers=ADMIN)
    return [each["id"] for each in reply.json()["data"]]


def test_a_model_keeps_its_conversations_and_replies_on_another_folder(serve):
    before = serve("/runs/step-1")
    Client(before, "a", "ann").say("a")
    first = Responder(before, "ann").say("a")
    after = serve("/runs/step-2")
    assert Client(after, "a", "ann").say("a", "up", "b") == "extended"
    client = Responder(after, "ann")
    client.say("b", first)
    assert (client.turns, Client(before, "a", "ann").shape()) == (["extended"], [2])


@pytest.mark.parametrize("path", ["/runs/step-1", "/runs/step-2"])
@pytest.mark.parametrize("differs", ["tokenizer", "name"])
def test_another_model_has_none_of_them(serve, other, path, differs):
    before = serve("/runs/step-1")
    Client(before, "a", "ann").say("a")
    first = Responder(before, "ann").say("a")
    after = serve(path, other) if differs == "tokenizer" else serve(path, name="second")
    assert listed(after) == listed(after, kind="replies") == []
    assert Client(after, "a", "ann").say("a", "up", "b") == "started"
    reason = Responder(after, "ann").post("b", first).headers["x-conversation-reason"]
    assert reason == "the previous reply is another model's"
    assert Client(before, "a", "ann").shape() == [1]


@pytest.mark.parametrize(
    "old_path", ["s3://bucket/model", "/runs/a:b/step-1", "/runs/2027-01-09T12:30:00Z", "/m/", "m"]
)
def test_an_earlier_path_is_told_from_the_ids_after_it(serve, shared_redis, old_path):
    load_old(shared_redis, old_path)
    assert listed(serve("/runs/step-2")) == sorted(step["id"] for step in RUNS["steps"])


@pytest.mark.parametrize("commit", ["3ef64c6", "74e1aea"])
def test_what_an_earlier_release_stored_opens_on_another_folder(serve, shared_redis, commit):
    runs = json.loads((FOLDER / f"{commit}.json").read_text())
    load_old(shared_redis, runs=runs)
    gateway = serve("/runs/step-2")
    gateway.engines[0].adapters = {"tuned"}
    assert listed(gateway) == sorted(step["id"] for step in runs["steps"])
    for step in runs["steps"]:
        found = export(gateway, step)
        assert as_in(step["before"], found) == step["before"]
        for branch in found["branches"]:
            spans = [
                {"version": None, "start": t["start"], "end": t["end"]} for t in branch["turns"]
            ]
            assert branch["weight_versions"] == spans
        turn = play(gateway, gateway.engines[0], step).headers["x-conversation-turn"]
        assert turn == "extended", step["id"]


def test_so_do_its_stored_replies(serve, shared_redis):
    stored_chains.restore(shared_redis, CHAINS["keys"])
    gateway = serve("/runs/step-2")
    assert len(listed(gateway, kind="replies")) == 2
    for step in CHAINS["steps"]:
        found = stored_chains.play(gateway, gateway.engines[0], step)[1]
        assert as_in(step["turn"], found) == step["turn"]


@pytest.mark.parametrize("path", [OLD_PATH, "/runs/step-2"])
def test_another_tokenizer_gets_none_of_an_earlier_releases(serve, shared_redis, other, path):
    load_old(shared_redis)
    assert listed(serve(path, other)) == []
    assert len(listed(serve("/runs/step-3"))) == len(RUNS["steps"])


def test_replies_that_are_all_calls_are_recognised_by_their_prompts(serve, shared_redis):
    load_old(shared_redis)
    shared_redis.delete(
        *(key for key in RUNS["lists"] if not key.endswith((":tools", ":call ids")))
    )
    assert listed(serve("/runs/step-2")) == ["call ids", "tools"]


@pytest.mark.shared
@pytest.mark.parametrize("name", ["llama2", "mistral-v3"])
def test_so_are_those_of_a_tokenizer_that_adds_spaces(data, load, frozen, name):
    tokenizer = load(data / "tokenizers" / name)
    prompt = tokenizer.encode("<s>Say hello.</s>Hello.<s>And again?</s>", add_special_tokens=False)
    turn = Turn(version=1, id="a", parent=None, key=b"", details=[], finish_reason="stop")
    records = [make_record(turn, prompt, [], [])]
    assert are_from(records, tokenizer, is_likely=False)
    assert not are_from(records, frozen, is_likely=False)


def test_a_reply_between_markup_and_a_stop_string_is_recognised(serve, shared_redis, frozen):
    before = serve("/runs/step-1")
    before.engines[0].script = frozen.encode("<think></think>up END", add_special_tokens=False)
    Client(before, "a", "ann").say("a", stop="END")
    shared_redis.delete("tokenwire:conversation:namespaces")  # An earlier release had none.
    assert listed(serve("/runs/step-2")) == ["a"]


def test_other_tools_are_not_blamed_on_an_earlier_releases_messages(serve, shared_redis):
    load_old(shared_redis)
    response = Client(serve(OLD_PATH), "branches", "ann").post("a", tools=TOOLS)
    assert "tools" in response.headers["x-conversation-reason"]


def test_of_two_earlier_paths_the_served_name_is_the_models_own(serve, shared_redis):
    load_old(shared_redis)
    load_old(shared_redis, "/models/large")
    assert listed(serve("/runs/step-2", name=OLD_PATH))


def test_a_model_that_is_named_by_its_path_never_had_another(serve, shared_redis):
    load_old(shared_redis)
    assert listed(serve("/models/large", name="/models/large")) == []


def test_of_two_earlier_paths_the_operator_chooses(serve, shared_redis, other, caplog):
    load_old(shared_redis)
    load_old(shared_redis, "/models/large")
    assert listed(serve("/runs/step-2")) == []
    assert "--conversation-namespace" in caplog.text
    assert listed(serve("/runs/step-2", conversation_namespace=OLD_PATH))
    assert listed(serve("/runs/step-3"))
    assert listed(serve("/runs/step-3", other, conversation_namespace=OLD_PATH)) == []


def test_old_and_new_replicas_share_conversations_during_an_upgrade(stack, frozen):
    if subprocess.run(
        ["git", "cat-file", "-e", LAST_WITH_PATHS], cwd=FOLDER, check=False
    ).returncode:
        pytest.skip("This checkout lacks the earlier release.")
    store, engine, old = stack.enter_context(running(LAST_WITH_PATHS))
    engine.script = [*frozen.encode("up", add_special_tokens=False), END]
    Client(old, "before", "ann").say("a")
    url = f"redis://127.0.0.1:{store.port}"
    new = stack.enter_context(serving(frozen, url, path="/runs/step-2", api_key=KEYS))
    Client(new, "during", "ann").say("a", metadata={"a": "b"})
    for name in ("before", "during"):
        on_old, on_new = Client(old, name, "ann"), Client(new, name, "ann")
        assert on_new.say("a", "up", "b", stop="x") == "extended"
        body = {"metadata": {"reward": 1}}
        new.http.post(f"{on_new.path}/metadata", json=body, headers=on_new.headers)
        assert on_old.say("a", "up", "b", "up", "c") == "extended"
        assert on_new.say("a", "up", "b", "up", "c", "up", "d") == "extended"
        seen_by_old, seen_by_new = on_old.request("GET").json(), on_new.request("GET").json()
        assert as_in(seen_by_old, seen_by_new) == seen_by_old
        (branch,) = seen_by_new["branches"]
        assert [bool(turn["sampling"]) for turn in branch["turns"][1:]] == [True, False, True]
        assert seen_by_new["metadata"] == {"reward": 1}
        assert on_old.request("DELETE").status_code == 204
        assert on_new.request("GET").status_code == 404

    by_old, by_new = Responder(old, "ann"), Responder(new, "ann")
    last = by_new.say("c", by_old.say("b", by_new.say("a")))
    assert (by_old.turns, by_new.turns) == (["extended"], ["started", "extended"])
    assert by_old.shape(last) == by_new.shape(last) == [3]
