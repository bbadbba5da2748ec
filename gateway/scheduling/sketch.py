"""A sample of a prompt's ids, from which two prompts' common prefix can be told.

Reading every id of a long prompt takes milliseconds. A sketch has all of the first 128 ids, and
then 64 evenly spaced ones from each doubling of the length. So it has 740 of 100,000, and it places
a difference to within 2% of its position. A change of a few ids that moves no later id can be
missed. That costs only a wrong guess at what is cached: the engine compares every id itself.
"""

from __future__ import annotations

import struct
import zlib
from functools import cache

from gateway.engines.base import EngineRequest

SAMPLE_BYTES = 4
_PER_DOUBLING = 64


def sketch_of(request: EngineRequest) -> bytes:
    """The first sample stands for the adapter and the salt, as those share no cached prefix."""
    prompt = request.prompt
    samples = [zlib.crc32(repr((request.adapter, request.cache_salt)).encode())]
    samples += prompt[:_PER_DOUBLING]
    start = _PER_DOUBLING
    while start < len(prompt):
        samples += prompt[start : 2 * start : start // _PER_DOUBLING]
        start *= 2
    return struct.pack(f"{len(samples)}I", *samples)


@cache
def tokens_in(sketch_bytes: int) -> int:
    """The most ids that a prompt can have if its sketch is this long."""
    doublings, rest = divmod(max(sketch_bytes // SAMPLE_BYTES - 1, 0), _PER_DOUBLING)
    return (_PER_DOUBLING + rest) << (doublings - 1) if doublings else rest


def common_bytes(one: bytes, other: bytes) -> int:
    """The length of the whole samples with which both start."""
    size = min(len(one), len(other))
    different = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    same = size - (different.bit_length() + 7) // 8
    return same - same % SAMPLE_BYTES
