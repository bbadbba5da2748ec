"""Turns our requests into the core's, with vLLM's own checks."""

from __future__ import annotations

import copy
import logging
import struct
import time
from typing import Any

import msgspec
import numpy
from msgspec.structs import replace

from gateway.engines.base import EngineRequest, Failure, Fault
from gateway.engines.tags.refusals import with_first_cause
from gateway.engines.vllm.core import Core
from gateway.tracing.context import trace_headers

log = logging.getLogger(__name__)


class RequestConverter:
    """Converts one request at a time, so each thread needs its own.

    The choices of a prompt come in a row and differ only in their seeds. They share one check of
    the schema and one packed copy of the prompt.
    """

    def __init__(self, core: Core) -> None:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        self._core = core
        self._params = SamplingParams
        self._grammar = StructuredOutputsParams
        self._tokens_input = tokens_input
        self._delta_output = RequestOutputKind.DELTA
        self._refusals = (VLLMClientError, ValueError, TypeError, NotImplementedError)
        self._last: tuple[EngineRequest, Any] | None = None
        self._last_adapter: Any = None

    def convert(self, request: EngineRequest, adapter: Any) -> Any:
        """vLLM's form of the request, or the `Failure` that says why it has none."""
        if adapter is not self._last_adapter:  # It may have taken the last one's name.
            self._last, self._last_adapter = None, adapter
        if self._last is None or not _are_choices_of_one_prompt(self._last[0], request):
            self._last = (request, self._convert(request, adapter))
            return self._last[1]
        if isinstance(first := self._last[1], Failure):
            return first
        params = copy.copy(first.sampling_params)
        seed = request.sampling.seed
        params.seed = None if seed == -1 else seed  # As vLLM's own constructor does.
        return replace(
            first,
            request_id=request.id,
            external_req_id=request.id,
            sampling_params=params,
            arrival_time=time.time(),
        )

    def _convert(self, request: EngineRequest, adapter: Any) -> Any:
        if reason := self._why_the_config_forbids(request):
            return Failure(Fault.REFUSED, reason)
        values = msgspec.structs.asdict(request.sampling)
        headers = trace_headers(request.traceparent, request.tracestate)
        try:
            if grammar := values["structured_outputs"]:
                values["structured_outputs"] = self._grammar(**grammar)
            converted = self._core.inputs.process_inputs(
                request.id,
                self._tokens_input(request.prompt, cache_salt=request.cache_salt),
                # skip_clone saves a deep copy for each request.
                self._params(
                    **values, detokenize=False, output_kind=self._delta_output, skip_clone=True
                ),
                ("generate",),
                lora_request=adapter,
                priority=request.priority,
                trace_headers=headers if headers and self._core.is_traced else None,
            )
        except self._refusals as error:
            return Failure(Fault.REFUSED, with_first_cause(error))
        except Exception:
            log.exception("vLLM could not prepare a request.")
            return Failure(Fault.REFUSED, "vLLM could not prepare this request.")
        converted.external_req_id = request.id  # Our ids are unique, so vLLM need not make its own.
        # The client would pack the ids on the event loop, and take twice as long.
        packed = struct.Struct(f"{len(request.prompt)}i").pack(*request.prompt)
        converted.prompt_token_ids = numpy.frombuffer(packed, numpy.int32)
        if grammar:
            converted.reasoning_ended = True
        return converted

    def _why_the_config_forbids(self, request: EngineRequest) -> str | None:
        config = self._core.config
        scores_prompt = request.sampling.prompt_logprobs is not None
        if scores_prompt and config.cache_config.kv_sharing_fast_prefill:
            return "A prompt's logprobs would be wrong under vLLM's --kv-sharing-fast-prefill."
        return None


def _are_choices_of_one_prompt(first: EngineRequest, other: EngineRequest) -> bool:
    if first.prompt != other.prompt or (first.sampling.seed is None) != (
        other.sampling.seed is None
    ):
        return False
    sampling = replace(other.sampling, seed=first.sampling.seed)
    return first == replace(other, id=first.id, sampling=sampling)
