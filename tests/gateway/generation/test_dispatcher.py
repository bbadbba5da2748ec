"""What the scheduler is told of each request, and how its decisions are carried out."""

import asyncio

import msgspec
import pytest

from gateway.engines.base import Delta, EngineRequest, Sampling
from gateway.engines.link_messages import PATH, VERSION
from harness.scripted import HANG
from tests.support.memory_engine import BREAK, breaks_after, chained
from tests.support.one_at_a_time import one_at_a_time
from tests.support.sse import Streamed, generate, read_events, refusal

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
FIRST, MOVE, BEGIN = ("place", True), ("place", False), ("begin",)


@pytest.fixture
def new_gateway(stack, toy, caplog):
    yield lambda *engines, **settings: stack.enter_context(one_at_a_time(toy, *engines, **settings))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@pytest.fixture
def gateway(new_gateway):
    return new_gateway()


def start(gateway, **body):
    return gateway.start("/v1/generate", {"prompt": [5], "max_tokens": 4} | body)


def occupy(gateway):
    """A reply for each engine, which runs until it is disconnected."""
    replies = []
    for engine in gateway.engines:
        engine.script = [7, HANG]
        replies.append(start(gateway))
        engine.script = chained
    return replies


def ids_of(reply):
    return Streamed.of(read_events(reply.finish())).ids


def test_a_request_begins_once_and_ends_with_its_counts(gateway, engine):
    engine.script = [7, 8, 9, Delta("", [10], "length", cached_tokens=3)]
    generate(gateway, prompt=[5] * 6, max_tokens=4)
    assert gateway.pool.scheduler.calls == [FIRST, BEGIN, ("end", 4, 3)]


@pytest.mark.parametrize(("seed", "made", "prompt"), [(None, 2, 4), (1, 5, 1)])
def test_a_move_or_a_replay_does_not_wait_and_counts_for_itself(new_gateway, seed, made, prompt):
    gateway = new_gateway(2)
    gateway.engines[0].script = breaks_after(3)
    assert len(generate(gateway, prompt=[5], max_tokens=5, seed=seed).ids) == 5
    scheduler = gateway.pool.scheduler
    assert scheduler.calls == [FIRST, BEGIN, ("end", 3, None), MOVE, BEGIN, ("end", made, None)]
    assert len(scheduler.tickets[1].request.prompt) == prompt


def test_a_moved_stream_begins_at_its_first_id_there(new_gateway):
    gateway = new_gateway(2)
    gateway.engines[0].script, gateway.engines[1].script = [7, 8, BREAK], [9, HANG]
    start(gateway, max_tokens=9)
    assert gateway.pool.scheduler.calls[-2:] == [MOVE, BEGIN]


def test_a_resumed_request_passes_the_queue(gateway):
    occupy(gateway)
    held = start(gateway)
    assert len(generate(gateway, prompt=[5], max_tokens=4, resume_from=[7]).ids) == 3
    assert gateway.pool.scheduler.calls[-3:] == [MOVE, BEGIN, ("end", 3, None)]
    assert not held.is_done


def test_a_request_over_a_link_is_counted_and_never_held(gateway, engine):
    occupy(gateway)
    engine.script = [7, Delta("", [8, 9], cached_tokens=1), HANG]
    link = gateway.open_websocket(PATH, f"version={VERSION}")
    request = EngineRequest(id="a", prompt=[5, 6], sampling=Sampling(max_tokens=9))
    link.send(msgspec.msgpack.encode([request]))
    link.send(msgspec.msgpack.encode(["a"]))
    assert gateway.pool.scheduler.calls[2:] == [MOVE, BEGIN, ("end", 3, 1)]
    assert engine.load == 1
    assert (engine.last.prompt, gateway.pool.scheduler.tickets[1].request.prompt) == ([5, 6], [])


def test_a_held_request_goes_as_soon_as_another_ends(gateway):
    (running,) = occupy(gateway)
    held = start(gateway, n=2)
    assert len(gateway.engines[0].requests) == 1
    running.disconnect()
    assert len(ids_of(held)) == 8
    assert not asyncio.all_tasks(gateway.loop)


def test_a_hold_ends_on_time_with_no_tick_and_is_no_stall(new_gateway):
    gateway = new_gateway(2, max_hold=100.5)
    for engine in gateway.engines:
        engine.script = [HANG]
        start(gateway)
        engine.script = chained
    held = start(gateway)
    gateway.pass_time(100)
    assert not held.is_done
    gateway.loop.now += 0.5
    gateway.settle()
    assert len(ids_of(held)) == 4
    assert not any(gateway.parts.counters.failovers.values())


