"""A platform's day: two models, three teams, two replicas over one Redis, and a collector."""

import json
import time
from collections import Counter

import openai
import pytest

from detok import Tokenizer
from harness.scripted import CUT, ScriptedVllm, chain, chained
from harness.servers import PATIENT, eventually, redis_server, tokenwire
from tests.support.otlp import Collector
from tests.support.sse import generate, refusal
from tests.support.teams import digest, key, write_teams
from tests.support.toy import make_toy_model
from tests.support.usage import KINDS, logged

pytestmark = pytest.mark.tools

TEAMS = {
    "research": {"keys": ["old", f"sha256:{digest('hidden')}"]},
    "support": {"keys": ["desk"], "models": ["moon"], "tokens_per_minute": 100},
    "intern": {"keys": ["trial"], "models": ["sun"], "requests_per_minute": 1},
}
HELLO = [{"role": "user", "content": "Hello"}]
TRACE = "ab" * 16


def mount(folder, teams):
    """As the kubelet updates a Secret: a new folder, and then one link is renamed over another."""
    (version := folder / f"..{time.monotonic_ns()}").mkdir(parents=True)
    write_teams(version / "teams.toml", **teams)
    (folder / "..new").symlink_to(version.name)
    (folder / "..new").rename(folder / "..data")
    if not (path := folder / "teams.toml").is_symlink():
        path.symlink_to("..data/teams.toml")
    return path


class Platform:
    """`received` sums the usage that clients were told, by team, model and kind."""

    def __init__(self, stack, folder, toy_folder, toy):
        moon_folder = make_toy_model(folder / "moon", words="Hello moon, It's o'clock")
        self.engines = {"sun": [], "moon": []}
        moon = ("moon", moon_folder, Tokenizer.load(moon_folder))
        for name, *files in [("sun", toy_folder, toy)] * 2 + [moon]:
            engine = stack.enter_context(ScriptedVllm(*files))
            engine.names, engine.cached_tokens = [name], 1
            self.engines[name].append(engine)
        self.collector = stack.enter_context(Collector())
        self.secret = folder / "secret"
        options = ["--teams", mount(self.secret, TEAMS), *PATIENT]
        options += ["--store", f"redis://127.0.0.1:{stack.enter_context(redis_server()).port}"]
        options += ["--upstream", ",".join(e.url for each in self.engines.values() for e in each)]
        self.replicas = [
            stack.enter_context(tokenwire(*options, env=self.collector.env)) for _ in range(2)
        ]
        for replica in self.replicas:
            replica.ready()
            eventually(lambda: replica.metric("tokenwire_engine_up") == 3, 120)  # noqa: B023
        self.received = Counter()

    def sdk(self, replica, api_key, path=""):
        server = self.replicas[replica]
        url = f"{server.url}{path}/v1"
        return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, http_client=server.http)

    def note(self, team, model, usage):
        usage = usage | usage["prompt_tokens_details"]
        self.received.update({(team, model, kind): usage[kind] for kind in KINDS})

    def chat(self, sdk, team, model, messages=HELLO, max_tokens=4):
        completions = sdk.chat.completions.with_raw_response
        raw = completions.create(model=model, messages=messages, max_tokens=max_tokens, user="ann")
        self.note(team, model, (reply := raw.parse()).usage.model_dump())
        return reply.choices[0].message, raw.headers


def test_two_models_and_three_teams_on_two_replicas(stack, tmp_path, toy_folder, toy):
    (tmp_path / "moon").mkdir()
    platform = Platform(stack, tmp_path, toy_folder, toy)
    each_team_has_its_models(platform)
    rates_hold_across_replicas(platform)
    a_new_key_keeps_the_teams_work(platform)
    a_failover_is_one_span_and_one_charge(platform)
    one_model_fails_alone(platform)
    the_bill_is_what_clients_received(platform)
    assert not any("Traceback" in replica.log for replica in platform.replicas)


def each_team_has_its_models(platform):
    for api_key, names in [("hidden", ["moon", "sun"]), ("desk", ["moon"]), ("trial", ["sun"])]:
        assert [card.id for card in platform.sdk(0, api_key).models.list()] == names
    with pytest.raises(openai.NotFoundError, match="Available: 'moon'\\."):
        platform.chat(platform.sdk(1, "desk"), "support", "sun")

    prompts = []
    for replica, (name, engines) in zip(platform.replicas, platform.engines.items(), strict=True):
        reply = generate(replica, key("old"), model=name, prompt="Hello moon", max_tokens=6)
        platform.note("research", name, reply.usage)
        tokenizer = engines[0].tokenizer
        prompts.append(tokenizer.encode("Hello moon"))
        assert reply.ids == chain(prompts[-1], 6) and reply.text == tokenizer.decode(reply.ids)
    assert prompts[0] != prompts[1]


