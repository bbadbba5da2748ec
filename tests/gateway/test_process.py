"""The command line, and the start and end of the process."""

import signal
import subprocess
import sys
from itertools import islice

import pytest

from gateway.engines import vllm_core
from gateway.errors import StartupError
from tests.support.scripted import HANG, chain, chained, paced
from tests.support.servers import eventually, tokenwire
from tests.support.sse import Streamed, read_events, refusal


def run(*arguments):
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_open_streams_finish_after_sigterm(new_engine, new_gateway):
    engine = new_engine()
    engine.script = lambda body: paced(chained(body), 0.05)
    gateway = new_gateway([engine])
    body = {"prompt": [5], "max_tokens": 20}
    with gateway.http.stream("POST", "/v1/generate", json=body) as response:
        events = read_events(response)
        first = list(islice(events, 2))
        gateway.signal_all(signal.SIGTERM)
        eventually(lambda: gateway.status() == 503)
        assert gateway.status("/health/live") == 200
        assert refusal(gateway.http.post("/v1/generate", json=body), 503).code == "draining"
        assert Streamed.of([*first, *events]).ids == chain([5], 20)
    assert gateway.exit_code() == 0
    assert "Traceback" not in gateway.log


def test_streams_that_outlast_the_deadline_get_an_error(new_engine, new_gateway):
    engine = new_engine()
    engine.script = [7, HANG]
    gateway = new_gateway([engine], "--drain-timeout", "0.2")
    with gateway.http.stream("POST", "/v1/generate", json={"prompt": [5]}) as response:
        gateway.signal_all(signal.SIGTERM)
        assert Streamed.of(read_events(response)).error["code"] == "shutting_down"
    assert gateway.exit_code() == 0


def test_a_signal_ends_a_gateway_that_is_still_waiting(new_engine):
    with tokenwire("--upstream", new_engine(start=False).url) as gateway:
        gateway.ready("/health/live").signal_all(signal.SIGTERM)
        assert gateway.exit_code(5) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--host", "0.0.0.0"], "--allow-anonymous"),
        (["--port", "tcp://10.0.0.1:80"], "TOKENWIRE_PORT"),
        (["--upstream", "ftp://localhost"], "expected http://"),
        (["--upstream", "localhost:1", "--engine", "local"], "not both"),
        (["--engine", "local", "--port", "0", "--", "--tensor-parallel-size", "2"], "vLLM's"),
    ],
)
def test_wrong_options_get_one_line(arguments, words):
    result = run("serve", *arguments)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert words in result.stderr.splitlines()[-1]


def test_another_vllm_version_is_pointed_to_upstream(monkeypatch):
    monkeypatch.setattr(vllm_core.metadata, "version", lambda name: "0.37.1")
    with pytest.raises(StartupError, match=r"0\.37\.1.*--upstream"):
        vllm_core.check_version()


def test_tokens(toy_folder, toy):
    ids = toy.encode("철")
    by_text = run("tokens", "--model", toy_folder, "철").stdout
    rows = [line.split() for line in by_text.splitlines()[2:5]]
    assert rows == [
        [str(ids[1]), "ec", "''"],
        [str(ids[2]), "b2", "''"],
        [str(ids[3]), "a0", "'철'"],
    ]
    assert run("tokens", "--model", toy_folder, "--ids", str(ids)).stdout == by_text
    assert "'x' is not one" in run("tokens", "--ids", "1,x").stderr


def test_a_resumable_stream_waits_for_its_reader_after_sigterm(new_engine, new_gateway):
    engine = new_engine()
    engine.script = lambda body: paced(chained(body), 0.02)
    gateway = new_gateway([engine])
    body = {"prompt": [5], "max_tokens": 10, "resumable": True}
    with gateway.http.stream("POST", "/v1/generate", json=body) as response:
        location = response.headers["location"]
    gateway.signal_all(signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        gateway.exit_code(1)
    with gateway.http.stream("GET", location) as response:
        assert Streamed.of(read_events(response)).ids == chain([5], 10)
    assert gateway.exit_code(5) == 0
