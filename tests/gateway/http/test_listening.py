import errno
import socket

import pytest

from gateway.errors import StartupError
from gateway.http.listening import listen
from tests.support.loopback import HAS_IPV6


def connect(listener, host):
    socket.create_connection((host, listener.getsockname()[1]), timeout=30).close()


@pytest.mark.skipif(not HAS_IPV6, reason="Loopback has no IPv6.")
def test_every_address_is_both_families():
    with listen("::", 0) as listener:
        connect(listener, "127.0.0.1")
        connect(listener, "::1")


def test_on_a_kernel_with_no_ipv6_every_address_is_ipv4(monkeypatch):
    class Ipv4Socket(socket.socket):
        def __init__(self, family=socket.AF_INET, *arguments):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported by protocol")
            super().__init__(family, *arguments)

    monkeypatch.setattr(socket, "socket", Ipv4Socket)
    with listen("::", 0) as listener:
        connect(listener, "127.0.0.1")
    with pytest.raises(StartupError, match="not supported"):
        listen("::1", 0)
