"""Two gateways in front of the same engines, with a shared store and with none."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import redis

from harness.servers import eventually, redis_server
from tests.gateway.weights.fleet import (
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

in_redis = pytest.mark.tools


@pytest.fixture
def server(stack):
    return stack.enter_context(redis_server())


@pytest.fixture
def shared(server):
    return "--store", f"redis://127.0.0.1:{server.port}"


@pytest.fixture(params=["memory", pytest.param("redis", marks=in_redis)])
def replicas(request, new_replica):
    store = request.getfixturevalue("shared") if request.param == "redis" else ()
    gateways = [new_replica(*store), new_replica(*store)]
    yield gateways
    assert not any("Traceback" in gateway.log for gateway in gateways)


def all_serve(gateways, engines, version):
    for gateway in gateways:
        eventually(lambda: all(card_of(gateway, e)["is_serving"] for e in engines))  # noqa: B023
        assert get(gateway, "/weight_info") == {"weight_version": version}
        serves(gateway, f"/steps/{version}", version)


def test_either_replica_updates_and_neither_serves_a_restarted_engine_early(replicas, engines):
    for version, gateway in zip("121", [*replicas, replicas[0]], strict=True):
        update(gateway, version)
        all_serve(replicas, engines, version)
    engine = restart(engines[1], replicas)
    engine.reload_delay = loaded = threading.Event()
    engine.start()
    eventually(lambda: engine.is_loading)
    for gateway in replicas:
        serves(gateway, "/steps/1", "1")
    loaded.set()
    all_serve(replicas, engines, "1")
    assert routes_called(engine).count("/collective_rpc") == 1
    assert routes_called(engines[0]).count("/collective_rpc") == 3


def test_an_engine_that_fails_is_out_for_both(replicas, engines):
    engines[1].bad_paths.add("/steps/1")
    update(replicas[0], "1")
    assert post(replicas[1], "/resume").status_code == 200
    for gateway in replicas:
        serves(gateway, "/steps/1", "1")


@in_redis
def test_no_replica_resumes_an_engine_that_failed_under_the_same_name(new_replica, shared, engines):
    first, second = new_replica(*shared), new_replica(*shared)
    update(first, "latest")
    engines[1].bad_paths.add("/other")
    update(first, "latest", path="/other")
    assert post(second, "/resume").json()["engines"] == [name_of(engines[0])]
    serves(second, "/other", "latest")


def test_an_adapter_works_at_once_on_the_other_replica(replicas):
    post(replicas[0], "/v1/load_lora_adapter", lora_name="a", lora_path="/a").raise_for_status()
    assert generate(replicas[1], model="a", prompt="x", max_tokens=1).usage


@in_redis
def test_an_adapter_is_loaded_once_for_all_replicas(new_replica, shared, engines):
    gateways = [new_replica(*shared)]
    post(gateways[0], "/v1/load_lora_adapter", lora_name="a", lora_path="/a").raise_for_status()
    engines[0].bad_paths.add("/a")
    gateways.append(new_replica(*shared))
    restart(engines[1], gateways).start()
    eventually(lambda: all(card_of(each, engines[1])["is_serving"] for each in gateways))
    assert [routes_called(engine) for engine in engines] == [["/v1/load_lora_adapter"]] * 2


def test_a_trainers_own_update_is_not_undone(replicas, engines):
    update(replicas[0], "1")
    all_serve(replicas, engines, "1")
    for engine in engines:
        engine.checkpoint, engine.weights = "/steps/2", "2"
        for gateway in replicas:
            eventually(lambda: get(gateway, "/engines")["version"] == "2")  # noqa: B023
    all_serve(replicas, engines, "2")

    restart(engines[1], replicas).start()
    for gateway in replicas:
        eventually(lambda: "no path" in card_of(gateway, engines[1])["why_out"])  # noqa: B023
        serves(gateway, "/steps/2", "2")
    engines[1].checkpoint, engines[1].weights = "/steps/2", "2"
    all_serve(replicas, engines, "2")


def test_a_new_gateway_with_no_store_keeps_out_an_engine_that_lacks_the_weights(
    trainer, engines, new_gateway
):
    update(trainer, "1")
    trainer.kill()
    restart(engines[1], []).start()
    trainer.start().ready()
    eventually(lambda: "no path" in (card_of(trainer, engines[1])["why_out"] or ""))
    serves(trainer, "/steps/1", "1")


@in_redis
def test_the_weights_outlive_every_process_but_the_store(new_replica, shared, engines):
    gateway = new_replica(*shared)
    update(gateway, "1")
    gateway.kill()
    for engine in engines:
        restart(engine, []).start()
    all_serve([new_replica(*shared)], engines, "1")


@in_redis
def test_a_store_that_lost_the_record_gets_it_back_and_one_that_is_down_refuses(
    new_replica, server, shared, engines
):
    gateway = new_replica(*shared)
    update(gateway, "1")
    server.kill()
    assert refusal(post(gateway, "/weights", path="/x", version="2"), 503).code == "store_down"
    restart(engines[0], [gateway]).start()
    all_serve([gateway], engines, "1")
    server.start()
    with redis.Redis(port=server.port, host="127.0.0.1") as client:
        eventually(lambda: server.log.count("Ready to accept") == 2 and client.dbsize())
    assert get(new_replica(*shared), "/engines")["path"] == "/steps/1"


@in_redis
def test_another_replica_finishes_the_update_of_one_that_died(new_replica, shared, engines):
    doomed, other = new_replica(*shared), new_replica(*shared)
    loaded = threading.Event()
    for engine in engines:
        engine.reload_delay = loaded
    with ThreadPoolExecutor() as threads, pytest.raises(httpx.TransportError):
        updating = threads.submit(update, doomed, "1")
        eventually(lambda: all(engine.is_loading for engine in engines))
        doomed.kill()
        loaded.set()
        updating.result()
    serves(other, "/steps/1", "1")


@in_redis
def test_a_gateway_with_another_admin_key_is_no_replica(
    new_replica, new_gateway, new_engine, shared
):
    update(new_replica(*shared), "1")
    engine = new_engine()
    engine.dev_mode = True
    new_gateway([engine], *shared, "--admin-key", "another")
    assert not engine.calls
