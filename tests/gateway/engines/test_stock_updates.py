"""A stock vLLM that somebody else pauses and updates, with no word to the gateway."""

import asyncio
import threading

import aiohttp
import pytest

from gateway.engines import vllm_marks
from gateway.engines.base import PAUSED, Delta, EngineRequest, Fault, Sampling
from gateway.engines.vllm_marks import Output, WeightMarks
from gateway.generation.lineage import Lineage
from harness.scripted import ABORT, HANG, held
from tests.gateway.engines.peers import ask, http_engine
from tests.support.loops import in_a_loop
from tests.support.memory_engine import MemoryEngine


class Stream:
    """What a choice makes of one request's deltas."""

    def __init__(self, engine):
        self.ids, self._lineage = [], Lineage()
        self._lineage.mark(0, engine.weight_version)
        engine.submit(EngineRequest(id="a", prompt=[5], sampling=Sampling(max_tokens=9)), self.hear)

    def hear(self, delta, now):
        self.ids += delta.token_ids
        self.failure = delta.failure
        if delta.origin:
            self._lineage.follow(delta.origin, given=0, first=0, length=len(self.ids))

    @property
    def versions(self):
        spans = self._lineage.spans(len(self.ids))
        return [span.version for span in spans for _ in range(span.start, span.end)]


class Timeline:
    """`WeightMarks` under a clock that the test moves. One id has passed, under the first weights."""

    def __init__(self, monkeypatch):
        self.now = 100.0
        monkeypatch.setattr(vllm_marks, "monotonic", lambda: self.now)
        engine = MemoryEngine("stock")
        engine.script = [HANG]
        self.stream, self.output, self.marks = Stream(engine), Output("a"), WeightMarks(engine)
        self.marks.set_askable(True)
        self.marks.open(self.output)
        self.id_after(0)
        self.answer("default")

    def id_after(self, seconds):
        self.now += seconds
        self.marks.take(self.output, Delta("a", [7]))

    def answer(self, version, is_paused=False):
        self.marks.answer(self.marks.ask(), version, is_paused)

    def stall(self, seconds):
        self.marks.watch_for_silence()
        self.now += seconds


@in_a_loop
async def test_ids_after_a_silence_wait_for_the_version(monkeypatch):
    line = Timeline(monkeypatch)
    line.id_after(0.01)
    assert len(line.stream.ids) == 2
    line.now += 0.05
    line.answer("default", is_paused=True)
    line.id_after(1)
    assert len(line.stream.ids) == 2
    line.answer("new")
    line.id_after(0.01)
    assert line.stream.versions == ["default", "default", "new", "new"]


@in_a_loop
async def test_an_answer_does_not_speak_for_ids_that_came_after_its_ask(monkeypatch):
    line = Timeline(monkeypatch)
    line.now += 0.05
    early = line.marks.ask()
    line.id_after(1)
    line.marks.answer(early, "default", True)
    line.answer("new")
    assert line.stream.versions == ["default", "new"]


@in_a_loop
async def test_an_id_that_was_kept_through_the_load_is_not_taken_for_a_new_one(monkeypatch):
    line = Timeline(monkeypatch)
    line.now += 0.05
    blocked_by_the_load = line.marks.ask()
    line.id_after(0.001)
    line.now += 0.5
    line.marks.answer(blocked_by_the_load, "default", True)
    line.answer("new", is_paused=True)
    line.id_after(0.05)
    line.answer("new")
    assert line.stream.versions == ["default", None, "new"]


@in_a_loop
async def test_a_silence_counts_although_it_came_during_an_ask(monkeypatch):
    line = Timeline(monkeypatch)
    slow = line.marks.ask()
    line.id_after(0.01)
    line.now += 0.5
    line.marks.answer(slow, "new", True)
    line.id_after(0.01)
    line.answer("new")
    slow = line.marks.ask()
    line.id_after(0.01)
    line.id_after(0.5)
    line.marks.answer(slow, "new", True)
    line.answer("newer")
    assert line.stream.versions == ["default", "default", "new", "new", "newer"]


@in_a_loop
async def test_a_change_with_no_silence_has_no_version_until_the_last_chunk(monkeypatch):
    line = Timeline(monkeypatch)
    line.id_after(0.01)
    line.id_after(0.01)
    line.answer("new")
    line.id_after(0.01)
    assert line.stream.versions == ["default", None, None, "new"]
    line.marks.take_last(line.output, Delta("a", [7], "stop"), [(0, "default"), (2, "new")])
    assert line.stream.versions == ["default", "default", "new", "new", "new"]


