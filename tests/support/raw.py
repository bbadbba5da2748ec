"""Talking to a server byte by byte, as no HTTP library would."""

import contextlib
import json
import select
import socket
import threading
import time
from http.client import HTTPResponse

import psutil

GET = b"GET /health/live HTTP/1.1\r\n\r\n"
UPGRADE = (
    b"GET /v1/link?version=%d HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\n"
    b"upgrade: websocket\r\nsec-websocket-version: 13\r\n"
    b"sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def send(server, data=b"", receive_buffer=None):
    client = socket.socket()
    if receive_buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.settimeout(30)
    client.connect(("127.0.0.1", server.port))
    client.sendall(data)
    return client


def post(body, path="/v1/generate", version="1.1", headers=""):
    data = json.dumps(body)
    return (
        f"POST {path} HTTP/{version}\r\n{headers}content-length: {len(data)}\r\n\r\n{data}".encode()
    )


def read_reply(client):
    """The status and body of the only reply that is on its way."""
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def read_all(client):
    return b"".join(iter(lambda: client.recv(1 << 20), b""))


def push(client, data):
    """Send until the server stops taking it."""
    client.settimeout(0.5)
    with contextlib.suppress(OSError):
        for start in range(0, len(data), 1 << 16):
            client.sendall(data[start : start + (1 << 16)])
    client.settimeout(30)


def cpu_before_a_reply(server):
    """The seconds of CPU that the server uses while a trivial request waits for its answer.

    A reading counts only if no answer has come by then, so a pause of this process adds nothing.
    """
    process = psutil.Process(server.process.pid)
    with send(server, GET) as client:
        before = counted = sum(process.cpu_times()[:2])
        while True:
            reading = sum(process.cpu_times()[:2])
            if select.select([client], [], [], 0.01)[0]:
                assert read_reply(client)[0] == 200
                return counted - before
            counted = reading


@contextlib.contextmanager
def memory_under(server, megabytes):
    """Fails if the server grows by that much at any time in the block."""
    process, done = psutil.Process(server.process.pid), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.is_set():
            time.sleep(0.01)
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    assert (max(sizes) - sizes[0]) >> 20 < megabytes
