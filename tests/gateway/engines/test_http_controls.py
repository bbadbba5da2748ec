import asyncio

import pytest

from gateway.engines.controls import ControlError, ControlRefusedError
from gateway.engines.link import LinkEngine
from harness.scripted import by_checkpoint, chain
from harness.scripted_controls import until
from tests.gateway.engines.peers import ask, http_engine, ids_of, opened
from tests.support.loops import in_a_loop


@pytest.fixture
def server(new_engine):
    server = new_engine()
    server.dev_mode = server.takes_adapters = True
    return server


@in_a_loop
async def test_a_load_resets_the_caches_before_it_names_the_weights(server):
    server.script = by_checkpoint(server)
    async with http_engine(server.url) as engine:
        await engine.controls.pause("keep", clear_cache=True)
        reply = ask(engine, "a", [5])
        await engine.controls.load_weights("/new", "1")
        assert (engine.paused, engine.weight_version, server.is_cache_stale) == (True, "1", False)
        await engine.controls.resume()
        assert ids_of(await reply) == chain([5], 4, "/new")
    assert server.calls[1:-1] == [
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "/new"}}),
        ("/reset_prefix_cache", {"reset_running_requests": "true", "reset_external": "true"}),
        ("/reset_encoder_cache", {}),
        ("/update_weight_version", {"new_version": "1"}),
    ]


@pytest.mark.parametrize(
    ("route", "status"), [("/collective_rpc", 500), ("/reset_prefix_cache", 400)]
)
@in_a_loop
async def test_a_load_that_may_have_changed_the_weights_is_no_refusal(server, route, status):
    server.failing[route] = status
    async with http_engine(server.url) as engine:
        with pytest.raises(ControlError, match="Scripted failure") as caught:
            await engine.controls.load_weights("/new", "1")
        assert caught.type is ControlError and engine.weight_version == "default"


@in_a_loop
async def test_a_server_without_the_routes_says_how_to_start_it(new_engine):
    async with http_engine(new_engine().url) as engine:
        with pytest.raises(ControlRefusedError, match="VLLM_SERVER_DEV_MODE=1"):
            await engine.controls.pause("keep", clear_cache=True)
        with pytest.raises(ControlRefusedError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
            await engine.controls.load_adapter("sql", "/sql", in_place=False)
        assert not engine.paused and not engine.adapters


@in_a_loop
async def test_a_tokenwire_without_an_admin_key_says_how_to_start_it(gateway):
    async with opened(LinkEngine, gateway.url) as engine:
        with pytest.raises(ControlRefusedError, match="--admin-key"):
            await engine.controls.load_weights("/new", "1")


@in_a_loop
async def test_the_load_after_a_failed_one_is_done_twice(server):
    server.bad_paths = {"/bad"}
    async with http_engine(server.url) as engine:
        with pytest.raises(ControlError):
            await engine.controls.load_weights("/bad", "1")
        await engine.controls.load_weights("/a", "2")
        await engine.controls.load_weights("/b", "3")
    paths = [body["kwargs"]["weights_path"] for _, body in server.calls if "kwargs" in body]
    assert paths == ["/bad", "/a", "/a", "/b"]


@in_a_loop
async def test_a_server_that_is_gone(server):
    async with http_engine(server.url) as engine:
        server.stop()
        with pytest.raises(ControlError, match="did not answer /resume") as caught:
            await engine.controls.resume()
        assert caught.type is ControlError


@in_a_loop
async def test_adapters(server):
    server.bad_paths = {"/bad"}
    async with http_engine(server.url) as engine:
        controls = engine.controls
        await controls.load_adapter("sql", "/sql", in_place=False)
        for name, path, words in [("sql", "/other", "already"), ("new", "/bad", "No adapter")]:
            with pytest.raises(ControlRefusedError, match=words):
                await controls.load_adapter(name, path, in_place=False)
        assert engine.adapters == ["sql"]
        await controls.unload_adapter("sql")
        with pytest.raises(ControlRefusedError, match="cannot be found"):
            await controls.unload_adapter("sql")
        assert engine.adapters == []

        assert "/reset_prefix_cache" not in dict(server.calls)
        await controls.load_adapter("sql", "/sql", in_place=False)  # Its files may be new.
        assert "/reset_prefix_cache" in dict(server.calls)


@in_a_loop
async def test_an_older_list_of_models_does_not_undo_a_load(server, monkeypatch):
    async with http_engine(server.url) as engine:
        old, asked, loaded = await engine._server.cards(), [], asyncio.Event()

        async def slow_cards():
            asked.append(True)
            await loaded.wait()
            return old

        async def check_until_it_lists():
            while not asked:
                await engine.is_healthy()

        monkeypatch.setattr(engine._server, "cards", slow_cards)
        checking = asyncio.create_task(check_until_it_lists())
        await until(lambda: asked)
        await engine.controls.load_adapter("sql", "/sql", in_place=False)
        loaded.set()
        await checking
        assert engine.adapters == ["sql"]
