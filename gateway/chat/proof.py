"""Picks a model's reply format at start-up: the one that reads back what its template writes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from detok import Tokenizer
from gateway.chat.families import Family, Span, known_families, spellings
from gateway.chat.parsing.base import ReplyFormat
from gateway.chat.parsing.family_format import FamilyFormat
from gateway.chat.parsing.response_template import ResponseTemplateFormat
from gateway.chat.samples import ANSWER, THOUGHT, Sample, Samples

_CAPTURE = re.compile(r"\{\w+\}")
_TAG = r"(<[^<>]+>|\[[^\[\]]+\])"


def make_reply_format(family: Family, tokenizer: Tokenizer) -> ReplyFormat:
    if family.response_template:
        return ResponseTemplateFormat(family.response_template, tokenizer)
    return FamilyFormat(family, tokenizer)


class Proof:
    """Tries formats on one model's samples."""

    def __init__(
        self, tokenizer: Tokenizer, template: str, samples: Samples, end_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._samples = samples
        self._written = samples.written
        self._end_ids = {*end_ids, *([] if tokenizer.eos_id is None else [tokenizer.eos_id])}

    def best_family(self) -> tuple[str, Family] | None:
        """With its name. It has no `calls` if those are unreadable, and is None if reasoning is."""
        proven = next((pair for pair in self._candidates() if self._passes(pair[1])), None)
        if not (own := self._tokenizer.response_template):
            return proven or (None if THOUGHT in self._written else ("none", Family()))
        # Ours streams arguments, so it stands in for the model's own where the two agree.
        ours = proven[1] if proven else Family()
        own_family = replace(ours, response_template=own)
        markers = set(make_reply_format(own_family, self._tokenizer).markers)
        known = [*ours.delimiters(), *ours.ends_turn, *ours.hands_over]
        has_them = all(any(marker in delimiter for delimiter in known) for marker in markers)
        call = self._samples.thought_and_call
        if ours.calls and has_them and call and self._reads_back(own_family, [call]):
            return proven
        ends = Family(ends_turn=ours.ends_turn, hands_over=ours.hands_over)
        return "the model's response template", replace(ends, response_template=own)

    def _passes(self, family: Family) -> bool:
        samples = self._samples
        tried = [samples.thought_and_answer, samples.answer]
        if family.calls:
            if samples.thought_and_call is None:
                return False
            tried.insert(0, samples.thought_and_call)
        elif THOUGHT in self._written and not family.reasoning:
            return False
        return self._reads_back(family, [sample for sample in tried if sample])

    def _reads_back(self, family: Family, tried: list[Sample]) -> bool:
        reply_format, answer = make_reply_format(family, self._tokenizer), self._samples.answer
        added, ends = self._tokenizer.added_tokens, (*family.ends_turn, *family.hands_over)
        end_ids = self._end_ids.union(added[token] for token in ends if token in added)
        ending = answer.ending if answer else ""
        return all(s.reads_back(reply_format, self._tokenizer, end_ids, ending) for s in tried)

    def _candidates(self) -> Iterator[tuple[str, Family]]:
        """The likeliest first. Reasoning and calls need not be those of one family."""
        families = known_families()
        fits = {name: self._fit(family) for name, family in families.items()}
        names = sorted((name for name in families if fits[name]), key=lambda name: -fits[name])
        names = names[:6]  # Compiling a format takes time, and a poor fit never passes.
        thinker = self._thinker()
        for name in names:
            if (family := families[name]).calls:
                yield name, self._with_reasoning(family, thinker)
        for name in names:
            if (family := families[name]).text and THOUGHT in self._written:
                yield f"{name}, without calls", replace(family, calls=None)
        yield "reasoning only" if thinker.reasoning else "none", thinker

    def _fit(self, family: Family) -> int:
        """How much of its markup the samples have, letter for letter."""
        pieces = {p.strip() for d in family.delimiters() for p in _CAPTURE.split(d)}
        if family.calls and family.calls.syntax == "object":
            pieces.add(f'"{spellings(family.calls.arguments_key)[0]}"')
        if family.reasoning and not family.text:  # Many families share these.
            pieces -= {*spellings(family.reasoning.open), *spellings(family.reasoning.close)}
        return sum(len(piece) for piece in pieces if len(piece) > 2 and piece in self._written)

    def _thinker(self) -> Family:
        """A family with only the reasoning that this model is known to write, if any."""
        for evidence in (self._written, self._template):
            for family in known_families().values():
                if family.reasoning and not family.text and _close_of(family) in evidence:
                    return Family(
                        reasoning=family.reasoning, thinks_anywhere=family.thinks_anywhere
                    )
            if learned := _learn(self._samples):
                return learned
        return Family()

    def _with_reasoning(self, family: Family, thinker: Family) -> Family:
        if family.text:
            return family
        if thinker.reasoning or thinker.text:
            anywhere = thinker.thinks_anywhere
            return replace(
                family, reasoning=thinker.reasoning, text=thinker.text, thinks_anywhere=anywhere
            )
        # Models that are trained further learn to think, and keep the template that they had.
        pieces = [p.strip() for d in family.delimiters() for p in _CAPTURE.split(d)]
        is_of_family = any(len(piece) > 2 and piece in self._template for piece in pieces)
        may_think = is_of_family or _close_of(family) in self._tokenizer.added_tokens
        return family if may_think else replace(family, reasoning=None)


def _close_of(family: Family) -> str:
    return spellings(family.reasoning.close)[0] if family.reasoning else ""


def _learn(samples: Samples) -> Family | None:
    """For a family that we have no data for, the delimiters are what stands around our words."""
    thoughts = (samples.thought_and_answer, samples.thought_and_call)
    thinking = next((sample for sample in thoughts if sample and THOUGHT in sample.reply), None)
    opens_text = samples.answer.reply.removesuffix(ANSWER).strip() if samples.answer else ""
    reasoning = None
    if thinking:
        opening, _, after = thinking.reply.partition(THOUGHT)
        opening = opening.strip() or _tag(rf"{_TAG}\s*\Z", thinking.prompt.ending)
        if thinking is samples.thought_and_answer:
            closing = after.removesuffix(ANSWER).strip()
        else:
            closing = _tag(rf"\A\s*{_TAG}", after)
        if not (opening and closing):
            return None
        if opens_text.endswith(closing):  # It is an empty thought.
            opens_text = ""
        reasoning = Span(opening, closing.removesuffix(opens_text).strip())
    text = None
    if samples.answer and opens_text:
        text = Span(opens_text, _tag(rf"\A\s*{_TAG}", samples.answer.ending))
    return Family(reasoning=reasoning, text=text) if reasoning or text else None


def _tag(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""
