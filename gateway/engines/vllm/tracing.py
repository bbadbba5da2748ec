"""The `llm_request` spans of --otlp-traces-endpoint, which vLLM makes in its output processor."""

from __future__ import annotations

import time
from types import SimpleNamespace
from typing import Any

from gateway.engines.base import EngineRequest


class RequestTracer:
    """Keeps what vLLM's own code reads to make a span, so that the spans are those of vLLM."""

    def __init__(self) -> None:
        from vllm.v1.engine.output_processor import OutputProcessor
        from vllm.v1.metrics import stats

        self._stats = stats
        self._make_span = OutputProcessor.do_tracing
        self._no_adapters = stats.LoRARequestStates()
        self._requests: dict[str, SimpleNamespace] = {}

    def on_start(self, request: EngineRequest) -> None:
        self._requests[request.id] = SimpleNamespace(
            stats=self._stats.RequestStateStats(arrival_time=time.time()),
            external_req_id=request.public_id,
            prompt_token_ids=request.prompt,
            prompt_embeds=None,
            top_p=request.sampling.top_p,
            temperature=request.sampling.temperature,
            max_tokens_param=request.sampling.max_tokens,
            n=1,
            last_output=None,
        )

    def on_step(self, step: Any) -> None:
        iteration = self._stats.IterationStats()
        for output in step.outputs:
            if state := self._requests.get(output.request_id):
                is_first = state.last_output is None
                iteration.update_from_output(
                    output, step.timestamp, is_first, state.stats, self._no_adapters, None
                )
                state.last_output = output

    def on_end(self, request_id: str) -> None:
        """An aborted request gets a span too, as that is how a stop string ends one here."""
        state = self._requests.pop(request_id, None)
        if state and state.last_output is not None:
            self._make_span(None, state.last_output, state, self._stats.IterationStats())
