"""A reply as Anthropic's message, or as the events that spell one."""

from __future__ import annotations

from typing import Any

from gateway.chat.events import PartDelta, PartEvent, PartStart
from gateway.chat.messages import Message
from gateway.errors import ApiError
from gateway.generation.job import Update, Usage
from gateway.protocols.anthropic.blocks import Display, StreamedBlock, sse, whole_blocks
from gateway.protocols.anthropic.errors import error_shape
from gateway.protocols.provenance import weight_versions
from gateway.serving.encoding import ReplyContext
from gateway.serving.json_text import to_json
from gateway.serving.long_values import LongValues
from gateway.serving.open_part import TEXT_GAP, OpenPart

_PING = sse("ping")
_MESSAGE_STOP = sse("message_stop")


class MessageEncoder:
    """The `ChatEncoder` of `/v1/messages`. Each part of the reply is one content block."""

    has_fast_path = False

    __slots__ = (
        "_block",
        "_context",
        "_count",
        "_display",
        "_has_cut_call",
        "_has_started",
        "_id",
        "_part",
        "_shows_versions",
        "_stop",
        "_unsent_ids",
        "_versions",
        "long_values",
    )

    def __init__(
        self,
        message_id: str,
        display: Display,
        shows_ids: bool,
        context: ReplyContext,
        *,
        shows_versions: bool = False,
    ) -> None:
        self._id = message_id
        self._display = display
        self._context = context
        self._unsent_ids: list[int] | None = [] if shows_ids else None
        """They go with the next delta, as not every id brings an event."""
        self._shows_versions = shows_versions
        self._versions: dict[str, Any] = {}
        self._has_started = False
        self._part = PartStart("text")
        self._block: StreamedBlock | None = None
        self._count = 0
        self._has_cut_call = False
        self._stop: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}
        self.long_values = LongValues()

    def event(self, update: Update, events: list[PartEvent]) -> bytes:
        if self._unsent_ids is not None:
            self._unsent_ids += update.token_ids
        pieces = [self._start()]
        for event in events:
            if isinstance(event, PartDelta):
                pieces += self._grow(event.text)
            elif isinstance(event, PartStart):
                self._part = event
                if event.kind == "call":
                    self._block, start = self._open_block()
                    pieces.append(start)
            elif block := self._block:
                self._block = None
                self._has_cut_call |= event.is_cut
                pieces.append(block.stop())
        if update.finish_reason:
            self._stop = _stop_of(update, self._has_cut_call)
            self._versions = self._versions_of(update)
        return b"".join(pieces)

    def open_part(self, index: int) -> OpenPart | None:
        block = self._block
        if block is None or block.hidden or self._unsent_ids is not None:
            return None
        return OpenPart(block.delta(TEXT_GAP))

    def waiting(self) -> bytes:
        return self._start() + _PING

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        if error is not None:
            return sse("error", **error_shape(error))
        ids = {} if self._unsent_ids is None else {"token_ids": self._unsent_ids}
        more = ids | self._versions
        return sse("message_delta", delta=self._stop, usage=_usage(usage), **more) + _MESSAGE_STOP

    def gather(self, update: Update, events: list[PartEvent]) -> None:
        """The message has all that a collected reply needs."""

    def choice(self, update: Update, message: Message) -> dict[str, Any]:
        choice = {"content": whole_blocks(message, self._display, self.long_values)}
        if self._unsent_ids is not None:
            choice["token_ids"] = self.long_values.list(update.token_ids, len(update.token_ids))
        return choice | _stop_of(update, has_cut_call=False) | self._versions_of(update)

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        return self._message(choices[0], usage)

    def _versions_of(self, last: Update) -> dict[str, Any]:
        return {"weight_versions": weight_versions(last)} if self._shows_versions else {}

    def _message(self, fields: dict[str, Any], usage: Usage) -> dict[str, Any]:
        message = {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._context.model_name,
            **fields,
            "usage": _usage(usage),
        }
        if self._unsent_ids is not None:
            prompt = self._context.job.requests[0].prompt
            message["prompt_token_ids"] = self.long_values.list(prompt, len(prompt))
        return message

    def _start(self) -> bytes:
        """It counts the whole prompt as input. Clients take the split from `message_delta`."""
        if self._has_started:
            return b""
        self._has_started = True
        usage = {"prompt_tokens": self._context.job.prompt_tokens, "completion_tokens": 0}
        return sse("message_start", message=self._message({"content": [], **self._stop}, usage))

    def _open_block(self) -> tuple[StreamedBlock, bytes]:
        block = StreamedBlock(self._part.kind, self._count, self._display)
        self._count += 1
        return block, block.start(self._part)

    def _grow(self, text: str) -> tuple[bytes, ...]:
        """A block of text or thinking starts with its first text, so that none is empty."""
        if not text or (self._part.kind == "reasoning" and self._display == "left out"):
            return ()
        start = b""
        if self._block is None:
            self._block, start = self._open_block()
        if self._block.hidden:
            self._block.hidden.write(text)
            return (start,)
        ids = b""
        if self._unsent_ids is not None:
            ids, self._unsent_ids = b',"token_ids":%b' % to_json(self._unsent_ids), []
        return start, self._block.delta(text, ids)


def _stop_of(update: Update, has_cut_call: bool) -> dict[str, Any]:
    reason, sequence = "end_turn", None
    if has_cut_call or update.finish_reason not in ("stop", "tool_calls"):
        reason = "max_tokens"
    elif update.finish_reason == "tool_calls":
        reason = "tool_use"
    elif isinstance(update.stop_reason, str):
        reason, sequence = "stop_sequence", update.stop_reason
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(usage: Usage) -> dict[str, Any]:
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    counts = {
        "input_tokens": usage["prompt_tokens"] - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage["completion_tokens"],
    }
    if details := usage.get("completion_tokens_details"):
        counts["output_tokens_details"] = {"thinking_tokens": details["reasoning_tokens"]}
    return counts
