"""A conversation's branches as training samples.

Every branch repeats the ids that it shares with the others, so an export can be far larger than
its records. Each of its lists is therefore an iterator, which unpacks a little at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from typing import Any

import numpy

from gateway.conversations.turns import ID_TYPE, LOGPROB_TYPE, Ids, Tree, Turn

_UNPACKED_AT_ONCE = 4096

Runs = Iterator[Iterable[float]]


def branches(tree: Tree) -> Iterator[dict[str, Iterator[Any]]]:
    """Each has the keys of `schemas.conversations.Branch`."""
    for leaf in tree.leaves():
        path = tree.path_to(leaf)
        yield {
            "token_ids": _column(tree, path, _token_ids),
            "mask": _column(tree, path, _mask),
            "logprobs": _column(tree, path, _logprobs),
            "turns": _spans(tree, path),
        }


def _column(tree: Tree, path: list[Turn], runs_of: Callable[[Ids], Runs]) -> Iterator[float]:
    return chain.from_iterable(run for turn in path for run in runs_of(tree.ids_of(turn)))


def _token_ids(ids: Ids) -> Runs:
    yield from _unpacked(ids.prompt, ID_TYPE)
    yield from _unpacked(ids.sampled, ID_TYPE)


def _mask(ids: Ids) -> Runs:
    yield repeat(0, _count(ids.prompt))
    yield repeat(1, _count(ids.sampled))


def _logprobs(ids: Ids) -> Runs:
    yield repeat(0.0, _count(ids.prompt))
    yield from _unpacked(ids.logprobs, LOGPROB_TYPE)


def _spans(tree: Tree, path: list[Turn]) -> Iterator[dict[str, Any]]:
    end = 0
    for turn in path:
        ids = tree.ids_of(turn)
        start = end + _count(ids.prompt)
        end = start + _count(ids.sampled)
        yield {"start": start, "end": end, "finish_reason": turn.finish_reason}


def _count(packed_ids: memoryview) -> int:
    return len(packed_ids) // 4


def _unpacked(data: memoryview, kind: str) -> Runs:
    values = numpy.frombuffer(data, kind)
    for start in range(0, len(values), _UNPACKED_AT_ONCE):
        yield values[start : start + _UNPACKED_AT_ONCE].tolist()
