"""vLLM's own control routes on a gateway."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.http.access import ADMIN_PATHS
from gateway.http.routes import controls
from gateway.serving.models import Models
from harness.servers import eventually
from tests.gateway.weights.fleet import (
    ADMIN,
    KEY,
    card_of,
    get,
    name_of,
    post,
    restart,
    serves,
    update,
)
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import generate, refusal

ROUTES = [(*route.methods, route.path) for route in controls.make_router(Models()).routes]


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, ADMIN, 404),
        ({"api_key": "boss"}, ADMIN, 404),
        ({"admin_key": "boss"}, {}, 401),
        ({"admin_key": "boss", "api_key": "user"}, {"authorization": "Bearer user"}, 401),
    ],
)
def test_each_route_needs_the_admin_key(toy, settings, headers, status):
    with MemoryGateway(toy, **settings) as gateway:
        for method, path in ROUTES:
            assert path in ADMIN_PATHS
            assert (
                "admin"
                in refusal(gateway.http.request(method, path, headers=headers), status).message
            )


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/weights", {"path": "/a"}, "version"),
        ("/weights", {"path": " ", "version": "1"}, "path"),
        ("/weights", {"path": "/a", "version": "a\nb"}, "version"),
        ("/weights", {"path": "/a", "version": "default"}, "version"),
        ("/weights", {"path": "/a", "version": "1", "mode": "abort"}, "mode"),
        ("/pause?mode=later", None, "mode"),
        ("/sleep?level=3", None, "level"),
        ("/sleep?reset_connector=false", None, "reset_connector"),
        ("/update_weights", None, "update_info"),
        ("/finish_weight_update", {"baseline": {}}, "baseline"),
    ],
)
def test_a_wrong_call_names_its_field(toy, path, body, param):
    with MemoryGateway(toy, admin_key="boss") as gateway:
        assert refusal(gateway.http.post(path, json=body, headers=ADMIN)).param == param
        assert gateway.http.post("/collective_rpc", headers=ADMIN).status_code == 404


@pytest.mark.parametrize(
    ("stop", "question", "start"),
    [("/pause", "is_paused", "/resume"), ("/sleep?level=2", "is_sleeping", "/wake_up")],
)
def test_requests_wait_through_a_pause_and_an_update_does_not_end_it(
    trainer, engines, stop, question, start
):
    assert post(trainer, stop).json()["engines"] == [*map(name_of, engines)]
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(serves, trainer, "/steps/1", "1")
        eventually(lambda: trainer.metric("tokenwire_streams"))
        update(trainer, "1")
        assert get(trainer, f"/{question}") == {question: True}
        assert post(trainer, start).json()["status"] in ("resumed", "awake")
    assert waiting.result() is None
    assert get(trainer, f"/{question}") == {question: False}


def test_an_engine_that_joins_in_a_pause_waits_for_its_end(trainer, engines):
    post(trainer, "/pause?mode=keep")
    restart(engines[1], [trainer]).start()
    eventually(lambda: "are paused" in card_of(trainer, engines[1])["why_out"])
    post(trainer, "/resume")
    eventually(lambda: card_of(trainer, engines[1])["is_serving"])


def test_arguments_reach_every_engine_and_a_failure_is_named(trainer, engines):
    for route, arguments in [
        ("/pause?mode=keep&clear_cache=False", {"mode": "keep", "clear_cache": "false"}),
        ("/sleep", {"level": "1", "mode": "abort"}),
        ("/wake_up?tags=weights&tags=kv_cache", {"tags": ["weights", "kv_cache"]}),
        (
            "/reset_prefix_cache?reset_external=true",
            {"reset_running_requests": "false", "reset_external": "true"},
        ),
    ]:
        assert post(trainer, route).status_code == 200
        assert [engine.calls[-1] for engine in engines] == [(route.split("?")[0], arguments)] * 2
    assert post(trainer, "/update_weight_version", new_version="x").json()["success"]
    serves(trainer, engines[0].root, "x")
    engines[1].failing["/reset_prefix_cache"] = 500
    message = refusal(post(trainer, "/reset_prefix_cache"), 502).message
    assert name_of(engines[1]) in message and name_of(engines[0]) not in message


def test_an_adapter_is_usable_as_soon_as_it_is_loaded(trainer, engines):
    def ask(name):
        return trainer.http.post("/v1/completions", json={"model": name, "prompt": "a"})

    load = {"lora_name": "a", "lora_path": "/a"}
    assert post(trainer, "/v1/load_lora_adapter", **load).status_code == 200
    assert ask("a").status_code == 200
    assert "already" in refusal(post(trainer, "/v1/load_lora_adapter", **load)).message
    engines[0].bad_paths.add("/a")
    refusal(post(trainer, "/v1/load_lora_adapter", **load, load_inplace=True), 502)
    assert [engine.adapters for engine in engines] == [[], ["a"]]
    assert post(trainer, "/v1/unload_lora_adapter", lora_name="a").status_code == 200
    assert ask("a").status_code == 404
    refusal(post(trainer, "/v1/unload_lora_adapter", lora_name="a"), 404)

    engines[1].adapters = ["direct"]
    assert generate(trainer, model="direct", prompt="a", max_tokens=1).usage


def test_a_transfer_goes_to_one_engine_which_the_gateway_lists(trainer, engines, new_gateway):
    assert [card["url"] for card in get(trainer, "/engines")["engines"]] == [e.url for e in engines]
    assert "/engines" in refusal(post(trainer, "/start_weight_update")).message
    single = new_gateway(engines[:1], *KEY)
    assert get(single, "/get_world_size") == {"world_size": 1}
    calls = [
        ("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1, "group": None}}),
        ("/start_weight_update", {}),
        (
            "/update_weights",
            {"update_info": {"names": ["a"] * 30_000, "shapes": [[2, 3]] * 30_000}},
        ),
        ("/finish_weight_update", {}),
        ("/finish_weight_update", {"weight_version": "sent"}),
    ]
    for route, body in calls:
        post(single, route, **body).raise_for_status()
    assert engines[0].calls == calls
    serves(single, engines[0].root, "sent")


def test_an_update_passes_through_the_link(engines, new_gateway):
    inner = [new_gateway([engine], *KEY) for engine in engines]
    outer = new_gateway(inner, *KEY, "--upstream-admin-key", "boss", "--routing", "round-robin")
    assert not update(outer, "1")["failed"]
    serves(outer, "/steps/1", "1")
    inner[1].kill()
    restart(engines[1], []).start()
    inner[1].start()
    eventually(lambda: engines[1].weights == "1" and card_of(outer, inner[1])["is_serving"])
    serves(outer, "/steps/1", "1")
    assert engines[1].requests
