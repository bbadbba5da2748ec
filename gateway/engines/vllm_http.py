"""A stock `vllm serve --enable-scale-out`, with either front end, over `/inference/v1/generate`."""

from __future__ import annotations

import asyncio
import logging
from collections import OrderedDict
from time import monotonic
from typing import Any

import aiohttp
import msgspec

from gateway.engines.base import (
    UNREADABLE,
    CacheReport,
    EngineRequest,
    Failure,
    Fault,
    PackedScores,
)
from gateway.engines.http_controls import StockControls
from gateway.engines.remote import RemoteEngine, Server, UnfitError, read_short
from gateway.engines.shortage import is_own_shortage
from gateway.engines.vllm_experts import ExpertsReader
from gateway.engines.vllm_metrics import MetricsReader
from gateway.engines.vllm_probe import probe_logprobs_mode
from gateway.engines.vllm_replies import (
    PIECE_BYTES,
    Chunk,
    ScoredReply,
    decode_chunk,
    failure_of,
)
from gateway.engines.vllm_reply_reader import ReplyReader
from gateway.engines.vllm_requests import PendingRequest, RequestPayload
from gateway.engines.vllm_watch import Watch
from gateway.pacing import take_turn
from gateway.tracing.context import trace_headers

log = logging.getLogger(__name__)

_ROUTE = "/inference/v1/generate"
_CUT = Failure(Fault.BROKE, "The engine's stream ended before the output did.")
_UNREACHABLE = Failure(Fault.UNAVAILABLE, "The engine cannot be reached.")
_SHORTAGE = Failure(Fault.LOCAL, "The server has no connection to spare. Try again shortly.")
_NO_BIAS = Failure(
    Fault.REFUSED, "vLLM's Rust front end takes no logit_bias with token ids; its Python one does."
)

_MAX_UNSENT_BYTES = 32 << 20
# One pass of the event loop opens or closes this many connections, and encodes about this much.
_BATCH_REQUESTS = 32
_BATCH_BYTES = 1 << 20
_PROBE_SECONDS = 2.0  # A busy or paused engine joins before it has answered.
_RETRIES = 30
_RETRY_SECONDS = 0.1
_LATE_SECONDS = 1.0
_IDLE_SECONDS = 60.0


class _Readiness(msgspec.Struct):
    """The body of a 503 from `/health_generate`."""

    reason: str


