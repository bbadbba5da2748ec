"""What a stock vLLM is sent for one request."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import Any

import aiohttp
import msgspec
from aiohttp.abc import AbstractStreamWriter

from gateway.engines.base import EngineRequest, PackedScores


class RequestPayload(aiohttp.Payload):
    """A request's bytes, which are let go once they are sent. A reply may last for minutes."""

    _autoclose = True

    def __init__(self, data: bytes, on_release: Callable[[int], None]) -> None:
        super().__init__(data, content_type="application/json")
        self._size = len(data)
        self._on_release = on_release
        self.written_at: float | None = None

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        self.written_at = monotonic()
        await writer.write(self._value)  # A long one waits here until the socket has taken it.
        self.release()

    def release(self) -> None:
        if size := len(self._value):
            self._value = b""
            self._on_release(size)


class PendingRequest:
    """What is left to ask for one request. With prompt scores that takes two HTTP requests."""

    __slots__ = ("cached_tokens", "prompt_scores", "request", "retries")

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.prompt_scores: PackedScores | None = None
        self.cached_tokens: int | None = None
        """From the reply with the scores. The next would find what that request left cached."""
        self.retries = 0

    @property
    def needs_prompt_scores(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and self.prompt_scores is None

    def encode(self) -> bytes:
        request = self.request
        params = {
            name: value
            for name, value in msgspec.structs.asdict(request.sampling).items()
            if value is not None
        }
        params["detokenize"] = False
        if request.sampling.routed_experts_prompt_start == 0:  # vLLM's default.
            del params["routed_experts_prompt_start"]
        if self.needs_prompt_scores:  # vLLM scores a prompt only in a reply that is not streamed.
            params |= {"max_tokens": 1, "min_tokens": min(1, params["min_tokens"])}
        else:
            params.pop("prompt_logprobs", None)
        body: dict[str, Any] = {
            "request_id": request.id,
            "token_ids": request.prompt,
            "sampling_params": params,
            "stream": not self.needs_prompt_scores,
        }
        optional = {
            "stream_options": body["stream"] and {"include_usage": True},
            "model": request.adapter,
            "cache_salt": request.cache_salt,
            "priority": request.priority,
            # Or a server with a reasoning parser would hold the grammar back until reasoning ends.
            "reasoning_ended": request.sampling.structured_outputs is not None,
        }
        return msgspec.json.encode(body | {key: value for key, value in optional.items() if value})
