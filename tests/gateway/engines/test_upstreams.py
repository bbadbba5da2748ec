import asyncio
import socket

import pytest

from detok import Tokenizer
from gateway.serving.offers import place_of_files
from harness.scripted import ScriptedVllm
from harness.servers import eventually, free_port, tokenwire
from tests.support.following import following_upstreams, until
from tests.support.sse import generate, refusal
from tests.support.toy import make_toy_model


@pytest.fixture
def other(tmp_path):
    return Tokenizer.load(make_toy_model(tmp_path, "other words"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("scale_out", "--enable-scale-out"),
        ("key", "--upstream-api-key"),
        ("tokenizer", "does not match"),
    ],
)
def test_an_unfit_server_is_refused_at_start(new_engine, other, change, words):
    engine = new_engine()
    setattr(engine, change, {"scale_out": False, "key": "secret", "tokenizer": other}[change])
    with tokenwire("--upstream", engine.url) as gateway:
        assert gateway.exit_code() == 1
        assert words in gateway.log and "Traceback" not in gateway.log


def test_another_model_than_the_one_named(new_engine):
    with tokenwire("some/model", "--upstream", new_engine().url) as gateway:
        assert gateway.exit_code() == 1
        assert "serves 'toy', not 'some/model'" in gateway.log


def test_files_come_from_the_served_name_if_the_checkpoint_is_elsewhere(tmp_path):
    assert place_of_files(str(tmp_path), "org/model") == str(tmp_path)
    assert place_of_files(str(tmp_path / "step-7"), "org/model") == "org/model"
    assert place_of_files("org/tuned", "org/model") == "org/tuned"
    assert place_of_files(str(tmp_path / "step-7"), "prod") == str(tmp_path / "step-7")


def test_waiting_ejection_and_return(new_engine, other, toy):
    engine = new_engine(start=False)
    with tokenwire("--upstream", f"{engine.url}/v1/") as gateway:
        gateway.ready("/health/live")
        assert gateway.status() == 503
        assert (
            refusal(gateway.http.post("/v1/generate", json={"prompt": "a"}), 503).code == "loading"
        )
        engine.start()
        gateway.ready()

        engine.health = 503
        eventually(lambda: gateway.status() == 503)
        assert gateway.metric("tokenwire_engine_up") == 0
        engine.tokenizer, engine.health = other, 200
        eventually(lambda: "does not match" in gateway.log)
        assert gateway.status() == 503
        engine.tokenizer = toy
        gateway.ready()
        assert generate(gateway, prompt="a", max_tokens=1).usage


def test_only_our_key_and_the_trace_go_upstream(new_engine, new_gateway):
    engine = new_engine()
    engine.key = "theirs"
    gateway = new_gateway([engine], "--upstream-api-key", "theirs", "--api-key", "ours")
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    generate(
        gateway, {"authorization": "Bearer ours", "traceparent": trace}, prompt="a", max_tokens=1
    )
    assert engine.headers[-1]["traceparent"] == trace
    assert "ours" not in str(engine.headers)


def test_with_no_config_the_engine_judges_an_unknown_id(tmp_path, toy, new_gateway):
    make_toy_model(tmp_path)
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).unlink()
    with ScriptedVllm(tmp_path, toy) as engine:
        gateway = new_gateway([engine])
        engine.script = [0.6, {"error": {"message": "Out of vocabulary", "code": 400}}]
        response = gateway.http.post("/v1/generate", json={"prompt": [10**6]})
        assert refusal(response).message == "Out of vocabulary"
        assert engine.last["sampling_params"]["top_p"] == 1


def test_the_pool_follows_a_dns_name(new_engine, monkeypatch):
    port = free_port()
    for host in ("127.0.0.2", "127.0.0.3"):
        new_engine(host=host, port=port)
    answer = []

    def getaddrinfo(name, port, *_, **__):
        assert name == "engines.test"
        if isinstance(answer, int):
            raise socket.gaierror(answer, "scripted")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port)) for host in answer]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("gateway.serving.upstreams._DNS_INTERVAL", 0.02)

    async def scenario():
        nonlocal answer
        answer = ["127.0.0.2"]
        async with following_upstreams(f"dns+http://engines.test:{port}") as gateway:
            pool = gateway.models.default.pool
            for answer, hosts in [  # noqa: B007
                (["127.0.0.2", "127.0.0.3"], {"127.0.0.2", "127.0.0.3"}),
                (["127.0.0.3"], {"127.0.0.3"}),
                (socket.EAI_AGAIN, {"127.0.0.3"}),
                (socket.EAI_NONAME, set()),
            ]:
                names = {f"{host}:{port}" for host in hosts}
                await asyncio.sleep(0.3)
                await until(lambda names=names: {engine.name for engine in pool.ready} == names)
            assert gateway.models.default.pool is pool  # The only model stays.

    asyncio.run(scenario())


@pytest.mark.parametrize("contexts", [(512, 4096), (4096, 512)])
def test_the_shortest_context_counts_while_its_engine_is_in(new_engine, new_gateway, contexts):
    def context():
        return gateway.http.get("/v1/models").json()["data"][0]["max_model_len"]

    engines = {length: new_engine() for length in contexts}
    for length, engine in engines.items():
        engine.context = length
    gateway = new_gateway(engines.values())
    assert context() == 512
    engines[512].stop()
    eventually(lambda: context() == 4096)
