"""Real weights through transformers, for a laptop. One thread gives each request a step in turn."""

from __future__ import annotations

import asyncio
import logging
import queue
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any

import llguidance.hf
import torch
import transformers

from detok.loading import load_source
from gateway.engines.base import (
    FAILED_ENDINGS,
    Delta,
    Engine,
    EngineRequest,
    Failure,
    Fault,
    PackedScores,
    Sampling,
)
from gateway.engines.local_grammars import GrammarError, LocalGrammar
from gateway.engines.model_info import ModelInfo

log = logging.getLogger(__name__)

_PREFILL_CHUNK = 256  # Bounds the memory of a step, and how long the other requests wait for it.
_MAX_RUNNING = 16  # Each holds a KV cache. The rest wait.


class RefusedError(Exception):
    """The request asks for something that this engine cannot do."""


class LocalModel:
    """A model that transformers has loaded. Making one blocks, and downloads what is not cached."""

    def __init__(self, model: str, dtype: str | None, **load_options: Any) -> None:
        self.device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        dtype = dtype or ("float32" if self.device == "cpu" else "auto")
        # By default transformers may swap layers for code from the Hub, chosen for the CPU on which
        # the model loads.
        self.network = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, use_kernels=False, **load_options
        )
        self.network.to(self.device)
        config = self.network.config.get_text_config()
        self.info = ModelInfo(
            names=[model],
            root=model,
            context_length=getattr(config, "max_position_embeddings", 2048),
            vocab_size=config.vocab_size,
        )
        self.info.apply_generation_config(self.network.generation_config.to_diff_dict())
        self.grammar_vocabulary: Any = None

    def prepare_grammars(self, source: str, **load_options: Any) -> None:
        """Call before serving, as this holds the GIL for long enough to stall every stream."""
        tokenizer = load_source(source, **load_options)
        try:
            self.grammar_vocabulary = llguidance.hf.from_tokenizer(tokenizer, self.info.vocab_size)
        except ValueError as error:
            log.warning("Grammars will be refused, as llguidance cannot read %s: %s", source, error)

    def generate(self, request: EngineRequest) -> Iterator[Delta | None]:
        """Yield after each forward pass: None during the prefill, then a delta for each id."""
        if request.priority:
            raise RefusedError("The local engine does not schedule by priority.")
        sampling, prompt = request.sampling, request.prompt
        sampler = _Sampler(sampling, prompt, self)
        cache = transformers.DynamicCache(config=self.network.config)
        scored: list[tuple[Any, Any, Any]] = []
        width = sampling.prompt_logprobs
        for start in range(0, len(prompt), _PREFILL_CHUNK):
            end = start + _PREFILL_CHUNK
            logits = self._forward(prompt[start:end], cache, every_row=width is not None)
            if width is not None:
                scored.append(_score(logits, prompt[start + 1 : end + 1], width))
            if end < len(prompt):
                yield None
        prompt_scores = _packed(scored) if scored else None

        for count in range(1, sampling.max_tokens + 1):
            token_id = sampler.choose(logits[-1])
            delta = Delta(request.id, [token_id], prompt_scores=prompt_scores)
            prompt_scores = None
            if count == 1:
                delta.cached_tokens = 0  # Nothing is kept from one request for the next.
            if sampling.logprobs is not None:
                delta.infos = list(_packed([_score(logits[-1:], [token_id], sampling.logprobs)]))
            if token_id in sampling.stop_token_ids or sampler.grammar_has_ended:
                delta.finish_reason = "stop"
            elif count == sampling.max_tokens:
                delta.finish_reason = "length"
            yield delta
            if delta.finish_reason:
                return
            logits = self._forward([token_id], cache, every_row=False)

    def _forward(self, token_ids: list[int], cache: Any, *, every_row: bool) -> Any:
        ids = torch.tensor([token_ids], device=self.device)
        output = self.network(
            ids, cache=cache, use_cache=True, logits_to_keep=0 if every_row else 1
        )
        return output.logits[0].float().cpu()


def _score(logits: Any, token_ids: list[int], width: int) -> tuple[Any, Any, Any]:
    """From the model's own distribution, before any penalty or temperature, as in vLLM."""
    rows = logits[: len(token_ids)].log_softmax(-1)
    actual = torch.tensor(token_ids, dtype=torch.int64)[:, None]
    ids = torch.cat([actual, rows.topk(width).indices], dim=1)
    logprobs = rows.gather(1, ids)
    return ids, logprobs, (rows >= logprobs[:, :1]).sum(-1)


def _packed(parts: list[tuple[Any, Any, Any]]) -> PackedScores:
    return PackedScores.of(*(torch.cat(column).numpy() for column in zip(*parts, strict=True)))


