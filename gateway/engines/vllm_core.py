"""vLLM's engine core, owned by this process. All use of vLLM's private interface is here."""

from __future__ import annotations

import asyncio
import logging
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from typing import Any

import msgspec
import numpy

from gateway.engines.base import (
    FAILED_ENDINGS,
    LOWEST_LOGPROB,
    Delta,
    Engine,
    EngineRequest,
    Failure,
    Fault,
    Score,
)
from gateway.errors import StartupError
from gateway.model import ModelInfo

log = logging.getLogger(__name__)

SUPPORTED_VERSION = "0.36"
_SLOW_PROMPT = 8192  # vLLM reads every id of a prompt, which from here on is felt by other streams.


def check_version() -> None:
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise StartupError(
            "--engine vllm needs vLLM: install tokenwire with the `vllm` extra, "
            "or point --upstream at a running `vllm serve --enable-scale-out`."
        ) from None
    if not version.startswith(f"{SUPPORTED_VERSION}."):
        raise StartupError(
            f"--engine vllm works with vLLM {SUPPORTED_VERSION} only, and {version} is installed. "
            "Run `vllm serve --enable-scale-out` and point --upstream at it."
        )


def has_gpu() -> bool:
    if not any(metadata.distributions(name="vllm")):
        return False
    import torch

    return bool(torch.cuda.is_available())


class Core:
    """A started engine core. Making one blocks until the model is loaded."""

    def __init__(self, model: str, tokenizer: str | None, arguments: Sequence[str]) -> None:
        # A forked core would inherit our threads' locks and our listening socket.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        from vllm import AsyncEngineArgs, envs
        from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
        from vllm.utils.argparse_utils import FlexibleArgumentParser
        from vllm.v1.engine.core_client import EngineCoreClient
        from vllm.v1.engine.input_processor import InputProcessor
        from vllm.v1.executor import Executor

        parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(prog="vLLM"))
        ours = ["--model", model, *(["--tokenizer", tokenizer] if tokenizer else [])]
        try:
            options = AsyncEngineArgs.from_cli_args(parser.parse_args([*ours, *arguments]))
        except SystemExit:
            raise StartupError("vLLM did not accept the arguments after --.") from None
        config = options.create_engine_config()
        maybe_register_config_serialize_by_value()
        self.inputs = InputProcessor(config)
        renderer = self.inputs.renderer  # It would ask its tokenizer again for each request.
        renderer.get_eos_token_id = cache(renderer.get_eos_token_id)
        self.client = EngineCoreClient.make_async_mp_client(
            config, Executor.get_class(config), not options.disable_log_stats
        )
        envs.enable_envs_cache()  # As the core does. Each request reads five variables.
        self.is_single = config.parallel_config.data_parallel_size == 1
        self.schedules_by_priority = config.scheduler_config.policy == "priority"

        loaded = config.model_config
        self.tokenizer_source: str = loaded.tokenizer
        self.tokenizer_options = {
            "revision": loaded.tokenizer_revision,
            "trust_remote_code": loaded.trust_remote_code,
        }
        self.info = ModelInfo(
            names=list(options.served_model_name or [model]),
            root=model,
            context_length=loaded.max_model_len,
            vocab_size=loaded.get_vocab_size(),
        )
        defaults = loaded.get_diff_sampling_param()
        self.info.apply_generation_config(
            defaults
            | {
                "eos_token_id": self.inputs.generation_config_fields.get("eos_token_id"),
                "max_new_tokens": defaults.get("max_tokens"),
            }
        )


