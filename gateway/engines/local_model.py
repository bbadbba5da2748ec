"""The local engine's weights, and one request's forward passes through them."""

from __future__ import annotations

import copy
import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any
from weakref import WeakSet

import llguidance.hf
import torch
import transformers

from detok.loading import load_source
from gateway.engines.base import Delta, EngineRequest, LogprobsMode, PackedScores
from gateway.engines.checkpoints import Checkpoints
from gateway.engines.controls import ControlRefusedError
from gateway.engines.local_sampler import RefusedError, Sampler
from gateway.engines.model_info import ModelInfo

log = logging.getLogger(__name__)

_PREFILL_CHUNK = 256  # Bounds the memory of a step, and how long the other requests wait for it.
_MISFITS = ("missing_keys", "unexpected_keys", "mismatched_keys")


class _Context:
    """One request's ids, and what the weights have computed of them."""

    def __init__(self, prompt: list[int]) -> None:
        self.ids = list(prompt)
        self.forget()

    def forget(self) -> None:
        self.cache: Any = None
        self.computed = 0
        self.scored: list[tuple[Any, Any, Any]] = []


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
        if self.device == "cpu" and Path(model).is_dir():
            _detach_from_files(self.network)
        self._checkpoints = Checkpoints(model, load_options.get("revision"))
        self._contexts: WeakSet[_Context] = WeakSet()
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

    def read_checkpoint(self, path: str) -> Any:
        """A second network, for `use`. It has our class and config, so no new code runs."""
        folder, ours = self._checkpoints.find(path), self.network
        transformers.logging.disable_progress_bar()
        try:
            network, report = type(ours).from_pretrained(
                folder,
                config=copy.deepcopy(ours.config),
                dtype=ours.dtype,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # So that the report names them.
                output_loading_info=True,
            )
        except Exception as error:  # Each format's reader has its own kinds.
            raise ControlRefusedError(f"Cannot load {path}: {error}") from error
        for kind in _MISFITS:
            if keys := sorted(map(str, report[kind])):
                what = kind.removesuffix("_keys")
                raise ControlRefusedError(
                    f"{path} does not fit this model. It has {len(keys)} {what} tensors, "
                    f"such as {keys[0]}."
                )
        return network

    def use(self, network: Any) -> None:
        """Call this and the next two between steps."""
        self.network.load_state_dict(network.state_dict())  # A copy, as the files may change.
        self.forget_caches()

    def forget_caches(self) -> None:
        for context in self._contexts:
            context.forget()

    def offload(self, is_offloaded: bool) -> None:
        self.network.to("cpu" if is_offloaded else self.device)

    def generate(self, request: EngineRequest, mode: LogprobsMode) -> Iterator[Delta | None]:
        """Yield after each forward pass: None during a prefill, and else a delta with one id."""
        if request.priority:
            raise RefusedError("The local engine does not schedule by priority.")
        sampling = request.sampling
        sampler = Sampler(sampling, request.prompt, self.grammar_vocabulary)
        self._contexts.add(context := _Context(request.prompt))
        for count in range(1, sampling.max_tokens + 1):
            width = sampling.prompt_logprobs if count == 1 else None
            logits = yield from self._compute(context, width)
            token_id, processed = sampler.choose(logits[-1])
            context.ids.append(token_id)
            delta = Delta(request.id, [token_id])
            if count == 1:
                delta.cached_tokens = 0  # Nothing is kept from one request for the next.
                delta.prompt_scores = _packed(context.scored) if context.scored else None
            if sampling.logprobs is not None:
                row = processed if mode == "processed_logprobs" else logits[-1:]
                delta.infos = list(_packed([_score(row, [token_id], sampling.logprobs)]))
            if token_id in sampling.stop_token_ids or sampler.grammar_has_ended:
                delta.finish_reason = "stop"
            elif count == sampling.max_tokens:
                delta.finish_reason = "length"
            yield delta
            if delta.finish_reason:
                return

    def _compute(self, context: _Context, width: int | None) -> Generator[None, None, Any]:
        """Give the logits after the last id. At any yield, the context may have to start over."""
        while True:
            if not context.computed:
                context.cache = transformers.DynamicCache(config=self.network.config)
            start, ids = context.computed, context.ids
            end = context.computed = min(start + _PREFILL_CHUNK, len(ids))
            logits = self._forward(ids[start:end], context.cache, every_row=width is not None)
            if width is not None:
                context.scored.append(_score(logits, ids[start + 1 : end + 1], width))
            if end == len(ids):
                return logits
            yield None

    def _forward(self, token_ids: list[int], cache: Any, *, every_row: bool) -> Any:
        ids = torch.tensor([token_ids], device=self.device)
        output = self.network(
            ids, cache=cache, use_cache=True, logits_to_keep=0 if every_row else 1
        )
        return output.logits[0].float().cpu()


def _score(logits: Any, token_ids: list[int], width: int) -> tuple[Any, Any, Any]:
    rows = logits[: len(token_ids)].log_softmax(-1)
    actual = torch.tensor(token_ids, dtype=torch.int64)[:, None]
    ids = torch.cat([actual, rows.topk(width).indices], dim=1)
    logprobs = rows.gather(1, ids)
    return ids, logprobs, (rows >= logprobs[:, :1]).sum(-1)


def _packed(parts: list[tuple[Any, Any, Any]]) -> PackedScores:
    return PackedScores.of(*(torch.cat(column).numpy() for column in zip(*parts, strict=True)))


def _detach_from_files(network: Any) -> None:
    """transformers maps the files into memory, and a trainer may overwrite them."""
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone()
