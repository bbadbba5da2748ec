"""Requests and tokens a minute, on one replica with no shared store."""

import itertools

import anthropic
import msgspec
import openai
import pytest

from gateway.engines.base import EngineRequest, Sampling
from gateway.engines.link_messages import PATH, VERSION, decode_step
from gateway.serving.rates.allowance import duration
from harness.scripted import HANG
from tests.support.anthropic_api import sdk_of
from tests.support.memory_engine import BREAK, REFUSE
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import refusal

CHAT = {"model": "toy", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
KEY = {"x-api-key": "red"}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def _limited(toy, tmp_path_factory):
    file = tmp_path_factory.mktemp("rates") / "teams.toml"
    file.write_text('[first]\nkeys = ["red"]\n')
    with MemoryGateway(toy, teams=file, allow_origin=["https://app.example"]) as gateway:
        gateway.file = file
        yield gateway


@pytest.fixture
def gateway(_limited):
    _limited.pool.ready = _limited.new_engines(1)
    _limited.team = f"team-{next(_numbers)}"
    return _limited


def limit(gateway, **rates):
    """Give the key to this test's own team, with these rates."""
    fields = "".join(f"{name} = {value}\n" for name, value in rates.items())
    gateway.file.write_text(f'[{gateway.team}]\nkeys = ["red"]\n{fields}')
    for _ in range(2):
        looking = gateway.loop.create_task(gateway.parts.keyring.refresh())
        while not looking.done():
            gateway.settle()


def start(gateway, prompt=10, output=1, **more):
    body = {"prompt": [5] * prompt, "max_tokens": output, "ignore_eos": True} | more
    return gateway.start("/v1/generate", body, KEY)


def ask(gateway, prompt=10, output=1, **more):
    return start(gateway, prompt, output, **more).finish()


def rates_in(reply):
    prefix = "x-ratelimit-"
    return {k.removeprefix(prefix): v for k, v in reply.headers.items() if k.startswith(prefix)}


def tokens_left(gateway):
    """As it was before this probe, whose prompt is one token."""
    return int(rates_in(ask(gateway, 1))["remaining-tokens"]) + 1


@pytest.mark.parametrize("more", [{}, {"stream": False}, {"resumable": True}])
def test_a_reply_tells_what_is_left(gateway, more):
    limit(gateway, requests_per_minute=6, tokens_per_minute=1200)
    assert rates_in(ask(gateway, **more)) == {
        "limit-requests": "6",
        "remaining-requests": "5",
        "reset-requests": "10s",
        "limit-tokens": "1200",
        "remaining-tokens": "1190",
        "reset-tokens": "500ms",
    }


def test_long_durations_are_written_as_openai_writes_them():
    assert [duration(s) for s in (0, 0.9999, 59.5, 361)] == ["0s", "1s", "1m0s", "6m1s"]


def test_a_team_with_no_rates_is_not_counted(gateway, monkeypatch):
    limit(gateway)
    monkeypatch.delattr(gateway.parts.rates, "counting")
    reply = ask(gateway)
    assert (reply.status_code, rates_in(reply)) == (200, {})


@pytest.mark.parametrize(
    "rates, output, seconds",
    [
        ({"requests_per_minute": 1}, 1, 60),
        ({"tokens_per_minute": 15}, 1, 24),
        ({"tokens_per_minute": 15}, 40, 180),
        ({"requests_per_minute": 1, "tokens_per_minute": 15}, 40, 180),
    ],
)
def test_retry_after_is_true_and_refusals_cost_nothing(gateway, engine, rates, output, seconds):
    limit(gateway, **rates)
    assert ask(gateway, output=output).status_code == 200
    refused = ask(gateway)
    assert refusal(refused, 429).code == "rate_limit_exceeded"
    assert refused.headers["retry-after"] == str(seconds + 1)
    wait = int(refused.headers["retry-after-ms"]) / 1000
    gateway.pass_time(wait - 0.1)
    assert ask(gateway).status_code == 429
    gateway.pass_time(0.1)
    assert (ask(gateway).status_code, len(engine.requests)) == (200, 2)


def test_the_prompt_is_charged_at_once_and_the_output_after_a_disconnect(gateway, engine):
    limit(gateway, tokens_per_minute=1000)
    engine.script = lambda request: [7] if len(request.prompt) == 1 else [*[7] * 30, HANG]
    reply = start(gateway, 100, 50)
    assert tokens_left(gateway) == 900
    reply.disconnect()
    assert tokens_left(gateway) == 900 - 2 - 30


def test_choices_share_a_prompt_and_resumed_ids_are_part_of_it(gateway):
    limit(gateway, tokens_per_minute=1000)
    ask(gateway, 10, 5, n=3)
    ask(gateway, 10, 50, resume_from=[7] * 40)
    assert tokens_left(gateway) == 1000 - 25 - 60


def test_a_background_response_is_charged(gateway):
    limit(gateway, tokens_per_minute=1000)
    body = {"input": "Hello", "background": True, "max_output_tokens": 20, "ignore_eos": True}
    reply = gateway.http.post("/v1/responses", json=body, headers=KEY)
    assert tokens_left(gateway) == int(rates_in(reply)["remaining-tokens"]) - 20


@pytest.mark.parametrize("script", [[BREAK], [REFUSE]])
def test_a_failure_with_no_output_costs_a_request_and_no_tokens(gateway, engine, script):
    limit(gateway, requests_per_minute=2, tokens_per_minute=10)
    engine.script = script
    assert {ask(gateway).status_code for _ in range(2)} <= {400, 502}
    refused = ask(gateway)
    assert (refused.status_code, rates_in(refused)["remaining-tokens"]) == (429, "10")


def test_a_request_that_finds_no_stream_free_is_given_back(gateway, engine):
    limit(gateway, requests_per_minute=2, max_streams=1)
    engine.script = [HANG]
    running = start(gateway)
    assert refusal(ask(gateway), 429).code == "too_many_streams"
    running.disconnect()
    engine.script = [7]
    assert [ask(gateway).status_code for _ in range(2)] == [200, 429]


def test_a_changed_limit_holds_for_the_next_request(gateway, engine):
    limit(gateway, tokens_per_minute=1000)
    ask(gateway, 990)
    assert ask(gateway, 100).status_code == 429
    limit(gateway, tokens_per_minute=2000)
    assert ask(gateway, 100).status_code == 200
    limit(gateway, tokens_per_minute=60)
    assert ask(gateway, 10).headers["retry-after"] == "11"  # The old use is no debt.


def test_a_refused_turn_is_not_stored_and_reading_is_free(gateway):
    limit(gateway, requests_per_minute=1)
    ask(gateway)
    refused = gateway.http.post("/conversations/a/v1/chat/completions", json=CHAT, headers=KEY)
    assert refused.status_code == 429
    assert gateway.http.get("/conversations/a", headers=KEY).status_code == 404
    assert gateway.http.post("/v1/messages/count_tokens", json=CHAT, headers=KEY).is_success


def test_a_long_prompt_is_not_rendered_for_a_team_that_has_nothing_left(gateway):
    limit(gateway, tokens_per_minute=60)
    ask(gateway, 10, 110)
    too_long = CHAT | {"messages": [{"role": "user", "content": "?!" * 10_000}]}
    refused = gateway.http.post("/v1/chat/completions", json=too_long, headers=KEY)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "121")


