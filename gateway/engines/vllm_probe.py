"""Learns a stock vLLM's --logprobs-mode from one sampled id. Only in dev mode does it tell.

The request allows a single id. In the distribution that is sampled that id is certain and all
others are impossible, which no model says by itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import uuid

import aiohttp

from gateway.engines.base import LOWEST_LOGPROB, Engine, LogprobsMode, TokenInfo
from gateway.engines.remote import Server, UnfitError, read_short
from gateway.engines.vllm_replies import decode_chunk

_RETRY_SECONDS = 1.0
_LOWEST_BEST = -math.log(1 << 22)  # The likeliest id has at least an even share of any vocabulary.
_SAMPLING = {
    "max_tokens": 1,
    "temperature": 1.0,
    "top_k": 1,  # A server that returns sampling masks wants one.
    "allowed_token_ids": [0],
    "logprobs": 2,
    "detokenize": False,
}


async def probe_logprobs_mode(engine: Engine, server: Server, route: str) -> None:
    """It goes on while the server is paused. The mode stays None if the server will not say."""
    with contextlib.suppress(aiohttp.ClientError, OSError, UnfitError, ValueError, RecursionError):
        while (info := await _sample(engine, server, route)) is None:
            await asyncio.sleep(_RETRY_SECONDS)
        engine.logprobs_mode = engine.logprobs_mode or _mode_of(info)


async def _sample(engine: Engine, server: Server, route: str) -> TokenInfo | None:
    """None if a pause refused or aborted the request."""
    request_id = f"tokenwire-probe-{uuid.uuid4().hex}"
    body = {"request_id": request_id, "token_ids": [0], "sampling_params": _SAMPLING}
    async with await server.request("POST", route, json=body) as response:
        if response.status == 503:
            return None
        (choice,) = decode_chunk(await read_short(response)).choices or []
    if choice.finish_reason == "abort":
        return None
    engine.gives_experts |= choice.routed_experts is not None
    (info,) = choice.infos(2)
    return info


def _mode_of(info: TokenInfo) -> LogprobsMode:
    best, *others = [score for _, score in info.top]
    if all(score <= LOWEST_LOGPROB for score in others):
        return "processed_logprobs" if abs(best) < 1e-4 else "processed_logits"
    is_distribution = _LOWEST_BEST <= best <= 0 and math.exp(best) + math.exp(others[0]) < 1.01
    return "raw_logprobs" if is_distribution else "raw_logits"