def rates_hold_across_replicas(platform):
    for api_key, team, model, unit in [
        ("trial", "intern", "sun", "requests"),
        ("desk", "support", "moon", "tokens"),  # Its output overdraws.
    ]:
        _, headers = platform.chat(platform.sdk(0, api_key), team, model, max_tokens=300)
        assert int(headers[f"x-ratelimit-limit-{unit}"]) == TEAMS[team][f"{unit}_per_minute"]
        with pytest.raises(openai.RateLimitError) as refused:
            platform.chat(platform.sdk(1, api_key), team, model)
        headers = refused.value.response.headers
        assert int(headers["retry-after"]) > 1 and headers[f"x-ratelimit-remaining-{unit}"] == "0"


def a_new_key_keeps_the_teams_work(platform):
    first, _ = platform.chat(platform.sdk(0, "old", "/conversations/c"), "research", "moon")
    stored = platform.sdk(0, "old").responses.create(model="sun", input="Hi", max_output_tokens=16)
    usage = {"prompt_tokens": stored.usage.input_tokens, "completion_tokens": 16}
    details = stored.usage.input_tokens_details.model_dump()
    platform.note("research", "sun", usage | {"prompt_tokens_details": details})
    (moon,) = platform.engines["moon"]
    salt = moon.last["cache_salt"]

    mount(platform.secret, TEAMS | {"research": {"keys": ["new"]}})
    for replica in platform.replicas:
        eventually(lambda: replica.http.get("/v1/models", headers=key("new")).is_success)  # noqa: B023
        refusal(replica.http.get("/v1/models", headers=key("old")), 401)
    history = [*HELLO, {"role": "assistant", "content": first.content}, *HELLO]
    sdk = platform.sdk(1, "new", "/conversations/c")
    _, headers = platform.chat(sdk, "research", "moon", history)
    assert headers["x-conversation-turn"] == "extended" and moon.last["cache_salt"] == salt
    assert platform.sdk(1, "new").responses.retrieve(stored.id).output_text == stored.output_text
    refusal(platform.replicas[1].http.get("/conversations/c", headers=key("desk")), 404)
    with pytest.raises(openai.NotFoundError):
        platform.sdk(1, "trial").responses.retrieve(stored.id)

    mount(platform.secret, {"research": {"keys": ["new"], "wieght": 2}})
    for replica in platform.replicas:
        eventually(lambda: "teams.toml, line 4" in replica.log)  # noqa: B023
        assert replica.http.get("/v1/models", headers=key("desk")).is_success


def a_failover_is_one_span_and_one_charge(platform):
    def cut_once(body):
        return [*chained(body)[:3], 0.2, CUT] if body["token_ids"] == [5, 6] else chained(body)

    for engine in platform.engines["sun"]:
        engine.script = cut_once
    headers = key("new") | {"traceparent": f"00-{TRACE}-{'1' * 16}-01", "tracestate": "ours=1"}
    reply = generate(platform.replicas[0], headers, model="sun", prompt=[5, 6], max_tokens=9)
    assert reply.ids == chain([5, 6], 9)
    platform.note("research", "sun", reply.usage)

    (span,) = platform.collector.wait_for(TRACE)
    assert [name for name, _ in span.events] == ["first_token", "failover"]
    assert span.attributes["tokenwire.team"] == "research"
    for engine in platform.engines["sun"]:
        assert engine.headers[-1]["traceparent"] == f"00-{TRACE}-{span.id}-01"
        assert engine.headers[-1]["tracestate"] == "ours=1"
    assert not any(b"Hello" in body for body in platform.collector.bodies)


def one_model_fails_alone(platform):
    platform.engines["moon"][0].stop()
    for index, replica in enumerate(platform.replicas):
        body = {"model": "moon", "prompt": "a"}
        eventually(lambda: replica.metric("tokenwire_engine_up", model="moon") == 0, 60)  # noqa: B023
        refusal(replica.http.post("/v1/generate", json=body, headers=key("new")), 503)
        assert replica.status() == 200
        platform.chat(platform.sdk(index, "new"), "research", "sun")


def the_bill_is_what_clients_received(platform):
    def lines():
        found = [line for replica in platform.replicas for line in replica.log.splitlines()]
        return [json.loads(line) for line in found if line.startswith("{") and line.endswith("}")]

    eventually(lambda: logged(lines()) == platform.received)
    assert {line["team"] for line in lines() if line.get("user") == "ann"} == set(TEAMS)
    for kind in KINDS:
        name, expected = f"tokenwire_{kind}_total", platform.received
        for team in TEAMS:
            for model in platform.engines:
                counts = [each.metric(name, team=team, model=model) for each in platform.replicas]
                assert sum(counts) == expected[team, model, kind]
