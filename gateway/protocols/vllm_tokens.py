"""vLLM's `POST /inference/v1/generate`: ids in and ids out, as trainers' clients speak it.

Replies are those of vLLM's Python front end, which writes null for what it does not have.
"""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from gateway.engines.base import Sampling, TokenInfo
from gateway.engines.model_info import CONFIGURABLE
from gateway.errors import ApiError, BadRequestError
from gateway.generation.job import Update, Usage
from gateway.protocols.base import WireProtocol
from gateway.protocols.common import decode_options, error_body, token_name
from gateway.protocols.prompt_scores import prompt_logprobs, ranked
from gateway.protocols.provenance import routed_experts, sampling_mask, weight_versions
from gateway.serving.completion import CompletionInput
from gateway.serving.encoding import ReplyContext
from gateway.serving.json_text import new_id, to_json
from gateway.serving.long_values import LongValues
from schemas.base import ignored_fields
from schemas.vllm_tokens import MAX_REQUEST_ID, TokensReply, TokensRequest

_NEUTRAL = {name: getattr(Sampling(max_tokens=1), name) for name in CONFIGURABLE}
"""On this route vLLM takes none of these from the model's generation config."""

_NEVER_SET = dict.fromkeys(
    (
        "prompt_token_id_logprobs",
        "mm_placeholders",
        "mm_hashes",
        "metrics",
        "kv_transfer_params",
        "ec_transfer_params",
    )
)


def decode(body: TokensRequest) -> CompletionInput:
    params = body.sampling_params
    if body.stream and params.prompt_logprobs is not None:
        message = "prompt_logprobs cannot be streamed."
        raise BadRequestError(message, "sampling_params.prompt_logprobs")
    if not params.detokenize and (params.stop or body.output_mode == "text"):
        message = 'stop and the output_mode "text" need detokenize to be true.'
        raise BadRequestError(message, "sampling_params.detokenize")
    options = decode_options(params)
    options.sampler = _NEUTRAL | options.sampler
    options.model, options.priority = body.model, body.priority
    options.cache_salt = body.cache_salt or params.cache_salt
    options.logprobs, options.prompt_logprobs = params.logprobs, params.prompt_logprobs
    options.wants_text = body.output_mode == "text"
    options.wants_masks, options.experts_start = True, params.routed_experts_prompt_start
    return CompletionInput(
        prompts=[body.token_ids],
        add_special_tokens=False,
        options=options,
        make_encoder=partial(TokensEncoder, body),
        stream=body.stream,
        param="token_ids",
        ignored=ignored_fields(body) if body.model_extra or params.model_extra else (),
    )


def error_shape(error: ApiError) -> dict[str, Any]:
    """vLLM's `code` is the status, which its clients need from an event of a stream."""
    return {"error": error_body(error)["error"] | {"code": error.status}}


