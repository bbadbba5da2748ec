"""Finds the tokens with which a reply ends. They need not be the EOS, nor special."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gateway.chat.rendering.markers import Markers
from gateway.chat.rendering.probing import (
    ANSWER,
    LATER_USER,
    QUESTION,
    REPLY,
    THOUGHT,
    USER,
    VALUE,
    Probe,
)


@dataclass(frozen=True, slots=True)
class ReplyTexts:
    """What a template writes around the words of a reply."""

    inside: str
    """After reasoning, text and a call, where the same reply goes on."""
    at_end: str
    """After an answer that ends the history."""
    before_user: str
    """Between an answer and the next user's text."""

    @classmethod
    def learn(cls, probe: Probe) -> ReplyTexts:
        thought = probe.text(USER, replace(REPLY, reasoning=THOUGHT), opens_reply=False)
        inside = _between(thought, THOUGHT, ANSWER)
        if probe.shape.writes_calls:
            inside += _between(probe.text(USER, *probe.round(reasoning=THOUGHT)), THOUGHT, VALUE)
            inside += _between(probe.text(USER, *probe.round(text=ANSWER)), ANSWER, VALUE)
        at_end = probe.text(USER, REPLY, opens_reply=False).partition(QUESTION)[2]
        before_user = _between(probe.text(USER, REPLY, LATER_USER), ANSWER, LATER_USER.text)
        return cls(inside, at_end.partition(ANSWER)[2], before_user)


@dataclass(frozen=True, slots=True)
class Endings:
    """The tokens at the end of an answer, as they are spelled."""

    sampled: str | None
    """The one that the model writes. It never stands inside a reply."""
    in_history: str | None
    """The one that the template writes once more messages follow."""
    opens_next_turn: bool
    """The template has no end of turn, so the model ends by writing the next role's token."""

    @classmethod
    def find(cls, texts: ReplyTexts, markers: Markers) -> Endings:
        inside = set(markers.find_all(texts.inside))
        at_end, before_user = markers.find_all(texts.at_end), markers.find_all(texts.before_user)
        sampled = next((token for token in at_end or before_user[:1] if token not in inside), None)
        in_history = sampled if sampled in before_user else next(iter(before_user), None)
        return cls(sampled, in_history, opens_next_turn=not at_end)


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
