"""A pause is a state: requests wait for its end, and nothing is held against anyone."""

import pytest

from gateway.engines.base import PAUSED, CacheReport
from harness.scripted import HANG, chain
from tests.support.memory_engine import BREAK, FULL, breaks_after, chained
from tests.support.one_at_a_time import one_at_a_time
from tests.support.sse import Streamed, read_events, refusal

PROMPT = [5, 6]
OUTPUT = chain(PROMPT, 6)


def start(gateway, **body):
    return gateway.start("/v1/generate", {"prompt": PROMPT, "max_tokens": 6} | body)


def streamed(reply):
    return Streamed.of(read_events(reply.finish()))


def pause(gateway, *engines, is_paused=True):
    for engine in engines or gateway.engines:
        gateway.call(lambda engine=engine: engine.note_pause(is_paused))


def resume(gateway, *engines):
    pause(gateway, *engines, is_paused=False)


def started(gateway, engine, **body):
    """A stream that has three ids from `engine`. Later requests run to their end."""
    engine.script = breaks_after(3, HANG)
    reply = start(gateway, **body)
    engine.script = chained
    return reply


@pytest.mark.parametrize("settings", [{}, {"max_hold": 0}, {"routing": "round-robin"}], ids=str)
def test_a_request_waits_for_the_first_engine_to_resume(new_gateway, settings):
    gateway = new_gateway(2, **settings)
    first, second = gateway.engines
    pause(gateway)
    reply = start(gateway, response_format={"type": "json_object"})
    gateway.pass_time(1)
    gateway.pass_time(3600)
    assert (reply.status, first.requests, second.requests) == (200, [], [])
    assert reply.body.startswith(b":")
    assert gateway.http.get("/health").status_code == 200
    metrics = gateway.http.get("/metrics").text
    assert 'tokenwire_engine_paused{engine="engine-1",model="toy"} 1.0' in metrics
    assert 'tokenwire_paused_requests{model="toy"} 1.0' in metrics
    resume(gateway, second)
    assert (reply.is_done, streamed(reply).ids, first.requests) == (True, OUTPUT, [])


@pytest.mark.parametrize("failure", [PAUSED, FULL], ids=str)
def test_a_stream_that_a_pause_aborts_goes_on_where_it_was(new_gateway, failure):
    gateway = new_gateway(max_moves=0)
    (engine,) = gateway.engines
    reply = started(gateway, engine)
    pause(gateway)
    gateway.call(lambda: engine.abort_all(failure))
    assert not reply.is_done
    resume(gateway)
    assert (streamed(reply).ids, engine.last.prompt) == (OUTPUT, PROMPT + OUTPUT[:3])
    assert not engine.suspect.is_set()
    assert not any(gateway.parts.counters.failovers.values())


def test_a_stream_that_cannot_move_is_told_that_a_pause_ended_it(new_gateway):
    gateway = new_gateway()
    (engine,) = gateway.engines
    reply = started(gateway, engine, presence_penalty=1)
    gateway.call(lambda: engine.abort_all(PAUSED))
    assert streamed(reply).error["code"] == "paused"


def test_an_engine_that_calls_every_refusal_a_pause_is_given_up(gateway, engine):
    engine.script = [PAUSED]
    assert refusal(start(gateway).finish(), 503).code == "no_engine"


def test_a_stream_whose_engine_dies_waits_for_one_that_is_paused(new_gateway):
    gateway = new_gateway(2)
    dying, other = gateway.engines
    pause(gateway, other)
    reply = started(gateway, dying)
    gateway.call(lambda: dying.abort_all(BREAK))
    assert not other.requests
    resume(gateway, other)
    assert streamed(reply).ids == OUTPUT
    assert gateway.parts.counters.failovers["moved"] == 1


def test_requests_wait_for_an_engine_that_is_joining(new_gateway):
    gateway = new_gateway()
    pool, (dying,), (joiner,) = gateway.pool, gateway.engines, gateway.new_engines(1)
    moving = started(gateway, dying)
    pool.joining.append(joiner)
    gateway.call(lambda: (pool.remove(dying), dying.abort_all(BREAK)))
    new = start(gateway)
    assert gateway.http.get("/health").status_code == 200
    gateway.call(lambda: (pool.joining.clear(), pool.add(joiner)))
    assert streamed(moving).ids == streamed(new).ids == OUTPUT


def test_the_wait_ends_when_no_engine_is_left_to_wait_for(new_gateway):
    gateway = new_gateway()
    pause(gateway)
    reply = start(gateway)
    gateway.call(lambda: gateway.pool.remove(gateway.engines[0]))
    assert refusal(reply.finish(), 503).code == "no_engine"


def test_a_client_that_leaves_during_a_pause_leaves_nothing(new_gateway):
    gateway = new_gateway()
    pause(gateway)
    start(gateway, n=2).disconnect()
    resume(gateway)
    assert (gateway.engines[0].requests, gateway.parts.admission.streams) == ([], 0)


def test_a_frozen_stream_has_its_whole_timeout_after_the_resume(new_gateway):
    gateway = new_gateway(2, stall_timeout=10)
    frozen, other = gateway.engines
    pause(gateway, other)
    reply = started(gateway, frozen)
    resume(gateway, other)
    pause(gateway, frozen)
    gateway.pass_time(100)
    resume(gateway, frozen)
    gateway.pass_time(1)
    assert not other.requests
    gateway.pass_time(10)
    assert streamed(reply).ids == OUTPUT


def test_the_time_of_a_pause_is_no_part_of_a_hold(stack, toy):
    gateway = stack.enter_context(one_at_a_time(toy, max_hold=10))
    (engine,) = gateway.engines
    running, held = started(gateway, engine), start(gateway)
    pause(gateway)
    gateway.pass_time(100)
    resume(gateway)
    gateway.pass_time(9)
    assert not held.is_done
    gateway.pass_time(2)
    assert streamed(held).ids == OUTPUT
    running.disconnect()


@pytest.mark.parametrize("change", ["weights", "reset"])
def test_the_scheduler_forgets_a_cache_that_was_dropped(new_gateway, change):
    gateway = new_gateway()
    (engine,) = gateway.engines
    engine.cache_report = lambda: CacheReport(1000, 0, 0, 0)
    gateway.pass_time(1)
    streamed(start(gateway))
    (gate,) = gateway.pool.scheduler._gates.values()
    assert gate.cache.working_set
    gateway.call(engine.note_cache_reset if change == "reset" else lambda: engine.note_weights("a"))
    assert not gate.cache.working_set
