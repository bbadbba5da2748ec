"""A stock `vllm serve --enable-scale-out`, with either front end, over `/inference/v1/generate`."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import aiohttp
import msgspec

from gateway.engines.base import FAILED_ENDINGS, Delta, EngineRequest, Failure, Fault, Score, finite
from gateway.engines.body_reader import BodyReader
from gateway.engines.remote import RemoteEngine, Server, UnfitError

log = logging.getLogger(__name__)

_ROUTE = "/inference/v1/generate"
_CUT = Failure(Fault.BROKE, "The engine's stream ended before the output did.")


class _Candidate(msgspec.Struct, gc=False):
    token_id: int
    logprob: float | None = None


class _Position(_Candidate, gc=False):
    top_logprobs: list[_Candidate] | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Position] | None = None


class _Weights(msgspec.Struct):
    version: str | None = None


class _Choice(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_Weights] | None = None


class _Ranked(msgspec.Struct, gc=False):
    logprob: float | None = None


class _Error(msgspec.Struct):
    message: str = ""
    code: int | str | None = None


class _Chunk(msgspec.Struct, gc=False):
    """The Python front end writes null where the Rust one leaves a field out."""

    choices: list[_Choice] | None = None
    prompt_logprobs: list[dict[int, _Ranked] | None] | None = None
    error: _Error | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class VllmHttpEngine(RemoteEngine):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self._running: dict[str, asyncio.Task[None]] = {}
        self._is_rust = False
        self._tells_weights = True

    async def open(self, health_timeout: float) -> None:
        # An empty prompt generates nothing: it is a 400 where the route is on.
        probe: dict[str, Any] = {"token_ids": [], "sampling_params": {}}
        async with await self._server.request("POST", _ROUTE, json=probe) as response:
            if response.status in (403, 404):
                raise UnfitError(f"it does not serve {_ROUTE}. Start vLLM with --enable-scale-out.")
        self._is_rust = "rust_frontend_version" in (await self._server.get("/version") or {})

    async def is_healthy(self) -> bool:
        healthy = await super().is_healthy()
        if healthy and self._tells_weights:  # Only a server set up for weight updates does.
            weights = await self._server.get("/weight_info")
            self._tells_weights = weights is not None
            self.weight_version = (weights or {}).get("weight_version") or self.weight_version
        return healthy

    async def wait_for_step(self) -> None:
        # The front end answers /health by itself, but passes this one to the scheduler.
        await self._server.status("/health_generate")

    def _start(self, request: EngineRequest) -> None:
        self._running[request.id] = self._spawn(self._serve(request))

    def _cancel(self, request_id: str) -> None:
        if task := self._running.pop(request_id, None):
            task.cancel()  # That closes the connection, which is how vLLM hears of an abort.

    async def _serve(self, request: EngineRequest) -> None:
        try:
            failure = await self._exchange(request)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            failure = Failure(Fault.UNAVAILABLE, "The engine cannot be reached.")
        except (aiohttp.ClientError, OSError):
            failure = _CUT
        except Exception:
            log.exception("Cannot read the reply of %s.", self.name)
            failure = Failure(Fault.BROKE, "The engine's reply cannot be read.")
        finally:
            self._running.pop(request.id, None)
        self._fail(request.id, failure)  # Nobody hears this if the output has finished.

    async def _exchange(self, request: EngineRequest) -> Failure:
        if request.sampling.logit_bias and self._is_rust:
            return Failure(
                Fault.REFUSED,
                "vLLM's Rust front end takes no logit_bias with token ids; its Python one does.",
            )
        params = {
            name: value
            for name, value in msgspec.structs.asdict(request.sampling).items()
            if value is not None
        }
        params["detokenize"] = False

        prompt_scores = None
        if request.sampling.prompt_logprobs is not None:
            # vLLM scores a prompt only in a reply that is not streamed.
            once = params | {"max_tokens": 1, "min_tokens": min(1, params["min_tokens"])}
            async with await self._post(request, once, stream=False) as response:
                if response.status != 200:
                    return await _refusal(response)
                chunk = _decode_chunk(await response.read())
            prompt_scores = _prompt_scores(request, chunk)
            if request.sampling.max_tokens == 1:
                _Stream(self, request, prompt_scores).on_chunk(chunk)
                return _CUT
            del params["prompt_logprobs"]

        async with await self._post(request, params, stream=True) as response:
            if response.status != 200:
                return await _refusal(response)
            await _Stream(self, request, prompt_scores).read(response)
        return _CUT

    async def _post(
        self, request: EngineRequest, params: dict[str, Any], *, stream: bool
    ) -> aiohttp.ClientResponse:
        body: dict[str, Any] = {
            "request_id": request.id,
            "token_ids": request.prompt,
            "sampling_params": params,
            "stream": stream,
        }
        optional = {
            "model": request.adapter,
            "cache_salt": request.cache_salt,
            "priority": request.priority,
            # Or a server with a reasoning parser would hold the grammar back until reasoning ends.
            "reasoning_ended": request.sampling.structured_outputs is not None,
        }
        body |= {name: value for name, value in optional.items() if value}
        headers = {"content-type": "application/json"}
        if request.traceparent:
            headers["traceparent"] = request.traceparent
        data = msgspec.json.encode(body)
        return await self._server.request("POST", _ROUTE, data=data, headers=headers)


class _Stream(BodyReader):
    """One reply, as events or as a single chunk."""

    __slots__ = ("_engine", "_id", "_prompt_scores", "_rest", "_width")

    def __init__(
        self, engine: VllmHttpEngine, request: EngineRequest, prompt_scores: list[Score] | None
    ) -> None:
        self._engine = engine
        self._id = request.id
        self._width = request.sampling.logprobs
        self._prompt_scores = prompt_scores
        self._rest = b""

    def on_body(self, data: bytes) -> None:
        lines = (self._rest + data).split(b"\n")
        self._rest = lines.pop()
        for line in lines:
            if line.startswith((b"data: {", b"data:{")):  # Not a comment, nor [DONE].
                self.on_chunk(_decode_chunk(line[5:]))

    def on_chunk(self, chunk: _Chunk) -> None:
        if not chunk.choices:
            if error := chunk.error:
                self._engine._fail(self._id, _failure(error.code, error.message))
            return
        choice = chunk.choices[0]
        delta = Delta(self._id, choice.token_ids or [])
        if self._width is not None:
            positions = (choice.logprobs and choice.logprobs.content) or ()
            delta.scores = [_score(p.logprob, p.top_logprobs, self._width) for p in positions]
            if delta.token_ids:
                delta.prompt_scores, self._prompt_scores = self._prompt_scores, None
        if (reason := choice.finish_reason) is not None:
            if choice.weight_versions and (version := choice.weight_versions[-1].version):
                self._engine.weight_version = version
            delta.failure = FAILED_ENDINGS.get(reason)
            delta.finish_reason = None if delta.failure else reason
        self._engine._deliver((delta,))


def _score(logprob: float | None, candidates: list[_Candidate] | None, width: int) -> Score:
    """vLLM lists the actual id among the candidates, whether or not it is among the likeliest."""
    if not (candidates and width):
        return Score(finite(logprob), [])
    distinct = {candidate.token_id: finite(candidate.logprob) for candidate in candidates}
    return Score(finite(logprob), sorted(distinct.items(), key=lambda pair: -pair[1])[:width])


def _prompt_scores(request: EngineRequest, chunk: _Chunk) -> list[Score]:
    scores = []
    for token_id, row in zip(request.prompt[1:], (chunk.prompt_logprobs or [])[1:], strict=True):
        assert row is not None
        candidates = [_Candidate(i, entry.logprob) for i, entry in row.items()]
        scores.append(
            _score(row[token_id].logprob, candidates, request.sampling.prompt_logprobs or 0)
        )
    return scores


def _failure(status: int | str | None, message: str) -> Failure:
    if status in (400, 404, 413, 422):
        return Failure(Fault.REFUSED, message[:500] or "The engine refused this request.")
    if status in (401, 403, 429, 503):
        return Failure(Fault.UNAVAILABLE, "The engine takes no requests at present.")
    return FAILED_ENDINGS["error"]


async def _refusal(response: aiohttp.ClientResponse) -> Failure:
    try:
        error = _decode_chunk(await response.read()).error
    except msgspec.DecodeError:
        error = None
    if response.status == 404 and not error:  # Not vLLM's word, but a proxy's that has no engine.
        return _failure(503, "")
    return _failure(response.status, error.message if error else "")
