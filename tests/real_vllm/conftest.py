import pytest

from tests.support.servers import MODEL, standin, tokenwire, vllm_serve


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
