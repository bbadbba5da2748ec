import pytest

from tests.gateway.weights.fleet import KEY, trainable


@pytest.fixture
def engines(new_engine):
    return [trainable(new_engine()), trainable(new_engine())]


@pytest.fixture
def new_replica(new_gateway, engines):
    """Round-robin, so that a few requests reach every engine that serves."""
    return lambda *more: new_gateway(engines, *KEY, "--routing", "round-robin", *more)


@pytest.fixture
def trainer(new_replica):
    gateway = new_replica()
    yield gateway
    assert "Traceback" not in gateway.log