@pytest.mark.parametrize(("saw_the_pause", "expected"), [(True, "new"), (False, None)])
@in_a_loop
async def test_ids_that_the_gateway_read_late(monkeypatch, saw_the_pause, expected):
    line = Timeline(monkeypatch)
    if saw_the_pause:
        line.now += 0.05
        line.answer("default", is_paused=True)
    line.stall(0.3)
    line.id_after(0)
    line.answer("new")
    assert line.stream.versions == ["default", expected]


@in_a_loop
async def test_ids_that_were_read_late_are_sampled_again_if_they_can_be(monkeypatch):
    line = Timeline(monkeypatch)
    line.output.can_restart = True
    line.stall(0.3)
    line.id_after(0)
    line.answer("new")
    await until(lambda: line.stream.failure)
    assert (line.stream.versions, line.stream.failure) == (["default"], PAUSED)


@pytest.fixture
def server(new_engine):
    server = new_engine()
    server.dev_mode = True
    return server


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def post(server, path):
    async with aiohttp.ClientSession() as trainer, trainer.post(server.url + path) as response:
        assert response.status == 200


@in_a_loop
async def test_an_update_is_placed_with_no_last_chunk(server):
    released = threading.Event()
    server.script = lambda body: held([7, 8, 9, HANG], 2, released)
    async with http_engine(server.url) as engine:
        stream = Stream(engine)
        await until(lambda: len(stream.ids) == 2)
        await post(server, "/pause?mode=keep")
        await until(lambda: engine.paused)
        server.weights = "new"
        await until(lambda: engine.weight_version == "new")
        released.set()
        await post(server, "/resume")
        await until(lambda: len(stream.ids) == 3 and not engine.paused)
    assert stream.versions == ["default", "default", "new"]


@pytest.mark.parametrize("path", ["/pause?mode=abort", "/sleep"])
@in_a_loop
async def test_an_abort_by_a_pause_is_told_as_one(server, path):
    server.script = lambda body: held([7, 8], 1, threading.Event())
    async with http_engine(server.url) as engine:
        deltas = ask(engine, "a", [5])
        await until(lambda: server.scheduled)
        await post(server, path)
        assert ((await deltas)[-1].failure, engine.paused) == (PAUSED, True)


@in_a_loop
async def test_a_refusal_by_a_pause_is_told_as_one(server):
    async with http_engine(server.url) as engine:
        await post(server, "/pause?mode=wait")
        assert ((await ask(engine, "a", [5]))[-1].failure, engine.paused) == (PAUSED, True)
        await post(server, "/resume")
        await until(lambda: not engine.paused)


@in_a_loop
async def test_an_abort_by_a_shutdown_is_no_pause(server):
    server.script = [ABORT]
    async with http_engine(server.url) as engine:
        server.failing = {"/weight_info": 500}
        failure = (await ask(engine, "a", [5]))[-1].failure
    assert (failure.fault, failure.is_pause) == (Fault.UNAVAILABLE, False)


@in_a_loop
async def test_ids_go_on_with_no_version_if_nobody_answers(server):
    server.script = [7, HANG]
    async with http_engine(server.url) as engine:
        server.failing = {"/weight_info": 500}
        stream = Stream(engine)
        await until(lambda: stream.ids)
    assert stream.versions == [None]


@in_a_loop
async def test_a_late_last_chunk_does_not_set_the_version_back(server):
    spans = [{"version": "old", "start": 0, "end": 1}]
    choice = {"token_ids": [7], "finish_reason": "stop", "weight_versions": spans}
    server.weights, server.script = "new", [{"choices": [choice]}]
    async with http_engine(server.url) as engine:
        stream = Stream(engine)
        await until(lambda: stream.ids)
        assert (stream.versions, engine.weight_version) == (["old"], "new")


@in_a_loop
async def test_a_load_that_follows_its_pause_at_once_is_no_hang(server):
    server.metrics = (
        b'\nvllm:cache_config_info{engine="0"} 1\n'
        b'http_requests_total{handler="/pause",method="POST",status="2xx"} 3.0\n'
        b'http_requests_total{handler="/resume",method="POST",status="2xx"} 2.0\n'
    )
    async with http_engine(server.url) as engine:
        server.paused = server.is_loading = True
        Stream(engine)
        await until(lambda: engine.paused)
