"""A server with vLLM's routes whose output a test scripts. It runs in a thread of the test."""

import asyncio
import json
import threading
import zlib

from aiohttp import web

from harness.scripted_controls import ScriptedControls, error, until
from harness.servers import free_port

CUT = "cut"  # The connection is dropped.
ABORT = "abort"  # What the Python front end does on SIGTERM.
ERROR = "error"  # An error event with code 500.
HANG = "hang"


def chain(prompt, count, checkpoint=""):
    """Each id depends only on those before it, so any engine continues the same output."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(4 + zlib.crc32(f"{(len(ids), ids[-3:])}{checkpoint}".encode()) % 256)
    return ids[len(prompt) :]


def chained(body):
    return chain(body["token_ids"], body["sampling_params"]["max_tokens"])


def by_checkpoint(engine, seconds=0.0):
    """A script whose each id is that of `chain` under the checkpoint that is loaded by then."""

    def script(body):
        ids = list(body["token_ids"])
        while True:
            ids += chain(ids, 1, engine.checkpoint)
            yield ids[-1]
            yield float(seconds)

    return script


def paced(steps, seconds):
    return [item for step in steps for item in (step, float(seconds))]


def held(steps, count, released):
    """The first `count` steps, and the rest once the event `released` is set."""
    yield from steps[:count]
    while not released.is_set():
        yield 0.01
    yield from steps[count:]


class ScriptedVllm(ScriptedControls):
    """`script` is a list of steps, or makes one from a request's body.

    A step is an id, a list of ids sent at once, seconds to wait as a float, a dict to send as it
    is, bytes to write as they are, or one of the words above. A script that is an int is a status
    to refuse with, and one that is bytes is the whole body.

    With a `PrefixCache` in `cache`, it prefills before the first step, counts cached tokens and
    has a /metrics. `metrics` may hold a status, a body, `CUT` or `HANG` to answer that with.
    """

    def __init__(self, folder, tokenizer, *, host="127.0.0.1", port=None, start=True, cache=None):
        self.host, self.port = host, port or free_port()
        self.url = f"http://{host}:{self.port}"
        self.root = str(folder)
        self.names = ["toy"]
        self.tokenizer = tokenizer
        self.context = 4096
        self.key = None
        self.scale_out = True
        self.reset()
        self.cache = cache
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runner = None
        if start:
            self.start()

    def reset(self):
        self.reset_controls()
        self.script = chained
        self.requests = []
        self.headers = []
        self.running = 0
        self.health = 200
        self.frozen = False
        self.core_frozen = False
        self.probe_timeout = 20.0
        self.tells_weights = False
        self.logprob = -0.5
        self.probe_scores = [-0.5, -1.5]
        self.cached_tokens = None
        self.cache = None
        self.metrics = None
        self.scrapes = 0

    @property
    def last(self):
        return self.requests[-1]

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self):
        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(runner.cleanup(), self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _start(self):
        app = web.Application(client_max_size=1 << 28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, backlog=8192).start()

    async def _wait_for_step(self, aborts):
        """False if a pause has aborted the request, which began after that many such pauses."""
        while self.frozen or self.core_frozen or self.is_loading or self.paused:
            if self.aborts != aborts:
                break
            await asyncio.sleep(0.02)
        return self.aborts == aborts

    async def _probe_core(self):
        """Both of vLLM's front ends answer so, while their /health stays 200."""
        try:
            async with asyncio.timeout(self.probe_timeout):
                await self.reach_core()
            reason = "sleeping" if self.paused or self.is_draining else None
        except TimeoutError:
            reason = "probe_timeout"
        if reason is None:
            return web.Response()
        return web.json_response({"status": "not_ready", "reason": reason}, status=503)

    async def _metrics(self, request):
        self.scrapes += 1
        page = self.metrics
        if page is None:
            page = self.cache.metrics(self.running).encode() if self.cache else 404
        if page == HANG:
            await asyncio.Event().wait()
        if page == CUT:
            request.transport.close()
        return web.Response(status=page) if isinstance(page, int) else web.Response(body=page)

    async def _handle(self, request):
        await until(lambda: not self.frozen)
        if request.path == "/metrics":
            return await self._metrics(request)
        if request.path == "/health_generate":
            return await self._probe_core()
        if request.path == "/health":
            status = self.health() if callable(self.health) else self.health
            if status == CUT:
                request.transport.close()
            return web.Response(status=500 if status == CUT else status)
        is_guarded = self.key and request.path.startswith(("/v1", "/inference", "/tokenize"))
        if is_guarded and request.headers.get("authorization") != f"Bearer {self.key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if (reply := await self.control(request)) is not None:
            return reply
        if request.path == "/v1/models":
            base = {"root": self.root, "parent": None, "max_model_len": self.context}
            cards = [base | {"id": name} for name in self.names]
            cards += [{"id": name, "root": name, "parent": self.names[0]} for name in self.adapters]
            return web.json_response({"data": cards})
        if request.path == "/tokenize":
            text = (await request.json())["prompt"]
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            return web.json_response({"tokens": ids})
        if request.path != "/inference/v1/generate":
            return web.Response(status=404)
        body = await request.json()
        if not (self.scale_out and body["token_ids"]):
            return web.Response(status=400 if self.scale_out else 403)
        if body.get("request_id", "").startswith("tokenwire-probe-"):
            return self._answer_probe()
        self.requests.append(body)
        self.headers.append(request.headers)
        self.running += 1
        try:
            return await self._schedule(request, body)
        finally:
            self.running -= 1

    def _answer_probe(self):
        """A gateway's look at the kind of logprobs, which is left out of `requests`."""
        if self.refuses_new or not self.probe_scores:
            return error(503 if self.refuses_new else 400, "Scripted refusal.")
        top = [{"token_id": i, "logprob": score} for i, score in enumerate(self.probe_scores)]
        logprobs = {"content": [top[0] | {"top_logprobs": top}]}
        return web.json_response({"choices": [{"token_ids": [0], "logprobs": logprobs}]})

    async def _schedule(self, request, body):
        if self.refuses_new:
            refusal = error(503, "Generation is paused. Please retry after it resumes.")
            if body["stream"]:  # The status has been sent before the core answers.
                return web.Response(body=b"data: %s\n\ndata: [DONE]\n\n" % refusal.body)
            return refusal
        aborts = self.aborts
        await until(lambda: not (self.is_draining or self.paused) or self.aborts != aborts)
        self.scheduled += 1
        try:
            return await self._generate(request, body, aborts)
        finally:
            self.scheduled -= 1

    async def _generate(self, request, body, aborts):
        steps = self.script(body) if callable(self.script) else self.script
        if isinstance(steps, int):
            return error(steps, "Scripted refusal.")
        if isinstance(steps, bytes):
            return web.Response(body=steps)
        params, history, cache = body["sampling_params"], list(body["token_ids"]), self.cache
        cached = await cache.prefill(history, body.get("cache_salt")) if cache else None
        if not body["stream"]:
            rows = [
                {i: {"logprob": -2.0, "rank": 2}, 4: {"logprob": -1.0}} for i in body["token_ids"]
            ]
            chunk = self._chunk(params, [next(iter(steps))], "length", []) | self._usage(cached)
            return web.json_response(chunk | {"prompt_logprobs": [None, *rows[1:]]})

        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        count, spans, steps = 0, [], iter(steps)
        while True:
            # A step is drawn only once the engine runs, so a script sees the weights that take it.
            step = next(steps, None) if await self._wait_for_step(aborts) else ABORT
            if step is None:
                break
            reason = None
            if isinstance(step, float):
                await asyncio.sleep(step)
                continue
            if isinstance(step, bytes):
                await response.write(step)
                continue
            if step == CUT:
                request.transport.close()
                return response
            if step == HANG:
                await asyncio.Event().wait()
            if step == ERROR:
                chunk, reason = {"error": {"message": "at 10.0.0.7", "code": 500}}, ERROR
            elif step == ABORT:
                chunk, reason = self._chunk(params, [], ABORT, spans), ABORT
            elif isinstance(step, dict):
                chunk = step
            else:
                ids = step if isinstance(step, list) else [step]
                count += len(ids)
                history += ids
                if ids[-1] in params["stop_token_ids"] and count > params["min_tokens"]:
                    reason = "stop"
                elif count >= params["max_tokens"]:
                    reason = "length"
                chunk = self._chunk(params, ids, reason, spans)
                if reason and cache:
                    cache.store(history[:-1], body.get("cache_salt"))
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
            if reason:
                break
        if body.get("stream_options", {}).get("include_usage"):
            chunk = {"choices": []} | self._usage(cached)
            await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    def _usage(self, cached):
        cached = self.cached_tokens if cached is None else cached
        if cached is None:
            return {"usage": {}}
        return {"usage": {"prompt_tokens_details": {"cached_tokens": cached}}}

    def _chunk(self, params, ids, reason, spans):
        """It adds the ids to `spans`, the request's weight versions so far."""
        if ids:
            if not spans or spans[-1]["version"] != self.weights:
                end = spans[-1]["end"] if spans else 0
                spans.append({"version": self.weights, "start": end, "end": end})
            spans[-1]["end"] += len(ids)
        choice = {"index": 0, "token_ids": ids, "finish_reason": reason, "logprobs": None}
        if (width := params.get("logprobs")) is not None:
            choice["logprobs"] = {"content": [self._position(i, width) for i in ids]}
        if reason:
            choice["weight_versions"] = spans or None
        return {"choices": [choice]}

    def _position(self, token_id, width):
        top = [
            {"token_id": token_id + rank, "logprob": self.logprob and self.logprob - rank}
            for rank in range(max(width, 1))
        ]
        return top[0] | {"top_logprobs": top}
