"""OpenAI's `POST /v1/chat/completions`."""

from __future__ import annotations

from functools import partial
from typing import Any

from msgspec.structs import replace

from gateway.chat.events import PartDelta, PartEnd, PartEvent, PartKind
from gateway.chat.messages import Message
from gateway.engines.base import TokenInfo
from gateway.errors import BadRequestError
from gateway.generation.job import Update, Usage
from gateway.protocols.base import WireProtocol
from gateway.protocols.common import error_body
from gateway.protocols.custom_tools import as_sent_back
from gateway.protocols.openai_calls import CallWriter
from gateway.protocols.openai_common import (
    REPLY_DESCRIPTION,
    OpenAIEncoder,
    decode_shared_options,
    user_of,
)
from gateway.protocols.openai_messages import decode_chat
from gateway.protocols.openai_tools import custom_tool_names, with_tool_choice
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.encoding import ReplyContext
from gateway.serving.json_text import new_id, to_json
from gateway.serving.open_part import ID_GAP, TEXT_GAP, OpenPart
from schemas.openai import ChatCompletion, ChatRequest

_MOST_SILENT_IDS = 64
"""An empty chunk follows this many ids that gave none, as clients time out between chunks."""


def decode(body: ChatRequest) -> ChatTurn:
    options = decode_shared_options(body)
    options.max_tokens = body.max_completion_tokens or body.max_tokens
    if _shows_logprobs(body):
        options.logprobs = body.top_logprobs
    elif body.top_logprobs:
        raise BadRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    chat = replace(
        with_tool_choice(decode_chat(body.messages, body), body),
        answer_grammar=options.grammar,
    )
    custom_names = custom_tool_names(body)
    reply_id = f"{ChatCompletionEncoder.ID_PREFIX}-{new_id()}"
    make_encoder = partial(ChatCompletionEncoder, body, custom_names, reply_id)
    sent_back = partial(as_sent_back, custom_names) if custom_names else None
    return ChatTurn(
        chat,
        options,
        body.stream,
        make_encoder,
        sent_back,
        response_id=reply_id,
        metadata=body.metadata,
    )


def _shows_logprobs(body: ChatRequest) -> bool:
    return body.logprobs or "logprobs" in body.fields


