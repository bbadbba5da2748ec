"""vLLM's --max-num-queued-reqs and --max-num-queued-tokens, which its core does not enforce."""

from __future__ import annotations

from collections import Counter
from typing import Any

from gateway.engines.base import EngineRequest, Failure, Fault

_TOO_MANY_REQUESTS = Failure(Fault.UNAVAILABLE, "The engine is at its --max-num-queued-reqs.")
_TOO_MANY_TOKENS = Failure(Fault.UNAVAILABLE, "The engine is at its --max-num-queued-tokens.")


class QueueLimits:
    """Counts as vLLM does: all unfinished choices, and the prompts of those with no output yet."""

    def __init__(self, max_requests: int | None, max_tokens: int | None) -> None:
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._unfinished: set[str] = set()
        self._prefilling: dict[str, list[int]] = {}
        self._tokens = 0
        self._choices: Counter[int] = Counter()
        """How many requests in `_prefilling` share each prompt object, by its `id`."""

    def admit(self, request: EngineRequest) -> Failure | None:
        if self._max_requests is not None and len(self._unfinished) >= self._max_requests:
            return _TOO_MANY_REQUESTS
        # The first choice of a prompt decides for all, or a long one could never have several.
        is_first = id(request.prompt) not in self._choices
        if is_first and self._max_tokens is not None and self._tokens >= self._max_tokens:
            return _TOO_MANY_TOKENS
        self._unfinished.add(request.id)
        self._prefilling[request.id] = request.prompt
        self._choices[id(request.prompt)] += 1
        self._tokens += len(request.prompt)
        return None

    def on_step(self, step: Any) -> None:
        if self._prefilling:
            for output in step.outputs:
                self._end_prefill(output.request_id)

    def on_end(self, request_id: str) -> None:
        self._unfinished.discard(request_id)
        self._end_prefill(request_id)

    def _end_prefill(self, request_id: str) -> None:
        if (prompt := self._prefilling.pop(request_id, None)) is not None:
            self._tokens -= len(prompt)
            self._choices[id(prompt)] -= 1
            if not self._choices[id(prompt)]:
                del self._choices[id(prompt)]
