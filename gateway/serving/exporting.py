"""A conversation's branches as training samples, in the shape of `schemas.conversations`.

Every branch repeats the ids that it shares with the others, so an export can be far larger than
its records. Each of its lists is therefore an iterator, which unpacks a little at a time.
"""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy
from numpy.typing import NDArray

from gateway.conversations.sample_tree import SampleTree
from gateway.conversations.samples import Sample
from gateway.conversations.turns import ID_TYPE, LOGPROB_TYPE, Ids, Turn
from gateway.engines.experts import ExpertRows
from gateway.serving.long_values import PIECE_BYTES, LongValues

_UNPACKED_AT_ONCE = 4096

Runs = Iterator[Iterable[Any]]


@dataclass(frozen=True, slots=True)
class _Step:
    """A turn in its place on one branch."""

    turn: Turn
    ids: Ids
    sample: Sample
    start: int
    end: int
    is_trained: bool


def export(samples: SampleTree, long_values: LongValues, *, mask_shared: bool) -> dict[str, Any]:
    """With `mask_shared`, a turn has a mask of 1 only in the first branch that has it."""

    def branches() -> Iterator[dict[str, Any]]:
        trained: set[str] = set()
        for leaf in samples.tree.leaves():
            path = samples.tree.path_to(leaf)
            masked = trained.intersection(turn.id for turn in path)
            yield _Branch(samples, path, masked).value(long_values)
            if mask_shared:
                trained.update(turn.id for turn in path)

    return {"metadata": samples.metadata(), "branches": long_values.one_by_one(branches())}


class _Branch:
    def __init__(self, samples: SampleTree, path: list[Turn], masked: set[str]) -> None:
        self._samples = samples
        self._path = path
        self._masked = masked
        self._length = sum(samples.lengths[turn.id] for turn in path)

    def value(self, long_values: LongValues) -> dict[str, Any]:
        path, length = self._path, self._length
        own = [self._samples.samples[turn.id] for turn in path]
        modes = {sample.logprobs_mode for sample in own}

        def column(runs_of: Callable[[_Step], Runs], values_each: int = 2) -> Any:
            values = chain.from_iterable(run for step in self._steps() for run in runs_of(step))
            return long_values.list(values, length, values_each)

        masks = None
        if any(sample.mask_sizes for sample in own):
            widest = max(numpy.frombuffer(s.mask_sizes, ID_TYPE).max(initial=1) for s in own)
            masks = column(_sampling_masks, int(widest) + 1)
        experts = self._samples.experts(path, length - 1) if path[-1].has_experts else None
        spans = chain.from_iterable(map(_weight_versions, self._steps()))
        return {
            "token_ids": column(_token_ids),
            "mask": column(_mask),
            "logprobs": column(_logprobs),
            "logprobs_mode": modes.pop() if len(modes) == 1 else None,
            "weight_versions": long_values.list(spans, len(path), 16),
            "sampling_masks": masks,
            "routed_experts": experts and long_values.text(_base64(_npy(experts))),
            "turns": long_values.one_by_one(map(self._turn, self._steps())),
        }

    def _steps(self) -> Iterator[_Step]:
        end = 0
        for turn in self._path:
            ids, sample = self._samples.tree.ids_of(turn), self._samples.samples[turn.id]
            start = end + _count(ids.prompt)
            end = start + _count(ids.sampled)
            yield _Step(turn, ids, sample, start, end, turn.id not in self._masked)

    def _turn(self, step: _Step) -> dict[str, Any]:
        turn, sample = step.turn, step.sample
        return {
            "id": turn.id,
            "parent": turn.parent,
            "response_id": sample.response_id,
            "start": step.start,
            "end": step.end,
            "finish_reason": turn.finish_reason,
            "adapter": sample.adapter,
            "sampling": self._samples.sampling(turn),
            "logprobs_mode": sample.logprobs_mode,
            "metadata": self._samples.metadata(turn.id),
        }


def _token_ids(step: _Step) -> Runs:
    yield from _unpacked(step.ids.prompt, ID_TYPE)
    yield from _unpacked(step.ids.sampled, ID_TYPE)


def _mask(step: _Step) -> Runs:
    yield repeat(0, _count(step.ids.prompt))
    yield repeat(int(step.is_trained), _count(step.ids.sampled))


def _logprobs(step: _Step) -> Runs:
    yield repeat(0.0, _count(step.ids.prompt))
    yield from _unpacked(step.ids.logprobs, LOGPROB_TYPE)


def _sampling_masks(step: _Step) -> Runs:
    sizes = chain.from_iterable(_unpacked(step.sample.mask_sizes, ID_TYPE))
    ids = chain.from_iterable(_unpacked(step.sample.mask_ids, ID_TYPE))
    yield repeat(None, _count(step.ids.prompt))
    if step.sample.mask_sizes:
        yield ([*islice(ids, size)] or None for size in sizes)
    else:
        yield repeat(None, _count(step.ids.sampled))


def _weight_versions(step: _Step) -> Iterator[dict[str, Any]]:
    count = step.end - step.start
    for version, start, end in step.sample.weight_versions or [(None, 0, count)]:
        if start < (end := min(end, count)):
            yield {"version": version, "start": step.start + start, "end": step.start + end}


def _npy(arrays: list[NDArray[Any]]) -> Iterator[bytes]:
    """The file of the array that they join to."""
    yield ExpertRows.of(arrays[0][:0]).npy_header(sum(map(len, arrays)))
    for rows in arrays:
        values = rows.reshape(-1)
        for start in range(0, len(values), PIECE_BYTES):
            yield values[start : start + PIECE_BYTES].tobytes()


def _base64(pieces: Iterable[bytes]) -> Iterator[str]:
    left = b""
    for piece in pieces:
        data = left + piece
        whole = len(data) // 3 * 3
        left = data[whole:]
        yield b64encode(data[:whole]).decode()
    yield b64encode(left).decode()


def _count(packed_ids: memoryview) -> int:
    return len(packed_ids) // 4


def _unpacked(data: memoryview, kind: str) -> Runs:
    values = numpy.frombuffer(data, kind)
    for start in range(0, len(values), _UNPACKED_AT_ONCE):
        yield values[start : start + _UNPACKED_AT_ONCE].tolist()
