"""Which of a store's conversations and replies belong to which model.

A model is its served name and its tokenizer's vocabulary, wherever its weights lie. A store gives
each model one namespace for good, and no namespace to two. It is spelled as the path that the
model first had, since that is where releases that knew only paths read and write.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256

import msgspec
import numpy

from detok import TextTooLongError, Tokenizer
from gateway.chat.messages import Message, Text
from gateway.conversations.digests import keys_of
from gateway.conversations.turns import ID_TYPE, Turn, ids_in, turn_of

_IDS_READ_BACK = 512
_LONGEST_STOP = 256
_LONGEST_REPLY = 16384


@dataclass(frozen=True, slots=True)
class StoredModel:
    """What a store needs to know of a model."""

    name: str
    path: str
    tokenizer: Tokenizer


class Namespaces:
    """Those of a store that ends with its process, in which no name changes its tokenizer.

    A shared store has a subclass, which may raise an `UnavailableError`.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    async def of(self, model: StoredModel) -> str:
        is_first = self._names.setdefault(model.path, model.name) == model.name
        return model.path if is_first else sha256(model.name.encode()).hexdigest()


def vocabulary_digest(tokenizer: Tokenizer) -> str:
    """The same for tokenizers in which each id stands for the same bytes. It must never change."""
    tokens = [tokenizer.token_bytes(token_id) for token_id in range(tokenizer.vocab_size)]
    return sha256(msgspec.msgpack.encode(tokens)).hexdigest()[:32]


def are_from(records: Iterable[bytes], tokenizer: Tokenizer, *, is_likely: bool) -> bool:
    """Whether records that name no tokenizer were made with this one.

    A record has a reply's ids and the digest of its text, so one that decodes to that text is
    proof. A reply with reasoning or calls proves nothing. If there are no others, it is enough
    that this `is_likely`, or that some prompt's text is encoded to the same ids again.
    """
    is_refuted = False
    for record in records:
        try:
            turn, ids = turn_of(record), ids_in(record)
            prompt = numpy.frombuffer(ids.prompt, ID_TYPE)[-_IDS_READ_BACK:].tolist()
            sampled = numpy.frombuffer(ids.sampled, ID_TYPE).tolist()
        except ValueError:
            continue
        if turn.asked and not turn.details and len(sampled) <= _LONGEST_REPLY:
            if any(
                _says(turn, text) for text in _readings(prompt, sampled, tokenizer) if text.strip()
            ):
                return True
            is_refuted |= not _says(turn, "")
        is_likely = is_likely or _reads_back(prompt, tokenizer)
    return is_likely and not is_refuted


def _readings(prompt: list[int], sampled: list[int], tokenizer: Tokenizer) -> Iterator[str]:
    """What the client may have got: all of it, less a stop string, or after a start of its own."""
    text, before = tokenizer.decode(sampled), tokenizer.decode(prompt)
    yield from (text[:end] for end in range(len(text), 0, -1)[:_LONGEST_STOP])
    yield from (before[start:] + text for start in range(len(before)))
    yield text.rpartition(">")[2]  # After an empty thought.


def _says(turn: Turn, text: str) -> bool:
    return keys_of(turn.asked, [Message("assistant", (Text(text),))])[-1] == turn.key


def _reads_back(ids: list[int], tokenizer: Tokenizer) -> bool:
    """Its first ids are not compared, as they may have been cut from a longer word."""
    text = tokenizer.decode(ids, skip_special_tokens=False)
    try:
        again = tokenizer.encode(text, add_special_tokens=False)
    except TextTooLongError:
        return False
    compared = len(ids) * 3 // 4
    return compared > 0 and again[-compared:] == ids[-compared:]
