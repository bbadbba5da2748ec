"""The life of the process: listen, load, serve, drain, exit."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import json
import logging
import os
import resource
import shlex
import signal
import socket
import sys
from collections.abc import Sequence
from time import monotonic

from gateway.http.listening import HttpServer, listen
from gateway.server.assembly import Gateway
from gateway.server.clock import run_clock
from gateway.server.drain import Drain
from gateway.server.memory import map_large_buffers, return_freed_memory, settle_memory
from gateway.serving.startup import kill_loading_engine
from gateway.settings import Settings
from gateway.threads import run_in_thread
from gateway.tracing.startup import start_export

log = logging.getLogger(__name__)

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class GatewayProcess:
    """Runs the HTTP server and the engines until a signal, and then drains."""

    def __init__(self, settings: Settings, vllm_arguments: Sequence[str]) -> None:
        self._settings = settings
        self._vllm_arguments = vllm_arguments
        self._export = start_export()
        self._gateway = Gateway(settings, self._export.tracer if self._export else None)
        self._stop: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._drain = Drain(self._gateway)
        self._http = HttpServer(self._gateway.make_app(), self._gateway.clients)

    async def run(self) -> None:
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        host, metrics_port = self._settings.host, self._settings.metrics_port
        listener = listen(host, self._settings.port)
        listeners = [listener, listen(host, metrics_port)] if metrics_port else [listener]
        gateway = self._gateway
        http = asyncio.create_task(self._http.serve(listeners))
        engines = asyncio.create_task(gateway.host.run_engines(self._vllm_arguments))
        chores = [
            asyncio.create_task(run_clock(gateway, self._settings)),
            asyncio.create_task(gateway.keyring.watch()),
            asyncio.create_task(self._once_ready(listener)),
        ]
        try:
            await asyncio.wait([http, engines, self._stop], return_when=asyncio.FIRST_COMPLETED)
            await self._drain.run()
            if engines.done():
                engines.result()
        finally:
            self._http.should_exit = True
            await http
            for task in (engines, *chores):
                task.cancel()
            await asyncio.gather(engines, *chores, return_exceptions=True)
            await gateway.conversations.close()
            await gateway.rates.counting.close()
            gateway.request_log.close()
            if self._export:
                self._export.close()

    def _on_signal(self) -> None:
        if not self._gateway.models.has_served:  # Nothing to drain, and a load cannot be stopped.
            kill_loading_engine()
            os._exit(0)
        if self._stop.done():
            self._drain.deadline = 0.0
        else:
            self._drain.deadline = monotonic() + self._settings.drain_timeout
            self._stop.set_result(None)
            log.info(
                "Draining %d streams. Signal again to cut them.", self._gateway.admission.streams
            )

    async def _once_ready(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info("Listening on %s", url)
        models = self._gateway.models
        while not models.has_ready_engine:
            await asyncio.sleep(0.02)
        if all(engine.name != "local" for engine in models.default.pool.ready):
            map_large_buffers()  # Not for a model in this process, whose tensors reuse the heap.
        key = " -H 'Authorization: Bearer YOUR_KEY'" if self._settings.has_keys else ""
        name = models.default.name
        choice = {"model": name} if models.are_several else {}
        body = json.dumps(choice | {"prompt": "The capital of France is", "max_tokens": 16})
        log.info(
            "Serving %s. Open %s in a browser, or paste:\n\n  curl -N %s/v1/generate%s -d %s\n",
            *(name, url, url, key, shlex.quote(body)),
        )
        await run_in_thread(return_freed_memory)
        # Not before, as it would hold readiness up by a second, and changes no id.
        await self._speed_up_tokenizers()
        settle_memory()
        changes = models.changes
        while self._settings.upstream:
            await asyncio.sleep(1)
            await self._speed_up_tokenizers()
            if changes != (changes := models.changes):
                gc.collect()  # Loading leaves cycles, which would hold a model that has gone.
                await run_in_thread(return_freed_memory)

    async def _speed_up_tokenizers(self) -> None:
        for tokenizer in [model.tokenizer for model in self._gateway.models]:
            if tokenizer.may_speed_up:
                await run_in_thread(tokenizer.speed_up)


async def serve(settings: Settings, vllm_arguments: Sequence[str]) -> None:
    # A terminal that closes, or a tool that asks for a reload, must not cut streams.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Each stream is a socket or two, and the usual soft limit is 1,024.
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 65536, hard))
    # A thread that renders a long prompt must hand the GIL to the step loop soon.
    sys.setswitchinterval(0.0005)
    await GatewayProcess(settings, vllm_arguments).run()
