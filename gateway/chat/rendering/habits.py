"""All that is learned of a template at start-up, by trying it and never by its model's name."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from functools import lru_cache

from gateway.chat.families import Calls
from gateway.chat.rendering import described_tools
from gateway.chat.rendering.call_markup import hermes_markup, write_calls
from gateway.chat.rendering.effort import Efforts, learn_efforts
from gateway.chat.rendering.endings import ReplyTexts
from gateway.chat.rendering.entries import Entry
from gateway.chat.rendering.order_probing import Orders, learn_orders
from gateway.chat.rendering.probing import (
    ANSWER,
    DESCRIPTION,
    LATER_USER,
    REPLY,
    RESULT,
    THOUGHT,
    TOOL,
    USER,
    Probe,
    learn_content,
    learn_replies,
    shared_length,
)
from gateway.chat.rendering.shape import MessageShape
from gateway.chat.rendering.template import ChatTemplate, TemplateContext

_Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Habits:
    """A template, and how it must be treated."""

    template: ChatTemplate
    shape: MessageShape
    orders: Orders
    efforts: Efforts
    reply_texts: ReplyTexts
    listing: str
    """A prompt in which the template lists a tool. Empty if it has no place for tools."""
    example_call: str
    """For our description of the tools, where the template lists none."""
    call_markup: Calls
    """For a template that writes no calls itself."""
    sample: str
    """Prompts with every role. They show the markers that the source has only in pieces."""

    def with_call_markup(self, markup: Calls) -> Habits:
        if self.shape.writes_calls:
            return self
        example = write_calls([described_tools.EXAMPLE], markup)
        return replace(self, call_markup=markup, example_call=example)


def habits_of(sources: dict[str, str], named_tokens: dict[str, str]) -> Habits:
    """Raises `BadRequestError` for a template that cannot render one user message."""
    return _learn(tuple(sources.items()), tuple(named_tokens.items()))


@lru_cache(maxsize=16)
def _learn(sources: _Pairs, named_tokens: _Pairs) -> Habits:
    template = ChatTemplate(dict(sources), dict(named_tokens))
    plain = learn_content(template)
    efforts = learn_efforts(plain)
    thinking = efforts.variables("high")
    probe = replace(plain, context=TemplateContext([TOOL], thinking))
    if not (lists_tools := DESCRIPTION in probe.text(USER)):
        probe = replace(plain, context=TemplateContext(None, thinking))
    probe = learn_replies(probe)
    if lists_tools and not probe.shape.writes_results:  # Its model knows the role all the same.
        probe = probe.with_shape(writes_results=probe.keeps(USER, REPLY, Entry("tool", RESULT)))
    without_tools = replace(probe, context=TemplateContext(None, thinking))

    chats = [[USER, *probe.round(reasoning=THOUGHT)], [USER, REPLY, LATER_USER]]
    chats += [[Entry(role, "?"), USER] for role in ("system", "developer")]
    return Habits(
        template,
        probe.shape,
        learn_orders(probe),
        efforts,
        ReplyTexts.learn(without_tools),
        listing=probe.text(USER) if lists_tools else "",
        example_call=_example_call(probe),
        call_markup=hermes_markup(),
        sample="\n".join([trial.text(*chat) for trial in (probe, plain) for chat in chats]),
    )


def _example_call(probe: Probe) -> str:
    """In the template's own syntax, if it has one: what a call has in place of an answer's text."""
    call = described_tools.EXAMPLE
    if not probe.shape.writes_calls:
        return write_calls([call], hermes_markup())
    if probe.shape.arguments == "text":
        call = replace(call, arguments=json.dumps(call.arguments))
    if probe.shape.ids == "name and number":
        call = replace(call, id=f"functions.{call.name}:0")
    before, _, after = probe.text(USER, REPLY, opens_reply=False).partition(ANSWER)
    text = probe.text(USER, probe.round(call)[0], opens_reply=False)
    return text[shared_length(before, text) :].rstrip().removesuffix(after.rstrip()).strip()
