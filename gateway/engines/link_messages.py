"""The messages between two tokenwire processes, and how to read one that may be huge or wrong.

Every message is msgpack. The engine sends a `Hello`, then a `Step` for each of its steps. The
gateway sends lists of commands: a request to submit, or the id of one to abort.

One byte of msgpack can become an object of sixty, and a decoder never lets the event loop run. So
a message is first cut into its parts, and a long part is measured before it is decoded. A part that
is wrong fails only its own request. One that names no request raises, and that ends the link.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
import numpy
from msgspec import Raw
from msgspec.msgpack import Decoder, decode

from gateway.engines.base import UNREADABLE, CacheReport, Delta, EngineRequest, PackedScores
from gateway.pacing import take_turn
from schemas.limits import MAX_SCHEMA_BYTES, MAX_TAG_BYTES

PATH = "/v1/link"
VERSION = 1
"""Both ends must have the same. Increase it when one release cannot read another's messages."""

PACKED_SCORES = "packed_scores"
"""A query parameter by which a gateway says that it reads `PackedScores`."""

CACHE_REPORTS = "cache_reports"
"""One by which it asks for cache reports. An earlier gateway would take each for a sign of work."""

STATES = "states"
"""One by which it asks for each `PoolState`, and for the `Origin` of every request's ids."""

SHORT_BYTES = 1 << 16
"""Whatever this much holds, it is decoded in a few milliseconds."""

MAX_STEP_BYTES = 64 << 20
UNDECODABLE = (ValueError, RecursionError)

_MAX_PARTS = 1 << 17
_MAX_FIELDS = 32
_MAX_DELTA_BYTES = 1 << 20  # Not counting packed scores.
_NIL = Raw(b"\xc0")
_COUNT_BYTES = {0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4}


class PoolState(msgspec.Struct, frozen=True):
    """What the engines behind a link have in common."""

    is_paused: bool = False
    """Whether a request would have to wait."""
    may_be_frozen: bool = False
    """Whether any of them is paused."""
    cache_resets: int = 0
    logprobs_mode: str | None = None


class Hello(msgspec.Struct):
    """The engine's first message."""

    version: int
    model: Raw
    """A `ModelInfo`, read only once the version is known to match."""
    max_message_bytes: int
    weight_version: str | None
    settings: list[str] = []
    """The fields of `Sampling` that it reads. It would skip any other without a word."""
    state: PoolState | None = None
    """An earlier engine tells none, nor any origin."""


class Step(msgspec.Struct, array_like=True):
    """What the engine has for this gateway's requests. With no deltas: a state or a report."""

    weight_version: str | None
    deltas: list[Delta]
    report: CacheReport | None = None
    state: PoolState | None = None


class BadCommand(msgspec.Struct):
    """A request of which only the id could be read."""

    id: str
    reason: str


class _RequestParts(msgspec.Struct):
    id: str = ""
    prompt: Raw = _NIL
    sampling: Raw = _NIL


class _SamplingParts(msgspec.Struct):
    structured_outputs: Raw = _NIL


class _GrammarParts(msgspec.Struct, forbid_unknown_fields=True):
    json: Annotated[str, msgspec.Meta(max_length=MAX_SCHEMA_BYTES)] | None = None
    json_object: bool | None = None
    regex: Annotated[str, msgspec.Meta(max_length=MAX_SCHEMA_BYTES)] | None = None
    grammar: Annotated[str, msgspec.Meta(max_length=MAX_SCHEMA_BYTES)] | None = None
    structural_tag: Annotated[str, msgspec.Meta(max_length=MAX_TAG_BYTES)] | None = None


class _StepParts(msgspec.Struct, array_like=True):
    weight_version: str | None
    deltas: Raw


class _DeltaParts(msgspec.Struct, array_like=True):
    request_id: str
    token_ids: Raw = _NIL
    finish_reason: Raw = _NIL
    infos: Raw = _NIL
    prompt_scores: Raw = _NIL


decode_step = Decoder(Step).decode
_decode_command = Decoder(EngineRequest | str).decode
_decode_delta = Decoder(Delta).decode


async def read_commands(
    message: bytes, context_length: int
) -> AsyncIterator[EngineRequest | BadCommand | str]:
    for part in _split(message):
        await take_turn()
        command: EngineRequest | BadCommand | str
        try:
            if len(part) > SHORT_BYTES:
                await _measure_request(part, context_length)
            command = _decode_command(part)
        except UNDECODABLE as error:
            await take_turn()
            reason = f"The engine cannot read this request: {str(error)[:200]}."
            command = BadCommand(_request_parts(part).id, reason)
        yield command


async def read_step(message: bytes) -> AsyncIterator[Step]:
    """A message that is too long to decode at once, or is wrong somewhere, as shorter steps."""
    step = decode(message, type=_StepParts)
    await take_turn()
    deltas: list[Delta] = []
    size = 0
    for part in _split(step.deltas):
        if size > SHORT_BYTES:
            yield Step(step.weight_version, deltas)
            deltas, size = [], 0
            await take_turn()
        deltas.append(await _read_delta(part))
        size += len(part) + 64
    yield Step(step.weight_version, deltas)


async def _read_delta(part: Raw) -> Delta:
    try:
        if len(part) > _MAX_DELTA_BYTES:
            await take_turn()
            scores = decode(part, type=_DeltaParts).prompt_scores
            if len(part) - len(scores) > _MAX_DELTA_BYTES or _count(scores) > _MAX_FIELDS:
                raise ValueError("a delta is too long")
            await take_turn()
            decode(scores, type=PackedScores)
            await take_turn()
        return _decode_delta(part)
    except UNDECODABLE:
        await take_turn()
        return Delta(decode(part, type=_DeltaParts).request_id, [], failure=UNREADABLE)


def are_sound(scores: PackedScores) -> bool:
    """Whether the bytes hold ids and logprobs, which a decoder cannot see."""
    ids = numpy.frombuffer(scores.ids, "<i4")
    logprobs = numpy.frombuffer(scores.logprobs, "<f8")
    return bool(ids.min(initial=0) >= -1 and numpy.isfinite(logprobs).all())


async def _measure_request(part: Raw, context_length: int) -> None:
    """Raise unless all that is long in it is a prompt that could fit, and a schema."""
    request = _request_parts(part)
    if (length := _count(request.prompt)) > context_length:
        raise ValueError(f"its prompt has {length} tokens, and the context {context_length}")
    if _count(request.sampling) > _MAX_FIELDS:
        raise ValueError("it has too many settings")
    await take_turn()
    grammar = decode(request.sampling, type=_SamplingParts).structured_outputs
    if len(part) - len(request.prompt) - len(grammar) > SHORT_BYTES or _count(grammar) > 2:
        raise ValueError("its settings are too long")
    await take_turn()
    decode(grammar, type=_GrammarParts | None)
    await take_turn()


def _request_parts(part: Raw) -> _RequestParts:
    if _count(part) > _MAX_FIELDS:
        raise ValueError("a request has too many fields")
    return decode(part, type=_RequestParts)


def _split(array: bytes | Raw) -> list[Raw]:
    if _count(array) > _MAX_PARTS:
        raise ValueError(f"a message has over {_MAX_PARTS} parts")
    return decode(array, type=list[Raw])


def _count(value: bytes | Raw) -> int:
    """How many items an array or a map has, from its first bytes. 0 for any other value."""
    head = bytes(memoryview(value)[:5]) or bytes(1)
    if 0x80 <= head[0] <= 0x9F:
        return head[0] & 0x0F
    return int.from_bytes(head[1 : 1 + _COUNT_BYTES.get(head[0], 0)])
