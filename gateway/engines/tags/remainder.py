"""What is left of a structural tag after some output, so that another engine can go on from there.

The output is followed through the tag, down every branch that fits. The first engine has checked
it already, so JSON is only skipped and free text is only searched for its end. Where a branch ends
inside JSON, a pattern or a grammar, the rest cannot be written as a tag.

The cost is one pass over the tag, one over the output, and a bounded number of steps.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

from gateway.engines.base import Grammar
from gateway.engines.tags import formats
from gateway.engines.tags.formats import Format
from schemas.limits import MAX_TAG_BYTES

_MAX_FOLLOWED_BYTES = 2 << 20
"""A longer tag would hold the event loop just to be decoded."""
_MAX_STEPS = 30_000
"""Some tens of milliseconds. A call takes about a hundred, and one more for every ten tools."""
_MAX_RESTS = 8
"""Each may repeat the whole tag. There are more only inside a name that many tools start with."""
_LOOK_BACK = 4
"""How many bytes of a delimiter may come before the part that free text cannot hold."""
_LETTERS = re.compile(r"\[(\^?(?:\\x[0-7][0-9a-f]|0-9)+)\]\{(\d{1,9}),(\d{0,9})\}")
_skip_json = json.JSONDecoder(strict=False, parse_int=str).raw_decode


class _CannotTellError(Exception):
    """The rest of the grammar cannot be written down."""


class _Step:
    """A format that is yet to come, and the step after it. None is the end of the grammar."""

    __slots__ = ("branches", "form", "then")

    def __init__(self, form: Format, then: _Step | None) -> None:
        self.form, self.then = form, then
        self.branches: list[_Step | None] | None = None
        """Where a format that is made of others leads. A loop comes back to the same steps."""


def remainder(
    grammar: Grammar, output: Sequence[int], token_bytes: Callable[[int], bytes]
) -> Grammar | None:
    """The grammar for what may follow `output`, or None if that ends inside constrained text."""
    if not 0 < len(grammar.get("structural_tag", "")) <= _MAX_FOLLOWED_BYTES:
        return None
    try:
        rests = _Walk(output, token_bytes).follow(formats.as_format(grammar))
    except (_CannotTellError, RecursionError, UnicodeDecodeError):
        return None
    if not 0 < len(rests) <= _MAX_RESTS:
        return None
    rest = formats.as_grammar(formats.either(*rests))
    return rest if len(rest["structural_tag"]) <= MAX_TAG_BYTES else None


def _as_bytes(text: str) -> str:
    return text if text.isascii() else text.encode().decode("latin-1")


def _from_bytes(text: str) -> str:
    return text.encode("latin-1").decode()


@lru_cache(64)
def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(_as_bytes(text)) for text in texts) or "(?!)")


class _Walk:
    """One output. A place in it is a count of bytes."""

    def __init__(self, output: Sequence[int], token_bytes: Callable[[int], bytes]) -> None:
        self._ids = list(output)
        pieces = {i: token_bytes(i).decode("latin-1") for i in set(self._ids)}
        texts = list(map(pieces.__getitem__, self._ids))
        self._text = "".join(texts)
        """A letter for each byte, as the JSON decoder takes only text."""
        self._starts = list(accumulate(map(len, texts), initial=0))
        self._end = len(self._text)
        self._next_index = dict.fromkeys(pieces, (0, -1))
        """For each id, the last search for it: where that began, and what it found."""

    def follow(self, form: Format) -> list[Format]:
        """Each way in which the output may go on."""
        rests = []
        todo: list[tuple[_Step | None, int]] = [(_Step(form, None), 0)]
        seen = set()
        steps = 0.0
        while todo:
            state = step, at = todo.pop()
            if state in seen:
                continue
            seen.add(state)
            if (steps := steps + 1) > _MAX_STEPS:
                raise _CannotTellError
            if at == self._end:
                rests.append(_rest(step))
            elif step is None:
                continue
            elif branches := _branches(step):
                steps += len(branches) / 10
                todo += [(branch, at) for branch in branches if self._may_start(branch, at)]
            else:
                for found in self._match(step.form, at):
                    if isinstance(found, int):
                        todo.append((step.then, found))
                    else:
                        rests.append(formats.sequence(found, _rest(step.then)))
        return rests

    def _may_start(self, step: _Step | None, at: int) -> bool:
        """A quick no for all but one of a thousand tools."""
        if step is None or not (value := step.form.get("value")):
            return True
        value = _as_bytes(value)
        return value.startswith(self._text[at : at + len(value)])

    def _match(self, form: Format, at: int) -> Iterator[int | Format]:
        """Each place where `form` may end, and what is left of it if the output ends first."""
        match form:
            case {"type": "const_string", "value": value}:
                value = _as_bytes(value)
                if self._text.startswith(value, at):
                    yield at + len(value)
                elif value.startswith(written := self._text[at : at + len(value)]):
                    yield formats.literal(_from_bytes(value[len(written) :]))
            case {"type": "token", "token": int(token)}:
                if (index := self._index(at)) is not None and self._ids[index] == token:
                    yield self._starts[index + 1]
            case {"type": "exclude_token", "exclude_tokens": tokens} if _are_ids(tokens):
                if (index := self._index(at)) is not None and self._ids[index] not in tokens:
                    yield self._starts[index + 1]
            case {"type": "any_tokens", "exclude_tokens": tokens, **more} if not more:
                if (index := self._index(at)) is not None:
                    stop = self._find(tokens, index)
                    yield form if stop == self._end else stop
            case {"type": "any_text", "excludes": excluded, **more} if not more:
                yield from self._match_text(excluded, at)
            case {"type": "any_text", "excludes": excluded, **more} if more.keys() == {"max_chars"}:
                if not _any_of(*excluded).search(self._text, at):
                    raise _CannotTellError
                yield from self._match_text(excluded, at)
            case {"type": "regex", "pattern": pattern} if run := _LETTERS.fullmatch(pattern):
                yield from self._match_letters(run[1], int(run[2]), run[3], at)
            case {"type": "json_schema", **more} if more.get("style", "json") == "json":
                yield from self._match_json(at)
            case {"type": "grammar", "grammar": text} if text.startswith(formats.JSON_LARK):
                yield from self._match_json(at)
            case {"type": "tag", "begin": "", "content": {"type": "regex" | "grammar"}}:
                yield self._end_of(form["end"], at)
            case _:
                raise _CannotTellError

    def _index(self, at: int) -> int | None:
        """That of the id which starts at this place, if one does."""
        index = bisect_left(self._starts, at)
        return index if self._starts[index] == at else None

    def _find(self, tokens: list[int], index: int) -> int:
        """The place of the first of these ids from `index` on, or else the end."""
        if not _are_ids(tokens):
            raise _CannotTellError
        first = len(self._ids)
        for token in self._next_index.keys() & tokens:
            since, found = self._next_index[token]
            if not since <= index <= found:
                try:
                    found = self._ids.index(token, index)
                except ValueError:
                    found = len(self._ids)
                self._next_index[token] = index, found
            first = min(first, found)
        return self._starts[first]

    def _match_text(self, excluded: list[str], at: int) -> Iterator[int | Format]:
        found = _any_of(*excluded).search(self._text, at)
        stop = found.start() if found else self._end
        if not found:
            tail = self._text[max(at, stop - 256) :]
            begun = [
                (len(text[:size].encode()), text[size:])
                for text in excluded
                for size in range(1, len(text))
                if tail.endswith(_as_bytes(text[:size]))
            ]
            yield from _texts_not_starting_with([rest for _, rest in begun], excluded)
            stop -= max([size for size, _ in begun], default=0)
        yield from range(max(at, stop - _LOOK_BACK), min(stop + 1, self._end))

    def _match_letters(self, name: str, least: int, most: str, at: int) -> Iterator[int | Format]:
        found = re.compile(f"[{name}]*").match(self._text, at)
        assert found is not None
        run = _from_bytes(found[0])[: int(most) if most else None]
        stop = at + len(run.encode())
        if stop == self._end:
            yield formats.letters(
                name, max(least - len(run), 0), int(most) - len(run) if most else None
            )
        yield from range(max(at + least, stop - _LOOK_BACK), min(stop + 1, self._end))

    def _match_json(self, at: int) -> Iterator[int]:
        if self._text[at] not in '{["-0123456789tfn':
            return
        try:
            _, stop = _skip_json(self._text, at)
        except json.JSONDecodeError as error:
            # The decoder points at the start of a word or an escape that is cut short.
            if error.msg.startswith("Unterminated") or error.pos >= self._end - len(r"\uffff"):
                raise _CannotTellError from None
            return
        is_number = self._text[stop - 1].isdigit()
        if is_number and self._end - stop <= 2 and not self._text[stop:].strip(".eE+-"):
            raise _CannotTellError
        yield stop

    def _end_of(self, end: object, at: int) -> int:
        match end:
            case str() if end and (found := self._text.find(_as_bytes(end), at)) >= 0:
                return found + len(_as_bytes(end))
            case {"token": token}:
                if (found := self._find([token], bisect_left(self._starts, at))) < self._end:
                    return self._starts[bisect_left(self._starts, found + 1)]
        raise _CannotTellError


def _are_ids(tokens: list[object] | list[int]) -> bool:
    return all(isinstance(token, int) for token in tokens)


def _branches(step: _Step) -> list[_Step | None]:
    if step.branches is None:
        form, then = step.form, step.then
        match form["type"]:
            case "sequence":
                step.branches = [_chain(form, then)]
            case "or":
                step.branches = [_chain(branch, then) for branch in form["elements"]]
            case "optional":
                step.branches = [_chain(form["content"], then), then]
            case "star":
                step.branches = [_chain(form["content"], step), then]
            case "plus":
                more = _Step(formats.repeated(form["content"]), then)
                step.branches = [_chain(form["content"], more)]
            case _:
                step.branches = []
    return step.branches


def _chain(form: Format, then: _Step | None) -> _Step | None:
    """Only the first part is split off, as most branches fail there."""
    parts = formats.parts_of(form)
    if len(parts) > 1:
        then = _Step({"type": "sequence", "elements": parts[1:]}, then)
    return _Step(parts[0], then) if parts else then


def _rest(step: _Step | None) -> Format:
    forms = []
    while step is not None:
        forms.append(step.form)
        step = step.then
    return formats.sequence(*forms)


def _texts_not_starting_with(rests: list[str], excluded: list[str]) -> list[Format]:
    """Free text after output that ends with the start of something that it must not hold."""
    text = formats.text_without(excluded)
    if not rests:
        return [text]
    starts = {rest[:size] for rest in rests for size in range(len(rest))}
    firsts = {one[0] for one in excluded}
    turns = []
    for start in sorted(start for start in starts if not start.startswith(tuple(rests))):
        nexts = {rest[len(start)] for rest in rests if rest.startswith(start) and rest != start}
        banned = formats.in_class(nexts | firsts)
        turns.append(formats.sequence(formats.literal(start), formats.letters(f"^{banned}", 1, 1)))
    return [formats.sequence(formats.either(*turns), text), formats.EMPTY]
