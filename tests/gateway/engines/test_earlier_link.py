"""The link with the last release at either end. `link_runs.py` recorded what that one sends."""

import json
from typing import Literal

import msgspec
import pytest

from gateway.engines.base import PAUSED, Delta, TokenInfo
from gateway.engines.link_messages import PATH
from harness.scripted import chain
from tests.gateway.engines.link_runs import PROMPT, RECORDINGS
from tests.gateway.engines.peers import ask, encode, ids_of, scripted_link
from tests.gateway.engines.test_stock_updates import Stream, until
from tests.support.loops import in_a_loop
from tests.support.memory_gateway import MemoryGateway

pytestmark = pytest.mark.parametrize(
    "recording", [json.loads(file.read_text()) for file in RECORDINGS.iterdir()], ids=lambda _: ""
)


# What the last release decodes an engine's messages into.
class EarlierInfo(msgspec.Struct, array_like=True):
    logprob: float
    top: list[tuple[int, float]]
    rank: int | None = None


class EarlierFailure(msgspec.Struct, array_like=True):
    fault: Literal["refused", "unavailable", "broke", "local"]
    message: str


class EarlierDelta(msgspec.Struct, array_like=True):
    request_id: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "repetition"] | None = None
    infos: list[EarlierInfo] | None = None
    prompt_scores: None = None
    failure: EarlierFailure | None = None
    cached_tokens: int | None = None


class EarlierStep(msgspec.Struct, array_like=True):
    weight_version: str | None
    deltas: list[EarlierDelta]
    report: dict[str, int] | None = None


def test_an_earlier_gateway_waits_out_a_pause_and_reads_all_that_is_new(toy, recording):
    with MemoryGateway(toy) as gateway:
        (engine,) = gateway.engines
        masked = Delta("", [7], infos=[TokenInfo(-1.0, [], 1, [7, 8])])
        engine.script = [masked, lambda: engine.note_weights("new"), 8, PAUSED]
        link = gateway.open_websocket(PATH, "version=1&packed_scores=1")
        gateway.call(lambda: engine.note_pause(True))
        link.send(bytes.fromhex(recording["commands"]))
        assert not engine.requests
        gateway.call(lambda: engine.note_pause(False))
    assert msgspec.msgpack.decode(link.messages[0])["version"] == 1
    steps = [msgspec.msgpack.decode(message, type=EarlierStep) for message in link.messages[1:]]
    assert all(step.deltas for step in steps)  # It would take an empty one for a lost report.
    deltas = [delta for step in steps for delta in step.deltas]
    assert (ids_of(deltas), deltas[-1].failure.fault) == ([7, 8], "unavailable")
    assert steps[-1].weight_version == "new"


@in_a_loop
async def test_an_earlier_engine_serves(recording):
    async with scripted_link(hello=bytes.fromhex(recording["hello"])) as (engine, socket):
        deltas = ask(engine, "a", PROMPT, max_tokens=3, logprobs=1)
        (ours,) = msgspec.msgpack.decode(await socket.receive_bytes())
        _, theirs = msgspec.msgpack.decode(bytes.fromhex(recording["commands"]))
        assert theirs.pop("sampling").items() <= ours.pop("sampling").items()
        assert theirs.items() <= ours.items()
        for step in recording["steps"]:
            await socket.send_bytes(bytes.fromhex(step))
        assert ids_of(await deltas) == chain(PROMPT, 3)
        assert (engine.weight_version, engine.paused, engine.logprobs_mode) == ("1", False, None)


@in_a_loop
async def test_an_earlier_engine_cannot_tell_where_its_weights_changed(recording):
    async with scripted_link(hello=bytes.fromhex(recording["hello"])) as (engine, socket):
        stream = Stream(engine)
        for version in ("1", "2"):
            await socket.send_bytes(encode(EarlierStep(version, [EarlierDelta("a", [7])])))
        await until(lambda: len(stream.ids) == 2)
    assert stream.versions == [None, "2"]
