"""`POST /weights` on one gateway."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.scripted import by_checkpoint, chain
from harness.servers import eventually
from tests.gateway.weights.fleet import (
    ADMIN,
    PROMPT,
    card_of,
    get,
    name_of,
    post,
    restart,
    routes_called,
    serves,
    update,
)
from tests.support.sse import generate, refusal


def long_stream(gateway, length):
    return generate(
        gateway, prompt=PROMPT, max_tokens=length, ignore_eos=True, return_weight_versions=True
    )


def test_an_update_reaches_every_engine_in_order(trainer, engines):
    serves(trainer, engines[0].root, "default")
    reply = update(trainer, 7)
    assert reply == {"version": "7", "updated": [*map(name_of, engines)], "failed": []}
    for engine in engines:
        assert routes_called(engine) == [
            *("/pause", "/collective_rpc", "/reset_prefix_cache", "/reset_encoder_cache"),
            *("/update_weight_version", "/resume"),
        ]
    serves(trainer, "/steps/7", "7")
    assert get(trainer, "/weight_info") == {"weight_version": "7"}


@pytest.mark.parametrize("mode", ["keep", "wait"])
def test_a_stream_goes_on_or_finishes_first_and_new_requests_wait(trainer, engines, mode):
    loaded, first = threading.Event(), engines[0].root
    for engine in engines:
        engine.script, engine.reload_delay = by_checkpoint(engine, 0.01), loaded
    with ThreadPoolExecutor() as threads:
        stream = threads.submit(long_stream, trainer, 150)
        eventually(lambda: trainer.metric("tokenwire_completion_tokens_total"))
        updating = threads.submit(update, trainer, "new", mode=mode)
        eventually(lambda: all(engine.is_loading for engine in engines))
        waiting = threads.submit(serves, trainer, "/steps/new", "new", 1)
        eventually(lambda: trainer.metric("tokenwire_streams") == 1 + (mode == "keep"))
        assert trainer.status() == 200
        loaded.set()
    assert waiting.result() is None and not updating.result()["failed"]
    spans = stream.result().events[-1]["weight_versions"]
    assert [span["version"] for span in spans] == ["default", "new"][: 1 + (mode == "keep")]
    old = chain(PROMPT, spans[0]["end"], first)
    assert stream.result().ids == old + chain(PROMPT + old, 150 - len(old), "/steps/new")


def test_an_engine_that_fails_is_named_and_stays_out_until_it_has_loaded(trainer, engines):
    good, bad = engines
    bad.bad_paths.add("/steps/1")
    for engine in engines:
        engine.script = by_checkpoint(engine, 0.01)
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(long_stream, trainer, 100) for _ in engines]
        eventually(lambda: good.running and bad.running)
        reply = update(trainer, "1")
    assert [len(stream.result().ids) for stream in streams] == [100, 100]
    assert reply["updated"] == [name_of(good)]
    assert [each["engine"] for each in reply["failed"]] == [name_of(bad)]
    assert "cannot load /steps/1" in reply["failed"][0]["error"]
    assert "cannot load" in card_of(trainer, bad)["why_out"]
    assert post(trainer, "/resume").json()["engines"] == [name_of(good)]
    serves(trainer, "/steps/1", "1")

    bad.bad_paths.clear()
    eventually(lambda: card_of(trainer, bad)["is_serving"])
    before = len(bad.requests)
    serves(trainer, "/steps/1", "1")
    assert len(bad.requests) > before


@pytest.mark.parametrize("earlier", [None, "1"])
def test_a_path_that_no_engine_loads_leaves_the_old_weights_serving(trainer, engines, earlier):
    if earlier:
        update(trainer, earlier)
    for engine in engines:
        engine.bad_paths.add("/typo")
    error = refusal(post(trainer, "/weights", path="/typo", version="2"), 502)
    assert all(name_of(engine) in error.message for engine in engines)
    serves(trainer, "/steps/1" if earlier else engines[0].root, earlier or "default")
    assert all(engine.requests for engine in engines)


def test_engines_with_no_control_routes_refuse_and_go_on(trainer, engines):
    for engine in engines:
        engine.dev_mode = False
    error = refusal(post(trainer, "/weights", path="/steps/1", version="1"))
    assert "VLLM_SERVER_DEV_MODE=1" in error.message
    serves(trainer, engines[0].root, "default")


def test_an_engine_that_dies_while_it_loads_holds_nobody_up(trainer, engines):
    engines[1].reload_delay = loaded = threading.Event()
    with ThreadPoolExecutor() as threads:
        updating = threads.submit(update, trainer, "1")
        eventually(lambda: engines[1].is_loading and engines[0].weights == "1")
        serves(trainer, "/steps/1", "1")
        engines[1].stop()
        loaded.set()  # Or the load would outlive the test.
        eventually(lambda: not engines[1].is_loading)
        restart(engines[1], [])
    assert [each["engine"] for each in updating.result()["failed"]] == [name_of(engines[1])]
    engines[1].start()
    eventually(lambda: card_of(trainer, engines[1])["is_serving"])
    serves(trainer, "/steps/1", "1")


def test_a_restarted_engine_gets_the_weights_and_adapters_before_any_request(trainer, engines):
    update(trainer, "1")
    post(trainer, "/v1/load_lora_adapter", lora_name="a", lora_path="/a").raise_for_status()
    engines[0].stop()
    engine = restart(engines[1], [trainer])
    engine.reload_delay = loaded = threading.Event()
    engine.start()
    eventually(lambda: engine.is_loading)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(serves, trainer, "/steps/1", "1")
        eventually(lambda: trainer.metric("tokenwire_streams"))
        assert not engine.requests
        loaded.set()
    assert waiting.result() is None and engine.adapters == ["a"]


def test_an_engine_that_missed_new_files_under_the_same_name_loads_them(trainer, engines):
    update(trainer, "latest")
    engines[1].health = 503
    eventually(lambda: not card_of(trainer, engines[1])["is_serving"])
    reply = update(trainer, "latest", path="/other")
    assert [each["engine"] for each in reply["failed"]] == [name_of(engines[1])]
    engines[1].health = 200
    eventually(lambda: card_of(trainer, engines[1])["is_serving"])
    serves(trainer, "/other", "latest")


def test_an_update_ends_although_its_client_leaves(trainer, engines):
    loaded = threading.Event()
    for engine in engines:
        engine.reload_delay = loaded
    body = {"path": "/steps/1", "version": "1"}
    with pytest.raises(httpx.ReadTimeout):
        trainer.http.post("/weights", json=body, headers=ADMIN, timeout=httpx.Timeout(9, read=0.5))
    eventually(lambda: all(engine.is_loading for engine in engines))
    loaded.set()
    serves(trainer, "/steps/1", "1")


def test_updates_that_come_together_run_one_by_one(trainer, engines):
    for engine in engines:
        engine.reload_delay = 0.02
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda version: update(trainer, version), "abcd"))
    version = get(trainer, "/weight_info")["weight_version"]
    serves(trainer, f"/steps/{version}", version)
    assert routes_called(engines[0]) == routes_called(engines[0])[:6] * 4


def test_after_the_run_is_ended_an_engine_serves_its_own_checkpoint(trainer, engines):
    engines[1].dev_mode = False
    assert update(trainer, "1")["failed"]
    assert trainer.http.delete("/weights", headers=ADMIN).status_code == 204
    assert card_of(trainer, engines[1])["is_serving"]
    post(trainer, "/resume")  # It reads the engines, and must not take "1" for a new version.
    assert get(trainer, "/engines")["version"] is None
    restart(engines[0], [trainer]).start()
    eventually(lambda: card_of(trainer, engines[0])["is_serving"])
    serves(trainer, engines[0].root, "default")


def test_default_is_each_engines_own_folder(trainer, engines):
    first = engines[0].root
    update(trainer, "1")
    update(trainer, "default", path=first)
    serves(trainer, first, "default")
    engines[0].stop()
    restart(engines[1], [trainer], "/final").start()
    eventually(lambda: card_of(trainer, engines[1])["is_serving"])
    serves(trainer, "/final", "/final")
    assert refusal(post(trainer, "/weights", path=first, version="default")).param == "version"


def test_with_no_admin_key_an_engine_on_another_folder_joins_as_new_weights(engines, new_gateway):
    gateway = new_gateway(engines[:1])
    serves(gateway, engines[0].root, "default")
    engines[0].stop()
    eventually(lambda: gateway.status() == 503)
    restart(engines[0], [], "/steps/9").start()
    serves(gateway.ready(), "/steps/9", "/steps/9")
