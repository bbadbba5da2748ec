"""Upstreams that serve different models, over real sockets."""

import asyncio
import shutil
import socket
import threading
import weakref
from types import SimpleNamespace

import pytest

from detok import Tokenizer
from gateway.errors import ApiError, StartupError
from gateway.server.assembly import Gateway
from gateway.server.memory import settle_memory
from gateway.serving import tokenizers
from gateway.settings import Settings
from gateway.team import ANYONE
from harness.scripted import ScriptedVllm, chained, held
from harness.servers import PATIENT, eventually, free_port, tokenwire
from tests.support.following import following_upstreams, until
from tests.support.sse import generate, refusal
from tests.support.toy import make_toy_model

ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def moon_folder(tmp_path_factory):
    return make_toy_model(tmp_path_factory.mktemp("moon"), words="Hello moon, It's o'clock")


@pytest.fixture(scope="module")
def moon(moon_folder):
    return Tokenizer.load(moon_folder)


@pytest.fixture
def serve(stack):
    def start(folder, tokenizer, *names, **options):
        engine = stack.enter_context(ScriptedVllm(folder, tokenizer, start=False, **options))
        engine.names = list(names)
        engine.start()
        return engine

    return start


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("gateway.serving.upstreams._DNS_INTERVAL", 0.02)
    monkeypatch.setattr("gateway.serving.upstreams._RETRY_INTERVAL", 0.02)
    for module in ("upstreams", "health"):
        monkeypatch.setattr(f"gateway.serving.{module}.CHECK_INTERVAL", 0.03)


@pytest.fixture
def dns(monkeypatch, quick):
    """`hosts` is what `url` resolves to."""
    port = free_port()
    name = SimpleNamespace(hosts=[], port=port, url=f"dns+http://engines.test:{port}")
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda *_, **__: [
            (socket.AF_INET, socket.SOCK_STREAM, 6, "", (h, port)) for h in name.hosts
        ],
    )
    return name


def ready(gateway):
    return {model.name: len(model.pool.ready) for model in gateway.models}


async def find(gateway, name):
    """The model, or the status and code of the refusal."""
    try:
        return await gateway.models.find(name, SimpleNamespace(team=ANYONE, is_admin=False))
    except ApiError as error:
        return error.status, error.code