class _Shortcut:
    """Reads steps off the core client's socket in the event loop's own callback.

    The client's way there is a future, a task, a queue and another task, which costs as much as
    thirty tokens. It still gets every message that is not a plain step, through `recv_multipart`.
    With data parallelism it balances by what it reads, so there it keeps its socket.
    """

    def __init__(self, client: Any, on_step: Callable[[Any], None]) -> None:
        import zmq

        resources = client.resources
        real = resources.output_socket
        self._socket = zmq.Socket.shadow(real.underlying)
        self._descriptor = self._socket.getsockopt(zmq.FD)
        self._events, self._readable = int(zmq.EVENTS), int(zmq.POLLIN)
        self._client = client
        self._on_step = on_step
        self._others: asyncio.Queue[list[Any]] = asyncio.Queue()
        resources.output_socket = self
        client._ensure_output_queue_task()
        resources.output_socket = real
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._descriptor, self._read)
        self._loop.call_soon(self._read)

    async def recv_multipart(self, copy: bool) -> list[Any]:
        return await self._others.get()

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)

    def _read(self) -> None:
        socket = self._socket
        if self._client.resources.engine_dead:  # The client is closing the socket.
            self.close()
            return
        if not socket.get(self._events) & self._readable:
            return
        frames = [socket.recv(copy=False)]
        while frames[-1].more:
            frames.append(socket.recv(copy=False))
        if socket.get(self._events) & self._readable:  # ZeroMQ signals only a change of state.
            self._loop.call_soon(self._read)
        try:
            step = self._client.decoder.decode(frames)
        except msgspec.DecodeError:  # A dying core's last message is a bare word.
            step = None
        if step is None or step.utility_output:
            self._others.put_nowait(frames)
        else:
            self._on_step(step)


