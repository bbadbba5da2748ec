"""What each id means, as bytes. A tokenizer's decoder pipeline is applied here once, at load."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

DecoderStep = Mapping[str, Any]
Shortcuts = dict[int, tuple[str, bytes, list[str | None], "Shortcuts"]]
"""For an id: the text that it releases, and then a stream's `_pending`, `_ready`, `_shortcuts`."""


class UnsupportedTokenizerError(ValueError):
    """The tokenizer's text cannot be made one token at a time by any rule that we know."""


@dataclass(frozen=True, slots=True)
class Table:
    """The bytes of every id of one tokenizer, and which ids are special."""

    data: list[bytes]
    """The bytes of each id, anywhere but at the start of a text."""
    opening: Callable[[int], bytes] | None
    """The bytes of an id that opens a text, for pipelines where they differ. It must pickle."""
    special: frozenset[int]


@dataclass(slots=True)
class View:
    """A table with some special ids skipped, and the caches that all its streams share."""

    table: Table
    data: list[bytes]
    """As the table's, but empty for a skipped id."""
    ready: list[str | None]
    """The text of each id that leaves no character open, once a stream has met it."""
    unready: list[str | None]
    """As long as `ready`, and all None. A stream reads this one when it has state to consult."""
    kept: frozenset[int] = frozenset()
    """Special ids that are shown although the others are skipped."""
    shortcuts: dict[bytes, Shortcuts] = field(default_factory=dict)
    """By a stream's unfinished bytes: what ids have been seen to do after them."""
    room: int = 1 << 16
    """How many more shortcuts may be kept."""

    @classmethod
    def of(cls, table: Table) -> View:
        return cls(table, table.data, [None] * len(table.data), [None] * len(table.data))

    def skipping_all_but(self, kept: frozenset[int]) -> View:
        data = self.data.copy()
        for token_id in self.table.special - kept:
            data[token_id] = b""
        return View(self.table, data, self.unready.copy(), self.unready, kept)

    def bytes_of(self, token_id: int) -> bytes:
        if token_id < 0:
            raise ValueError(f"A token id cannot be negative: {token_id}")
        return self.data[token_id] if token_id < len(self.data) else b""

    def join(self, token_ids: Sequence[int]) -> bytes:
        """The bytes of a whole text."""
        data = self.data
        try:
            pieces = [data[i] for i in token_ids if i >= 0]
        except IndexError:
            pieces = []
        if len(pieces) < len(token_ids):  # Some id is outside the table.
            pieces = list(map(self.bytes_of, token_ids))
        if self.table.opening and any(pieces):
            first = next(position for position, piece in enumerate(pieces) if piece)
            pieces[first] = self.table.opening(token_ids[first])
        return b"".join(pieces)


def build_table(
    decoder: DecoderStep | None,
    vocabulary: Mapping[str, int],
    added: Mapping[int, str],
    special: Collection[int],
) -> Table:
    """Apply `decoder`, as tokenizer.json writes it, to the base vocabulary and the added tokens."""
    steps = _flatten(decoder)
    kinds = [step["type"] for step in steps]
    pieces = {token_id: piece for piece, token_id in vocabulary.items()}
    data = [b""] * (max(max(pieces, default=0), max(added, default=0)) + 1)
    opening: Callable[[int], bytes] | None = None

    if kinds == ["ByteLevel"]:
        for token_id, piece in pieces.items():
            data[token_id] = _byte_level(piece)
        for token_id, content in added.items():
            if token_id in special or token_id not in pieces:
                data[token_id] = content.encode()
    elif kinds == ["WordPiece"]:
        pieces.update(added)
        for token_id, piece in pieces.items():
            data[token_id] = _word_piece(piece, steps[0], first=False)
        opening = partial(_first_word_piece, pieces, steps[0])
    elif _is_sentencepiece(steps):
        pieces.update(added)
        replacements = [_replacement(step) for step in steps if step["type"] in _REPLACING]
        for token_id, piece in pieces.items():
            if "ByteFallback" in kinds and _BYTE_TOKEN.fullmatch(piece):
                data[token_id] = bytes.fromhex(piece[3:5])
                special = {*special} - {token_id}  # Skipping it would drop part of a character.
                continue
            for old, new in replacements:
                piece = piece.replace(old, new)
            data[token_id] = piece.encode()
        if any(map(_strips_space, steps)):
            opening = partial(_without_space, data)
    else:
        raise UnsupportedTokenizerError(
            f"The decoder pipeline [{', '.join(kinds) or 'none'}] is not supported. Supported: "
            "ByteLevel, WordPiece, Metaspace, and Replace with ByteFallback, Fuse and Strip."
        )
    return Table(data, opening, frozenset(special))


def _first_word_piece(pieces: Mapping[int, str], step: DecoderStep, token_id: int) -> bytes:
    return _word_piece(pieces[token_id], step, first=True)


def _without_space(data: Sequence[bytes], token_id: int) -> bytes:
    return data[token_id].removeprefix(b" ")


def _flatten(decoder: DecoderStep | None) -> list[DecoderStep]:
    if decoder is None:
        return []
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _flatten(inner)]
    return [decoder]


# ByteLevel writes a printable byte as itself, and the others, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted({*range(0x100)} - {*_PRINTABLE})
_LETTER_TO_BYTE = [code if code in _PRINTABLE else 0xFFFF for code in range(0x100)] + _UNPRINTABLE


def _byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_LETTER_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:  # A piece with a letter outside that alphabet is its own text.
        return piece.encode()


_WORD_PIECE_CLEANUP = [
    *((f" {tail}", tail) for tail in ".?!,"),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" do not", " don't"),
    *((f" {tail}", tail) for tail in ("'s", "'ve", "'re")),
]


def _word_piece(piece: str, step: DecoderStep, *, first: bool) -> bytes:
    if not first:
        prefix = step["prefix"]
        piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
    if step["cleanup"]:
        for old, new in _WORD_PIECE_CLEANUP:
            piece = piece.replace(old, new)
    return piece.encode()


_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_REPLACING = ("Replace", "Metaspace")
# The order matters: a Strip before Fuse, for one, would act on every token.
_SENTENCEPIECE_ORDER = re.compile(
    r"(Replace )*(Metaspace (ByteFallback )?(Fuse )?|(ByteFallback )?(Fuse (Strip )?)?)"
)


def _is_sentencepiece(steps: list[DecoderStep]) -> bool:
    order = "".join(f"{step['type']} " for step in steps)
    return bool(steps and _SENTENCEPIECE_ORDER.fullmatch(order)) and not any(
        (step["type"] == "Replace" and "String" not in step["pattern"])
        or (step["type"] == "Strip" and (step["content"], step["stop"]) != (" ", 0))
        or (step["type"] == "Strip" and step["start"] > 1)
        for step in steps
    )


def _replacement(step: DecoderStep) -> tuple[str, str]:
    if step["type"] == "Metaspace":
        return step["replacement"], " "
    return step["pattern"]["String"], step["content"]


def _strips_space(step: DecoderStep) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["start"])
