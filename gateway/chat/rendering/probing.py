"""Learns a template's `MessageShape` by rendering short chats, and looking for their words."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from gateway.chat.rendering.entries import Call, Entry
from gateway.chat.rendering.shape import MessageShape
from gateway.chat.rendering.template import ChatTemplate, Json, TemplateContext

QUESTION, ANSWER, THOUGHT, RESULT = "Qzquestion", "Qzanswer", "Qzthought", "Qzresult"
NAME, KEY, VALUE, DESCRIPTION = "qzname", "qzkey", "Qzvalue", "Qzdescription"
TOOL: Json = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {KEY: {"type": "string", "description": "A word."}},
            "required": [KEY],
        },
    },
}
USER, REPLY = Entry("user", QUESTION), Entry("assistant", ANSWER)
LATER_USER = Entry("user", "Qzlater")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", None)


@dataclass(frozen=True, slots=True)
class Probe:
    """Renders trial chats in one shape."""

    template: ChatTemplate
    shape: MessageShape
    context: TemplateContext

    def text(self, *entries: Entry, opens_reply: bool = True) -> str:
        """Empty if the template refuses them."""
        context = replace(self.context, add_generation_prompt=opens_reply)
        return self.template.attempt(self.shape.write(entries), context)

    def keeps(self, *entries: Entry) -> bool:
        """Whether every text, thought and argument is in the prompt."""
        text = self.text(*entries)
        return all(word in text for entry in entries for word in words_of(entry))

    def with_shape(self, **changes: Any) -> Probe:
        return replace(self, shape=replace(self.shape, **changes))

    def call(self, value: str = VALUE, call_id: str = "qzcall001", name: str = NAME) -> Call:
        arguments = {KEY: value}
        as_text = self.shape.arguments == "text"
        return Call(call_id, name, json.dumps(arguments) if as_text else arguments)

    def round(self, *calls: Call, text: str = "", reasoning: str = "") -> list[Entry]:
        """A reply with these calls, or else with one, and their results."""
        made = list(calls) or [self.call()]
        results = [Entry("tool", RESULT, call_id=call.id, answers=call) for call in made]
        return [Entry("assistant", text, reasoning, made), *results]


def words_of(entry: Entry) -> list[str]:
    arguments = [call.arguments for call in entry.calls]
    values = [(json.loads(a) if isinstance(a, str) else a)[KEY] for a in arguments]
    return [word for word in (entry.reasoning, entry.text, *values) if word]


def shared_length(first: str, second: str) -> int:
    """Of the start that two texts have in common."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def learn_content(template: ChatTemplate) -> Probe:
    """The shape of messages that have only text. Raises if the template takes none."""
    probe = Probe(template, MessageShape(), TemplateContext())
    reasoned = probe.with_shape(needs_reasoning=True)
    if not probe.text(USER, REPLY, LATER_USER) and reasoned.text(USER, REPLY, LATER_USER):
        probe = reasoned
    chats = {
        "user": [USER],
        "assistant": [USER, REPLY, LATER_USER],
        "system": [Entry("system", "Qzsystem"), USER],
    }
    for role, chat in chats.items():
        in_parts = probe.with_shape(roles_with_parts=probe.shape.roles_with_parts | {role})
        if not probe.keeps(*chat) and in_parts.keeps(*chat):
            probe = in_parts
    if "user" in probe.shape.roles_with_parts:
        probe = probe.with_shape(roles_with_parts=probe.shape.roles_with_parts | {"tool"})
    template.render(probe.shape.write([USER]), probe.context)
    for blank in ("", " ", "..."):
        if probe.text(USER, Entry("assistant", blank), LATER_USER):
            return probe.with_shape(blank_answer=blank)
    return probe


def learn_replies(probe: Probe) -> Probe:
    """The shape of calls, results and reasoning. Thinking should be on in the probe's context."""
    probe = _learn_calls(probe)
    for key in _REASONING_KEYS:
        trial = probe.with_shape(reasoning_key=key)
        last = trial.text(USER, replace(REPLY, reasoning=THOUGHT), opens_reply=False)
        written = last + trial.text(USER, *trial.round(reasoning=THOUGHT))
        if THOUGHT in written and f"'{THOUGHT}'" not in written and f'"{THOUGHT}"}}' not in written:
            probe = trial
            break
    if not probe.shape.writes_calls:
        return probe

    with_text = probe.round(text=ANSWER)
    beside_calls = probe.keeps(USER, *with_text)
    with_both = probe.text(USER, *probe.round(text=ANSWER, reasoning=THOUGHT))
    old = probe.text(USER, *with_text, Entry("assistant", "Qzend"), LATER_USER)
    return probe.with_shape(
        text_beside_calls=beside_calls,
        text_beside_old_calls=beside_calls and ANSWER in old,
        text_beside_reasoned_calls=ANSWER in with_both,
        text_ends_turn=THOUGHT in with_both and ANSWER in with_both.partition(RESULT)[2],
    )


def _learn_calls(plain: Probe) -> Probe:
    for empty, arguments, needs_name in product(("", None), ("object", "text"), (False, True)):
        probe = plain.with_shape(
            empty_beside_calls=empty,
            null_beside_calls=empty,
            arguments=arguments,
            results_need_name=needs_name,
        )
        usual = probe.text(USER, *probe.round())
        if VALUE in usual and str({KEY: VALUE}) not in usual:  # That would be Python, not JSON.
            break
    else:
        names_role = any(role in plain.template.source for role in ("'tool'", '"tool"'))
        writes_results = names_role and plain.keeps(USER, REPLY, Entry("tool", RESULT))
        return plain.with_shape(writes_calls=False, writes_results=writes_results)

    def renders(**changes: Any) -> str:
        return probe.with_shape(**changes).text(USER, *probe.round())

    null = renders(empty_beside_calls=None)
    if VALUE in null and len(null) < len(usual):
        probe = probe.with_shape(null_beside_calls=None)
    named = renders(results_need_name=True)
    if named != usual and named.replace(NAME, "") == usual.replace(NAME, ""):  # It left a gap.
        probe = probe.with_shape(results_need_name=True)
    cut = Call("qzcall001", NAME, f'{{"{KEY}": "{VALUE}')
    if arguments == "object" and VALUE in probe.text(USER, *probe.round(cut)):
        probe = probe.with_shape(arguments="object or text")

    if not probe.text(USER, *probe.round(probe.call(call_id="call_of_another_length"))):
        probe = probe.with_shape(ids="nine letters")
    elif "qzcall001" in usual and NAME not in usual.partition(QUESTION)[2]:
        probe = probe.with_shape(ids="name and number")

    first, second = probe.call(), probe.call("Qzother", "qzcall002", "qzsecond")
    if probe.keeps(USER, *probe.round(first, second)):
        return probe
    (one, result), (two, _) = probe.round(first), probe.round(second)
    names_last = probe.text(USER, one, two, result).count(second.name) > 1
    return probe.with_shape(one_call_each=True, results_follow_own_call=names_last)
