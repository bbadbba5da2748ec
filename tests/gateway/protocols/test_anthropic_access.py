"""Keys, errors and the model list, as Anthropic's clients meet them."""

import anthropic
import pytest
from anthropic.types import ModelInfo

from harness.scripted import HANG
from tests.support.anthropic_api import END_OF_TURN, PATH, error_of, post, request, sdk_of
from tests.support.memory_engine import BREAK


def test_one_right_key_in_either_header_is_enough(new_gateway):
    gateway = new_gateway(api_key=["right"])
    gateway.engines[0].script = [END_OF_TURN]

    def send(bearer, key):
        headers = {"authorization": f"Bearer {bearer}", "x-api-key": key}
        return gateway.http.post(PATH, json=request(), headers=headers)

    for keys in [("right", ""), ("", "right"), ("wrong", "right"), ("right", "wrong")]:
        assert send(*keys).status_code == 200
    assert "not valid" in error_of(send("wrong", "wrong"), 401, "authentication_error")
    assert "x-api-key" in error_of(send("", ""), 401, "authentication_error")


def test_a_key_has_one_owner_whichever_header_holds_it(new_gateway):
    gateway = new_gateway(api_key=["one", "two"])
    gateway.engines[0].script = [END_OF_TURN]
    gateway.http.post(f"/conversations/a{PATH}", json=request(), headers={"x-api-key": "one"})
    for key, status in [("one", 200), ("two", 404)]:
        headers = {"authorization": f"Bearer {key}"}
        assert gateway.http.get("/conversations/a", headers=headers).status_code == status


def test_a_page_may_send_the_headers_and_read_the_request_id(new_gateway):
    origin = {"origin": "http://page.test"}
    gateway = new_gateway(api_key=["right"], allow_origin=[origin["origin"]])
    asked = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key, anthropic-version",
    }
    allowed = gateway.http.options(PATH, headers=origin | asked).headers
    assert allowed["access-control-allow-headers"] == "x-api-key, anthropic-version"
    exposed = gateway.http.post(PATH, headers=origin).headers["access-control-expose-headers"]
    assert "request-id" in exposed.split(", ")


@pytest.mark.parametrize("path", [PATH, f"/conversations/a{PATH}"])
def test_each_error_has_anthropics_type(new_gateway, path):
    gateway = new_gateway(max_body_bytes=2000, max_streams_per_key=1, api_key=["one", "two"])
    http, (engine,) = gateway.http, gateway.engines
    http.headers["x-api-key"] = "one"
    assert "JSON" in error_of(http.post(f"{path}/count_tokens", content=b"{"))
    error_of(http.post(path, headers={"origin": "http://page.test"}), 403, "permission_error")
    assert "'claude'" in error_of(post(gateway, path, model="claude"), 404, "not_found_error")
    error_of(http.post(f"{path}/batches"), 404, "not_found_error")
    error_of(http.get(path), 405)
    error_of(post(gateway, path, system="up" * 1000), 413, "request_too_large")
    engine.script = [HANG]
    waiting = gateway.start(path, request(), {"x-api-key": "one"})
    error_of(post(gateway, path), 429, "rate_limit_error")
    waiting.disconnect()
    engine.script = [BREAK]
    error_of(post(gateway, path), 502, "api_error")
    gateway.pool.ready = []
    error_of(post(gateway, path, stream=True), 503, "overloaded_error")


def test_the_sdk_reads_and_pages_the_models(new_gateway, toy):
    gateway = new_gateway()
    for name in ("org/second", "third"):
        gateway.add_model(name, toy)
    models = sdk_of(gateway).models
    assert [model.id for model in models.list()] == ["org/second", "third", "toy"]
    assert [model.id for model in models.list(limit=2).data] == ["org/second", "third"]
    assert [model.id for model in models.list(limit=1)] == ["org/second", "third", "toy"]
    assert [model.id for model in models.list(limit=1, before_id="toy")] == ["third", "org/second"]
    assert models.list(after_id="toy").data == []

    card = ModelInfo.model_validate(gateway.http.get("/v1/models/toy").json())
    assert (card.display_name, card.max_input_tokens) == ("toy", 4096)
    assert models.retrieve("org/second").id == "org/second"
    with pytest.raises(anthropic.NotFoundError) as caught:
        models.retrieve("claude")
    assert caught.value.body["error"]["type"] == "not_found_error" and caught.value.request_id
    for query in ({"limit": 0}, {"after_id": "claude"}):
        with pytest.raises(anthropic.BadRequestError):
            models.list(**query)
