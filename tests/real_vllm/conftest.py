import pytest

from harness.servers import MODEL, QUIET, standin, tokenwire, vllm_serve


@pytest.fixture(scope="package", params=["in process", "link", "python", "rust"])
def server(request, tmp_path_factory):
    """A gateway on the real vLLM, each way that it can be. `trace` has what the worker got."""
    trace = tmp_path_factory.mktemp("vllm") / "trace.jsonl"
    env = standin(trace=trace)
    if request.param in ("in process", "link"):
        engine = tokenwire(MODEL, "--engine", "vllm", "--", "--max-num-seqs", "64", env=env)
    else:
        engine = vllm_serve(rust=request.param == "rust", env=env)
    with engine:
        gateway = engine if request.param == "in process" else tokenwire("--upstream", engine.url)
        with gateway:
            gateway.way, gateway.engine, gateway.trace = request.param, engine, trace
            engine.ready()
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
