"""What a team is billed for. The counters, the log lines and the replies must agree."""

import json
import os
import random
from collections import Counter
from hashlib import sha256

import msgspec
import pytest

from gateway.engines.base import Delta, EngineRequest, Sampling
from gateway.engines.link_messages import PATH, VERSION
from gateway.serving import request_log
from gateway.serving.metrics import MAX_ACCOUNTS_AT_ZERO
from harness.scripted import HANG
from tests.support.memory_engine import BREAK, FULL, REFUSE, chained
from tests.support.memory_gateway import MemoryGateway
from tests.support.one_at_a_time import one_at_a_time
from tests.support.teams import write_teams
from tests.support.usage import KINDS, capture_log, counted, logged, samples

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
TEAMS = {key: f"key-{sha256(key.encode()).hexdigest()[:8]}" for key in ("red", "blue")}
SHORT = {"prompt": [5], "max_tokens": 1}
RED = {"x-api-key": "red"}


@pytest.fixture(scope="module")
def _billing(toy):
    with MemoryGateway(toy, api_key=list(TEAMS)) as gateway:
        gateway.pools = {"toy": gateway.pool, "other": gateway.add_model("other", toy)}
        yield gateway


@pytest.fixture
def gateway(_billing):
    """After each test, what the counters have gained is what the log says."""
    gateway = _billing
    for pool in gateway.pools.values():
        pool.ready = gateway.new_engines(1)
    gateway.lines, before = capture_log(gateway), counted(gateway)
    gateway.gained = lambda: counted(gateway) - before
    yield gateway
    assert gateway.gained() == logged(gateway.lines)


def bill(line):
    return tuple(line.get(kind) for kind in KINDS)


def start(gateway, path="/v1/generate", **body):
    prompt = {"prompt": [5, 6, 7]} if path == "/v1/generate" else {}
    return gateway.start(path, {"model": "toy"} | prompt | body, RED)


@pytest.mark.parametrize(
    "path, body",
    [
        ("/v1/completions", {"prompt": "Hello", "user": "ann"}),
        ("/v1/chat/completions", CHAT | {"user": "ann", "safety_identifier": "x"}),
        ("/v1/responses", {"input": "Hello", "safety_identifier": "ann"}),
        ("/v1/messages", CHAT | {"metadata": {"user_id": "ann"}}),
    ],
)
def test_a_line_names_the_team_model_adapter_and_user(gateway, engine, path, body):
    engine.adapters = ["tuned"]
    start(gateway, path, model="tuned", max_tokens=2, **body).finish()
    (line,) = gateway.lines
    expected = {"team": TEAMS["red"], "model": "toy", "adapter": "tuned", "user": "ann"}
    assert line.items() >= (expected | {"completion_tokens": 2}).items()


def test_no_label_comes_from_a_client(gateway):
    assert start(gateway, model="made-up").finish().status_code == 404
    start(gateway, "/v1/completions", prompt="Hello", user="made-up" * 1000).finish()
    assert b"made-up" not in gateway.call(gateway.parts.metrics.render)
    assert len(gateway.lines[1]["user"]) == 256


def test_the_counters_move_during_a_stream_and_a_disconnect_is_billed(gateway, engine):
    engine.script = [Delta("", [7], cached_tokens=2), 8, 9, HANG]
    reply = start(gateway)
    assert sorted(gateway.gained().values()) == [3, 3] and not gateway.lines
    reply.disconnect()
    assert bill(gateway.lines[0]) == (3, 2, 3)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_an_engine_at_work_pays_for_the_prompt(gateway, engine, stream):
    engine.script = [HANG]
    start(gateway, stream=stream).disconnect()
    assert bill(gateway.lines[0]) == (3, None, 0)


def test_a_client_that_leaves_while_held_pays_nothing(toy):
    with one_at_a_time(toy) as gateway:
        gateway.engines[0].script = [HANG]
        gateway.start("/v1/generate", {"prompt": [5]})
        gateway.start("/v1/generate", {"prompt": [5]}).disconnect()
        assert gateway.lines[0]["outcome"] == "disconnected"
        assert not logged(gateway.lines)


@pytest.mark.parametrize(
    "script, stream", [([BREAK], True), ([FULL], True), ([REFUSE], True), ([7, BREAK], False)]
)
def test_an_error_status_is_never_billed(gateway, engine, script, stream):
    engine.script = script
    assert start(gateway, stream=stream).finish().status_code >= 400
    assert not gateway.gained()


def test_resumed_ids_are_billed_as_prompt(gateway):
    reply = start(gateway, resume_from=[7, 8], max_tokens=5, stream=False).finish()
    assert reply.json()["usage"]["completion_tokens"] == 5
    assert (bill(gateway.lines[0]), gateway.lines[0]["resumed_tokens"]) == ((5, None, 3), 2)
    assert gateway.lines[0]["total_tokens"] == reply.json()["usage"]["total_tokens"]


def test_a_resumable_stream_is_billed_for_what_came_after_its_client_left(gateway, engine):
    engine.script = [7, 1.0, 8, 9]
    start(gateway, resumable=True, max_tokens=3).disconnect()
    gateway.pass_time(2)
    assert [bill(line) for line in gateway.lines] == [(3, None, 3)]