def test_two_models_behind_a_gateway_behind_another(
    stack, serve, toy_folder, toy, moon_folder, moon, tmp_path
):
    def names(gateway):
        return [card["id"] for card in gateway.http.get("/v1/models").json()["data"]]

    sun_engine, moon_engine = serve(toy_folder, toy, "sun", "sol"), serve(moon_folder, moon, "luna")
    moon_engine.adapters, moon_engine.health = ["crater"], 503
    sun_engine.dev_mode = moon_engine.dev_mode = True
    (template := tmp_path / "moon.jinja").write_text("{{ messages[-1].content }} moon")
    (tables := tmp_path / "models.toml").write_text(
        f'[luna]\nserved_model_name = "moon"\nchat_template = "{template}"\nreply_format = "none"'
    )
    upstreams = ("--upstream", f"{sun_engine.url},{moon_engine.url}", "--admin-key", "admin")
    inner = stack.enter_context(tokenwire(*upstreams, "--models", tables, *PATIENT)).ready()
    early = inner.http.post("/v1/generate", json={"model": "moon", "prompt": "a"})
    assert refusal(early, 503).code == "no_engine" and early.headers["retry-after"]

    keys = ("--admin-key", "admin", "--upstream-admin-key", "admin")
    outer = stack.enter_context(tokenwire("--upstream", inner.url, *keys, *PATIENT)).ready()
    assert names(outer) == ["sun", "sol"]
    moon_engine.health = 200
    eventually(lambda: names(outer) == ["moon", "luna", "sun", "sol", "crater"])
    for name, engine in (("sol", sun_engine), ("moon", moon_engine), ("crater", moon_engine)):
        assert len(generate(outer, model=name, prompt="Hello moon", max_tokens=3).ids) == 3
        assert engine.last["token_ids"] == engine.tokenizer.encode("Hello moon")
    assert moon_engine.last["model"] == "crater"

    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    for name in ("sun", "moon"):
        inner.http.post("/v1/chat/completions", json=chat | {"model": name}).raise_for_status()
    assert toy.decode(sun_engine.last["token_ids"]).startswith("user\nHello")
    assert moon.decode(moon_engine.last["token_ids"]) == "Hello moon"

    body = {"path": "/step-1", "version": "step-1"}
    assert refusal(outer.http.post("/weights", json=body, headers=ADMIN)).code == "model_required"
    outer.http.post("/weights?model=moon", json=body, headers=ADMIN).raise_for_status()
    assert (sun_engine.weights, moon_engine.weights) == ("default", "step-1")

    released, replies = threading.Event(), []
    sun_engine.script = lambda body: held(chained(body), 1, released)
    stream = threading.Thread(
        target=lambda: replies.append(generate(outer, model="sun", prompt="a", max_tokens=3))
    )
    stream.start()
    eventually(lambda: sun_engine.running)
    moon_engine.stop()
    eventually(lambda: names(outer) == ["sun", "sol"])
    for gateway in (inner, outer):
        refusal(gateway.http.post("/v1/generate", json={"model": "moon", "prompt": "a"}), 503)
        assert gateway.status() == 200
    released.set()
    stream.join()
    assert (len(replies[0].ids), len(sun_engine.requests)) == (3, 3)  # It did not have to move.
    assert "Traceback" not in inner.log + outer.log


def test_models_come_and_go_with_their_engines(dns, serve, toy_folder, toy, moon_folder, moon):
    serve(toy_folder, toy, "sun", host="127.0.0.2", port=dns.port)
    second = serve(moon_folder, moon, "moon", host="127.0.0.3", port=dns.port)
    second.dev_mode = True

    async def scenario():
        dns.hosts = ["127.0.0.2", "127.0.0.3"]
        async with following_upstreams(dns.url, admin_key="admin") as gateway:
            await until(lambda: ready(gateway) == {"sun": 1, "moon": 1})
            await (await find(gateway, "moon")).weights.load_weights("/step-1", "step-1", "keep")
            tokenizer = weakref.ref((await find(gateway, "moon")).tokenizer)
            settle_memory()  # As the process does. No collection would now free a cycle.
            dns.hosts = ["127.0.0.2"]
            await until(lambda: ready(gateway) == {"sun": 1} and not tokenizer())
            assert await find(gateway, "moon") == (503, "no_engine")
            assert await find(gateway, "mars") == (404, "model_not_found")

            second.weights, second.checkpoint = "default", second.root  # It has restarted.
            dns.hosts = ["127.0.0.2", "127.0.0.3"]
            await until(lambda: ready(gateway) == {"sun": 1, "moon": 1})
            assert second.checkpoint == "/step-1"

            second.names = ["mars"]
            await until(lambda: ready(gateway) == {"sun": 1, "mars": 1})
            assert await find(gateway, "moon") == (404, "model_not_found")

    asyncio.run(scenario())


