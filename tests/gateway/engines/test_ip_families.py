import asyncio
import errno
import socket

import pytest

from gateway.engines.remote import resolve


def hosts_for(monkeypatch, addresses, **options):
    records = [(None, socket.SOCK_STREAM, 6, "", (address, 80)) for address in addresses]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
    urls = asyncio.run(resolve("dns+http://engines", **options))
    return sorted(url.removeprefix("http://").removesuffix(":80") for url in urls)


@pytest.mark.parametrize(
    ("addresses", "engines"), [(["::1"], ["[::1]"]), (["::1", "127.0.0.1"], ["127.0.0.1"])]
)
def test_an_engine_counts_once(monkeypatch, addresses, engines):
    assert hosts_for(monkeypatch, addresses) == engines


def test_a_gateway_with_no_route_for_ipv4_takes_ipv6(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect_ex", lambda *_: errno.ENETUNREACH)
    assert hosts_for(monkeypatch, ["127.0.0.1", "::1"]) == ["[::1]"]


def test_a_peer_may_be_known_by_either_address(monkeypatch):
    assert hosts_for(monkeypatch, ["::1", "127.0.0.1"], every_family=True) == ["127.0.0.1", "[::1]"]
