"""`return_weight_versions` on every route."""

import pytest

from tests.support.sse import read_events

MESSAGES = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/generate": {"prompt": "up"},
    "/v1/completions": {"prompt": "up"},
    "/v1/chat/completions": {"messages": MESSAGES},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": MESSAGES},
}
WITH_CHOICES = list(BODIES)[:3]
ASKED = {"max_tokens": 6, "return_weight_versions": True}
SPANS = [{"version": "step-7", "start": 0, "end": 6}]


@pytest.fixture(autouse=True)
def _named_weights(gateway, engine):
    gateway.call(lambda: engine.note_weights("step-7"))


def holders(value):
    """Every object, at any depth, that has `weight_versions`."""
    if isinstance(value, dict):
        return [value] if "weight_versions" in value else holders(list(value.values()))
    return [found for item in value for found in holders(item)] if isinstance(value, list) else []


def read(response):
    assert response.status_code == 200, response.text
    is_stream = "event-stream" in response.headers["content-type"]
    return holders(list(read_events(response)) if is_stream else response.json())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_they_come_once_and_only_if_asked(gateway, path, stream):
    body = BODIES[path] | {"stream": stream, "max_tokens": 6}
    assert not read(gateway.http.post(path, json=body))
    (holder,) = read(gateway.http.post(path, json=body | ASKED))
    assert holder["weight_versions"] == SPANS
    assert holder["finish_reason" if path in WITH_CHOICES else "usage"]


@pytest.mark.parametrize("path", WITH_CHOICES)
def test_each_choice_has_its_own_for_a_slow_reader(gateway, engine, path):
    engine.script = lambda request: [10, 1.0, *[11] * 2500]
    reply = gateway.start(path, BODIES[path] | ASKED | {"stream": True, "n": 2, "max_tokens": 2500})
    reply.stop_reading()
    gateway.pass_time(1)
    reply.read_on()
    found = {holder["index"]: holder["weight_versions"] for holder in read(reply.finish())}
    assert found == {index: [SPANS[0] | {"end": 2500}] for index in (0, 1)}


def test_a_resumed_stream_has_them(gateway):
    first = gateway.http.post("/v1/generate", json=ASKED | {"prompt": "up", "resumable": True})
    again = gateway.http.get(first.headers["location"], headers={"last-event-id": "2"})
    assert [holder["weight_versions"] for holder in read(again)] == [SPANS]


@pytest.mark.parametrize("background", [False, True])
def test_a_stored_response_keeps_them(gateway, background):
    body = ASKED | {"input": "Hello", "background": background, "stream": True}
    (response,) = read(gateway.http.post("/v1/responses", json=body))
    assert gateway.http.get(f"/v1/responses/{response['id']}").json()["weight_versions"] == SPANS
