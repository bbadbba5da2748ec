import json

import pytest

from gateway.http.access import ADMIN_PATHS
from harness.scripted import HANG, ScriptedVllm, chain, paced
from harness.servers import eventually, tokenwire
from tests.support import raw
from tests.support.raw import UPGRADE, push, read_all, send
from tests.support.sse import Streamed, generate, read_events, refusal, unread_stream

ONE = {"prompt": [5], "max_tokens": 1}


def key(name):
    return {"authorization": f"Bearer {name}"}


@pytest.fixture(scope="module")
def _guarded(toy_folder, toy, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes("# team keys\r\nfile-1 \r\n\r\nfile-2  # ours".encode("utf-8-sig"))
    options = {
        "API_KEY": "env-1, env-2", "API_KEY_FILE": str(keys), "ALLOW_ORIGIN": "https://app.test/",
        "MAX_STREAMS": "3", "MAX_STREAMS_PER_KEY": "2", "MAX_BODY_BYTES": "10000",
    }  # fmt: skip
    with ScriptedVllm(toy_folder, toy) as engine:
        engine.context = 10**7
        env = {f"TOKENWIRE_{name}": value for name, value in options.items()}
        with tokenwire("--upstream", engine.url, env=env) as server:
            server.engine = engine
            yield server.ready()


@pytest.fixture
def guarded(_guarded):
    _guarded.engine.reset()
    yield _guarded
    eventually(lambda: _guarded.metric("tokenwire_streams") == 0)


@pytest.fixture
def impatient(new_engine, new_gateway):
    """A request to it must be sent in one piece, or a pause of the test is taken for a slow sender."""
    engine = new_engine()
    engine.context = 10**7
    timeouts = ("--request-timeout", "1", "--reader-timeout", "1", "--keep-alive", "0.4")
    gateway = new_gateway([engine], *timeouts)
    gateway.engine = engine
    return gateway


def test_keys(guarded):
    for name in ("env-1", "env-2", "file-1", "file-2"):
        assert generate(guarded, key(name), **ONE).ids == chain([5], 1)
    for headers in ({}, key("wrong"), key("# team keys"), {"authorization": "Basic env-1"}):
        refusal(guarded.http.post("/v1/generate", json=ONE, headers=headers), 401)


def test_no_key_and_a_wrong_key_read_differently(guarded):
    assert "needs an API key" in refusal(guarded.http.get("/v1/models"), 401).message
    assert "not valid" in refusal(guarded.http.get("/v1/models", headers=key("x")), 401).message


def test_no_frame_is_parsed_before_the_key_check(guarded):
    with send(guarded, UPGRADE % 1 + b"\x89\x80\0\0\0\0" * 20_000) as client:
        push(client, b"\x89\x80\0\0\0\0" * 200_000)
        reply = read_all(client)
    assert reply.startswith(b"HTTP/1.1 403") and b"\x8a\x00" not in reply


def test_every_route_needs_a_key_but_these(guarded):
    open_paths = set()
    for path, operations in guarded.http.get("/openapi.json").json()["paths"].items():
        if any(guarded.http.request(method, path).status_code != 401 for method in operations):
            open_paths.add(path)
    for path in ADMIN_PATHS:
        assert refusal(guarded.http.get(path, headers=key("env-1")), 404).code == "controls_off"
    assert open_paths - ADMIN_PATHS == {
        "/health",
        "/health/live",
        "/metrics",
        "/v1/streams/{stream_id}",
    }
    assert guarded.status("/") == guarded.status("/docs") == 200


def test_with_keys_metrics_are_off_on_the_main_port(guarded):
    for headers in ({}, key("env-1")):
        error = refusal(guarded.http.get("/metrics", headers=headers), 404)
        assert "--admin-key" in error.message and "--metrics-port" in error.message


def test_the_metrics_port_serves_nothing_else(guarded):
    assert f"127.0.0.1:{guarded.engine.port}" in guarded.metrics()
    root = guarded.metrics_url.removesuffix("/metrics")
    for path in ("/", "/health", "/v1/models", "/docs", "/v1/streams/x"):
        refusal(guarded.http.get(root + path, headers=key("env-1")), 404)
    refusal(guarded.http.post(f"{root}/v1/generate", json=ONE, headers=key("env-1")), 404)
    refusal(guarded.http.get(guarded.metrics_url, headers={"host": "harbour.example"}), 403)


def test_the_admin_key_opens_metrics_and_does_not_generate(new_engine, new_gateway):
    gateway = new_gateway([new_engine()], "--api-key", "user", "--admin-key", "admin")
    assert "tokenwire_engine_up" in gateway.http.get("/metrics", headers=key("admin")).text
    for headers in ({}, key("user")):
        refusal(gateway.http.get("/metrics", headers=headers), 401)
    refusal(gateway.http.post("/v1/generate", json=ONE, headers=key("admin")), 401)


def test_a_keyless_gateway_answers_only_to_its_own_names(gateway, guarded):
    for path in ("/conversations/a", "/v1/models", "/metrics", "/"):
        for host in ("harbour.example", "localhost.harbour.example:80", "127.0.0.1.example", "["):
            error = refusal(gateway.http.get(path, headers={"host": host}), 403)
            assert error.code == "host_not_allowed" and "--allow-origin" in error.message
    for host in ("localhost:1", "LOCALHOST.", "app.localhost", "[::1]:80", "10.0.0.7:8080"):
        assert gateway.http.get("/v1/models", headers={"host": host}).status_code == 200
    foreign = {"host": "harbour.example"}
    assert gateway.http.get("/health", headers=foreign).status_code == 200
    assert guarded.http.get("/v1/models", headers=foreign | key("env-1")).status_code == 200


@pytest.mark.parametrize(
    ("option", "other_status"),
    [(["--allow-origin", "https://harbour.example"], 403), (["--allow-anonymous"], 200)],
)
def test_a_proxy_s_name_can_be_allowed(new_engine, new_gateway, option, other_status):
    gateway = new_gateway([new_engine()], *option)
    for host, status in (("harbour.example", 200), ("other.example", other_status)):
        assert gateway.http.get("/v1/models", headers={"host": host}).status_code == status


def test_origins(guarded, gateway):
    def post(server, **headers):
        return server.http.post("/v1/generate", json=ONE, headers=key("env-1") | headers)

    refusal(post(guarded, origin="https://other.test"), 403)
    refusal(post(gateway, origin="null"), 403)
    assert post(gateway, origin=gateway.url).status_code == 200
    assert post(guarded, origin="https://app.test").headers["access-control-allow-origin"]
    preflight = {"origin": "https://app.test", "access-control-request-method": "POST"}
    assert guarded.http.options("/v1/generate", headers=preflight).status_code == 200
    refusal(post(gateway, origin="http://rebound.test", host="rebound.test"), 403)


def test_stream_limits(guarded, stack):
    guarded.engine.script = [7, HANG]

    def post(name):
        request = guarded.http.stream(
            "POST", "/v1/generate", json={"prompt": [5]}, headers=key(name)
        )
        return stack.enter_context(request)

    responses = [post(name) for name in ("env-1", "env-1", "env-1", "env-2", "env-2")]
    assert [response.status_code for response in responses] == [200, 200, 429, 200, 503]
    assert responses[2].headers["retry-after"] == responses[4].headers["retry-after"] == "1"
    stack.close()


def test_body_size(guarded):
    for content in (b" " * 10001, iter([b" " * 6000] * 2)):
        refusal(guarded.http.post("/v1/generate", content=content, headers=key("env-1")), 413)


def test_slow_senders_are_dropped(impatient):
    head = b"POST /v1/generate HTTP/1.1\r\n"
    with (
        send(impatient, b"") as silent,
        send(impatient, head) as slow_head,
        send(impatient, head + b"content-length: 9\r\n\r\n{") as slow_body,
    ):
        assert slow_body.recv(100).startswith(b"HTTP/1.1 408")
        assert silent.recv(100) == slow_head.recv(100) == b""


def test_a_blank_line_after_the_body_starts_no_clock(impatient):
    impatient.engine.script = [7, 2.0, 7]
    with send(impatient, raw.post({"prompt": [5], "max_tokens": 2})) as client:
        client.recv(1)
        client.sendall(b"\r\n")
        assert b"event: done\n" in iter(client.makefile("rb").readline, b"")


FLOOD = {"prompt": [5], "fields": ["token_ids", "logprobs", "bytes"], "top_logprobs": 20}


def test_a_reader_that_falls_behind_loses_nothing_and_delays_nobody(new_engine, new_gateway):
    engine = new_engine()
    engine.context = 10**6
    gateway = new_gateway([engine])
    output = chain([5], 12_000)
    engine.script = paced([output[i : i + 10] for i in range(0, len(output), 10)], 0.001)
    with unread_stream(gateway, "/v1/generate", FLOOD | {"max_tokens": 12_000}) as slow:
        eventually(lambda: gateway.metric("tokenwire_completion_tokens_total") == 12_000, 90)
        assert generate(gateway, prompt=[5], max_tokens=10).ids == output[:10]
        reply = Streamed.of(read_events(slow))
    assert reply.ids == output and len(reply.joined("logprobs")) == 12_000
    assert len(reply.events[-1]["token_ids"]) > 100


def test_a_reader_that_stalls_for_good_is_dropped(impatient):
    engine = impatient.engine
    engine.script = [[7] * 10] * 1200 + [HANG]
    with send(impatient, raw.post(FLOOD), receive_buffer=4096):
        eventually(lambda: engine.running == 1)
        eventually(lambda: engine.running == 0, 90)


def test_one_log_line_with_the_request_id_and_no_prompt(guarded):
    headers = key("env-1") | {"x-request-id": 'my"id'}
    body = {"prompt": "confidential", "max_tokens": 2, "stream": False}
    assert (
        guarded.http.post("/v1/generate", json=body, headers=headers).headers["x-request-id"]
        == 'my"id'
    )
    (line,) = eventually(lambda: [line for line in guarded.log.splitlines() if 'my\\"id' in line])
    expected = {"route": "/v1/generate", "status": 200, "outcome": "ok", "completion_tokens": 2}
    assert json.loads(line).items() >= expected.items()
    assert "confidential" not in guarded.log and "env-1" not in guarded.log


def test_metrics_count(new_engine, new_gateway):
    gateway = new_gateway([new_engine()])
    counters = {
        "tokenwire_prompt_tokens_total": 2,
        "tokenwire_completion_tokens_total": 5,
        "tokenwire_time_to_first_token_seconds_count": 1,
        "tokenwire_token_gap_seconds_count": 4,
        "tokenwire_requests_total": 1,
    }
    generate(gateway, prompt=[5, 6], max_tokens=5)
    eventually(lambda: gateway.metric("tokenwire_requests_total"))  # It is counted as it ends.
    assert {name: gateway.metric(name) for name in counters} == counters
