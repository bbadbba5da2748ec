"""What OpenAI's completions and chat completions share: the chunk, its usage and its additions."""

from __future__ import annotations

import time
from typing import Any

from gateway.errors import ApiError, BadRequestError
from gateway.generation.job import Update, Usage
from gateway.generation.options import GenerationOptions
from gateway.protocols.common import bytes_of, decode_options, error_body, token_name
from gateway.protocols.prompt_scores import prompt_logprobs
from gateway.protocols.provenance import routed_experts, weight_versions
from gateway.serving.encoding import ReplyContext
from gateway.serving.json_text import new_id, to_json
from gateway.serving.long_values import LongValues
from schemas.openai import OpenAIRequest

REPLY_DESCRIPTION = "The reply or, with `stream`, its chunks and then `[DONE]`."


def decode_shared_options(body: OpenAIRequest) -> GenerationOptions:
    if body.stream and body.prompt_logprobs is not None:
        raise BadRequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
    options = decode_options(body)
    options.cache_key = body.prompt_cache_key
    options.wants_text = "text" in body.fields
    options.prompt_logprobs = body.prompt_logprobs
    options.experts_start = None if body.stream else body.routed_experts_prompt_start
    return options


def user_of(body: OpenAIRequest) -> str:
    return body.user or body.safety_identifier or ""


class OpenAIEncoder:
    """All of a reply but its choices, which the two subclasses make."""

    ID_PREFIX: str
    CHUNK_OBJECT: str
    COLLECTED_OBJECT: str

    __slots__ = (
        "_bytes",
        "_envelope",
        "_experts_start",
        "_final_usage",
        "_head",
        "_ids",
        "_ids_as_names",
        "_job",
        "_prompt_ids",
        "_prompt_width",
        "_running_usage",
        "_sent",
        "_text",
        "_tokenizer",
        "_unopened",
        "_values_per_id",
        "_versions",
        "has_fast_path",
        "long_values",
    )

    def __init__(self, body: OpenAIRequest, context: ReplyContext, reply_id: str = "") -> None:
        self._job = job = context.job
        self._tokenizer = context.tokenizer
        reply_id = reply_id or f"{self.ID_PREFIX}-{new_id()}"
        if context.span:
            context.span.note_response_id(reply_id)
        self._envelope = {
            "id": reply_id,
            "object": self.CHUNK_OBJECT,
            "created": int(time.time()),
            "model": context.model_name,
        }
        self._head = b'data: %b,"choices":[' % to_json(self._envelope)[:-1]
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and self._final_usage and options.continuous_usage_stats)
        self._sent = 0
        self._prompt_ids = body.return_token_ids
        self._prompt_width = body.prompt_logprobs
        self._ids = body.return_token_ids or "token_ids" in body.fields
        self._text = "text" in body.fields
        self._bytes = "bytes" in body.fields
        self._ids_as_names = body.return_tokens_as_token_ids
        self._experts_start = None if body.stream else body.routed_experts_prompt_start
        """vLLM streams none on these routes."""
        self._versions = body.return_weight_versions
        self._unopened = (1 << len(job.requests)) - 1
        """A bit for each choice that has had no chunk yet."""
        self._values_per_id = (job.requests[0].sampling.logprobs or 0) + 1
        self.has_fast_path = not (self._running_usage or self._bytes)
        self.long_values = LongValues(len(job.requests))

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        last = b""
        if error is not None:  # With no event name: the one form that every SDK raises on.
            last = b"data: %b\n\n" % to_json(error_body(error))
        elif self._final_usage:
            last = b'%b],"usage":%b}\n\n' % (self._head, to_json(usage))
        return last + b"data: [DONE]\n\n"

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        rest = {"object": self.COLLECTED_OBJECT, "choices": choices, "usage": usage}
        return self._envelope | rest

    def _is_first(self, index: int) -> bool:
        bit = self._unopened & 1 << index
        self._unopened ^= bit
        return bool(bit)

    def _chunk(self, choice: dict[str, Any], new_ids: int, more: bytes = b"") -> bytes:
        if self._running_usage:
            self._sent += new_ids
            prompt = self._job.prompt_tokens
            more += b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}' % (
                (prompt, self._sent, prompt + self._sent)
            )
        return b"%b%b]%b}\n\n" % (self._head, to_json(choice), more)

    def _add_extras(self, choice: dict[str, Any], update: Update) -> None:
        """The fields that vLLM and tokenwire add to OpenAI's."""
        if self._ids:
            choice["token_ids"] = update.token_ids
        if self._bytes:
            choice["bytes"] = bytes_of(self._tokenizer, update.token_ids, self.long_values)
        if update.finish_reason:
            choice["stop_reason"] = update.stop_reason
            if self._versions:
                choice["weight_versions"] = weight_versions(update)
            if (start := self._experts_start) is not None and (
                experts := routed_experts(update, self._job, start, self.long_values)
            ):
                choice["routed_experts"] = experts

    def _prompt_logprobs(self, update: Update, width: int) -> Any:
        """The value of vLLM's `prompt_logprobs`, for the prompt of a collected choice."""
        prompt, token_bytes = self._job.requests[update.index].prompt, self._tokenizer.token_bytes
        return prompt_logprobs(
            prompt,
            update.prompt_scores,
            width,
            lambda token_id: token_name(token_bytes(token_id)),
            self.long_values,
        )

    def _name(self, token_id: int, data: bytes | None = None) -> str:
        """`data` is the token's bytes, if the caller has them."""
        if self._ids_as_names:
            return f"token_id:{token_id}"
        return token_name(data or self._tokenizer.token_bytes(token_id))
