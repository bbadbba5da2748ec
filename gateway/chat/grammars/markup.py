"""A family's delimiters as formats. Where part of one is a token, only that token will do."""

from __future__ import annotations

import re
from collections.abc import Sequence

from detok import Tokenizer
from gateway.chat.families import Delimiter, Family, spellings
from gateway.chat.parsing.marks import Marks
from gateway.engines.tags.formats import (
    Format,
    either,
    in_class,
    letters,
    literal,
    sequence,
    text_without,
    token,
    tokens_without,
)

GAP = letters(in_class(" \n"), 0, 4)
"""White space between two parts of the markup. It is bounded, so that no model can run on in it."""

_USUAL_BLANKS: dict[str, str | Format] = {"index": letters("0-9", 1, 4), "any": ""}
_BLANK = r"\{(?:name|key|type|index|any)\}"


class Markup:
    """One family's delimiters, for one vocabulary."""

    def __init__(self, family: Family, tokenizer: Tokenizer, *, excludes_tokens: bool) -> None:
        """Unless it `excludes_tokens`, free text cannot hold a marker in any spelling."""
        self.family = family
        self._excludes_tokens = excludes_tokens
        markers = Marks(tokenizer, family.delimiters()).tokens
        self._ids = {text: tokenizer.added_tokens[text] for text in markers}
        tokens = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._split = re.compile(f"({'|'.join([_BLANK, *tokens])})").split

    def spellings(self, role: str, delimiter: Delimiter) -> list[str]:
        """Those that a grammar lets the model write. `role` is a key of `grammar_takes`."""
        return [spellings(delimiter)[0], *self.family.grammar_takes.get(role, [])]

    def exact(self, text: str, **blanks: str | Format) -> Format:
        """One spelling, with its blanks filled in."""
        parts: list[Format] = []
        for piece in filter(None, self._split(text)):
            value: str | Format = piece
            if piece in self._ids:
                value = token(self._ids[piece])
            elif re.fullmatch(_BLANK, piece):
                value = (_USUAL_BLANKS | blanks)[piece[1:-1]]
            if not isinstance(value, str):
                parts.append(value)
            elif parts and parts[-1]["type"] == "const_string":
                parts[-1] = literal(parts[-1]["value"] + value)
            else:
                parts.append(literal(value))
        return sequence(*parts)

    def loose(self, role: str, delimiter: Delimiter, **blanks: str | Format) -> Format:
        """A delimiter between other markup, less the line breaks around it. `GAP` allows those."""
        texts = self.spellings(role, delimiter)
        return either(*[self.exact(text.strip("\n"), **blanks) for text in texts])

    def prose_until(self, delimiters: list[str]) -> Format:
        """Free text in which none of these begins.

        Excluding tokens leaves their letters free, as the parser does. But that works only where
        every delimiter starts with a token, as one ordinary token may span text and delimiter.
        """
        delimiters = [text for text in delimiters if text.strip()]
        if self._excludes_tokens and all(map(self.starts_with_token, delimiters)):
            return tokens_without(self._ids[self._pieces(text)[0]] for text in delimiters)
        return text_without(map(self.landmark, delimiters))

    def text_until(self, end: str, others: Sequence[str] = ()) -> Format:
        """The same in a thought, a message or a value. Where it can, it excludes all markers."""
        ends_with_token = self.starts_with_token(end) or not end.strip()
        if ends_with_token and all(self._ids.keys() & self._pieces(text) for text in others):
            if self._excludes_tokens:
                return tokens_without(self._ids.values())
            return text_without(self._ids)
        return self.prose_until([end, *others])

    def one_token(self) -> Format:
        """Any that is no marker."""
        return {"type": "exclude_token", "exclude_tokens": sorted(self._ids.values())}

    def landmark(self, delimiter: str) -> str:
        """The part that shows it to be a delimiter: its first token, or else its first text."""
        pieces = self._pieces(delimiter)
        return next((piece for piece in pieces[:2] if piece in self._ids), pieces[0])

    def starts_with_token(self, delimiter: str) -> bool:
        return bool(delimiter.strip()) and self._pieces(delimiter)[0] in self._ids

    def _pieces(self, delimiter: str) -> list[str]:
        return [piece for piece in self._split(delimiter.strip()) if piece]
