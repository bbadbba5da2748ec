"""From neutral options to a `Job`: the checks that need the model, and its defaults."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from detok import TextTooLongError, Tokenizer
from gateway.engines.base import EngineRequest, Sampling, grammar_size, why_it_cannot_move
from gateway.engines.model_info import ModelInfo
from gateway.errors import ApiError, BadRequestError, PromptTooLongError, quoted
from gateway.generation.dispatcher import BYTES_PER_SENT_ID
from gateway.generation.job import Job
from gateway.generation.options import GenerationOptions
from gateway.generation.truncation import Truncation
from gateway.pacing import hide_from_collector
from gateway.scheduling.pool import Pool
from gateway.threads import run_sized
from schemas.limits import (
    MAX_CHOICES,
    MAX_PROMPT_IDS_OF_ALL_CHOICES,
    MAX_PROMPT_SCORES,
    MAX_SCHEMA_BYTES_OF_ALL_CHOICES,
)

_USUAL_MAX_LOGPROBS = 20
_TEXT_BYTES = 4 << 20
_SLOW_TEXT_BYTES = 1 << 20
_USUAL_BYTES_PER_TOKEN = 4
_TEXT_BYTES_PER_TOKEN = 2 * _USUAL_BYTES_PER_TOKEN
"""Twice what ordinary text has, so that a long context can always be filled."""


def not_served(model: str, served: Iterable[str] = ()) -> ApiError:
    """`served` has only names that the caller may know."""
    message = f"The model {quoted(model)} is not served here."
    if names := ", ".join(map(repr, served)):
        message += f" Available: {names}."
    return ApiError(404, "model_not_found", message, "model")


class Planner:
    """Checks a request against one model, fills in what it leaves out, and makes its `Job`."""

    def __init__(self, info: ModelInfo, tokenizer: Tokenizer, pool: Pool, max_choices: int) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._pool = pool
        self._max_choices = min(max_choices, MAX_CHOICES)
        self.eos_ids = frozenset(i for i in (tokenizer.eos_id, *info.eos_ids) if i is not None)
        self.limit_texts()

    def limit_texts(self) -> None:
        """Fit the tokenizer's limits to this model's context. Other models may share them."""
        fits_context = _TEXT_BYTES_PER_TOKEN * self._info.context_length
        self._tokenizer.limit_texts(
            max_bytes=max(fits_context, _TEXT_BYTES),
            max_slow_bytes=max(fits_context, _SLOW_TEXT_BYTES),
        )

    def adapter_for(self, model: str | None) -> str | None:
        if not model or model in self._info.names:
            return None
        if model in self._pool.adapters:
            return model
        raise not_served(model)

    def check_choices(self, count: int) -> None:
        if count > self._max_choices:
            message = f"A request may have at most {self._max_choices} choices: prompts times n."
            raise BadRequestError(message, "n")

    def check_letters(self, letters: int, param: str) -> None:
        """Refuse a text that cannot fit whatever its tokens are, before paying to encode it."""
        if letters > self._info.context_length * self._tokenizer.longest_token_bytes:
            raise self._too_long(letters, "characters", param)

    @contextmanager
    def refusing_long_text(self, param: str) -> Iterator[None]:
        """Around the encoding of a prompt. Agents shorten their history on this error's code."""
        try:
            yield
        except TextTooLongError as error:
            raise self._too_long(error.max_bytes, "bytes", param) from None

    async def encode(
        self,
        prompt: str | list[int],
        add_special_tokens: bool,
        truncation: Truncation | None = None,
    ) -> list[int]:
        context_length, tokenizer = self._info.context_length, self._tokenizer
        if not isinstance(prompt, str):
            return truncation.cut(prompt, context_length) if truncation else prompt
        if truncation is None:
            self.check_letters(len(prompt), "prompt")
        with self.refusing_long_text("prompt"):
            ids = await run_sized(
                len(prompt), lambda: tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            )
        if ids[:2] == [tokenizer.bos_id] * 2 and add_special_tokens and tokenizer.count(""):
            del ids[0]
        if truncation:
            added = tokenizer.encode("", add_special_tokens=add_special_tokens)
            ids = truncation.cut(ids, context_length, added)
        if len(ids) > context_length:  # At once, as more prompts may follow.
            raise self._too_long(len(ids), "tokens", "prompt")
        hide_from_collector(ids)
        return ids

    def plan(
        self,
        options: GenerationOptions,
        prompts: Sequence[list[int]],
        *,
        given_as_ids: bool = False,
        param: str = "prompt",
    ) -> Job:
        """Ids that a client gave are checked. `param` names the prompts' field in an error."""
        self.check_choices(len(prompts) * options.n)
        eos_ids = frozenset[int]() if options.ignore_eos else self.eos_ids | options.more_eos_ids
        job = Job(
            requests=[],
            prompt_tokens=sum(map(len, prompts)),
            choices_per_prompt=options.n,
            eos_ids=eos_ids,
            stop=options.stop,
            include_stop=options.include_stop,
            skip_special_tokens=options.skip_special_tokens,
            make_stop_watcher=options.make_stop_watcher,
            wants_text=options.wants_text,
            scores_only=options.max_tokens == 0,
            resume_from=options.resume_from,
            hint=options.hint,
            wants_masks=options.wants_masks or options.is_sample,
        )
        values = self._sampling_values(options, eos_ids)
        is_sure = self._check_options(options)
        adapter = self.adapter_for(options.model)

        for prompt in prompts:
            hide_from_collector(prompt)
            max_tokens = self._check_prompt(prompt, options, param)
            if not (is_sure & (not given_as_ids or self._check_ids(prompt, param))):
                job.unchecked.add(len(job.requests))
            for index in range(options.n):
                seed = _seed_of(options.seed, index)
                job.requests.append(
                    EngineRequest(
                        prompt=prompt,
                        sampling=Sampling(max_tokens=max_tokens, seed=seed, **values),
                        adapter=adapter,
                        cache_salt=options.cache_salt,
                        priority=options.priority,
                        traceparent=options.trace_context.traceparent,
                        tracestate=options.trace_context.tracestate,
                        client_id=options.client_id,
                        wants_experts=options.is_sample or options.experts_start is not None,
                    )
                )
        _check_totals(job, options.n)
        if options.resume_from:
            _check_resumption(job)
        return job

    def _check_options(self, options: GenerationOptions) -> bool:
        """Refuse ids that the model lacks. False if the engine may yet refuse the options."""
        has_the_ids = (
            self._check_ids(options.logit_bias, "logit_bias")
            & self._check_ids(options.stop_token_ids, "stop_token_ids")
            & self._check_ids(options.allowed_token_ids or (), "allowed_token_ids")
            & self._check_ids(options.resume_from, "resume_from")
        )
        # Only the engine knows which schemas its grammar library takes, and its cap on logprobs.
        return (
            has_the_ids
            and not (options.grammar or options.priority)
            and max(options.logprobs or 0, options.prompt_logprobs or 0) <= _USUAL_MAX_LOGPROBS
        )

    def _check_prompt(self, prompt: list[int], options: GenerationOptions, param: str) -> int:
        """Refuse a prompt that leaves no room, and return how many ids may follow it."""
        if not prompt:
            raise BadRequestError("The prompt has no tokens.", param)
        room = self._info.context_length - len(prompt)
        if room < 1:
            raise self._too_long(len(prompt), "tokens", param)
        if (start := options.experts_start or 0) > len(prompt):
            name = "routed_experts_prompt_start"
            raise BadRequestError(f"{name} is {start}, but the prompt has {len(prompt)} ids.", name)
        wanted = self._info.max_tokens if options.max_tokens is None else options.max_tokens
        room = min(room, self._info.max_tokens_cap or room)
        max_tokens = room if wanted is None else min(wanted, room)
        if options.min_tokens > max_tokens:
            raise BadRequestError(
                f"min_tokens is {options.min_tokens}, but at most {max_tokens} can be generated.",
                "min_tokens",
            )
        return max(max_tokens, 1)

    def _check_ids(self, token_ids: Collection[int], param: str) -> bool:
        """Refuse ids that the model lacks. False if only the engine can tell."""
        highest = max(token_ids, default=0)
        size = self._info.vocab_size
        if size is not None and highest >= size:
            raise BadRequestError(
                f"Token id {highest} is outside the model's vocabulary of {size}.", param
            )
        return size is not None or highest < self._tokenizer.vocab_size

    def _sampling_values(
        self, options: GenerationOptions, eos_ids: frozenset[int]
    ) -> dict[str, Any]:
        """The fields of `Sampling` that all choices share."""
        sampler = self._info.sampling | options.sampler
        stop_ids, allowed = eos_ids.union(options.stop_token_ids), options.allowed_token_ids
        if allowed and options.min_tokens and stop_ids.issuperset(allowed):
            message = "Each of allowed_token_ids ends the output, so min_tokens cannot be reached."
            raise BadRequestError(message, "allowed_token_ids")
        return sampler | {
            "top_k": max(sampler.get("top_k", 0), 0),
            "min_tokens": options.min_tokens,
            "ignore_eos": options.ignore_eos,
            "logit_bias": options.logit_bias or None,
            "stop_token_ids": sorted(stop_ids),
            "allowed_token_ids": allowed,
            "logprobs": options.logprobs,
            "prompt_logprobs": options.prompt_logprobs,
            "structured_outputs": options.grammar,
            "routed_experts_prompt_start": 0 if options.is_sample else options.experts_start or 0,
        }

    def _too_long(self, size: int, unit: str, param: str) -> PromptTooLongError:
        context_length = self._info.context_length
        message = (
            f"The prompt has {'more than ' * (unit == 'bytes')}{size} {unit}. This model's maximum "
            f"context length is {context_length} tokens, and the output needs one."
        )
        estimate = max(size // _USUAL_BYTES_PER_TOKEN, context_length + 1)
        tokens = size if unit == "tokens" else estimate
        return PromptTooLongError(message, param, tokens, context_length)


def _seed_of(seed: int | None, index: int) -> int | None:
    """vLLM takes -1 for no seed. So do we, and no other seed may count up to it."""
    if seed is None or seed == -1:
        return None
    counted = seed + index + (seed < -1 <= seed + index)
    return (counted + 2**63) % 2**64 - 2**63


def _check_totals(job: Job, n: int) -> None:
    """Each limit may hold while their product does not. Note the totals in `job`."""
    sampling = job.requests[0].sampling
    ids = job.prompt_tokens * n
    if ids > MAX_PROMPT_IDS_OF_ALL_CHOICES:
        raise BadRequestError(
            f"The prompt tokens times n are {ids}, and may be {MAX_PROMPT_IDS_OF_ALL_CHOICES}. "
            "Split the request.",
            "n",
        )
    schema_bytes = grammar_size(sampling.structured_outputs) * len(job.requests)
    if schema_bytes > MAX_SCHEMA_BYTES_OF_ALL_CHOICES:
        raise BadRequestError(
            f"The grammar's or JSON schema's bytes times the choices are {schema_bytes}, "
            f"and may be {MAX_SCHEMA_BYTES_OF_ALL_CHOICES}. Split the request.",
            "n",
        )
    job.engine_bytes = ids * BYTES_PER_SENT_ID + schema_bytes
    if sampling.prompt_logprobs is not None:
        job.prompt_score_count = ids * (sampling.prompt_logprobs + 1)
        if job.prompt_score_count > MAX_PROMPT_SCORES:
            raise BadRequestError(
                "The prompt tokens, times n, times one more than logprobs are "
                f"{job.prompt_score_count}, and with echo or prompt_logprobs may be "
                f"{MAX_PROMPT_SCORES}. Split the request, or ask for fewer logprobs.",
                "logprobs",
            )


def _check_resumption(job: Job) -> None:
    sampling = job.requests[0].sampling
    if len(job.requests) > 1:
        raise BadRequestError("resume_from continues one choice, so n must be 1.", "resume_from")
    if reason := why_it_cannot_move(sampling):
        raise BadRequestError(f"resume_from would restart {reason}.", "resume_from")
    if len(job.resume_from) > sampling.max_tokens:
        raise BadRequestError(
            f"resume_from has {len(job.resume_from)} ids, "
            f"but at most {sampling.max_tokens} can be generated.",
            "resume_from",
        )
