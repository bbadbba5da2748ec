import pytest
from fastapi import Depends, Request, routing

from gateway.http.route import new_router
from tests.support.memory_gateway import MemoryGateway


async def plain(request: Request): ...


async def with_query(request: Request, limit: int = 10): ...


async def with_dependency(request: Request, value: None = Depends(plain)): ...


@pytest.mark.parametrize(
    ("path", "endpoint", "options", "words"),
    [
        ("/a", with_query, {}, "limit"),
        ("/a", with_dependency, {}, "dependency"),
        ("/a", plain, {"dependencies": [Depends(plain)]}, "dependency"),
        ("/a/{name}", plain, {}, "path's parameters"),
    ],
)
def test_what_a_route_would_ignore_is_refused_as_it_is_defined(path, endpoint, options, words):
    with pytest.raises(TypeError, match=words):
        new_router().add_api_route(path, endpoint, **options)


def test_no_request_has_to_build_a_route(toy, monkeypatch):
    """That would hold the event loop, for longer with each route that we add."""
    with MemoryGateway(toy) as gateway:
        monkeypatch.delattr(routing, "get_dependant")
        for path in ("/v1/responses/resp_a", "/conversations/a", "/nothing"):
            assert gateway.http.get(path).status_code == 404