class TokensEncoder:
    """A chunk and a collected reply have choices of one shape."""

    __slots__ = (
        "_context",
        "_final_usage",
        "_head",
        "_id",
        "_is_text",
        "_params",
        "_prompt_scores",
        "_sent",
        "_unsent_prompt",
        "has_fast_path",
        "long_values",
    )

    def __init__(self, body: TokensRequest, context: ReplyContext) -> None:
        self._context = context
        self._params = params = body.sampling_params
        self._is_text = body.output_mode == "text"
        own_id = context.request_id[:MAX_REQUEST_ID] or body.request_id or new_id()
        self._id = {"request_id": f"generate-tokens-{own_id}", "output_mode": body.output_mode}
        if context.span:
            context.span.note_response_id(self._id["request_id"])
        self._head = b'data: %b,"choices":[' % to_json(self._id)[:-1]
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        has_running_usage = options and options.include_usage and options.continuous_usage_stats
        self._sent = [0] * params.n if has_running_usage else None
        self._unsent_prompt = context.job.requests[0].prompt if body.return_token_ids else None
        self._prompt_scores: Any = None
        """Known once the first choice is made, which may be while the reply is sent."""
        self.has_fast_path = not has_running_usage
        self.long_values = LongValues(params.n if body.stream else 1)

    def event(self, update: Update) -> bytes:
        more = b',"usage":null'
        if self._sent is not None:  # vLLM counts each choice by itself here.
            self._sent[update.index] += len(update.token_ids)
            prompt, sent = self._context.job.prompt_tokens, self._sent[update.index]
            more = b',"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}' % (
                (prompt, sent, prompt + sent)
            )
        if self._unsent_prompt is not None:
            more += b',"prompt_token_ids":%b' % to_json(self._take_prompt())
        return b"%b%b]%b}\n\n" % (self._head, to_json(self.choice(update)), more)

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        last = b""
        if error is not None:
            last = b"data: %b\n\n" % to_json(error_shape(error))
        elif self._final_usage:
            last = b'%b],"usage":%b}\n\n' % (self._head, to_json(usage))
        return last + b"data: [DONE]\n\n"

    def choice(self, update: Update) -> dict[str, Any]:
        params, job, values = self._params, self._context.job, self.long_values
        if (width := params.prompt_logprobs) is not None and not update.index:
            prompt, scores = job.requests[0].prompt, update.prompt_scores
            self._prompt_scores = prompt_logprobs(prompt, scores, width, self._decoded, values)
        choice = {
            "index": update.index,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason,
            "token_ids": update.token_ids,
            "routed_experts": routed_experts(
                update, job, params.routed_experts_prompt_start, values
            ),
            "sampling_mask": sampling_mask(update, values),
            "weight_versions": weight_versions(update),
            "aux_objects": None,
            "logprobs": None,
        }
        if params.logprobs is not None:
            entries = map(self._entry, update.token_ids, update.infos or ())
            content = values.list(entries, len(update.token_ids), params.logprobs + 2)
            choice["logprobs"] = {"content": content}
        if self._is_text:
            choice["text"] = update.text
        return choice

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        scores = None
        if self._params.prompt_logprobs is not None:
            scores = self.long_values.later(lambda: self._prompt_scores)
        return {
            **self._id,
            "model": self._context.model_name,
            "created": int(time.time()),
            "choices": choices,
            "usage": usage,
            "prompt_logprobs": scores,
            "prompt_token_ids": self._take_prompt(),
            **_NEVER_SET,
        }

    def _take_prompt(self) -> Any:
        prompt, self._unsent_prompt = self._unsent_prompt, None
        return prompt and self.long_values.list(prompt, len(prompt))

    def _entry(self, token_id: int, info: TokenInfo) -> dict[str, Any]:
        scored = self._as_text if self._is_text else _as_id
        entries = ranked(token_id, info, len(info.top))
        top = [scored(other, logprob, rank) for other, (logprob, rank) in entries.items()]
        return {**top[0], "top_logprobs": top}

    def _as_text(self, token_id: int, logprob: float, rank: int | None) -> dict[str, Any]:
        data = self._context.tokenizer.token_bytes(token_id)
        return {"token": token_name(data), "logprob": logprob, "bytes": list(data)}

    def _decoded(self, token_id: int) -> str | None:
        if not self._params.detokenize:
            return None
        return token_name(self._context.tokenizer.token_bytes(token_id))


def _as_id(token_id: int, logprob: float, rank: int | None) -> dict[str, Any]:
    """`token` is how earlier releases of vLLM named the id. prime-rl's client checks it."""
    return {"token_id": token_id, "logprob": logprob, "rank": rank, "token": f"token_id:{token_id}"}


PROTOCOL = WireProtocol(
    path="/inference/v1/generate",
    request_schema=TokensRequest,
    decode=decode,
    error_shape=error_shape,
    name="generate_tokens",
    tag="vllm",
    description="Continue token ids, as vLLM's route of this name does.",
    reply_schema=TokensReply,
    reply_description="The reply or, with `stream`, its chunks and then `[DONE]`.",
)
