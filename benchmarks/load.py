"""A client that costs little, since it shares the machine with what it measures."""

import asyncio
import json
import time
from dataclasses import dataclass, field

import httptools


@dataclass
class Reply:
    sent: float
    status: int = 0
    arrivals: list = field(default_factory=list)
    chunks: list = field(default_factory=list)

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def events(self):
        lines = self.body.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    @property
    def gaps(self):
        return [
            later - earlier
            for earlier, later in zip(self.arrivals, self.arrivals[1:], strict=False)
        ]


class Connection(asyncio.Protocol):
    """One keep-alive connection, with one request at a time."""

    @classmethod
    async def open(cls, port):
        _, connection = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return connection

    def connection_made(self, transport):
        self.transport = transport
        self._parser = httptools.HttpResponseParser(self)
        self._done = None

    def connection_lost(self, _):
        if self._done and not self._done.done():
            self._done.set_exception(ConnectionError("The server closed the connection"))

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        self.reply.arrivals.append(time.perf_counter())
        self.reply.chunks.append(data)

    def on_message_complete(self):
        self.reply.status = self._parser.get_status_code()
        if not self._done.done():
            self._done.set_result(self.reply)

    def send(self, path, body, key=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
        head += f"authorization: Bearer {key}\r\n" if key else ""
        self.reply = Reply(time.perf_counter())
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(f"{head}content-length: {len(data)}\r\n\r\n".encode() + data)
        return self._done

    async def post(self, path, body, key=None):
        reply = await self.send(path, body, key)
        if reply.status != 200 or b'{"error"' in reply.chunks[-1][:60]:
            raise RuntimeError(f"{path} gave {reply.status}: {reply.body[-300:]}")
        return reply

    def close(self):
        self.transport.abort()


async def run_all(port, path, bodies, concurrency, ramp=0.0, key=None):
    """Send every body, `concurrency` at a time. The connections start over `ramp` seconds."""
    queue = [json.dumps(body, ensure_ascii=False).encode() for body in reversed(bodies)]
    path_of = path if callable(path) else lambda: path
    replies = []

    async def work(delay):
        await asyncio.sleep(delay)
        connection = await Connection.open(port)
        try:
            while queue:
                replies.append(await connection.post(path_of(), queue.pop(), key))
        finally:
            connection.close()

    await asyncio.gather(*(work(ramp * i / concurrency) for i in range(concurrency)))
    return replies


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
