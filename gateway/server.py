"""The life of the process: listen, load, serve, drain, exit."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from time import monotonic

import uvicorn

from gateway.api.connection import Connection
from gateway.app import make_app
from gateway.engines.base import Failure, Fault
from gateway.engines.startup import kill_loading_engine, run_engines
from gateway.errors import StartupError, UnavailableError
from gateway.settings import Settings
from gateway.state import Gateway
from gateway.threads import run_in_thread

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_BACKLOG = 8192
_IDLE_CONNECTION_SECONDS = 75  # Longer than a proxy's usual 60, so that the proxy closes first.


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and readiness must still answer.


class Server:
    def __init__(self, settings: Settings, vllm_arguments: Sequence[str]) -> None:
        self._settings = settings
        self._vllm_arguments = vllm_arguments
        self._gateway = Gateway(settings)
        self._stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._deadline = 0.0
        self._http = _HttpServer(
            uvicorn.Config(
                make_app(self._gateway),
                http=Connection,
                ws="websockets-sansio",
                ws_max_size=settings.max_body_bytes,
                ws_per_message_deflate=False,
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
                timeout_graceful_shutdown=2,
            )
        )

    async def run(self) -> None:
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        host, metrics_port = self._settings.host, self._settings.metrics_port
        listener = _listen(host, self._settings.port)
        listeners = [listener, _listen(host, metrics_port)] if metrics_port else [listener]
        gateway = self._gateway
        http = asyncio.create_task(self._http.serve(listeners))
        engines = asyncio.create_task(
            run_engines(self._settings, self._vllm_arguments, gateway.pool, gateway.serve)
        )
        chores = [
            asyncio.create_task(self._tick()),
            asyncio.create_task(self._once_ready(listener)),
        ]
        try:
            await asyncio.wait([http, engines, self._stop], return_when=asyncio.FIRST_COMPLETED)
            await self._drain()
            if engines.done():
                engines.result()
        finally:
            self._http.should_exit = True
            await http
            for task in (engines, *chores):
                task.cancel()
            await asyncio.gather(engines, *chores, return_exceptions=True)
            await gateway.conversations.store.close()
            gateway.request_log.close()

    def _on_signal(self) -> None:
        if not self._gateway.has_model:  # Nothing to drain, and loading cannot be cancelled.
            kill_loading_engine()
            os._exit(0)
        if self._stop.done():
            self._deadline = 0.0
        else:
            self._deadline = monotonic() + self._settings.drain_timeout
            self._stop.set_result(None)
            log.info(
                "Draining %d streams. Signal again to cut them.", self._gateway.metrics.streams
            )

    async def _drain(self) -> None:
        gateway = self._gateway
        gateway.traffic.draining = True
        while monotonic() < self._deadline and (
            gateway.metrics.streams or gateway.requests_open or gateway.resumable.awaits_readers
        ):
            await asyncio.sleep(0.02)
        message = "The server shut down before the output was complete."
        gateway.traffic.end_all(UnavailableError("shutting_down", message))
        for engine in (*gateway.pool.ready, *gateway.pool.leaving):  # What came over a link.
            engine.abort_all(Failure(Fault.UNAVAILABLE, message))

    async def _tick(self) -> None:
        """One clock for all that times out, so that no stream or token needs a timer."""
        settings, gateway = self._settings, self._gateway
        while True:
            await asyncio.sleep(min(1.0, settings.keep_alive / 4, settings.stall_timeout / 4))
            now = monotonic()
            try:
                gateway.traffic.tick(now)
                gateway.resumable.tick(now)
                for connection in list(self._http.server_state.connections):
                    if isinstance(connection, Connection):
                        connection.drop_if_slow(
                            now, settings.request_timeout, settings.reader_timeout
                        )
            except Exception:
                log.exception("A periodic check failed.")

    async def _once_ready(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Listening on %s", url)
        while not self._gateway.pool.ready:
            await asyncio.sleep(0.02)
        key = " -H 'Authorization: Bearer YOUR_KEY'" if self._settings.api_key else ""
        body = '{"prompt": "The capital of France is", "max_tokens": 16}'
        log.info(
            "Serving %s. Open %s in a browser, or paste:\n\n  curl -N %s/v1/generate%s -d '%s'\n",
            *(self._gateway.served.info.names[0], url, url, key, body),
        )
        await run_in_thread(_return_freed_memory)
        # Not before, as it would hold readiness up by a second, and changes no id.
        await run_in_thread(self._gateway.served.tokenizer.speed_up)
        _settle_memory()


async def serve(settings: Settings, vllm_arguments: Sequence[str]) -> None:
    # Each stream is a socket or two, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 65536, hard))
    # A thread that renders a long prompt must hand the GIL to the step loop soon.
    sys.setswitchinterval(0.0005)
    await Server(settings, vllm_arguments).run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}:{port}: {error}") from None


def _settle_memory() -> None:
    """Give back what loading freed, and keep what it left out of every later collection."""
    gc.collect()
    gc.freeze()
    _return_freed_memory()


def _return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
