"""Keeps users' text from opening or closing a turn.

Before a template sees a text, the first letter of each marker in it is swapped for a lone
surrogate, which no request can hold. What still reads as a marker after rendering is therefore the
template's own. The stretches between those that have a surrogate are restored and encoded plainly.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from detok import Tokenizer

_SEPARATOR = "\udfff"
"""Stands for no text. It keeps two texts from joining into a marker."""
_WINDOW = 1 << 16
"""Letters for one call into C, which holds the GIL until it returns."""
_NORMALIZING_WINDOW = 1024  # A run of combining marks takes time that grows with its square.
_OPEN_TAG = re.compile(r"""</?\s*(?:['"{]|%s)""")
"""Where a template, or a family's markup, goes on from a bracket with a value."""
_KEYS_THAT_TEMPLATES_READ = frozenset(
    {"type", "function", "name", "description", "parameters", "properties", "required", "items"}
)


class Markers:
    """Escapes the markers in users' text, and encodes a prompt so that they stay text."""

    def __init__(self, tokenizer: Tokenizer, template: str, in_replies: Collection[str]) -> None:
        """The markers are the special tokens, and the other added ones that `template` holds.

        `in_replies` are the reasoning and tool markers, which assistant history may keep.
        """
        self._tokenizer = tokenizer
        written = template + template.replace("\\", "")
        ids = {
            token: token_id
            for token, token_id in tokenizer.added_tokens.items()
            if token_id in tokenizer.special_ids or (token in written and not token.isspace())
        }
        self._ids = frozenset(ids.values())
        self._in_replies = frozenset(in_replies)
        self._makes_tags = bool(_OPEN_TAG.search(template))
        self._pattern = re.compile(f"({_any_of(ids) if ids else '(?!)'})")
        self._longest = max(map(len, ids), default=0)
        self._beginnings = frozenset(token[:n] for token in ids for n in range(2, len(token)))
        letters = sorted({token[0] for token in ids})
        self._first_letter = re.compile(_any_of(letters) if ids else "(?!)")
        self._disguises = {letter: chr(0xD800 + i) for i, letter in enumerate(letters)}
        self._originals = {ord(new): old for old, new in self._disguises.items()} | {
            ord(_SEPARATOR): ""
        }
        # A tokenizer that normalizes before it looks for markers also finds their look-alikes.
        wide = "".join(chr(ord(t[0]) + 0xFEE0) + t[1:] for t in ids if "!" <= t[0] <= "~")
        self._folds = not self._ids.isdisjoint(tokenizer.encode(wide, add_special_tokens=False))

    def escape(self, text: str, *, is_reply: bool = False) -> str:
        if self._folds:
            windows = _windows(text, _NORMALIZING_WINDOW)
            text = "".join([unicodedata.normalize("NFKC", window) for window in windows])
        pieces, done = [], 0
        while match := self._search(text, done):
            start = match.start()
            pieces.append(text[done:start])
            if is_reply and match[0] in self._in_replies:
                # A template may cut such a marker out, and so join the text on both sides.
                joins = start and not text[start - 1].isspace()
                pieces.append(_SEPARATOR + match[0] if joins else match[0])
                done = match.end()
            else:
                pieces.append(self._disguises[text[start]])
                done = start + 1
        return "".join([*pieces, self._with_safe_end(text[done:])])

    def escape_all(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys too."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self._escape_key(key): self.escape_all(item) for key, item in value.items()}
        return list(map(self.escape_all, value)) if isinstance(value, list) else value

    def encode(self, rendered: str) -> list[int]:
        if not self._has_escapes(rendered):
            return self._tokenizer.encode(rendered, add_special_tokens=False)
        ids: list[int] = []
        for escaped, run in groupby(self._split(rendered), self._has_escapes):
            text = "".join(run)
            if escaped:
                restored = [window.translate(self._originals) for window in _windows(text, _WINDOW)]
                ids += self._encode_plain("".join(restored))
            else:
                ids += self._tokenizer.encode(text, add_special_tokens=False)
        return ids

    def places(self, text: str) -> Iterator[tuple[int, str]]:
        """Each marker in `text`, and where it starts."""
        done = 0
        while match := self._search(text, done):
            yield match.start(), match[0]
            done = match.end()

    def find_all(self, text: str) -> list[str]:
        return [marker for _, marker in self.places(text)]

    def _with_safe_end(self, text: str) -> str:
        """What the template writes next must not complete a marker that `text` begins."""
        end = len(text.rstrip())
        for letter in self._first_letter.finditer(text, max(0, end - self._longest), end):
            if text[letter.start() : end] in self._beginnings:
                return text[:end] + _SEPARATOR + text[end:]
        return text

    def _escape_key(self, key: str) -> str:
        """Some templates make a tag of a key, which must not begin with a marker."""
        if key in _KEYS_THAT_TEMPLATES_READ:
            return key
        escaped = self.escape(key)
        for start in ("<", "</") if self._makes_tags else ():
            if marker := self._pattern.match(f"{start}{escaped[: self._longest]}>"):
                at = max(marker.end() - len(start) - 1, 0)
                escaped = escaped[:at] + _SEPARATOR + escaped[at:]
        return escaped

    def _search(self, text: str, start: int) -> re.Match[str] | None:
        """The first marker from `start` on."""
        while start < len(text):
            match = self._pattern.search(text, start, start + _WINDOW + self._longest)
            start += _WINDOW
            if match and match.start() < start:
                return match
        return None

    def _split(self, text: str) -> Iterator[str]:
        """Markers, and the stretches between them."""
        done = 0
        for start, marker in self.places(text):
            yield text[done:start]
            yield marker
            done = start + len(marker)
        yield text[done:]

    def _has_escapes(self, text: str) -> bool:
        return any(chr(code) in text for code in self._originals)

    def _encode_plain(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        ids = []
        for token_id in tokenizer.encode_plain(text):
            if token_id in self._ids:  # Some base vocabularies can spell a marker too.
                spelling = tokenizer.token_bytes(token_id)
                ids += [tokenizer.byte_ids[b] for b in spelling if b in tokenizer.byte_ids]
            else:
                ids.append(token_id)
        return ids


def _windows(text: str, size: int) -> Iterator[str]:
    return (text[start : start + size] for start in range(0, len(text), size))


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, nested as a trie: a thousand cost as little as one."""
    branches = []
    for letter, group in groupby(sorted(words, reverse=True), lambda word: word[:1]):
        branches.append(letter and re.escape(letter) + _any_of(word[1:] for word in group))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
