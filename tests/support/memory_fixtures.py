"""`gateway`, `engine`, `sdk` and `new_gateway` in memory, for a folder whose conftest imports them.

They take the place of the fixtures of the same names that start processes.
"""

import openai
import pytest

from tests.support.memory_gateway import MemoryGateway

__all__ = ["_memory_gateway", "engine", "gateway", "new_gateway", "sdk"]


@pytest.fixture(scope="package")
def _memory_gateway(toy):
    with MemoryGateway(toy) as gateway:
        yield gateway


@pytest.fixture
def gateway(_memory_gateway, caplog):
    """With default settings and one new engine. No test may leave a stream, or log an error."""
    gateway = _memory_gateway
    gateway.pool.ready = gateway.new_engines(1)
    yield gateway
    gateway.settle()
    admission = gateway.parts.admission
    assert (admission.streams, admission.running) == (0, set())
    assert not any(engine.load for engine in gateway.engines)
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def engine(gateway):
    return gateway.engines[0]


@pytest.fixture
def sdk(gateway):
    return openai.OpenAI(
        base_url="http://localhost/v1", api_key="none", max_retries=0, http_client=gateway.http
    )


@pytest.fixture
def new_gateway(stack, toy):
    """Takes the number of engines, and fields of `Settings`."""
    return lambda engines=1, **settings: stack.enter_context(
        MemoryGateway(toy, engines, **settings)
    )
