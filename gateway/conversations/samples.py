"""What a trainer needs of a turn beside its ids: who asked, how it was sampled, and by what.

A record holds this as one `Sample`, which matching and extending never read.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy
from numpy.typing import NDArray

from gateway.engines.experts import NPY_HEADER_BYTES, read_npy_header

NEUTRAL_SAMPLING: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "logit_bias": None,
    "allowed_token_ids": None,
    "constrained": False,
    "max_tokens": None,
    "min_tokens": 0,
    "ignore_eos": False,
    "stop": [],
    "stop_token_ids": [],
}
"""The settings that a sample tells. It stores only those that differ from these: change none."""
_NOTHING = memoryview(b"")


class Experts(msgspec.Struct, gc=False):
    """The routed experts of a branch's ids, from the one at `start` on, as an array's bytes."""

    start: int
    dtype: str
    shape: list[int]
    data: memoryview

    @classmethod
    def of(cls, npy: bytes, start: int, end: int) -> Experts | None:
        """Rows `start` to `end` of an engine's `.npy` file, or None if it has no such rows."""
        if (header := read_npy_header(npy[:NPY_HEADER_BYTES])) is None:
            return None
        kind, offset = header
        data = memoryview(npy)[offset + start * kind.row_bytes : offset + end * kind.row_bytes]
        if len(data) != (end - start) * kind.row_bytes:
            return None
        return cls(start, kind.dtype, [end - start, kind.layers, kind.per_layer], data)

    def rows(self) -> NDArray[Any]:
        return numpy.frombuffer(self.data, self.dtype).reshape(self.shape)


class Sample(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    """The defaults stand for a turn that was stored before there were samples."""

    response_id: str | None = None
    adapter: str | None = None
    sampling: bytes = b""
    """A JSON object. Only a request's first choice holds this and `metadata`."""
    metadata: bytes = b""
    seed: int | None = None
    weight_versions: list[tuple[str | None, int, int]] = []
    """A version, a start and an end, in positions of the sampled ids."""
    logprobs_mode: str | None = None
    mask_sizes: memoryview = _NOTHING
    """For each sampled id, how many of `mask_ids` are its sampling mask. Both are uint32."""
    mask_ids: memoryview = _NOTHING
    experts: Experts | None = None
    """Only the rows that neither the parent's branch nor the first choice holds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestFacts:
    """What the samples of all of a request's choices say of that request."""

    response_id: str | None = None
    adapter: str | None = None
    sampling: dict[str, Any] | None = None
    """With at least the keys of `NEUTRAL_SAMPLING`."""
    metadata: bytes = b""
    seeds: Sequence[int | None] = ()
    """One for each choice."""
    stop: Sequence[str] = ()


class Note(msgspec.Struct, gc=False):
    """Metadata that was attached later. It is stored as JSON."""

    turns: list[str]
    """Empty for the conversation as a whole."""
    metadata: dict[str, msgspec.Raw]


Metadata = dict[str, msgspec.Raw]
_NULL = msgspec.Raw(b"null")

decode_object = msgspec.json.Decoder(Metadata).decode
decode_sample = msgspec.msgpack.Decoder(Sample).decode
decode_note = msgspec.json.Decoder(Note).decode


def encode_sampling(settings: dict[str, Any]) -> bytes:
    neutral = NEUTRAL_SAMPLING.items()
    return msgspec.json.encode({k: settings[k] for k, value in neutral if settings[k] != value})


def merge(metadata: Metadata, changes: Metadata) -> None:
    """Each key of `changes` replaces that key, and null removes it."""
    for key, value in changes.items():
        if value == _NULL:
            metadata.pop(key, None)
        else:
            metadata[key] = value
