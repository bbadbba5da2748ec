"""What `model` chooses on each route, and what a team may choose."""

import json
from unittest import mock

import msgspec
import pytest

from detok import Tokenizer
from gateway.engines.base import EngineRequest, Fault, Sampling
from gateway.engines.link_messages import PATH, VERSION, decode_step
from gateway.errors import StartupError
from gateway.server.assembly import Gateway
from gateway.serving.models import BROKEN, LOADING, AbsentModel
from gateway.settings import Settings
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import generate, refusal
from tests.support.toy import make_toy_model

TEAMS = {
    "all": None,
    "sun": ["toy"],
    "moon": ["luna", "crater"],
    "tuner": ["tuned"],
    "tuners": ["tuned", "crater"],
    "vague": ["default"],
}
HELLO = [{"role": "user", "content": "Hello moon"}]
BODIES = {
    "/v1/generate": {"prompt": "Hello", "max_tokens": 1},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/inference/v1/generate": {"token_ids": [5], "sampling_params": {"max_tokens": 1}},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/conversations/any/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5]},
}


def key(team):
    return {"x-api-key": team}


@pytest.fixture(scope="module")
def moon(tmp_path_factory):
    return Tokenizer.load(make_toy_model(tmp_path_factory.mktemp("moon"), words="Hello moon"))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, toy, moon):
    """Both models have the alias `default` and the adapter `twice`."""
    teams = tmp_path_factory.mktemp("teams") / "teams.toml"
    tables = [
        f'[{team}]\nkeys = ["{team}"]\n' + (f"models = {json.dumps(names)}\n" if names else "")
        for team, names in TEAMS.items()
    ]
    teams.write_text("".join(tables))
    with MemoryGateway(toy, teams=teams, admin_key="admin") as gateway:
        gateway.parts.models.default.names.append("default")
        gateway.engines[0].adapters = ["tuned", "twice", "luna"]
        gateway.moon = gateway.add_model("moon", moon, names=["moon", "luna", "default"])
        gateway.moon.ready[0].adapters = ["crater", "secret", "twice"]
        yield gateway


def listed(gateway, team):
    return gateway.http.get("/v1/models", headers=key(team)).json()["data"]


def ask(gateway, team, model, path="/v1/generate"):
    return gateway.http.post(path, json=BODIES[path] | {"model": model}, headers=key(team))


@pytest.mark.parametrize(
    ("team", "names"),
    [
        ("all", ["moon", "luna", "toy", "crater", "secret", "tuned"]),
        ("sun", ["toy", "default"]),
        ("moon", ["moon", "luna", "default", "crater"]),
        ("tuner", ["tuned"]),
        ("vague", []),
    ],
)
def test_a_team_can_use_just_what_it_is_shown(gateway, team, names):
    assert [card["id"] for card in listed(gateway, team)] == names
    for name in ("moon", "luna", "toy", "crater", "secret", "tuned", "default", "twice"):
        assert ask(gateway, team, name).is_success == (name in names), name
        for path in (f"/v1/models/{name}", f"/tokenizer_info?model={name}"):
            assert gateway.http.get(path, headers=key(team)).is_success == (name in names), path


@pytest.mark.parametrize("path", BODIES)
def test_a_forbidden_name_looks_like_an_unknown_one(gateway, path):
    def reply(name):
        response = ask(gateway, "sun", name, path)
        return response.status_code, response.json()["error"]["message"].replace(name, "?")

    assert ask(gateway, "sun", "toy", path).status_code == 200
    unknown = 404, "The model '?' is not served here. Available: 'toy', 'default'."
    assert reply("moon") == reply("tuned") == reply("nothing") == unknown


def test_an_adapters_card_hides_a_base_that_the_team_may_not_use(gateway):
    assert "toy" not in json.dumps(listed(gateway, "tuner"))
    assert listed(gateway, "moon")[-1]["parent"] == "moon"


def test_with_no_name_a_caller_gets_its_only_model_or_a_list(gateway, moon):
    generate(gateway, key("moon"), prompt="Hello moon", max_tokens=1)
    request = gateway.moon.ready[0].last
    assert (request.prompt, request.adapter) == (moon.encode("Hello moon"), None)
    for team, names in (("all", "'moon', 'toy'."), ("tuner", "'tuned'.")):
        error = refusal(ask(gateway, team, None))
        assert (error.code, error.message.partition("Available: ")[2]) == ("model_required", names)
        assert gateway.http.get("/tokenizer_info", headers=key(team)).status_code == 400


def test_a_shared_name_chooses_nothing_even_while_one_model_is_down(gateway):
    engine = gateway.moon.ready[0]
    gateway.call(lambda: gateway.moon.remove(engine))
    try:
        for name in ("default", "twice"):
            assert refusal(ask(gateway, "all", name)).code == "model_ambiguous"
        assert refusal(ask(gateway, "all", None)).code == "model_required"
        for name in ("moon", "crater"):
            assert refusal(ask(gateway, "all", name), 503).code == "no_engine"
        assert [card["id"] for card in listed(gateway, "all")] == ["toy", "tuned"]
        assert gateway.http.get("/health").status_code == 200
    finally:
        gateway.call(lambda: gateway.moon.add(engine))


def test_each_model_tokenizes_for_itself(gateway, toy, moon):
    for name, tokenizer in (("tuned", toy), ("luna", moon)):
        body, headers = {"model": name, "prompt": "Hello moon"}, key("all")
        ids = gateway.http.post("/tokenize", json=body, headers=headers).json()["tokens"]
        assert ids == tokenizer.encode("Hello moon")
        body = {"model": name, "tokens": ids[1:]}
        assert "Hello moon" in gateway.http.post("/detokenize", json=body, headers=headers).text
        info = gateway.http.get(f"/tokenizer_info?model={name}", headers=headers).json()
        assert info["vocab_size"] == tokenizer.vocab_size


