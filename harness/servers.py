"""Real server processes on loopback, for the tests and the benchmarks."""

import atexit
import contextlib
import os
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from harness import warm_spawning
from harness.forking import Forked

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[1]
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
FORK_CORE = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # A spawned core imports everything again.
WARM_CORES = {warm_spawning.SWITCH: "1"}
"""For a gateway with vLLM in it, in a test that is not about its processes."""
PATIENT = ("--health-timeout", "120", "--stall-timeout", "300")
"""For a gateway whose engine shares its cores, in a test that is not about health."""
_claims = contextlib.ExitStack()
atexit.register(_claims.close)
_may_fork = False
_TLS = ssl.create_default_context()  # httpx would load the certificates again for each client.


def free_port():
    """Below the ephemeral range, so that no client socket takes it while a server starts.

    We hold the UDP port of the same number until we exit. That keeps every other caller off it,
    in any process, even while the server is down.
    """
    for port in range(10000 + os.getpid() % 100 * 100, 32000):
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            claim = on_failure.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            _claims.enter_context(on_failure.pop_all())
            return port
    raise OSError("No free port")


def eventually(condition, timeout=30, interval=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held"
        time.sleep(interval)
    return result


class Process:
    """A server that a command starts. Leaving its `with` block kills it and its children."""

    def __init__(self, command, port, env=None, host="127.0.0.1"):
        self.port = port
        self.url = f"http://{host}:{port}"
        self.metrics_url = f"{self.url}/metrics"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=_TLS)
        self._command = list(map(str, command))
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("TOKENWIRE_", "OTEL_"))
        }
        self._env = inherited | QUIET | (env or {})
        self._output = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.http.close()
        self._output.close()

    @property
    def log(self):
        return Path(self._output.name).read_text(errors="replace")

    def status(self, path="/health"):
        try:
            return self.http.get(path, timeout=30).status_code
        except httpx.TransportError:
            return None

    def ready(self, path="/health", timeout=300):
        def is_ready():
            assert self.process.poll() is None, self.log[-4000:]
            return self.status(path) == 200

        try:
            eventually(is_ready, timeout)
        except BaseException:
            self.kill()
            raise
        return self

    def exit_code(self, timeout=60):
        return self.process.wait(timeout)

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def kill(self):
        with contextlib.suppress(psutil.Error):
            for process in self.family() if self.process.poll() is None else ():
                with contextlib.suppress(psutil.Error):  # It may have ended with its parent.
                    process.kill()  # Some servers put their workers in sessions of their own.
        self.signal_all(signal.SIGKILL)
        self.process.wait()

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def metrics(self):
        return self.http.get(self.metrics_url).raise_for_status().text

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.metrics())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class ForkedProcess(Process):
    """A server that is forked. Its command is what follows `python -m`."""

    def __init__(self, libraries, *arguments):
        self._libraries = libraries
        super().__init__(*arguments)

    def start(self):
        self.process = Forked(self._libraries, self._command, self._env, self._output)
        return self


def allow_forking():
    """For tests. A benchmark must measure a server that started as a user's does."""
    global _may_fork
    _may_fork = True


def tokenwire(*arguments, env=None, host="127.0.0.1", port=None, python=None):
    """A gateway that has keys also gets a metrics port, so that `Process.metric` can read it.

    After `allow_forking`, it is forked, unless `python` is given or `env` has a variable that a
    library might read at import. One with an engine of its own is forked only beside vLLM.
    """
    port, env = port or free_port(), env or {}
    command = ["gateway", "serve", "--host", host, "--port", port]
    options = {"--api-key", "--api-key-file", "--teams", "--admin-key"}
    variables = {f"TOKENWIRE_{name[2:].upper().replace('-', '_')}" for name in options}
    metrics_port = port
    if options & set(arguments) or variables & set(env):
        metrics_port = free_port()
        command += ["--metrics-port", metrics_port]
    command += arguments
    has_upstreams = "--upstream" in arguments or "TOKENWIRE_UPSTREAM" in env
    has_only_settings = all(name.startswith(("TOKENWIRE_", "STANDIN_", "OTEL_")) for name in env)
    has_libraries = has_upstreams or ("--engine" in arguments and find_spec("vllm"))
    if _may_fork and has_libraries and has_only_settings and not python:
        server = ForkedProcess("gateway" if has_upstreams else "vllm", command, port, env, host)
    else:
        server = Process([python or sys.executable, "-m", *command], port, env, host)
    server.metrics_url = f"http://{host}:{metrics_port}/metrics"
    return server


def standin(mode="replay", step_ms=5, trace=None):
    env = {"STANDIN_MODE": mode, "STANDIN_STEP_MS": str(step_ms)}
    return env | ({"STANDIN_TRACE": str(trace)} if trace else {})


def vllm_serve(*arguments, rust=False, env=None, model=MODEL, scale_out=True, details=True):
    """After `allow_forking` it is forked, and forks its core."""
    port = free_port()
    command = ["serve", model, "--host", "127.0.0.1", "--port", port, *arguments]
    command += ["--enable-prompt-tokens-details"] * details + ["--enable-scale-out"] * scale_out
    env = (env or standin()) | {"VLLM_USE_RUST_FRONTEND": str(int(rust))}
    if _may_fork:
        return ForkedProcess("vllm", ["vllm.entrypoints.cli.main", *command], port, env | FORK_CORE)
    return Process([BIN / "vllm", *command], port, env)


def redis_server(*arguments):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *arguments]
    server = Process(command, port)
    eventually(lambda: "Ready to accept" in server.log)
    return server
