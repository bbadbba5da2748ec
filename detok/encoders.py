"""Turns text into the ids that transformers would give, with the fastest library that does.

The two libraries are fastokens and tokenizers. Both release the GIL while they encode.
"""

from __future__ import annotations

import json
import secrets
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import fastokens
import tokenizers

PROBES = (
    "Hello, world! It's 12345.67 o'clock; we'LL see.",
    "  two  spaces\n\n\tand a tab \r\n ",
    "철수라는 你好世界 こんにちは Привет مرحبا नमस्ते 🫠👩‍👩‍👧",
    "Zu\u0308rich Zürich ﬁne Ａ \u00a0\u2028\ufffd",
    "def f(x):\n    return {'a': x**2}  # ok\n",
    "",
)
"""Texts on which the fast encoder must agree with the reference before it is used."""

# A chat history is encoded again at each turn. fastokens keeps the ids of the text between added
# tokens, so that only new messages cost anything.
_SEGMENT_CACHE_BYTES = 16 << 20


class TextTooLongError(ValueError):
    """The text is over a limit that `Tokenizer.limit_texts` has set."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"A text to encode may have at most {max_bytes} bytes.")
        self.max_bytes = max_bytes


class TextLimit:
    """The most UTF-8 bytes to encode at once. At first there is no limit."""

    max_bytes = sys.maxsize

    def check(self, text: str) -> None:
        limit = self.max_bytes
        if 4 * len(text) > limit and (len(text) > limit or len(text.encode()) > limit):
            raise TextTooLongError(limit)


class Encoding(Protocol):
    """An encoded text. Its length can be read without making the list of ids."""

    @property
    def ids(self) -> list[int]: ...

    def __len__(self) -> int: ...


class TextEncoder(Protocol):
    """Turns text into ids. Each library has an adapter to this."""

    def encode(self, text: str, add_special_tokens: bool) -> Encoding: ...

    def encode_plain(self, text: str) -> list[int]:
        """Encode text that follows an added token, and recognize no added token in it."""


class _SharedIds:
    """An encoding whose equal ids are one `int` object, so that each costs 8 bytes and not 40."""

    def __init__(self, encoding: Encoding, known: dict[int, int]) -> None:
        self._encoding = encoding
        self._known = known

    @property
    def ids(self) -> list[int]:
        ids = self._encoding.ids
        return list(map(self._known.setdefault, ids, ids))

    def __len__(self) -> int:
        return len(self._encoding)


class ReferenceEncoder:
    """The `tokenizers` library, which is what transformers runs."""

    _ANCHOR = f"\U0010ffff{secrets.token_hex(16)}"  # No text can hold it.

    def __init__(self, backend: Any, limit: TextLimit) -> None:
        self._limit = limit
        self._known_ids: dict[int, int] = {}
        self._backend = backend
        # The same model, shared and not copied, with one added token to stand before the text:
        # some pre-tokenizers put a space at the very start of their input.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._plain.add_special_tokens([self._ANCHOR])

    def definition(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        self._limit.check(text)
        encodings: list[Encoding] = self._backend.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return _SharedIds(encodings[0], self._known_ids)

    def encode_plain(self, text: str) -> list[int]:
        self._limit.check(text)
        (encoding,) = self._plain.encode_batch_fast([self._ANCHOR + text], add_special_tokens=False)
        return _SharedIds(encoding, self._known_ids).ids[1:]


class FastEncoder:
    """The `fastokens` library, which is faster but does not load every tokenizer."""

    def __init__(self, definition: str) -> None:
        self._backend = fastokens.Tokenizer.from_json_str(definition)
        self._backend.enable_segment_cache(_SEGMENT_CACHE_BYTES)

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        encoding: Encoding = self._backend.encode(text, add_special_tokens)
        return encoding

    def encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode_ordinary(text).ids
        return ids


class FallbackEncoder:
    """Uses the reference encoder for a text that the fast one refuses.

    It is for a vocabulary that lacks some bytes, as SmolLM2's lacks U+0004. The reference drops
    such a byte, where the fast encoder raises.
    """

    def __init__(self, fast: TextEncoder, reference: TextEncoder) -> None:
        self._fast = fast
        self._reference = reference

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        try:
            return self._fast.encode(text, add_special_tokens)
        except ValueError:
            return self._reference.encode(text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        try:
            return self._fast.encode_plain(text)
        except ValueError:
            return self._reference.encode_plain(text)


class StoredReference:
    """The reference encoder as its definition and its answers to the probes. It can be pickled.

    The encoder is built again only if a text needs it.
    """

    def __init__(self, reference: ReferenceEncoder, added: Sequence[str], limit: TextLimit) -> None:
        self.answers = _answers(reference, added)
        self._definition = _quick_to_parse(reference.definition())
        self._limit = limit

    def definition(self) -> str:
        return self._definition

    @cached_property
    def _encoder(self) -> ReferenceEncoder:
        return ReferenceEncoder(tokenizers.Tokenizer.from_str(self._definition), self._limit)

    def encode(self, text: str, add_special_tokens: bool) -> Encoding:
        return self._encoder.encode(text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        return self._encoder.encode_plain(text)


def _quick_to_parse(definition: str) -> str:
    """The same tokenizer. fastokens keeps the GIL while it parses, and this cuts that to a third.

    It has its vocabulary sorted, and each merge as one string where that form can spell them all.
    """
    parts = json.loads(definition)
    model = parts["model"]
    if model.get("type") == "BPE":
        model["vocab"] = dict(sorted(model["vocab"].items()))
        merges = [" ".join(pair) for pair in model["merges"]]
        if all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in merges):
            model["merges"] = merges
    return json.dumps(parts, ensure_ascii=False, separators=(",", ":"))


def fastest_equal(
    reference: ReferenceEncoder | StoredReference, added: Sequence[str], has_every_byte: bool
) -> TextEncoder:
    """The fast encoder if it loads this tokenizer and agrees on every probe, else the reference."""
    try:
        fast = FastEncoder(reference.definition())
        stored = reference.answers if isinstance(reference, StoredReference) else None
        if _answers(fast, added) != (stored or _answers(reference, added)):
            return reference
    except ValueError:
        return reference
    return fast if has_every_byte else FallbackEncoder(fast, reference)


def _answers(encoder: TextEncoder, added: Sequence[str]) -> list[list[int]]:
    probes = [*PROBES, *(f"a{token}b {token} c\n{token}{token}" for token in added[-300:])]
    whole = [encoder.encode(text, special).ids for text in probes for special in (True, False)]
    return whole + [encoder.encode_plain(text) for text in PROBES]
