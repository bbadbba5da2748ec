"""Keeps a marker apart from the same letters in ordinary tokens.

Each added token that a format uses as a delimiter becomes a mark: one lone surrogate, which no
decoded text can hold. The delimiters are rewritten in the same way. So only the token matches.

Any other special token becomes a mark for each of its letters. It is then kept in a call's value
and skipped in text, although a reader may learn only later which of the two it was in.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from detok import Tokenizer

_FIRST_LETTER_MARK = 0xD800
_FIRST_MARK = 0xDC00
END = "\udffd"
"""Follows the last text of a reply that the model ended."""
CUT = "\udffe"
"""Follows the last text of a reply that a limit or a stop string ended."""
ENDS = END + CUT
ANY_MARK = "\ud800-\udfff"
"""For a character class. It also has both ends."""


class Marks:
    """The marks of one format on one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, delimiters: Iterable[str]) -> None:
        written = "\0".join(delimiters)
        added = tokenizer.added_tokens
        # Some vocabularies add plain words, brackets or runs of white space. Those stay text.
        tokens = [t for t in added if t in written and len(t.strip()) > 2 and not t.isalnum()]
        longest_first = sorted(tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.tokens = sorted(set(self._pattern.findall(written)))
        self._by_token = {t: chr(_FIRST_MARK + i) for i, t in enumerate(self.tokens)}
        self.by_id = {added[token]: mark for token, mark in self._by_token.items()}
        self.spellings = {ord(mark): token for token, mark in self._by_token.items()}
        """A table for `str.translate`."""
        self.spellings_without_special = {
            code: "" if added[token] in tokenizer.special_ids else token
            for code, token in self.spellings.items()
        }
        letters = {*"".join(token for token in added if added[token] in tokenizer.special_ids)}
        by_code = dict(zip(range(_FIRST_LETTER_MARK, _FIRST_MARK), sorted(letters), strict=False))
        self._by_letter = {ord(letter): code for code, letter in by_code.items()}
        self.spellings |= by_code
        self.spellings_without_special |= dict.fromkeys(by_code, "")

    def mark(self, text: str) -> str:
        """`text` as a reader sees it, if each marker in it is written with its token."""
        return self._pattern.sub(lambda match: self._by_token[match[0]], text)

    def mark_special(self, token: str) -> str:
        """For a special token that is no delimiter."""
        return token.translate(self._by_letter)

    def spell(self, marked: str) -> str:
        return marked if marked.isascii() else marked.translate(self.spellings)


def has_mark(text: str) -> bool:
    return any(_FIRST_LETTER_MARK <= ord(letter) <= 0xDFFF for letter in text)
