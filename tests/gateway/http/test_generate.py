"""What the native route sends over real sockets, to its client and to a vLLM server."""

import json
import socket

import pytest

from harness.scripted import CUT, ERROR, HANG
from harness.servers import eventually
from tests.support.sse import generate, refusal

EOS = 1


def test_the_wire_is_the_contract(gateway, engine, ids):
    engine.script = a, b, c = ids("철")
    response = gateway.http.post(
        "/v1/generate",
        content='{"prompt": [5, 6], "max_tokens": 3}',
        headers={"content-type": "application/x-www-form-urlencoded"},
    )
    assert response.text == (
        f'data: {{"index":0,"token_ids":[{a}],"text":""}}\n\n'
        f'data: {{"index":0,"token_ids":[{b}],"text":""}}\n\n'
        f'data: {{"index":0,"token_ids":[{c}],"text":"철","finish_reason":"length"}}\n\n'
        'event: done\ndata: {"usage":{"prompt_tokens":2,"completion_tokens":3,"total_tokens":5}}\n\n'
    )
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.headers["x-accel-buffering"] == "no"


def test_every_setting_reaches_the_engine(gateway, engine):
    sampling = {
        "max_tokens": 2, "min_tokens": 1, "temperature": 0.5, "top_p": 0.25, "top_k": 3,
        "min_p": 0.125, "seed": 9, "presence_penalty": 1, "frequency_penalty": -1,
        "repetition_penalty": 1.5, "logit_bias": {"7": 2}, "ignore_eos": True, "stop_token_ids": [3],
    }  # fmt: skip
    json_object = {"type": "json_object"}
    generate(
        gateway, prompt=[5], **sampling, cache_salt="s", priority=2, response_format=json_object
    )
    assert engine.last["sampling_params"].items() >= sampling.items()
    assert engine.last["sampling_params"]["detokenize"] is False
    assert engine.last["sampling_params"]["structured_outputs"] == {"json_object": True}
    assert (
        engine.last.items() >= {"cache_salt": "s", "priority": 2, "reasoning_ended": True}.items()
    )


def test_line_separators_do_not_cut_an_event(gateway, engine, ids):
    text = "up\u2028down\x85\u2029"
    engine.script = [*ids(text), EOS]
    assert generate(gateway, prompt="a").text == text


@pytest.mark.parametrize("end", [CUT, ERROR, 0.0])
def test_a_broken_engine_never_passes_for_a_normal_end(gateway, engine, end):
    engine.script = [5, 6, 7, 0.05, end]
    reply = generate(gateway, prompt="a", max_tokens=10)
    assert (reply.ids, reply.error["code"]) == ([5, 6, 7], "engine_failed")
    assert "10.0.0.7" not in reply.error["message"] and "127.0.0.1" not in reply.error["message"]
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("script", "stream"),
    [([HANG], True), ([5, 6, HANG], True), ([5, HANG], False)],
    ids=["before the first token", "mid-stream", "not streaming"],
)
@pytest.mark.parametrize("path", ["/v1/generate", "/v1/completions"])
def test_a_disconnect_aborts_every_choice(gateway, engine, script, stream, path):
    engine.script = script
    body = json.dumps({"prompt": "a", "stream": stream, "n": 2})
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        client.sendall(
            f"POST {path} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: engine.running == 2)
    eventually(lambda: engine.running == 0)


def test_an_offer_of_http2_does_not_lose_the_body(gateway):
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    assert generate(gateway, headers, prompt="h2c", max_tokens=2).usage["completion_tokens"] == 2


def test_minus_infinity_from_an_engine_is_the_lowest_logprob(gateway, engine):
    engine.logprob = None  # How it arrives in JSON.
    reply = generate(gateway, prompt="a", max_tokens=3, fields=["logprobs"])
    assert reply.joined("logprobs") == [-9999.0] * 3


def test_an_error_event_with_status_400_from_an_engine_is_a_400(gateway, engine):
    engine.script = [{"error": {"message": "Grammar error", "code": 400}}]
    body = {"prompt": "a", "response_format": {"type": "json_object"}}
    assert refusal(gateway.http.post("/v1/generate", json=body)).message == "Grammar error"