def test_a_new_engine_takes_a_held_request(gateway):
    occupy(gateway)
    held = start(gateway)
    (added,) = gateway.new_engines(1)
    gateway.call(lambda: gateway.pool.add(added))
    assert (len(ids_of(held)), len(added.requests)) == (4, 1)


def test_with_no_engine_left_a_held_request_fails_as_a_new_one_does(gateway, engine):
    occupy(gateway)
    held = start(gateway, n=3)
    gateway.call(lambda: gateway.pool.remove(engine))
    assert refusal(held.finish(), 503) == refusal(start(gateway).finish(), 503)
    assert (gateway.parts.admission.streams, gateway.pool.scheduler.deadlines) == (1, {})


def test_the_queue_is_not_poured_into_an_engine_that_has_just_failed(new_gateway):
    gateway = new_gateway(2)
    failing, other = gateway.engines
    occupy(gateway)
    held = start(gateway)
    gateway.call(lambda: failing.abort_all(BREAK))
    assert (len(failing.requests), len(other.requests), held.is_done) == (1, 2, False)


def test_a_held_request_waits_for_a_paused_engine_if_only_that_has_its_adapter(new_gateway):
    gateway = new_gateway(2)
    tuned = gateway.engines[0]
    tuned.adapters = ["tuned"]
    occupy(gateway)
    held = start(gateway, model="tuned")
    gateway.call(lambda: tuned.note_pause(True))
    assert not held.is_done
    gateway.call(lambda: tuned.note_pause(False))
    assert (len(ids_of(held)), tuned.last.adapter) == (4, "tuned")
    assert len(gateway.pool.scheduler.running) == 2


def fail(*arguments, **options):
    raise RuntimeError("A fault")


def test_a_fault_in_starting_a_held_request_fails_that_one_alone(stack, toy):
    gateway = stack.enter_context(one_at_a_time(toy))
    (engine,) = gateway.engines
    (running,) = occupy(gateway)
    faulty, sound = start(gateway, prompt=[6]), start(gateway)
    submit = engine.submit
    engine.submit = lambda request, *rest: (fail if 6 in request.prompt else submit)(request, *rest)
    running.disconnect()
    assert refusal(faulty.finish(), 500).code == "internal_error"
    assert (len(ids_of(sound)), gateway.parts.admission.streams) == (4, 0)


def test_a_fault_in_the_scheduler_leaves_no_request_held(stack, toy, caplog):
    gateway = stack.enter_context(one_at_a_time(toy))
    occupy(gateway)
    replies = [start(gateway, n=n) for n in (1, 128)]
    gateway.pool.scheduler.release = fail
    gateway.call(gateway.parts.models.default.dispatcher.tick)
    assert [refusal(reply.finish(), 500).code for reply in replies] == ["internal_error"] * 2
    assert (gateway.parts.admission.streams, gateway.pool.scheduler.deadlines) == (1, {})
    assert "A fault" in caplog.text


def test_many_releases_are_spread_over_passes_of_the_loop(gateway, engine):
    occupy(gateway)
    engine.script = [HANG]
    start(gateway, n=128)
    loads = []

    async def watch():
        gateway.parts.models.default.dispatcher.release_all()
        while engine.load <= 128:
            loads.append(engine.load)
            await asyncio.sleep(0)

    gateway.call(lambda: asyncio.ensure_future(watch()))
    assert engine.load == 129
    assert len(set(loads)) > 3


def test_a_cache_key_is_a_short_hint_that_belongs_to_its_api_key(new_gateway):
    gateway = new_gateway(api_key=["ann", "bo"])

    def hint(path, body, cache_key, key="ann"):
        body = body | {"prompt_cache_key": cache_key}
        gateway.http.post(path, json=body, headers={"x-api-key": key}).raise_for_status()
        return gateway.pool.scheduler.tickets[-1].hint

    chat = "/v1/chat/completions"
    assert hint(chat, CHAT, None) is hint(chat, CHAT, "") is None
    first = hint(chat, CHAT, "실행 1")
    assert first == hint("/v1/completions", {"prompt": "Hi"}, "실행 1")
    assert first == hint("/v1/responses", {"input": "Hi", "max_output_tokens": 16}, "실행 1")
    assert first not in (hint(chat, CHAT, "실행 2"), hint(chat, CHAT, "실행 1", "bo"))
    assert hint(f"/conversations/mine{chat}", CHAT, "실행 1").endswith(":mine")
    long_hints = {hint(chat, CHAT, "k" * (256 << 10) + end) for end in "ab"}
    assert len(long_hints) == 2 and max(map(len, long_hints)) < 1000
