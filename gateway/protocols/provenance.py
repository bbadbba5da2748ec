"""What made an output, under vLLM's names: the fields that a trainer reads beside the ids."""

from __future__ import annotations

from base64 import b64encode
from itertools import chain
from typing import Any

from gateway.engines.experts import NPY_HEADER_BYTES, read_npy_header
from gateway.generation.job import Job, Update, WeightSpan
from gateway.serving.long_values import LongValues

_PIECE_BYTES = 48 << 10
"""A multiple of 3, so that pieces of base64 can be joined."""


def weight_versions(update: Update) -> list[WeightSpan] | None:
    """Only a choice's last update has them, and they cover its whole output."""
    return update.provenance.weight_versions if update.provenance else None


def routed_experts(update: Update, job: Job, start: int, long_values: LongValues) -> Any:
    """A `.npy` file in base64, with the rows from the prompt's id at `start` on. Or None."""
    if update.provenance is None or (file := update.provenance.routed_experts) is None:
        return None
    header = read_npy_header(file[:NPY_HEADER_BYTES])
    assert header is not None
    kind, offset = header
    # The engine is asked for all rows if the turn is recorded.
    unwanted = start - job.requests[0].sampling.routed_experts_prompt_start
    rows = memoryview(file)[offset + unwanted * kind.row_bytes :]
    cut = _PIECE_BYTES - NPY_HEADER_BYTES
    first = kind.npy_header(len(rows) // kind.row_bytes) + rows[:cut]
    if len(rows) <= cut:
        return b64encode(first).decode()
    rest = (bytes(rows[at : at + _PIECE_BYTES]) for at in range(cut, len(rows), _PIECE_BYTES))
    return long_values.text(b64encode(piece).decode() for piece in chain([first], rest))


def sampling_mask(update: Update, long_values: LongValues) -> Any:
    """A list of ids for each id of the update, or None if the engine tells no masks."""
    first = next(iter(update.infos), None) if update.infos else None
    if first is None or first.sampling_mask is None:
        return None
    infos = update.infos or ()
    masks = (info.sampling_mask for info in infos)
    # With top-p the first may have one id, and the next as many as top-k allows.
    return long_values.list(masks, len(infos), max(len(first.sampling_mask), 64))