class VllmEngine(Engine):
    def __init__(self, core: Core) -> None:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        super().__init__("vllm")
        self._core = core
        self._params = SamplingParams
        self._grammar = StructuredOutputsParams
        self._tokens_input = tokens_input
        self._delta_output = RequestOutputKind.DELTA
        self._refusals = (VLLMClientError, ValueError, TypeError, NotImplementedError)
        self._scored: dict[str, int] = {}
        """How many alternatives each request that wants scores asked for."""
        self._outbox: asyncio.Queue[Any] = asyncio.Queue()
        """Requests to add, and ids to abort. One queue keeps an abort behind its request."""
        self._scheduler: Any = None
        self._shortcut = _Shortcut(core.client, self._on_step) if core.is_single else None
        self._spawn(self._read())
        self._spawn(self._write())

    def stats(self) -> dict[str, float]:
        if (stats := self._scheduler) is None:
            return {"running": 0, "waiting": 0, "kv_cache_usage": 0}
        return {
            "running": stats.num_running_reqs,
            "waiting": stats.num_waiting_reqs + stats.num_skipped_waiting_reqs,
            "kv_cache_usage": stats.kv_cache_usage,
        }

    async def wait_for_step(self) -> None:
        client = self._core.client
        await asyncio.gather(*map(client.check_health_generate_async, client.get_engine_ranks()))

    async def close(self) -> None:
        await super().close()
        if self._shortcut:
            self._shortcut.close()
        self._core.client.shutdown()

    def _start(self, request: EngineRequest) -> None:
        if request.sampling.logprobs is not None:
            self._scored[request.id] = request.sampling.logprobs
        if request.sampling.structured_outputs or len(request.prompt) > _SLOW_PROMPT:
            self._spawn(self._prepare_off_loop(request))
        else:
            self._outbox.put_nowait((request.id, self._prepare(request)))

    def _cancel(self, request_id: str) -> None:
        self._scored.pop(request_id, None)
        self._outbox.put_nowait((request_id, None))

    async def _prepare_off_loop(self, request: EngineRequest) -> None:
        self._outbox.put_nowait((request.id, await asyncio.to_thread(self._prepare, request)))

    def _prepare(self, request: EngineRequest) -> Any:
        """vLLM's form of the request, or the `Failure` that says why it has none."""
        if request.priority and not self._core.schedules_by_priority:
            return Failure(Fault.REFUSED, "priority needs vLLM's --scheduling-policy priority.")
        values = msgspec.structs.asdict(request.sampling)
        try:
            if grammar := values["structured_outputs"]:
                values["structured_outputs"] = self._grammar(**grammar)
            prepared = self._core.inputs.process_inputs(
                request.id,
                self._tokens_input(request.prompt, cache_salt=request.cache_salt),
                # skip_clone saves a deep copy for each request.
                self._params(
                    **values, detokenize=False, output_kind=self._delta_output, skip_clone=True
                ),
                ("generate",),
                priority=request.priority,
                trace_headers=request.traceparent and {"traceparent": request.traceparent},
            )
        except self._refusals as error:
            return Failure(Fault.REFUSED, str(error))
        except Exception:
            log.exception("vLLM could not prepare a request.")
            return Failure(Fault.REFUSED, "vLLM could not prepare this request.")
        prepared.external_req_id = request.id  # Our ids are unique, so vLLM need not make its own.
        # The client would pack the ids on the event loop, and take twice as long.
        packed = struct.Struct(f"{len(request.prompt)}i").pack(*request.prompt)
        prepared.prompt_token_ids = numpy.frombuffer(packed, numpy.int32)
        if grammar:
            prepared.reasoning_ended = True
        return prepared

    async def _write(self) -> None:
        client = self._core.client
        try:
            while True:
                request_id, prepared = await self._outbox.get()
                if prepared is None:
                    await client.abort_requests_async([request_id])
                elif isinstance(prepared, Failure):
                    self._scored.pop(request_id, None)
                    self._fail(request_id, prepared)
                elif request_id in self._listeners:
                    await client.add_request_async(prepared)
        except Exception as error:
            self._exit(f"vLLM's engine core is gone: {error}")

    async def _read(self) -> None:
        client = self._core.client
        try:
            while True:
                self._on_step(await client.get_output_async())
                await asyncio.sleep(0)  # Behind the engine, this loop would never yield.
        except Exception as error:
            self._exit(f"vLLM's engine core is gone: {error}")

    def _on_step(self, step: Any) -> None:
        self.weight_version = step.weight_version or self.weight_version
        self._scheduler = step.scheduler_stats or self._scheduler
        if step.packed_logprobs is not None:
            self._deliver(self._scored_deltas(step.outputs, step.packed_logprobs))
        elif step.outputs:
            self._deliver(
                [
                    Delta(output.request_id, output.new_token_ids)
                    if output.finish_reason is None and output.new_prompt_logprobs_tensors is None
                    else self._delta(output, None)
                    for output in step.outputs
                ]
            )

    def _scored_deltas(self, outputs: list[Any], packed: Any) -> list[Delta]:
        # One conversion for the whole step: slicing arrays for each request costs more.
        ids, logprobs = packed.logprob_token_ids.tolist(), _finite(packed.logprobs)
        starts = packed.cu_num_generated_tokens or range(len(outputs))
        deltas = []
        for output, start in zip(outputs, starts, strict=False):
            scores = None
            if (width := self._scored.get(output.request_id)) is not None:
                rows = range(start, start + len(output.new_token_ids))
                scores = [_score(ids[row], logprobs[row], width) for row in rows]
            deltas.append(self._delta(output, scores))
        return deltas

    def _delta(self, output: Any, scores: list[Score] | None) -> Delta:
        delta = Delta(output.request_id, output.new_token_ids, None, scores)
        if (prompt := output.new_prompt_logprobs_tensors) is not None:
            rows = zip(
                prompt.logprob_token_ids.tolist(), _finite(prompt.logprobs.numpy()), strict=True
            )
            delta.prompt_scores = [_score(ids, logprobs, len(ids) - 1) for ids, logprobs in rows]
        if output.finish_reason is not None:
            self._scored.pop(output.request_id, None)
            reason = str(output.finish_reason)
            if output.error is not None and output.error.code == "validation_error":
                delta.failure = Failure(Fault.REFUSED, output.error.message)
            elif reason in FAILED_ENDINGS:
                delta.failure = FAILED_ENDINGS[reason]
            else:
                delta.finish_reason = reason
        return delta


def _finite(logprobs: Any) -> list[list[float]]:
    rows: list[list[float]] = numpy.fmax(logprobs, LOWEST_LOGPROB).tolist()
    return rows


def _score(ids: list[int], logprobs: list[float], width: int) -> Score:
    """A row holds the actual token, then the likeliest ones."""
    if not width:
        return Score(logprobs[0], [])
    return Score(logprobs[0], list(zip(ids[1 : width + 1], logprobs[1:], strict=False)))
