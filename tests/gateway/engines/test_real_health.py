"""A real vLLM that is paused, and one whose core hangs or dies."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.servers import MODEL, ROOT, eventually, standin, tokenwire, vllm_serve
from tests.support.sse import Streamed, generate, read_events

pytestmark = pytest.mark.vllm

LONG = {"prompt": [500], "max_tokens": 400, "temperature": 0}  # At least eight seconds.


def passes_the_charts_probe(server):
    command = [sys.executable, ROOT / "deploy/chart/files/vllm_is_alive.py", str(server.port)]
    return subprocess.run(command, capture_output=True).returncode == 0


def core_of(server):
    (core,) = [process for process in server.family() if "EngineCore" in process.name()]
    return core


class TestStockVllm:
    """One server with each front end, behind a gateway whose timeouts are the defaults."""

    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls):
        env = standin(step_ms=20) | {"VLLM_SERVER_DEV_MODE": "1"}
        with vllm_serve(env=env) as python, vllm_serve(rust=True, env=env) as rust:
            for engine in (python, rust):  # A first request is slow, and the two must keep step.
                body = {"model": MODEL, "prompt": [500], "max_tokens": 2}
                engine.ready().http.post("/v1/completions", json=body).raise_for_status()
            upstreams = f"{python.url},{rust.url}"
            with tokenwire("--upstream", upstreams, "--routing", "round-robin") as gateway:
                yield gateway.ready(), {"python": python, "rust": rust}

    @pytest.fixture
    def replies(self, servers):
        """A stream that has started on each engine."""
        gateway, _ = servers
        eventually(lambda: gateway.metric("tokenwire_engine_up") == 2, 60)
        time.sleep(2)  # An engine that failed a stream is avoided until its next check.
        name = "tokenwire_time_to_first_token_seconds_count"
        before = gateway.metric(name)
        threads = ThreadPoolExecutor()
        replies = [threads.submit(generate, gateway, **LONG) for _ in range(2)]
        threads.shutdown(wait=False)
        eventually(lambda: gateway.metric(name) == before + 2, 60)
        return replies

    def test_a_pause_is_no_hang(self, servers, replies):
        gateway, engines = servers
        before = gateway.metric("tokenwire_failovers_total")
        for engine in engines.values():
            engine.http.post("/pause?mode=keep").raise_for_status()
        time.sleep(35)
        assert not any(reply.done() for reply in replies)
        assert gateway.metric("tokenwire_engine_up") == 2
        for engine in engines.values():
            assert engine.status("/health_generate") == 503 and passes_the_charts_probe(engine)
            engine.http.post("/resume").raise_for_status()
        assert [reply.result().ids for reply in replies] == [[500] * 400] * 2
        assert gateway.metric("tokenwire_failovers_total") == before

    @pytest.mark.parametrize("front_end", ["python", "rust"])
    def test_a_hung_core_is_ejected_and_its_stream_moves(self, servers, replies, front_end):
        gateway, engine = servers[0], servers[1][front_end]
        before = gateway.metric("tokenwire_failovers_total", result="moved")
        core_of(engine).send_signal(signal.SIGSTOP)
        try:
            assert not passes_the_charts_probe(engine) and engine.status() == 200
            assert [reply.result(90).ids for reply in replies] == [[500] * 400] * 2
            assert gateway.metric("tokenwire_failovers_total", result="moved") == before + 1
            eventually(lambda: gateway.metric("tokenwire_engine_up") == 1, 30)
        finally:
            core_of(engine).send_signal(signal.SIGCONT)
        assert passes_the_charts_probe(engine)

    def test_many_prompt_scores_are_read_in_pieces(self, servers):
        prompt = list(range(500, 1500))
        body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 5}
        for _ in range(2):
            reply = servers[0].http.post("/v1/completions", json=body).json()
            scores = reply["choices"][0]["logprobs"]["token_logprobs"]
            assert len(scores) == len(prompt) and all(score < 0 for score in scores[1:])


def test_our_engine_is_not_ready_while_its_idle_core_hangs_and_exits_when_it_dies():
    with tokenwire(MODEL, "--engine", "vllm", env=standin()) as server:
        core = core_of(server.ready())
        core.send_signal(signal.SIGSTOP)
        eventually(lambda: server.status() == 503, 120, 0.5)
        for _ in range(10):
            time.sleep(0.5)
            assert server.status() == 503
        core.send_signal(signal.SIGCONT)
        assert generate(server.ready(), prompt=[500], max_tokens=2).ids == [500, 500]

        body = {"prompt": [500], "max_tokens": 5000}
        with server.http.stream("POST", "/v1/generate", json=body) as response:
            core.send_signal(signal.SIGKILL)
            assert Streamed.of(read_events(response)).error["code"] == "engine_failed"
        assert server.exit_code() == 1
