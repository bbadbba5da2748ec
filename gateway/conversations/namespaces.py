"""Which of a store's conversations and replies belong to which model.

A model is its served name and its tokenizer's vocabulary, wherever its weights lie. A store gives
each model one namespace for good, and no namespace to two. It is spelled as the path that the
model first had, since that is where releases that knew only paths read and write.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from weakref import WeakKeyDictionary

import msgspec
import numpy

from detok import TextTooLongError, Tokenizer
from gateway.chat.messages import Message, Text
from gateway.conversations.digests import keys_of
from gateway.conversations.turns import ID_TYPE, Turn, ids_in, turn_of

_IDS_READ_BACK = 512
_LONGEST_TRIMMED = 256
_LONGEST_REPLY = 16384
_PROOFS_PER_MISS = 8
"""A few replies miss with the right tokenizer too, such as one that continues a long text."""
_IDS_MARKED = 4096
_marks = WeakKeyDictionary[Tokenizer, int]()


@dataclass(frozen=True, slots=True)
class StoredModel:
    """What a store needs to know of a model."""

    name: str
    path: str
    tokenizer: Tokenizer
    chosen_namespace: str | None = None
    """The operator's choice."""

    @property
    def key(self) -> tuple[str, int]:
        """Tells models apart in this process, where a name may return with another tokenizer."""
        tokenizer = self.tokenizer
        if tokenizer not in _marks:  # A sample, as `vocabulary_digest` would hold the event loop.
            ids = range(0, tokenizer.vocab_size, tokenizer.vocab_size // _IDS_MARKED + 1)
            sample = (*map(tokenizer.token_bytes, ids), *tokenizer.added_tokens.items())
            _marks[tokenizer] = hash((tokenizer.vocab_size, sample))
        return self.name, _marks[tokenizer]


class Namespaces:
    """Those of a store that ends with its process.

    A shared store has a subclass, which may raise an `UnavailableError`.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], str] = {}

    async def of(self, model: StoredModel) -> str:
        if (key := model.key) not in self._known:
            is_taken = model.path in self._known.values()
            self._known[key] = sha256(repr(key).encode()).hexdigest() if is_taken else model.path
        return self._known[key]


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """The same for tokenizers in which each id stands for the same bytes. It must never change."""
    tokens = [tokenizer.token_bytes(token_id) for token_id in range(tokenizer.vocab_size)]
    return sha256(msgspec.msgpack.encode(tokens)).hexdigest()[:32]


def are_from(records: Iterable[bytes], tokenizer: Tokenizer, *, is_likely: bool) -> bool:
    """Whether records that name no tokenizer were made with this one.

    A record has a reply's ids and the digest of its text, so decoding them is a test. Tokenizers
    may share some ids, so nearly all must pass it. A reply with reasoning or calls cannot be
    tested. If there are no others, it is enough that this `is_likely`, or that most prompts' texts
    are encoded to the same ids again.
    """
    tests, prompts = [], []
    for record in records:
        try:
            turn, ids = turn_of(record), ids_in(record)
            prompt = numpy.frombuffer(ids.prompt, ID_TYPE)[-_IDS_READ_BACK:].tolist()
            sampled = numpy.frombuffer(ids.sampled, ID_TYPE).tolist()
        except ValueError:
            continue
        is_plain = turn.asked and not turn.details and not _says(turn, "")
        if is_plain and len(sampled) <= _LONGEST_REPLY:
            tests.append(any(_says(turn, text) for text in _readings(prompt, sampled, tokenizer)))
        prompts.append(_reads_back(prompt, tokenizer))
    if tests:
        is_exact = is_likely and any(tests) and all(prompts)
        return is_exact or tests.count(True) >= _PROOFS_PER_MISS * tests.count(False)
    return is_likely or prompts.count(True) > prompts.count(False)


def _readings(prompt: list[int], sampled: list[int], tokenizer: Tokenizer) -> Iterator[str]:
    """What the client may have got: all of it, less a stop string or markup, or after its start."""
    before, markup = tokenizer.decode(prompt), set(tokenizer.added_tokens.values())
    answer = max((at for at, each in enumerate(sampled[:-1], 1) if each in markup), default=0)
    for ids, skips in ((sampled, True), (sampled[answer:], True), (sampled, False)):
        text = tokenizer.decode(ids, skip_special_tokens=skips)
        yield from (text[:end] for end in range(len(text), 0, -1)[:_LONGEST_TRIMMED])
        yield from (text[start:] for start in range(len(text))[:_LONGEST_TRIMMED])
        yield from (before[start:] + text for start in range(len(before)))


def _says(turn: Turn, text: str) -> bool:
    return keys_of(turn.asked, [Message("assistant", (Text(text),))])[-1] == turn.key


def _reads_back(ids: list[int], tokenizer: Tokenizer) -> bool:
    """Its first ids are not compared, as they may have been cut from a longer word."""
    text = tokenizer.decode(ids, skip_special_tokens=False)
    unspaced, present = text, set(ids)
    for token, token_id in tokenizer.added_tokens.items():
        if token_id in present:  # SentencePiece may put a space of its own after each.
            unspaced = unspaced.replace(f"{token} ", token)
    try:
        encodings = [tokenizer.encode(each, add_special_tokens=False) for each in {text, unspaced}]
    except TextTooLongError:
        return False
    compared = len(ids) * 3 // 4
    return compared > 0 and any(again[-compared:] == ids[-compared:] for again in encodings)
