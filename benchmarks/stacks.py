"""The servers under test, each on the real vLLM with the stand-in runner."""

import contextlib
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download

from harness.servers import (
    BIN,
    MODEL,
    Process,
    eventually,
    free_port,
    standin,
    tokenwire,
    vllm_serve,
)

STEP_MS = 20
LONG_CONTEXT = ("--max-model-len", "131072", "--max-num-batched-tokens", "131072")


@dataclass
class Stack:
    front: Process
    servers: list

    def cpu_of(self, *servers):
        """CPU seconds so far, without any engine core's process. Linux only."""
        return sum(time.clock_gettime(~p.pid << 3 | 2) for p in self._counted(servers))

    def megabytes_of(self, *servers):
        return sum(p.memory_info().rss for p in self._counted(servers)) >> 20

    def _counted(self, servers):
        family = [p for server in servers or self.servers for p in server.family()]
        return [p for p in family if "EngineCore" not in p.name() and "Worker" not in p.name()]


def engine_env(mode="replay", step_ms=STEP_MS):
    return standin(mode, step_ms) | {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}


def smg(*arguments, env=None):
    port = free_port()
    local = ("--host", "127.0.0.1", "--port", port)
    prefix = "--router-" if arguments[0] == "serve" else "--"
    quiet = (f"{prefix}prometheus-host", "127.0.0.1", f"{prefix}prometheus-port", free_port())
    return Process([BIN / "smg", *arguments, *local, *quiet], port, env)


def _serves(server):
    """SMG is healthy some time before it has a worker."""
    assert server.process.poll() is None, server.log[-3000:]
    body = {"model": MODEL, "prompt": "Hello", "max_tokens": 1}
    with contextlib.suppress(httpx.TransportError):
        return server.http.post("/v1/completions", json=body).status_code == 200


def wait_until_serving(server, timeout=120):
    eventually(lambda: _serves(server), timeout, 0.2)
    return server


def smg_cache_aware(urls):
    """It serves once it has all the workers."""
    router = smg("launch", "--worker-urls", *urls, "--backend", "vllm", "--policy", "cache_aware")

    def has_all():
        is_up = router.status("/workers") == 200
        return is_up and len(router.http.get("/workers").json()["workers"]) == len(urls)

    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(router)
        eventually(has_all, 60)
        wait_until_serving(router)
        on_failure.pop_all()
    return router


@contextlib.contextmanager
def start(name, *, step_ms=STEP_MS, ours=(), theirs=(), engine=()):
    """`name` is servers from the client inward, joined by "+". The rest are further options."""
    engine = ("--max-num-seqs", "512", *engine)
    env = engine_env(step_ms=step_ms)
    with contextlib.ExitStack() as running:
        servers = []
        for part in reversed(name.split("+")):
            behind = servers[-1].url if servers else None
            if part == "tokenwire" and behind:
                server = tokenwire("--upstream", behind, *ours)
            elif part == "tokenwire":
                server = tokenwire(MODEL, "--engine", "vllm", *ours, "--", *engine, env=env)
            elif part in ("python", "rust"):
                server = vllm_serve(*engine, *theirs, rust=part == "rust", env=env)
            elif part == "relay":
                port = free_port()
                server = Process([sys.executable, "-m", "benchmarks.relay", behind, port], port)
            elif part == "smg":
                server = smg("launch", "--worker-urls", behind, "--backend", "vllm")
            else:
                folder = Path(hf_hub_download(MODEL, "tokenizer.json")).parent
                model = ("--model", folder, "--router-model-path", folder)
                worker = ("--worker-host", "127.0.0.1", "--worker-base-port", free_port())
                mode = ("--backend", "vllm", "--connection-mode", part.removeprefix("smg-"))
                alias = ("--router-model-alias", f"{MODEL}={folder}")
                server = smg("serve", *mode, *model, *alias, *worker, *engine, env=env)
            servers.append(wait_until_serving(running.enter_context(server)))
        yield Stack(servers[-1], servers)
