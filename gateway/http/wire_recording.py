"""The chat format of a conversation's turn, which also keeps what each choice said."""

from __future__ import annotations

from array import array
from io import StringIO
from typing import Any

from gateway.chat.parsers import Call, Parser, Parts
from gateway.conversations.opening import Sampled
from gateway.generation.job import TokenInfos, Update
from gateway.http.wire_openai import ChatFormat
from schemas.messages import FunctionCall, Message, ToolCall

_SCORES_READ_AT_ONCE = 64


class _Said:
    """One choice so far, with no object for each token."""

    __slots__ = (
        "calls",
        "content",
        "finish_reason",
        "logprobs",
        "reasoning",
        "token_ids",
        "unread",
    )

    def __init__(self) -> None:
        self.token_ids = array("I")
        self.logprobs = array("d")
        self.unread: list[tuple[int, TokenInfos]] = []
        """Long runs of scores, each with its place in `logprobs`. A thread reads them later."""
        self.content = StringIO()
        self.reasoning = StringIO()
        self.calls: list[Call] = []
        self.finish_reason = ""

    def sampled(self) -> Sampled:
        message = Message(
            role="assistant",
            content=self.content.getvalue(),
            reasoning=self.reasoning.getvalue(),
            tool_calls=[
                ToolCall(
                    id=call.id, function=FunctionCall(name=call.name, arguments=call.arguments)
                )
                for call in self.calls
            ],
        )
        logprobs = self.logprobs[:]
        for start, scores in self.unread:
            for place, score in enumerate(scores, start):
                logprobs[place] = score.logprob
        return Sampled(message, self.token_ids, logprobs, self.finish_reason)


class RecordingFormat(ChatFormat):
    """A chat reply that also remembers what it said."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.has_fast_path = False
        self._said = [_Said() for _ in self._job.requests]

    def count_ids(self) -> int:
        return sum(len(said.token_ids) for said in self._said)

    def sampled(self) -> list[Sampled]:
        """Every choice, once all have finished."""
        return [said.sampled() for said in self._said]

    def event(self, update: Update) -> bytes:
        event = super().event(update)
        self._remember(update)
        return event

    def _whole_choice(self, update: Update) -> dict[str, Any]:
        choice = super()._whole_choice(update)
        self._remember(update)
        return choice

    def _parse(self, update: Update, parser: Parser) -> Parts:
        parts = super()._parse(update, parser)
        said = self._said[update.index]
        said.content.write(parts.content)
        said.reasoning.write(parts.reasoning)
        said.calls += parts.calls
        return parts

    def _remember(self, update: Update) -> None:
        said = self._said[update.index]
        said.token_ids.fromlist(update.token_ids)
        if len(scores := update.infos or ()) > _SCORES_READ_AT_ONCE:
            said.unread.append((len(said.logprobs), scores))
            said.logprobs += array("d", [0.0]) * len(scores)
        else:
            for score in scores:
                said.logprobs.append(score.logprob)
        if self._parsers is None:
            said.content.write(update.text)
        if update.finish_reason:
            said.finish_reason = self.finish_reason(update) or ""
