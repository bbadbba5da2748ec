"""Learns which orders of roles a template takes, by rendering a short chat for each."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import product

from gateway.chat.rendering.entries import SYSTEM_ROLES, Entry
from gateway.chat.rendering.order import Neighbours, OrderRules
from gateway.chat.rendering.probing import LATER_USER, REPLY, USER, Probe, words_of

_KINDS = ("user", "answer", "call", "tool")
_PLAINEST = {
    *(("start", "system"), ("start", "user"), ("system", "user")),
    *(("user", "answer"), ("user", "call"), ("answer", "user")),
    *(("call", "tool"), ("tool", "tool"), ("tool", "answer"), ("tool", "call")),
}


class _Outcome(IntEnum):
    KEPT = 0
    MOVED = 1
    REFUSED = 2
    LOST = 3


@dataclass(frozen=True, slots=True)
class Orders:
    """Rules to try one after another, until the template takes the history.

    The first repairs only what the template would lose in silence, so a history that it takes whole
    stays as it is. The second also repairs what it refused at start-up. The last leaves only users
    and replies in turn.
    """

    for_whole_prompts: list[OrderRules]
    with_pinned_systems: list[OrderRules]
    """For whole prompts too, but no later system message may move to the top."""
    for_extending: list[OrderRules]
    """These also keep a new system message from moving to the top."""


def learn_orders(probe: Probe) -> Orders:
    outcomes = _Trials(probe).outcomes()
    system = Entry("system", "Qzsystem")
    needs_last_user = probe.keeps(system, USER) and probe.keeps(USER, REPLY)
    needs_last_user &= not probe.keeps(system, USER, REPLY)

    def rules(*tolerated: _Outcome) -> OrderRules:
        left = (_Outcome.KEPT, *tolerated)
        allowed = frozenset(key for key, outcome in outcomes.items() if outcome in left)
        return OrderRules(allowed, needs_last_user, allows_empty_answers=_Outcome.REFUSED in left)

    plainest = OrderRules(rules().allowed & _PLAINEST, needs_last_user, allows_stray_results=False)
    whole = [rules(_Outcome.MOVED, _Outcome.REFUSED), rules(_Outcome.MOVED), plainest]
    hoisted = {key for key, found in outcomes.items() if len(key) == 3 and found == _Outcome.MOVED}
    return Orders(
        whole,
        [replace(each, allowed=each.allowed - hoisted) for each in whole],
        [rules(_Outcome.REFUSED), rules(), plainest],
    )


class _Trials:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._call, self._result = probe.round()
        self._before: dict[str, list[Entry]] = {
            "start": [],
            "system": [Entry("system", "Qzsystem")],
            "user": [USER],
            "answer": [USER, REPLY],
            "call": [USER, self._call],
            "tool": [USER, self._call, self._result],
        }
        call, result = probe.round(probe.call("Qzother", "qzcall002"))
        ending = [Entry("assistant", "Qzend"), LATER_USER]
        self._from = {
            "user": [Entry("user", "Qznext"), *ending],
            "answer": ending,
            "call": [call, replace(result, text="Qznext"), *ending],
            "tool": [replace(self._result, text="Qznext"), *ending],
        }

    def outcomes(self) -> dict[Neighbours, _Outcome]:
        found: dict[Neighbours, _Outcome] = {}
        for previous, kind in product(self._before, _KINDS):
            before, after = self._before[previous], self._from[kind]
            if (previous, kind) == ("tool", "tool") and not self._probe.shape.one_call_each:
                before = [USER, replace(self._call, calls=self._call.calls * 2), self._result]
            watched = after[:1] if previous == "system" else [*before[-1:], after[0]]
            found[previous, kind] = self._outcome(before + after, watched)
        system = self._before["system"]
        found["system", "reply"] = self._outcome(system, system)

        # A template that writes any role that it is given has not taught its model `developer`.
        roles = [r for r in SYSTEM_ROLES if r == "system" or r in self._probe.template.source]
        for role in roles:
            entry = Entry(role, "Qzrule")
            first = self._outcome([entry, USER], [entry])
            # A refusal is final here: there is no history in which it would not happen.
            found["start", role] = _Outcome.LOST if first == _Outcome.REFUSED else first
            for earlier in roles:
                leading = [Entry(earlier, "Qzsystem"), entry, Entry(role, "Qzthird")]
                found[earlier, role] = self._outcome([*leading, USER], leading)
            for previous in _KINDS:
                found |= self._later_system(previous, entry)
        return found

    def _later_system(self, previous: str, entry: Entry) -> dict[Neighbours, _Outcome]:
        def before(*after: Entry) -> _Outcome:
            chat = [*self._before[previous], entry, *after]
            watched = [self._before[previous][-1], entry, *after[:1]]
            outcome = self._outcome(chat, watched)
            top = self._before["system"]
            others = [*self._before[previous], *after]
            if self._outcome(top + others, top) != _Outcome.KEPT:
                return outcome
            # Some templates keep only the last system message.
            return max(outcome, self._outcome(top + chat, watched), self._outcome(top + chat, top))

        reply = max(before(), before(*self._from["answer"]))
        is_expected = reply != _Outcome.REFUSED and self._opens_reply(USER)
        if is_expected and not self._opens_reply(*self._before[previous], entry):
            reply = _Outcome.LOST
        return {
            (previous, entry.role, "user"): before(*self._from["user"]),
            (previous, entry.role, "tool"): before(*self._from["tool"]),
            (previous, entry.role, "reply"): reply,
        }

    def _opens_reply(self, *chat: Entry) -> bool:
        return self._probe.text(*chat) != self._probe.text(*chat, opens_reply=False)

    def _outcome(self, chat: list[Entry], watched: list[Entry]) -> _Outcome:
        if not (text := self._probe.text(*chat)):
            return _Outcome.REFUSED
        places = [text.find(word) for entry in watched for word in words_of(entry)]
        if -1 in places:
            return _Outcome.LOST
        return _Outcome.KEPT if places == sorted(places) else _Outcome.MOVED
