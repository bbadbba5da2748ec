"""`POST /v1/generate`: text or ids in, and events with ids, text or both out."""

from __future__ import annotations

from functools import partial
from typing import Any

from gateway.errors import ApiError, BadRequestError
from gateway.generation.job import Update, Usage
from gateway.protocols.base import WireProtocol
from gateway.protocols.common import bytes_of, decode_options, error_body
from gateway.protocols.provenance import routed_experts, sampling_mask, weight_versions
from gateway.serving.completion import CompletionInput
from gateway.serving.encoding import ReplyContext
from gateway.serving.json_text import new_id, to_json
from gateway.serving.long_values import LongValues
from schemas.native import GenerateReply, GenerateRequest


def decode(body: GenerateRequest) -> CompletionInput:
    if body.resumable and not body.stream:
        raise BadRequestError("resumable needs a stream.", "resumable")
    options = decode_options(body)
    options.wants_text = "text" in body.fields
    options.wants_masks = "sampling_mask" in body.fields
    if "routed_experts" in body.fields:
        if body.resumable:
            message = "routed_experts are too large to keep for a resumable stream."
            raise BadRequestError(message, "fields")
        options.experts_start = body.routed_experts_prompt_start
    options.resume_from = body.resume_from
    if "logprobs" in body.fields or body.top_logprobs:
        options.logprobs = body.top_logprobs
    return CompletionInput(
        prompts=[body.prompt],
        add_special_tokens=body.add_special_tokens,
        options=options,
        make_encoder=partial(NativeEncoder, body),
        stream=body.stream,
        is_resumable=body.resumable,
    )


class NativeEncoder:
    """Each event, and each choice of a collected reply, has the fields that the request chose."""

    __slots__ = (
        "_bytes",
        "_experts_start",
        "_ids",
        "_job",
        "_logprobs",
        "_masks",
        "_span",
        "_text",
        "_tokenizer",
        "_top",
        "_versions",
        "has_fast_path",
        "long_values",
    )

    def __init__(self, body: GenerateRequest, context: ReplyContext) -> None:
        self._tokenizer = context.tokenizer
        self._ids = "token_ids" in body.fields
        self._text = "text" in body.fields
        self._logprobs = "logprobs" in body.fields
        self._bytes = "bytes" in body.fields
        self._masks = "sampling_mask" in body.fields
        has_experts = "routed_experts" in body.fields
        self._experts_start = body.routed_experts_prompt_start if has_experts else None
        self._job = context.job
        self._span = context.span
        self._top = body.top_logprobs
        self._versions = body.return_weight_versions
        self.has_fast_path = not self._bytes
        self.long_values = LongValues(body.n if body.stream and not body.resumable else 1)

    def event(self, update: Update) -> bytes:
        if self._ids or update.text or update.finish_reason or update.infos or self._bytes:
            return b"data: %b\n\n" % to_json(self.choice(update))
        return b""

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        if error is not None:
            return b"event: error\ndata: %b\n\n" % to_json(error_body(error))
        return b"event: done\ndata: %b\n\n" % to_json({"usage": usage})

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        reply_id = f"gen-{new_id()}"
        if self._span:
            self._span.note_response_id(reply_id)
        return {"id": reply_id, "choices": choices, "usage": usage}

    def choice(self, update: Update) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": update.index}
        if self._ids:
            choice["token_ids"] = update.token_ids
        if self._text:
            choice["text"] = update.text
        infos = update.infos or ()
        if self._logprobs:
            logprobs = (info.logprob for info in infos)
            choice["logprobs"] = self.long_values.list(logprobs, len(infos), self._top + 1)
        if self._top:
            tops = (
                [{"token_id": token_id, "logprob": logprob} for token_id, logprob in info.top]
                for info in infos
            )
            choice["top_logprobs"] = self.long_values.list(tops, len(infos), self._top + 1)
        if self._bytes:
            choice["bytes"] = bytes_of(self._tokenizer, update.token_ids, self.long_values)
        if self._masks:
            choice["sampling_mask"] = sampling_mask(update, self.long_values)
        if update.finish_reason:
            choice["finish_reason"] = update.finish_reason
            if update.stop_reason is not None:
                choice["stop_reason"] = update.stop_reason
            if self._versions:
                choice["weight_versions"] = weight_versions(update)
            if (start := self._experts_start) is not None:
                choice["routed_experts"] = routed_experts(
                    update, self._job, start, self.long_values
                )
        return choice


PROTOCOL = WireProtocol(
    path="/v1/generate",
    request_schema=GenerateRequest,
    decode=decode,
    error_shape=error_body,
    name="generate",
    tag="native",
    description="Generate from text or token ids, and stream back ids, text or both.",
    reply_schema=GenerateReply,
    reply_description="Events with the shape of a choice, then `event: done` or `event: error`.",
)
