"""vLLM's `prompt_logprobs`, which its OpenAI routes and its token route share."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, islice
from typing import Any

from gateway.engines.base import TokenInfo
from gateway.errors import EngineFailedError
from gateway.generation.job import TokenInfos
from gateway.serving.long_values import LongValues


def prompt_logprobs(
    prompt: list[int],
    scores: TokenInfos | None,
    width: int,
    name_of: Callable[[int], str | None],
    long_values: LongValues,
) -> Any:
    """For each id of the prompt but the first, that id and at most `width` of the likeliest."""
    if len(scores or ()) != len(prompt) - 1:
        raise EngineFailedError("The engine left out logprobs.")

    def row(token_id: int, info: TokenInfo) -> dict[str, Any]:
        return {
            str(i): {"logprob": logprob, "rank": rank, "decoded_token": name_of(i)}
            for i, (logprob, rank) in ranked(token_id, info, width).items()
        }

    rows = map(row, islice(prompt, 1, None), scores or ())
    return long_values.list(chain([None], rows), len(prompt), 4 * (width + 1))


def ranked(token_id: int, info: TokenInfo, width: int) -> dict[int, tuple[float, int | None]]:
    """The logprob and the rank of the actual id, which comes first, and of the likeliest."""
    entries = {token_id: (info.logprob, info.rank)}
    for place, (other, logprob) in enumerate(info.top[:width], 1):
        entries[other] = (logprob, place)
    return entries