class ChatCompletionEncoder(OpenAIEncoder):
    """Sends one chunk for a step, in which the parts of each kind are joined."""

    ID_PREFIX = "chatcmpl"
    CHUNK_OBJECT = "chat.completion.chunk"
    COLLECTED_OBJECT = "chat.completion"

    __slots__ = (
        "_calls",
        "_has_extras",
        "_is_all_text",
        "_is_legacy",
        "_open_kinds",
        "_prompt_scores",
        "_sends_empty_chunks",
        "_shows_logprobs",
        "_shows_reasoning",
        "_silent_ids",
    )

    def __init__(
        self, body: ChatRequest, custom_names: frozenset[str], reply_id: str, context: ReplyContext
    ) -> None:
        super().__init__(body, context, reply_id)
        self._is_all_text = context.is_all_text
        self._shows_logprobs = _shows_logprobs(body)
        self._has_extras = self._ids or self._bytes
        self._sends_empty_chunks = self._has_extras or self._shows_logprobs or not self._text
        self._prompt_scores: Any = None
        """Known once the first choice is made, which may be while the reply is sent."""
        self._shows_reasoning = body.include_reasoning
        self._silent_ids = 0
        self._open_kinds: dict[int, PartKind | None] = {}
        self._is_legacy = bool(body.functions)
        self._calls = [CallWriter(custom_names, is_legacy=self._is_legacy) for _ in range(body.n)]

    def event(self, update: Update, events: list[PartEvent]) -> bytes:
        if self._is_all_text:  # The text may be the fast path's mark, which cannot be joined.
            delta: dict[str, Any] = {"content": update.text if self._text else ""}
        else:
            delta = self._delta(update.index, events) if self._text else {}
        opening = self._open(update.index) if self._unopened else b""
        if not (self._sends_empty_chunks or update.finish_reason or any(delta.values())):
            self._silent_ids += len(update.token_ids)
            if self._silent_ids < _MOST_SILENT_IDS:
                self._sent += len(update.token_ids)
                return opening
            self._silent_ids = 0
        return opening + self._chunk(self._choice(update, "delta", delta), len(update.token_ids))

    def waiting(self) -> bytes:
        return b""

    def gather(self, update: Update, events: list[PartEvent]) -> None:
        return

    def open_part(self, index: int) -> OpenPart | None:
        kind = "text" if self._is_all_text else self._open_kinds.get(index)
        if kind is None or self._shows_logprobs or not (self.has_fast_path and self._text):
            return None
        if kind == "call":
            delta = self._calls[index].growth(TEXT_GAP)
        else:
            delta = self._said(TEXT_GAP, "") if kind == "text" else self._said("", TEXT_GAP)
        if not delta:
            return None
        return OpenPart(self._chunk(self._choice(Update(index, [ID_GAP], ""), "delta", delta), 1))

    def choice(self, update: Update, message: Message) -> dict[str, Any]:
        if self._prompt_width is not None and not update.index:
            self._prompt_scores = self._prompt_logprobs(update, self._prompt_width)
        said: dict[str, Any] = {"role": "assistant", "content": "", "refusal": None}
        if self._text:
            reasoning, calls = message.reasoning, message.tool_calls
            said["content"] = message.text or (None if reasoning or calls else "")
            if reasoning and self._shows_reasoning:
                said["reasoning"] = said["reasoning_content"] = reasoning
            said |= self._calls[update.index].whole(calls)
        return self._choice(update, "message", said)

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        reply = super().collected(choices, usage)
        if self._prompt_width is not None:
            reply["prompt_logprobs"] = self.long_values.later(lambda: self._prompt_scores)
        if self._prompt_ids:
            reply["prompt_token_ids"] = self._job.requests[0].prompt
        return reply

    def _open(self, index: int) -> bytes:
        """The chunk with the role, before a choice's first."""
        if not self._is_first(index):
            return b""
        more = b""
        if self._prompt_ids:
            more = b',"prompt_token_ids":%b' % to_json(self._job.requests[0].prompt)
        delta = {"role": "assistant", "content": ""}
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
        return self._chunk(choice, 0, more)

    def _delta(self, index: int, events: list[PartEvent]) -> dict[str, Any]:
        content = reasoning = ""
        of_calls = []
        for event in events:
            self._open_kinds[index] = None if isinstance(event, PartEnd) else event.kind
            if event.kind == "call":
                of_calls.append(event)
            elif isinstance(event, PartDelta):
                if event.kind == "text":
                    content += event.text
                else:
                    reasoning += event.text
        delta = self._said(content, reasoning)
        if of_calls:
            delta |= self._calls[index].delta(of_calls)
        return delta

    def _said(self, content: str, reasoning: str) -> dict[str, Any]:
        delta: dict[str, Any] = {"content": content} if content else {}
        if reasoning and self._shows_reasoning:
            # vLLM's name for it, and the one that DeepSeek's clients read.
            delta["reasoning"] = delta["reasoning_content"] = reasoning
        return delta

    def _choice(self, update: Update, key: str, value: dict[str, Any]) -> dict[str, Any]:
        choice = {
            "index": update.index,
            key: value,
            "logprobs": None,
            "finish_reason": update.finish_reason,
        }
        if self._shows_logprobs:
            entries = map(self._entry, update.token_ids, update.infos or ())
            content = self.long_values.list(entries, len(update.token_ids), self._values_per_id)
            choice["logprobs"] = {"content": content, "refusal": None}
        if self._has_extras or update.finish_reason:
            self._add_extras(choice, update)
            if self._is_legacy and update.finish_reason == "tool_calls":
                choice["finish_reason"] = "function_call"
        return choice

    def _entry(self, token_id: int, info: TokenInfo) -> dict[str, Any]:
        entry = self._scored(token_id, info.logprob)
        entry["top_logprobs"] = [self._scored(*alternative) for alternative in info.top]
        return entry

    def _scored(self, token_id: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.token_bytes(token_id)
        return {"token": self._name(token_id, data), "logprob": logprob, "bytes": list(data)}


PROTOCOL = WireProtocol(
    path="/v1/chat/completions",
    request_schema=ChatRequest,
    decode=decode,
    error_shape=error_body,
    user_of=user_of,
    name="create_chat_completion",
    tag="openai",
    description="Answer a chat, with tools, reasoning and structured output.",
    reply_schema=ChatCompletion,
    reply_description=REPLY_DESCRIPTION,
)