def test_each_request_on_a_link_is_billed_to_the_team_of_its_key(gateway, engine):
    link = gateway.open_websocket(PATH, f"version={VERSION}&model=toy", RED)
    for name, script in (("a", [Delta("", [7], cached_tokens=1), 8]), ("b", [BREAK]), ("c", [7])):
        engine.script = script
        request = EngineRequest(id=name, prompt=[5, 6], sampling=Sampling(max_tokens=2))
        link.send(msgspec.msgpack.encode([request]))
    assert gateway.gained()[TEAMS["red"], "toy", "completion_tokens"] == 3
    link.disconnect()
    assert [(line["outcome"], *bill(line)) for line in gateway.lines[:3]] == [
        ("ok", 2, 1, 2),
        ("engine_failed", None, None, None),
        ("disconnected", 2, None, 1),
    ]


def test_an_account_starts_at_zero(new_gateway):
    (sample,) = samples(new_gateway(), "tokenwire_billed_requests_total")
    assert (sample.labels, sample.value) == ({"team": "", "model": "toy"}, 0)


def test_a_scrape_does_not_grow_with_teams_that_use_nothing(toy, tmp_path):
    keys = [f"key{number}" for number in range(3000)]
    with MemoryGateway(toy, api_key=keys, teams=write_teams(tmp_path / "t", red=["r"])) as gateway:
        gateway.http.post("/v1/generate", json=SHORT, headers={"x-api-key": keys[-1]})
        accounts = gateway.call(gateway.parts.metrics.snapshot).accounts
    assert ("red", "toy") in accounts and len(accounts) == MAX_ACCOUNTS_AT_ZERO + 1


def test_lost_lines_are_counted_and_a_users_text_stays_on_its_line(monkeypatch):
    reading, writing = os.pipe()
    monkeypatch.setattr(request_log, "_descriptor", writing)
    monkeypatch.setattr(request_log, "_MAX_WAITING", 2)
    monkeypatch.setattr(request_log, "_INTERVAL", 600)
    line = {"user": 'a"\n\u2028\x85\x1b철'}
    with open(reading, encoding="utf-8") as pipe:
        log = request_log.RequestLog()
        for _ in range(5):
            log.add(line)
        log.close()
        os.close(writing)
        assert [json.loads(text) for text in pipe.read().splitlines()] == [line] * 2
    assert log.dropped == 3


WAYS = [
    ("/v1/generate", {"prompt": [5, 6, 7, 8]}),
    ("/v1/generate", {"prompt": [5, 6, 7, 8], "n": 3}),
    ("/v1/generate", {"prompt": [5, 6, 7, 8], "seed": 1}),
    ("/v1/generate", {"prompt": [5, 6, 7, 8], "stop": ["e", "o"]}),
    ("/v1/generate", {"prompt": [5, 6, 7, 8], "resumable": True, "stream": True}),
    ("/v1/completions", {"prompt": [[5, 6], [7, 8, 9]], "n": 2, "stream": False}),
    ("/v1/chat/completions", CHAT | {"stream": False}),
    ("/v1/responses", {"input": "Hello"}),
    ("/v1/responses", {"input": "Hello", "background": True, "stream": True}),
    ("/v1/messages", CHAT | {"stream": False}),
    ("/inference/v1/generate", {"token_ids": [5, 6, 7], "stream": False}),
]


def received(response):
    """The usage that a client was told, or else that of the ids that it got."""
    if response.status_code != 200:
        return 0, 0, 0
    lines = response.text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    last = events[-1] if events else response.json()
    usage = last.get("response", last).get("usage")
    if not usage:
        count = sum(len(event.get("token_ids", ())) for event in events)
        return 4 * bool(count), 0, count
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    apart = usage.get("cache_read_input_tokens", 0)
    return (
        usage.get("prompt_tokens", usage.get("input_tokens")) + apart,
        details.get("cached_tokens", apart),
        usage.get("completion_tokens", usage.get("output_tokens")),
    )


def test_under_chaos_the_sums_equal_what_clients_received(gateway):
    rng = random.Random(16)

    def script(request):
        """Like vLLM, it tells the cached tokens with its last id."""
        *steps, last = chained(request)
        if rng.random() < 0.45:
            return [*steps[: rng.randint(0, len(steps))], rng.choice([BREAK, BREAK, FULL])]
        return [*steps, Delta("", [last], finish_reason="length", cached_tokens=1)]

    expected = Counter()
    for _ in range(150):
        key, model = rng.choice(list(TEAMS)), rng.choice(list(gateway.pools))
        gateway.pools[model].ready = gateway.new_engines(rng.randint(1, 3))
        for engine in gateway.pools[model].ready:
            engine.script = script
        path, body = rng.choice(WAYS)
        length = {"max_tokens": rng.randint(1, 20)}
        length = {"sampling_params": length} if "token_ids" in body else length
        body = {"model": model, "stream": rng.random() < 0.6} | length | body
        reply = gateway.start(path, body, {"x-api-key": key}).finish()
        for kind, count in zip(KINDS, received(reply), strict=True):
            expected[TEAMS[key], model, kind] += count

    assert gateway.gained() == +expected and len(+expected) == 12
    assert all(gateway.parts.counters.failovers.values())
    assert {"ok", "engine_failed"} < {line["outcome"] for line in gateway.lines}