def test_a_link_is_held_to_the_rates_of_its_key(gateway):
    limit(gateway, tokens_per_minute=20)
    link = gateway.open_websocket(PATH, f"version={VERSION}", KEY)
    for name in "ab":
        request = EngineRequest(id=name, prompt=[5] * 8, sampling=Sampling(max_tokens=5))
        link.send(msgspec.msgpack.encode([request]))
    (refused,) = decode_step(link.messages[-1]).deltas
    link.disconnect()
    assert "20 tokens a minute" in refused.failure.message
    assert tokens_left(gateway) == 7


def test_a_page_may_read_the_headers(gateway):
    limit(gateway, requests_per_minute=1, tokens_per_minute=100)
    ask(gateway)
    headers = KEY | {"origin": "https://app.example"}
    refused = gateway.http.post("/v1/chat/completions", json=CHAT, headers=headers)
    told = {name for name in refused.headers if "ratelimit" in name or "retry" in name}
    assert len(told) == 8
    assert told <= set(refused.headers["access-control-expose-headers"].split(", "))


@pytest.fixture(params=[openai, anthropic], ids=["openai", "anthropic"])
def sdk(request, gateway, monkeypatch):
    """Its module, a call that retries as it does by default, and the waits between the tries."""
    waits, module = [], request.param

    def sleep(seconds):
        if seconds > 0.01:
            waits.append(seconds)
            gateway.pass_time(seconds)

    monkeypatch.setattr("time.sleep", sleep)
    if module is openai:
        client = openai.OpenAI(
            base_url="http://localhost/v1", api_key="red", http_client=gateway.http
        )
        create = client.chat.completions.create
    else:
        create = sdk_of(gateway, api_key="red", max_retries=2).messages.create
    return module, lambda: create(**CHAT), waits


def test_an_sdk_waits_once_and_gets_through(gateway, sdk):
    _, create, waits = sdk
    limit(gateway, requests_per_minute=2)
    assert all(create().usage for _ in range(3))
    assert waits == [pytest.approx(30, abs=1)]


def test_an_sdk_does_not_retry_a_prompt_that_can_never_fit(gateway, sdk):
    module, create, waits = sdk
    limit(gateway, tokens_per_minute=3)
    with pytest.raises(module.RateLimitError, match="Waiting will not help") as caught:
        create()
    assert caught.value.response.json()["error"]["type"] == "rate_limit_error"
    assert not waits and "retry-after" not in caught.value.response.headers