def test_a_link_reaches_only_the_teams_models_and_adapters(gateway):
    def link(team, model):
        return gateway.open_websocket(PATH, f"version={VERSION}&model={model}", key(team))

    for team, model in (("sun", "moon"), ("tuner", "tuned"), ("tuner", "toy"), ("all", "")):
        refused = link(team, model)
        assert refused.is_done and not refused.messages

    opened, failures = link("moon", "moon"), {}
    for adapter in ("crater", "secret", "absent"):
        request = EngineRequest(
            id="a", prompt=[5], sampling=Sampling(max_tokens=1), adapter=adapter
        )
        opened.send(msgspec.msgpack.encode([request]))
        failures[adapter] = decode_step(opened.messages[-1]).deltas[-1].failure
    opened.disconnect()
    assert failures.pop("crater") is None
    for name, failure in failures.items():
        assert failure.fault is Fault.REFUSED
        assert failure.message == f"The model {name!r} is not served here."


def test_a_conversation_is_found_in_its_own_model(gateway):
    def call(method, path, team="all", **options):
        return gateway.http.request(method, f"/conversations{path}", headers=key(team), **options)

    for name, model in (("one", "luna"), ("both", "moon"), ("both", "toy")):
        body = {"model": model, "messages": HELLO, "max_tokens": 1}
        call("POST", f"/{name}/v1/chat/completions", json=body).raise_for_status()
    stored = ask(gateway, "all", "moon", "/v1/responses").json()["id"]

    for team in ("all", "admin"):
        assert call("GET", "/one", team).is_success and call("GET", f"/{stored}", team).is_success
        assert refusal(call("GET", "/both", team), 409).code == "several_models"
    assert call("GET", "/one?model=toy").status_code == 404
    assert refusal(call("GET", "/one?model=moon", "sun"), 404).code == "model_not_found"
    assert call("POST", "/one/metadata", json={"metadata": {"reward": 1}}).is_success
    assert refusal(call("GET", "", "admin")).code == "model_required"
    assert call("DELETE", "/both?model=toy").status_code == 204
    names = [entry["id"] for entry in call("GET", "?model=moon", "admin").json()["data"]]
    assert names == ["both", "one"]
    assert call("GET", "/both").is_success


def test_a_team_with_only_adapters_is_never_told_their_models(gateway):
    http, headers = gateway.http, key("tuners")
    replies = [ask(gateway, "tuners", "tuned", path) for path in BODIES]
    replies.append(ask(gateway, "tuners", "crater", "/conversations/any/v1/chat/completions"))
    replies.append(http.get("/conversations/any?model=tuned", headers=headers))
    assert all(reply.is_success and "toy" not in reply.text for reply in replies)
    error = refusal(http.get("/conversations/any", headers=headers), 409)
    assert error.message.endswith("['crater', 'tuned'].")


def test_a_new_replica_is_ready_once_its_models_are_or_after_a_wait(toy, monkeypatch):
    def health_with(expected):
        gateway.parts.models.expected = expected
        return gateway.http.get("/health").status_code

    loading = [AbsentModel(["moon"], LOADING)]
    with MemoryGateway(toy) as gateway:
        monkeypatch.setattr("gateway.serving.models.monotonic", lambda: 0.0)
        assert health_with(loading) == 503
        assert generate(gateway, model="toy", prompt="a", max_tokens=1).ids
        assert health_with([AbsentModel(["moon"], BROKEN)]) == 200
        assert health_with(loading) == 200
    with MemoryGateway(toy) as gateway:
        assert health_with(loading) == 503
        monkeypatch.setattr("gateway.serving.models.monotonic", lambda: 15.0)
        assert health_with(loading) == 200


def test_an_adapter_cannot_take_another_models_name(gateway):
    for name in ("moon", "crater"):
        body = {"lora_name": name, "lora_path": "/adapter", "model": "toy"}
        response = gateway.http.post("/v1/load_lora_adapter", json=body, headers=key("admin"))
        assert refusal(response).param == "lora_name"


def test_unknown_names_cost_each_engine_about_one_question_a_second(toy):
    with MemoryGateway(toy) as gateway:
        asked = gateway.engines[0].refresh_adapters = mock.AsyncMock()
        replies = []
        for count in range(100):
            replies.append(gateway.start("/tokenize", {"model": f"m{count}", "prompt": ""}))
            gateway.pass_time(0.1)
        gateway.pass_time(1)
        assert {reply.finish().status_code for reply in replies} == {404}
        assert 10 <= asked.await_count <= 20


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("[a]\ntemplate = 'x'", {}, "The keys are tokenizer, "),
        ("[a]\nchat_template = 'absent.jinja'", {}, r"\[a\] chat_template"),
        ("[qwen-2.5]\nrevision = 'x'", {}, "in quotes"),
        ("[a]\n\nrevision = x", {}, "line 3"),
        ("[a]\n[b]\nserved_model_name = 'a'", {}, "cannot share"),
        ("[a]", {"revision": "x"}, "--revision"),
        ("[a]", {"model": "a"}, "no MODEL"),
    ],
)
def test_a_wrong_file_of_models_stops_the_start(tmp_path, text, settings, words):
    (path := tmp_path / "models.toml").write_text(text)
    with pytest.raises(StartupError, match=words):
        Gateway(Settings(upstream="http://127.0.0.1:9", models=path, **settings))
