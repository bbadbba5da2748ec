"""Gateways in the test's own thread, on either store."""

import contextlib
import time

import pytest
import redis

from harness.servers import redis_server
from tests.gateway.conversations.client import END
from tests.support.memory_gateway import MemoryGateway

__all__ = ["_redis_server", "shared_redis", "store"]


@pytest.fixture(scope="module")
def _redis_server():
    with redis_server() as server, redis.Redis("127.0.0.1", server.port) as client:
        client.url = f"redis://127.0.0.1:{server.port}"
        yield client


@pytest.fixture
def shared_redis(_redis_server):
    """A client of an empty Redis. It has its `url`."""
    _redis_server.flushall()
    return _redis_server


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.tools)])
def store(request):
    return "memory" if request.param == "memory" else request.getfixturevalue("shared_redis").url


@contextlib.contextmanager
def serving(tokenizer, store, *, name="toy", path="toy", **settings):
    """Its model says "up"."""
    with MemoryGateway(tokenizer, store=store, **settings) as gateway:
        model = gateway.parts.models.default
        model.name, model.info.names, model.info.root = name, [name], path
        gateway.engines[0].script = [*tokenizer.encode("up", add_special_tokens=False), END]
        yield gateway
        closing = gateway.loop.create_task(gateway.parts.conversations.close())
        while not closing.done():
            gateway.settle()
            time.sleep(0.001)
