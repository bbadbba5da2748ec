import contextlib

import pytest

from harness.servers import MODEL, PATIENT, QUIET, WARM_CORES, standin, tokenwire, vllm_serve


@pytest.fixture(scope="package")
def own_engine(tmp_path_factory):
    """One for two of the ways, as its core takes long to start."""
    trace = tmp_path_factory.mktemp("vllm") / "trace.jsonl"
    options = ("--engine", "vllm", *PATIENT, "--", "--max-num-seqs", "64")
    with tokenwire(MODEL, *options, env=standin(trace=trace) | WARM_CORES) as engine:
        engine.trace = trace
        yield engine.ready()


@pytest.fixture(scope="package", params=["in process", "link", "python", "rust"])
def server(request, own_engine, tmp_path_factory):
    """A gateway on the real vLLM, each way that it can be. `trace` has what the worker got."""
    way, engine, trace = request.param, own_engine, own_engine.trace
    with contextlib.ExitStack() as stack:
        if way in ("python", "rust"):
            trace = tmp_path_factory.mktemp("vllm") / "trace.jsonl"
            engine = stack.enter_context(vllm_serve(rust=way == "rust", env=standin(trace=trace)))
        gateway = engine.ready()
        if way != "in process":
            gateway = stack.enter_context(tokenwire("--upstream", engine.url, *PATIENT))
        gateway.way, gateway.engine, gateway.trace = way, engine, trace
        yield gateway.ready()


@pytest.fixture(scope="module")
def vllm_here():
    """Lets a module run vLLM in the test's own process, on the stand-in."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (QUIET | standin()).items():
            patch.setenv(name, value)
        patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        yield patch
        from vllm import envs

        envs.disable_envs_cache()