def test_a_slow_or_broken_model_holds_no_other_up(
    quick, monkeypatch, serve, toy_folder, toy, moon_folder, moon, tmp_path
):
    load, hub_answers = tokenizers.load_tokenizer, threading.Event()

    def slow_load(source, options, **how):
        if source == str(moon_folder):
            hub_answers.wait(60)
        return load(source, options, **how)

    monkeypatch.setattr(tokenizers, "load_tokenizer", slow_load)
    engines = [serve(tmp_path, toy, "broken"), serve(moon_folder, moon, "moon")]
    engines.append(serve(toy_folder, toy, "sun"))

    async def scenario():
        async with following_upstreams([engine.url for engine in engines]) as gateway:
            assert ready(gateway) == {"sun": 1}
            assert await find(gateway, "moon") == (503, "loading")
            assert await find(gateway, None) == (400, "model_required")
            hub_answers.set()
            await until(lambda: ready(gateway) == {"sun": 1, "moon": 1})
            await until(lambda: gateway.models.expected[0].error[0] != "loading")
            assert await find(gateway, "broken") == (503, "no_engine")
            make_toy_model(tmp_path)
            await until(lambda: ready(gateway) == {"sun": 1, "moon": 1, "broken": 1})

    asyncio.run(scenario())


def test_equal_tokenizers_are_loaded_once(quick, serve, toy_folder, toy, tmp_path):
    copy, templated = (shutil.copytree(toy_folder, tmp_path / name) for name in "ab")
    (copy / "generation_config.json").write_text('{"top_p": 0.5}')
    (templated / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    folders = {"sun": toy_folder, "copy": copy, "templated": templated}
    engines = [serve(folder, toy, name, "default") for name, folder in folders.items()]

    async def scenario():
        async with following_upstreams([engine.url for engine in engines]) as gateway:
            await until(lambda: ready(gateway) == dict.fromkeys(folders, 1))
            sun, copy, templated = [await find(gateway, name) for name in folders]
            assert sun.tokenizer is copy.tokenizer is not templated.tokenizer
            assert (sun.info.sampling, copy.info.sampling) == ({"top_p": 0.9}, {"top_p": 0.5})
            assert await find(gateway, "default") == (400, "model_ambiguous")

    asyncio.run(scenario())


def test_rolling_updates_under_one_name(dns, serve, toy_folder, toy, moon_folder, moon, caplog):
    serve(toy_folder, toy, "prod", "v1", host="127.0.0.2", port=dns.port)
    serve("/elsewhere/step-2", toy, "v2", "prod", host="127.0.0.3", port=dns.port)
    serve(moon_folder, moon, "prod", host="127.0.0.4", port=dns.port)

    async def scenario():
        dns.hosts = ["127.0.0.2"]
        async with following_upstreams(dns.url) as gateway:
            first = gateway.models.default
            dns.hosts = ["127.0.0.2", "127.0.0.3"]
            await until(lambda: ready(gateway) == {"prod": 2})
            assert first.names == ["prod", "v1"]
            dns.hosts = ["127.0.0.3", "127.0.0.4"]
            await until(lambda: "does not match" in caplog.text and first.names == ["prod", "v2"])
            assert list(gateway.models) == [first] and len(first.pool.ready) == 1
            dns.hosts = ["127.0.0.4"]
            await until(lambda: first.has_gone and ready(gateway) == {"prod": 1})
            assert gateway.models.default.tokenizer.vocab_size == moon.vocab_size

    asyncio.run(scenario())


def test_a_name_or_an_option_keeps_the_gateway_to_one_model(
    quick, serve, toy_folder, toy, moon_folder, moon, caplog
):
    first, second = serve(toy_folder, toy, "sun"), serve(moon_folder, moon, "moon")
    urls = [first.url, second.url]

    async def scenario():
        for named in ("moon", str(moon_folder)):
            caplog.clear()
            async with following_upstreams(urls, model=named) as gateway:
                await until(lambda: "it serves 'sun'" in caplog.text)
                assert ready(gateway) == {"moon": 1}
                assert (await find(gateway, None)).name == "moon"
        with pytest.raises(StartupError, match="--reply-format the gateway serves one model"):
            await Gateway(Settings(upstream=urls, reply_format="none")).host.run_engines([])
        first.health = 503
        async with following_upstreams(urls, reply_format="none") as gateway:
            first.health = 200
            await until(lambda: "--models" in caplog.text)
            assert ready(gateway) == {"moon": 1}

    asyncio.run(scenario())