class _Sampler:
    """One request's way from logits to an id, in vLLM's order."""

    def __init__(self, sampling: Sampling, prompt: list[int], weights: LocalModel) -> None:
        self._sampling = sampling
        self._ids = torch.tensor([prompt])
        self._prompt_length = len(prompt)
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)
        self._grammar = None
        if grammar := sampling.structured_outputs:
            vocabulary = weights.grammar_vocabulary
            self._grammar = LocalGrammar(grammar, vocabulary, sampling.stop_token_ids)
        self.grammar_has_ended = False

        self._penalties = transformers.LogitsProcessorList()
        if sampling.min_tokens and sampling.stop_token_ids:
            self._penalties.append(
                transformers.MinNewTokensLengthLogitsProcessor(
                    len(prompt), sampling.min_tokens, sampling.stop_token_ids
                )
            )
        if sampling.repetition_penalty != 1:
            penalty = float(sampling.repetition_penalty)
            self._penalties.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))

        self._warpers = transformers.LogitsProcessorList()
        if sampling.temperature:
            # Like vLLM, stay clear of temperatures that would overflow the logits.
            temperature = max(float(sampling.temperature), 0.01)
            self._warpers.append(transformers.TemperatureLogitsWarper(temperature))
            if sampling.min_p:
                self._warpers.append(transformers.MinPLogitsWarper(sampling.min_p))
            if sampling.top_k:
                self._warpers.append(transformers.TopKLogitsWarper(sampling.top_k))
            if sampling.top_p < 1:
                self._warpers.append(transformers.TopPLogitsWarper(sampling.top_p))

    def choose(self, logits: Any) -> int:
        sampling = self._sampling
        scores = logits[None].clone()
        if self._grammar:
            allowed = torch.frombuffer(self._grammar.allowed(), dtype=torch.uint8)
            scores[0, allowed == 0] = -torch.inf
        if kept := sampling.allowed_token_ids:
            scores, unmasked = torch.full_like(scores, -torch.inf), scores
            scores[0, kept] = unmasked[0, kept]
            if scores.max() == -torch.inf:
                raise RefusedError("The grammar allows none of allowed_token_ids.")
        if bias := sampling.logit_bias:
            scores[0, list(bias)] += torch.tensor(list(bias.values()))
        scores = self._penalties(self._ids, scores)
        if sampling.presence_penalty or sampling.frequency_penalty:  # transformers has neither.
            seen, counts = self._ids[0, self._prompt_length :].unique(return_counts=True)
            scores[0, seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._grammar and scores.max() == -torch.inf:
            raise RefusedError("The grammar is complete before min_tokens is reached.")

        if sampling.temperature:
            odds = self._warpers(self._ids, scores).softmax(-1)
            chosen = torch.multinomial(odds, 1, generator=self._random)
        else:
            chosen = scores.argmax(-1, keepdim=True)
        self._ids = torch.cat([self._ids, chosen], dim=1)
        token_id = int(chosen)
        if self._grammar:
            self.grammar_has_ended = self._grammar.ends_with(token_id)
        return token_id


class LocalEngine(Engine):
    """Runs the requests in one thread, and hands each delta to the event loop."""

    def __init__(self, weights: LocalModel) -> None:
        super().__init__("local")
        self._weights = weights
        self._loop = asyncio.get_running_loop()
        self._inbox: queue.SimpleQueue[EngineRequest | str | None] = queue.SimpleQueue()
        """A request to start, an id to abort, or None to end the thread."""
        self._thread = threading.Thread(target=self._run, name="local-engine", daemon=True)
        self._thread.start()

    async def close(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    def _start(self, request: EngineRequest) -> None:
        self._inbox.put(request)

    def _cancel(self, request_id: str) -> None:
        self._inbox.put(request_id)

    def _run(self) -> None:
        requests: dict[str, Iterator[Delta | None]] = {}
        turn = 0
        with torch.inference_mode():
            while True:
                while not (requests and self._inbox.empty()):
                    match self._inbox.get():
                        case None:
                            return
                        case str(request_id):
                            requests.pop(request_id, None)
                        case request:
                            requests[request.id] = self._weights.generate(request)
                turn = (turn + 1) % min(len(requests), _MAX_RUNNING)
                request_id = next(islice(requests, turn, None))
                if delta := _step(request_id, requests[request_id]):
                    if delta.finish_reason or delta.failure:
                        del requests[request_id]
                    self._loop.call_soon_threadsafe(self._deliver, [delta])


def _step(request_id: str, steps: Iterator[Delta | None]) -> Delta | None:
    try:
        return next(steps)
    except (RefusedError, GrammarError) as error:
        failure = Failure(Fault.REFUSED, str(error))
    except Exception:
        log.exception("The local engine failed a request.")
        failure = FAILED_ENDINGS["error"]
    return Delta(request_id, [], failure=failure)
