"""The grammar of a whole reply: reasoning, then text, calls or a typed answer."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from detok import Tokenizer
from gateway.chat.families import Family, spellings
from gateway.chat.grammars.calls import CallFormats
from gateway.chat.grammars.keywords import SchemaError
from gateway.chat.grammars.markup import GAP, Markup
from gateway.chat.grammars.schemas import Budget, Document
from gateway.chat.grammars.values import json_format
from gateway.chat.messages import ChatInput
from gateway.chat.parsing.layout import Place
from gateway.engines.base import Grammar
from gateway.engines.tags.formats import (
    EMPTY,
    Format,
    as_format,
    as_grammar,
    either,
    in_class,
    letters,
    literal,
    optional,
    repeated,
    sequence,
    text_without,
)
from gateway.errors import BadRequestError
from schemas.limits import MAX_TAG_BYTES

Start = Literal["fresh", "in thought", "after thought", "in text"]
"""Where the prompt leaves the reply. Only a fresh one may yet open a thought."""

_TOKEN = re.compile(r'(?:"token":|<\[)(\d{1,10})(?:\}|\]>)')
"""One in a tag, or in the Lark inside it."""
_LONG_GAP = letters(in_class(" \t\r\n"), 0, 8)


class ReplyGrammars:
    """Makes the grammars for one family on one tokenizer."""

    def __init__(self, family: Family, tokenizer: Tokenizer) -> None:
        self._family = family
        self._usual, self._with_bounded_text = (
            _Replies(Markup(family, tokenizer, excludes_tokens=flag)) for flag in (True, False)
        )

    def grammar(self, chat: ChatInput, place: Place, prompt_ending: str) -> Grammar | None:
        """`place` is where the parser starts. Raises for what cannot be enforced."""
        start = self._start(place, prompt_ending)
        grammar = self._usual.grammar(chat, start)
        # Where a tag bounds any text, xgrammar takes 100 ms for each mask that excludes tokens.
        if "max_chars" in (grammar or {}).get("structural_tag", ""):
            grammar = self._with_bounded_text.grammar(chat, start)
        if len((grammar or {}).get("structural_tag", "")) > MAX_TAG_BYTES:
            raise BadRequestError(
                f"The grammar for these tools and schemas is over {MAX_TAG_BYTES} bytes. "
                "Send fewer or simpler ones, or name fewer in allowed_tools.",
                "tools" if chat.tools else "response_format",
            )
        return grammar

    def _start(self, place: Place, prompt_ending: str) -> Start:
        if place in ("thought", "mid-thought"):
            return "in thought"
        ending, family = prompt_ending[-256:].rstrip(), self._family
        if place == "text" or (family.text and _ends_with(ending, spellings(family.text.open)[0])):
            return "in text"
        if family.reasoning and _ends_with(ending, spellings(family.reasoning.close)[0]):
            return "after thought"
        return "fresh"


class _Replies:
    """Lays out a reply in one markup."""

    def __init__(self, markup: Markup) -> None:
        self._markup, self._family = markup, markup.family

    def grammar(self, chat: ChatInput, start: Start) -> Grammar | None:
        form = self._reply(chat, start)
        return as_grammar(form) if form else chat.answer_grammar

    def _reply(self, chat: ChatInput, start: Start) -> Format | None:
        """None if the answer's own grammar is all that it takes."""
        family = self._family
        has_calls = bool(chat.forces_call or (chat.may_call and chat.callable_tools))
        answer = None
        if chat.answer_grammar and not chat.forces_call:
            can_be_bare = not (has_calls or family.text or start == "in thought")
            if can_be_bare and (start != "fresh" or not family.reasoning):
                return None
            try:
                answer = _answer(chat.answer_grammar)
            except SchemaError as error:
                if can_be_bare:
                    return None  # vLLM has a second library for a bare schema.
                message = (
                    f"No grammar can be made for a reply with this answer: its schema {error}."
                )
                raise BadRequestError(message, "response_format") from None
        is_free = answer is None and not chat.forces_call
        calls = None
        if has_calls:
            assert family.calls is not None
            calls = CallFormats(self._markup, family.calls, are_forced=chat.forces_call).run(
                chat.callable_tools,
                is_parallel=chat.parallel_calls,
                is_in_text=is_free and not family.text and not self._calls_are_bare(),
            )
        if family.text:
            return self._messages(start, calls, answer, is_free=is_free)
        if is_free:
            return self._free_text(calls, is_parallel=chat.parallel_calls)
        body = either(*filter(None, [calls and sequence(calls, GAP), answer]))
        return sequence(self._thought_before(start), body)

    def _thought_before(self, start: Start) -> Format:
        """For a family with no markup around its text. White space may follow."""
        thought = self._family.reasoning
        if thought is None or start == "after thought":
            return GAP
        close = spellings(thought.close)[0].strip()
        inside = self._markup.text_until(close, self._call_openings())
        rest = sequence(inside, self._markup.exact(close), GAP)
        if start == "in thought":
            return rest
        opening = self._markup.loose("reasoning.open", thought.open)
        return GAP if start == "in text" else sequence(GAP, optional(sequence(opening, rest)))

    def _free_text(self, calls: Format | None, *, is_parallel: bool) -> Format:
        """Anything, but whatever starts a call must go on as one, in a thought as well."""
        text = self._markup.prose_until(self._call_openings())
        if self._calls_are_bare():
            assert self._family.calls is not None
            # JSON that lacks the key of the arguments is an answer.
            keys = map(json.dumps, spellings(self._family.calls.arguments_key))
            marks = list(map(self._markup.landmark, self._call_openings()))
            answer = sequence(literal("{"), text_without([*keys, *marks]))
            tagged = sequence(literal("<"), text_without([*marks, *[mark[1:] for mark in marks]]))
            prose = sequence(letters("^" + in_class("{< \t\r\n"), 1, 1), text_without(marks))
            return sequence(
                _LONG_GAP, optional(either(answer, tagged, prose, *filter(None, [calls])))
            )
        after_text: list[Format] = []
        if text["type"] == "any_text" and (thought := self._family.reasoning):
            # To llguidance a marker's token is never text, so these must be allowed by name.
            sides = [spellings(side)[0].strip() for side in (thought.open, thought.close)]
            sides = [side for side in sides if self._markup.starts_with_token(side)]
            text = text_without([*text["excludes"], *map(self._markup.landmark, sides)])
            after_text += map(self._markup.exact, sides)
        if calls and is_parallel:
            after_text.append(calls)
        pieces = [sequence(text, form) for form in after_text]
        before = repeated(either(*pieces)) if pieces else EMPTY
        last = either(sequence(text, calls, GAP), text) if calls and not is_parallel else text
        return sequence(before, last)

    def _messages(
        self, start: Start, calls: Format | None, answer: Format | None, *, is_free: bool
    ) -> Format:
        """For a family whose thoughts, text and calls each have markup of their own."""
        markup, family = self._markup, self._family
        assert family.text is not None
        exact, then = markup.exact, markup.exact(family.next_message)
        text_open, text_close = spellings(family.text.open)[0], spellings(family.text.close)[0]
        free = markup.text_until(text_close, self._call_openings())
        ending = optional(exact(family.last_words)) if family.last_words else EMPTY
        is_open = start == "in text"
        opening = EMPTY if is_open else exact(text_open)

        lasts = []
        if answer or is_free:
            closing = optional(sequence(exact(text_close), ending))
            any_opening = EMPTY if is_open else markup.loose("text.open", family.text.open)
            said = sequence(any_opening, free) if answer is None else sequence(opening, answer)
            lasts.append(sequence(said, closing))
        if calls:
            said = said if is_free else opening
            preamble = sequence(said, exact(text_close), then)
            lasts.append(sequence(preamble if is_open else optional(preamble), calls, ending))
        if family.reasoning is None or start in ("in text", "after thought"):
            return either(*lasts)
        close = spellings(family.reasoning.close)[0]
        thought = sequence(markup.text_until(close, self._call_openings()), exact(close), then)
        if start == "fresh":
            thought = optional(sequence(exact(spellings(family.reasoning.open)[0]), thought))
        return sequence(thought, either(*lasts))

    def _call_openings(self) -> list[str]:
        return [text for text in self._first_delimiters() if text.strip()]

    def _calls_are_bare(self) -> bool:
        return "" in self._first_delimiters()

    def _first_delimiters(self) -> Iterator[str]:
        if calls := self._family.calls:
            yield from spellings(calls.wrapper.open if calls.wrapper else calls.open)


def check_stop_ids(grammar: Grammar | None, stop_token_ids: Sequence[int]) -> None:
    """An engine allows a stop id only at a grammar's end, so such a marker could never come."""
    if not (grammar and stop_token_ids):
        return
    markers = _TOKEN.findall(grammar.get("structural_tag", ""))
    if both := set(map(int, markers)).intersection(stop_token_ids):
        raise BadRequestError(
            f"The id {min(both)} is part of this reply's markup, which a grammar enforces.",
            "stop_token_ids",
        )


def _ends_with(text: str, delimiter: str) -> bool:
    return bool(delimiter.strip()) and text.endswith(delimiter.strip())


def _answer(grammar: Grammar) -> Format:
    try:
        form = as_format(grammar)
    except ValueError as error:
        raise BadRequestError(f"The grammar cannot be read: {error}.", "response_format") from None
    if "json" not in grammar:
        return form
    schema = form["json_schema"]
    try:
        return json_format(Document(schema, Budget(), is_strict=True), schema)
    except RecursionError:
        raise SchemaError("is nested too deeply") from None
