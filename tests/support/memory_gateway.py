"""A whole gateway in the test's own thread, with no socket, process or sleep.

The parts and routes are those that `Gateway` assembles. Only the two ends are replaced: engines
by `MemoryEngine`, and a client's connection by `Reply`. The event loop runs only inside this
module's calls, and its clock moves only in `pass_time`, so no test depends on the machine's speed.
"""

import asyncio
import json
import os
import selectors
import time
from unittest import mock

import httpx

from gateway import pacing
from gateway.engines.model_info import ModelInfo
from gateway.http.chunk_writer import UnframedWriter
from gateway.http.connection import SCOPE_KEY
from gateway.server.assembly import Gateway
from gateway.settings import Settings
from tests.support.memory_engine import MemoryEngine
from tests.support.toy import PADDING_ROWS

PATIENCE_SECONDS = 30
"""How long a reply may take, as long work goes to a thread."""


class _Loop(asyncio.SelectorEventLoop):
    """Stops when it has nothing to do, where another would wait."""

    def __init__(self):
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if timeout != 0:
                    loop.stop()
                return super().select(0)

        self.now = 0.0
        super().__init__(Selector())

    def time(self):
        return self.now


class Reply:
    """A request in flight, as its client sees it. To the gateway it is connection and transport."""

    def __init__(self, gateway, scope, first_message):
        self.status = None
        self.headers = []
        self.body = bytearray()
        self.messages = []
        """What a WebSocket has received."""
        self.transport, self.writer = self, UnframedWriter(self)
        self.watcher = self.refusal = None
        self.is_trusted = False
        self._gateway = gateway
        self._sent = asyncio.Queue()
        self._sent.put_nowait(first_message)
        self._has_room = asyncio.Event()
        self._has_room.set()
        scope |= {"server": ("127.0.0.1", 80), SCOPE_KEY: self}
        self._task = gateway.loop.create_task(gateway.app(scope, self._sent.get, self._receive))
        gateway.settle()

    @property
    def is_done(self):
        return self._task.done()

    def finish(self):
        """The whole reply, as an `httpx.Response`."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.is_done:
            if time.monotonic() > deadline:
                self.disconnect()
                raise TimeoutError("The reply never ended")
            time.sleep(0.001)  # Only a thread can still be at work.
            self._gateway.settle()
        self._task.result()
        return httpx.Response(self.status, headers=self.headers, content=bytes(self.body))

    def send(self, data):
        self._sent.put_nowait({"type": "websocket.receive", "bytes": data})
        self._gateway.settle()

    def delay_sends(self):
        """What the request's own task sends waits for `read_on`. The step loop may still write."""
        self._has_room.clear()

    def stop_reading(self):
        self.writer.is_full = True
        self.delay_sends()

    def read_on(self):
        self.writer.is_full = False
        self._has_room.set()
        self._gateway.settle()

    def disconnect(self):
        self.writer.is_closed = True
        self._has_room.set()
        self._sent.put_nowait({"type": "websocket.disconnect", "code": 1006})
        self._gateway.call(self.watcher.on_disconnect if self.watcher else lambda: None)

    async def _receive(self, message):
        await self._has_room.wait()
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], message["headers"]
        elif message["type"] == "websocket.send":
            self.messages.append(message["bytes"])
        self.write(message.get("body", b""))

    def write(self, data):
        self.body += data

    def is_closing(self):
        return self.writer.is_closed

    def on_closing(self):
        return

    def abort(self):
        assert self.writer.is_closed, "The gateway cut the connection"


class MemoryGateway(httpx.BaseTransport):
    """Serves the model `toy`. `http` gives whole replies, and `start` one that is in flight."""

    def __init__(self, tokenizer, engines=1, tracer=None, **settings):
        self.loop = _Loop()
        with mock.patch.dict(os.environ, clear=True):  # `Settings` would read the user's own.
            chosen = Settings(**settings)
        self.parts = self.call(lambda: Gateway(chosen, tracer))
        self.parts.request_log.close()  # It would write to the test run's own output.
        self.app = self.parts.make_app()
        self.http = httpx.Client(transport=self, base_url="http://localhost", trust_env=False)
        self.pool = self.add_model("toy", tokenizer, engines, sampling={"top_p": 0.9})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.settle()
        self.loop.close()

    @property
    def engines(self):
        return self.pool.ready

    def add_model(self, name, tokenizer, engines=1, **info):
        """Returns the model's pool. `info` has further fields of `ModelInfo`."""
        pool = self.call(self.parts.host.new_pool)
        for engine in self.new_engines(engines):
            pool.add(engine)
        sizes = {"context_length": 4096, "vocab_size": tokenizer.vocab_size + PADDING_ROWS}
        self.parts.host.add_model(
            pool, ModelInfo(**{"names": [name], "root": name} | sizes | info), tokenizer
        )
        return pool

    def new_engines(self, count):
        return self.call(lambda: [MemoryEngine(f"engine-{i}") for i in range(count)])

    def settle(self):
        """Run until all that is left waits for the client, the clock or a thread."""
        # Or a slow machine would share the loop out differently, and merge other events.
        with mock.patch.object(pacing, "monotonic", self.loop.time):
            self.loop.run_forever()

    def call(self, function):
        """Call `function` on the event loop, and settle."""

        async def run():
            return function()

        task = self.loop.create_task(run())
        self.settle()
        return task.result()

    def pass_time(self, seconds):
        """Skip ahead, and give every generation the tick that the process's clock would."""
        self.loop.now += seconds
        self.settle()
        for model in self.parts.models:
            self.call(model.dispatcher.tick)
        self.call(lambda: self.parts.admission.tick(time.monotonic() + self.loop.now))

    def start(self, path, body, headers=None):
        return self._start("POST", path, json.dumps(body).encode(), headers or {})

    def open_websocket(self, path, query, headers=None):
        scope = _scope("websocket", path, headers or {}) | {"query_string": query.encode()}
        return Reply(self, scope, {"type": "websocket.connect"})

    def handle_request(self, request):
        path, query = request.url.path, request.url.query
        return self._start(request.method, path, request.read(), request.headers, query).finish()

    def _start(self, method, path, body, headers, query=b""):
        scope = _scope("http", path, headers) | {"method": method, "query_string": query}
        return Reply(self, scope, {"type": "http.request", "body": body, "more_body": False})


def _scope(kind, path, headers):
    pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    return {"type": kind, "path": path, "query_string": b"", "headers": pairs}