class VllmHttpEngine(RemoteEngine):
    """Gives each request a connection of its own.

    One client's request may be thousands of these, each with a long prompt. So they wait in a
    queue, and only a few are encoded and unsent at any time.
    """

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.controls = StockControls(self, server)
        self._waiting: OrderedDict[str, PendingRequest] = OrderedDict()
        self._running: dict[str, asyncio.Task[None]] = {}
        self._aborted: list[asyncio.Task[None]] = []
        self._unsent_bytes = 0
        self._next_batch: asyncio.Handle | None = None
        self._is_rust = False
        self._metrics = MetricsReader(server)
        self._watch = Watch(self, server, self._metrics)
        self._metrics_query: asyncio.Task[None] | None = None

    async def open(self, health_timeout: float) -> None:
        # An empty prompt generates nothing: it is a 400 where the route is on.
        probe: dict[str, Any] = {"token_ids": [], "sampling_params": {}}
        async with await self._server.request("POST", _ROUTE, json=probe) as response:
            if response.status in (403, 404):
                raise UnfitError(f"it does not serve {_ROUTE}. Start vLLM with --enable-scale-out.")
        self._is_rust = "rust_frontend_version" in (await self._server.get("/version") or {})
        await self._watch.start()
        probe_mode = self._spawn(probe_logprobs_mode(self, self._server, _ROUTE))
        await asyncio.wait([probe_mode], timeout=min(health_timeout / 2, _PROBE_SECONDS))

    async def close(self) -> None:
        self._waiting.clear()
        await super().close()

    async def is_healthy(self) -> bool:
        healthy = await super().is_healthy()
        if healthy:  # The core answers between its steps, which may take longer than a check may.
            self._watch.refresh()
            self.refresh_report()
        return healthy

    def refresh_report(self) -> None:
        is_reading = self._metrics_query and not self._metrics_query.done()
        in_use = self.load > 0 or monotonic() - self.last_output < _IDLE_SECONDS
        if not is_reading and self._metrics.is_due(in_use=in_use):
            self._metrics_query = self._spawn(self._metrics.refresh())

    def cache_report(self) -> CacheReport | None:
        return self._metrics.report

    def note_pause(self, is_paused: bool) -> None:
        if is_paused and not self.paused:
            self._watch.on_pause()
        super().note_pause(is_paused)

    def _mark_new_weights(self) -> None:
        self._watch.on_new_weights()

    async def wait_for_step(self) -> None:
        """The front end answers /health by itself, but passes this one to the scheduler."""
        while True:
            notes = self.notes
            async with await self._server.request("GET", "/health_generate") as response:
                body = await read_short(response)
            reason = None
            if response.status >= 500:
                reason = msgspec.json.decode(body, type=_Readiness).reason
            if reason != "probe_timeout":  # vLLM tires of waiting after 20 s. The caller decides.
                break
            await asyncio.sleep(_RETRY_SECONDS)
        # A failed probe was still answered, and on some hardware every probe fails.
        if reason not in (None, "sleeping", "probe_failed"):
            raise UnfitError(f"its scheduler is not ready: {reason}.")
        if notes == self.notes:
            self.note_pause(reason == "sleeping")

    def _start(self, request: EngineRequest) -> None:
        self._watch.marks.watch_for_silence()
        self._queue(PendingRequest(request))

    def _cancel(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        if task := self._running.pop(request_id, None):
            self._aborted.append(task)
            self._schedule_batch()

    def _queue(self, pending: PendingRequest) -> None:
        self._waiting[pending.request.id] = pending
        self._schedule_batch()

    def _schedule_batch(self) -> None:
        if self._next_batch is None and (self._aborted or self._can_send()):
            self._next_batch = asyncio.get_running_loop().call_soon(self._run_batch)

    def _can_send(self) -> bool:
        return bool(self._waiting) and self._unsent_bytes < _MAX_UNSENT_BYTES

    def _run_batch(self) -> None:
        self._next_batch = None
        for task in self._aborted[:_BATCH_REQUESTS]:
            task.cancel()  # That closes the connection, which is how vLLM hears of an abort.
        del self._aborted[:_BATCH_REQUESTS]
        enough = self._unsent_bytes + _BATCH_BYTES
        for _ in range(_BATCH_REQUESTS):
            if self._can_send() and self._unsent_bytes < enough:
                self._send(self._waiting.popitem(last=False)[1])
        self._schedule_batch()

    def _send(self, pending: PendingRequest) -> None:
        request = pending.request
        if request.sampling.logit_bias and self._is_rust:
            self._fail(request.id, _NO_BIAS)
            return
        try:
            data = pending.encode()
        except ValueError:
            self._fail(request.id, Failure(Fault.REFUSED, "The request is not valid Unicode."))
            return
        self._unsent_bytes += len(data)
        body = RequestPayload(data, self._on_release)
        task = self._running[request.id] = self._spawn(self._serve(pending, body))
        task.add_done_callback(lambda _: body.release())

    def _on_release(self, size: int) -> None:
        self._unsent_bytes -= size
        self._schedule_batch()

    async def _serve(self, pending: PendingRequest, body: RequestPayload) -> None:
        request_id = pending.request.id
        try:
            failure = await self._post(pending, body)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            failure = _SHORTAGE if is_own_shortage(error) else _UNREACHABLE
        except (aiohttp.ClientError, OSError):
            failure = _CUT
        except (ValueError, RecursionError, UnfitError) as error:
            log.warning("Cannot read the reply of %s: %.200r", self.name, error)
            failure = UNREADABLE
        except Exception:
            log.exception("Cannot read the reply of %s.", self.name)
            failure = UNREADABLE
        if failure and failure is not _UNREACHABLE and request_id in self._listeners:
            failure = await self._watch.explain(failure)
        # Descriptors come free all the time.
        if failure is _SHORTAGE and pending.retries < _RETRIES:
            pending.retries += 1
            body.release()
            await asyncio.sleep(_RETRY_SECONDS)
            failure = None
        self._running.pop(request_id, None)
        if failure is not None:
            self._fail(request_id, failure)  # Nobody hears this if the output has finished.
        elif request_id in self._listeners:
            self._queue(pending)

    async def _post(self, pending: PendingRequest, body: RequestPayload) -> Failure | None:
        """How the request failed unless its output has finished, or None to send it again."""
        request, started = pending.request, monotonic()
        headers = trace_headers(request.traceparent, request.tracestate)
        headers["x-request-id"] = request.public_id  # vLLM takes it in place of the body's id.
        try:
            response = await self._server.request("POST", _ROUTE, data=body, headers=headers)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            # If we stalled with a connection in hand, the server may have closed it as idle.
            was_late = (body.written_at or monotonic()) - started > _LATE_SECONDS
            if pending.retries or not was_late or isinstance(error, aiohttp.ClientConnectorError):
                raise
            pending.retries += 1
            return None
        async with response:
            if response.status != 200:
                return await _refusal(response)
            if not pending.needs_prompt_scores:
                return await ReplyReader(self, self._watch, pending).relay(response) or _CUT
            is_wanted = request.wants_experts and request.sampling.max_tokens == 1
            experts = ExpertsReader(self, request.id if is_wanted else None)
            chunk, pending.prompt_scores = await self._read_scores(request, response, experts)
        pending.cached_tokens = chunk.cached_tokens
        if request.sampling.max_tokens > 1:
            return None
        reader = ReplyReader(self, self._watch, pending)
        reader.experts = experts
        return await reader.relay(chunk) or _CUT

    async def _read_scores(
        self, request: EngineRequest, response: aiohttp.ClientResponse, experts: ExpertsReader
    ) -> tuple[Chunk, PackedScores]:
        reply = ScoredReply(request.prompt, request.sampling.prompt_logprobs or 0, experts.cut_from)
        async for data in response.content.iter_chunked(PIECE_BYTES):
            await take_turn()
            reply.feed(data)
        await take_turn()
        return reply.finish()


async def _refusal(response: aiohttp.ClientResponse) -> Failure:
    try:
        error = decode_chunk(await read_short(response)).error
    except (ValueError, RecursionError, UnfitError):
        error = None
    if response.status == 404 and not error:  # Not vLLM's word, but a proxy's that has no engine.
        return failure_of(503, "")
    return failure_of(response.status, error.message if error else "")
