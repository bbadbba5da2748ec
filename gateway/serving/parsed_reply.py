"""A chat's reply on its way out: each update is parsed, recorded and encoded."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from gateway.chat.events import MessageBuilder, PartDelta, PartEvent
from gateway.chat.parsing.base import ParsingPlan, ReplyParser
from gateway.conversations.recorder import RecordedChoice, Recorder
from gateway.errors import ApiError
from gateway.generation.job import Update, Usage
from gateway.serving.encoding import ChatEncoder, ReplyContext
from gateway.serving.open_part import OpenPart


@dataclass(frozen=True, slots=True)
class GrowingPart:
    """All that a fast path needs to do the work of `ParsedReply.event` while one part is open."""

    encoded: OpenPart
    parser: ReplyParser | None
    """None if the reply is all text."""
    record: RecordedChoice | None


class ParsedReply:
    """The `ReplyEncoder` of a chat. It parses each update for the protocol and the recorder."""

    __slots__ = (
        "_context",
        "_encoder",
        "_growing",
        "_messages",
        "_parsers",
        "_recorder",
        "_unfinished",
        "has_fast_path",
        "long_values",
    )

    def __init__(
        self,
        encoder: ChatEncoder,
        parsing: ParsingPlan,
        context: ReplyContext,
        recorder: Recorder | None,
    ) -> None:
        self._context = context
        self._encoder = encoder
        self._parsers = [parsing.make_parser() for _ in context.job.requests]
        self._messages = defaultdict[int, MessageBuilder](MessageBuilder)
        """Only for a collected reply."""
        self._recorder = recorder
        self._growing: dict[int, GrowingPart | None] = {}
        self._unfinished = len(self._parsers)
        self.has_fast_path = encoder.has_fast_path and parsing.is_all_text and recorder is None
        self.long_values = encoder.long_values

    def event(self, update: Update) -> bytes:
        events = self._parse(update)
        for event in events:
            if not isinstance(event, PartDelta):
                self._growing[update.index] = None
        return self._encoder.event(update, events)

    def growing_part(self, index: int) -> GrowingPart | None:
        """The same object for as long as a part is open, if the encoder offers that part."""
        growing = self._growing.get(index)
        if growing is None and (encoded := self._encoder.open_part(index)):
            parser = None if self._context.is_all_text else self._parsers[index]
            record = self._recorder.choices[index] if self._recorder else None
            growing = self._growing[index] = GrowingPart(encoded, parser, record)
        return growing

    def ending(self, usage: Usage, error: ApiError | None) -> bytes:
        return self._encoder.ending(usage, error)

    def gather(self, update: Update) -> None:
        events = self._parse(update)
        self._messages[update.index].add(events)
        self._encoder.gather(update, events)

    def choice(self, update: Update) -> dict[str, Any]:
        self._name_the_finish(update)
        return self._encoder.choice(update, self._messages.pop(update.index).message())

    def collected(self, choices: Any, usage: Usage) -> dict[str, Any]:
        return self._encoder.collected(choices, usage)

    def usage(self) -> Usage:
        """Nothing for a reply that broke off, as not all of it may have been parsed."""
        if self._unfinished:
            return {}
        count = sum(parser.reasoning_tokens for parser in self._parsers)
        return {"completion_tokens_details": {"reasoning_tokens": count}}

    def _parse(self, update: Update) -> list[PartEvent]:
        parser, ids = self._parsers[update.index], update.token_ids
        if update.finish_reason is None:
            events = parser.feed(ids, update.text)
        else:
            is_whole = update.finish_reason == "stop" and not isinstance(update.stop_reason, str)
            if is_whole and ids and self._is_stop_id(ids[-1], update):
                ids = ids[:-1]
            events = parser.finish(ids, update.text, is_whole=is_whole)
            self._unfinished -= 1
            self._name_the_finish(update)
        if self._recorder is not None:
            self._recorder.choices[update.index].observe(update, events)
        return events

    def _is_stop_id(self, last_id: int, update: Update) -> bool:
        """Whether the id that ended a reply is left out of its text."""
        job, special_ids = self._context.job, self._context.tokenizer.special_ids
        if update.stop_reason is not None:
            return not job.include_stop
        return last_id in job.eos_ids or last_id in special_ids

    def _name_the_finish(self, update: Update) -> None:
        """A parser knows of calls, and of a stop string in text that it held back to the end."""
        parser = self._parsers[update.index]
        if parser.stopped is not None:
            update.finish_reason, update.stop_reason = "stop", parser.stopped
        # A call that one of the request's stops has cut is no call to run.
        calls = parser.has_called if update.stop_reason is None else parser.has_whole_call
        if update.finish_reason == "stop" and calls:
            update.finish_reason = "tool_calls"
        if span := self._context.span:
            span.note_finish(update.index, update.finish_reason)
