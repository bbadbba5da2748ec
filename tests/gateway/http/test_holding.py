"""The real scheduler, in front of an engine whose cache has overflowed."""

import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from gateway.engines.base import CacheReport
from harness.prefix_cache import PrefixCache
from harness.scripted import HANG, chain
from harness.servers import PATIENT, eventually
from tests.support import memory_engine
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import Streamed, generate, read_events, refusal

CAPACITY = 1024
BLOCKING = [200] * CAPACITY


def take_turns(gateway, number):
    """A turn of each of four runs, of which two would fit."""
    for run in range(4):
        generate(gateway, prompt=[10 + run] * (400 + 16 * number), max_tokens=2)


def cold(token_id, **more):
    return {"prompt": [token_id] * 600, "max_tokens": 2} | more


class BlockedCache(PrefixCache):
    """The prefill of `BLOCKING` lasts until `unblocked` is set."""

    def __init__(self):
        super().__init__(CAPACITY)
        self.unblocked = threading.Event()

    async def prefill(self, prompt, salt=None):
        while prompt == BLOCKING and not self.unblocked.is_set():
            await asyncio.sleep(0.01)
        return await super().prefill(prompt, salt)


class Overload:
    """A gateway that has learned to hold, and a prefill that fills the cache until `unblock`."""

    def __init__(self, stack, new_engine, new_gateway):
        self.engine = engine = new_engine(cache=BlockedCache())
        self.gateway = gateway = new_gateway([engine], *PATIENT, "--keep-alive", 0.1)
        self._stack = stack
        self.unblock = engine.cache.unblocked.set
        eventually(lambda: "tokenwire_working_set_ratio" in gateway.metrics())
        for number in range(3):
            take_turns(gateway, number)
        sent = engine.cache.prompt_tokens
        eventually(lambda: gateway.metric("tokenwire_engine_prompt_tokens_total") == sent)
        self.blocking = read_events(self.start({"prompt": BLOCKING, "max_tokens": 2}))
        # The clock that sends a keep-alive also shows the scheduler that report.
        assert "" in next(self.blocking)
        eventually(lambda: engine.running)

    def start(self, body):
        """Returns once the headers have come."""
        return self._stack.enter_context(
            self.gateway.http.stream("POST", "/v1/generate", json=body)
        )

    def count_held(self):
        return self.gateway.metric("tokenwire_held_requests")

    def logged_holds(self):
        lines = [line for line in self.gateway.log.splitlines() if '"held_seconds"' in line]
        return [json.loads(line) for line in lines]


@pytest.fixture
def rig(stack, new_engine, new_gateway):
    return Overload(stack, new_engine, new_gateway)


def test_held_requests_are_shown_leave_with_their_clients_and_outlive_a_sigterm(rig):
    gateway, sent = rig.gateway, len(rig.engine.requests)
    leaving, staying = rig.start(cold(5)), rig.start(cold(6, priority=1))
    assert (staying.status_code, rig.count_held()) == (200, 2)
    assert gateway.metric("tokenwire_working_set_ratio") > 1
    leaving.close()
    eventually(lambda: rig.count_held() == 1)

    gateway.signal_all(signal.SIGTERM)
    eventually(lambda: gateway.status() == 503)
    rig.unblock()
    assert Streamed.of(rig.blocking).ids == chain(BLOCKING, 2)
    assert Streamed.of(read_events(staying)).ids == chain([6] * 600, 2)
    assert gateway.exit_code() == 0
    assert [body["token_ids"][0] for body in rig.engine.requests[sent:]] == [6]
    assert {line["outcome"] for line in rig.logged_holds()} == {"disconnected", "ok"}
    assert "Traceback" not in gateway.log


def test_the_sdks_wait_through_keep_alives(rig, stack):
    options = {"api_key": "none", "max_retries": 0}
    gpt = stack.enter_context(openai.OpenAI(base_url=f"{rig.gateway.url}/v1", **options))
    claude = stack.enter_context(anthropic.Anthropic(base_url=rig.gateway.url, **options))
    rig.engine.script = [*rig.engine.tokenizer.encode("up", add_special_tokens=False), 3]

    def chat(messages):
        chunks = gpt.chat.completions.create(model="toy", messages=messages, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def respond(messages):
        with gpt.responses.stream(model="toy", input=messages) as stream:
            return stream.get_final_response().output_text

    def message(messages):
        with claude.messages.stream(model="toy", messages=messages, max_tokens=9) as stream:
            return stream.get_final_text()

    with ThreadPoolExecutor() as pool:
        try:
            replies = [
                pool.submit(call, [{"role": "user", "content": letter * 600}])
                for call, letter in ((chat, "a"), (respond, "b"), (message, "c"))
            ]
            eventually(lambda: rig.count_held() == 3)
            events = read_events(rig.start(cold(5)))  # The others have had as many comments.
            assert "" in next(events) and "" in next(events)
        finally:
            rig.unblock()
        assert [reply.result() for reply in replies] == ["up"] * 3


@pytest.fixture
def in_memory(stack, toy):
    """As `Overload`, on a clock that the test moves. Gives the gateway and the blocking reply."""

    def make(**settings):
        gateway = stack.enter_context(MemoryGateway(toy, **settings))
        (engine,) = gateway.engines
        engine.cache_report = lambda: CacheReport(
            CAPACITY,
            sum(len(r.prompt) for r in engine.requests if r.prompt != BLOCKING),
            0,
            engine.load,
        )
        for number in range(4):
            gateway.pass_time(1)
            take_turns(gateway, number)
        gateway.pass_time(1)
        engine.script = [HANG]
        blocking = gateway.start("/v1/generate", {"prompt": BLOCKING})
        engine.script = memory_engine.chained
        return gateway, blocking

    return make


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [({}, 480), ({"max_hold": 2.5}, 2.5), ({"max_hold": 0}, 0), ({"routing": "round-robin"}, 0)],
)
def test_the_settings_bound_a_hold(in_memory, settings, seconds):
    gateway, _ = in_memory(**settings)
    reply = gateway.start("/v1/generate", cold(5))
    if seconds:
        gateway.pass_time(seconds - 0.25)
        assert not reply.is_done
        gateway.pass_time(0.25)
    assert len(Streamed.of(read_events(reply.finish())).ids) == 2


def test_a_lower_priority_goes_first_and_a_retry_keeps_its_place(in_memory):
    gateway, blocking = in_memory()
    replies = []
    for token_id, priority in ((5, 1), (6, 0), (7, 0), (8, -1)):
        replies.append(gateway.start("/v1/generate", cold(token_id, priority=priority)))
        gateway.pass_time(1)
    replies[1].disconnect()
    gateway.start("/v1/generate", cold(6))
    blocking.disconnect()
    assert [request.prompt[0] for request in gateway.engines[0].requests[-4:]] == [8, 6, 7, 5]


def test_a_held_request_fails_when_the_last_engine_leaves(in_memory):
    gateway, _ = in_memory()
    reply = gateway.start("/v1/completions", cold(5))
    gateway.call(lambda: gateway.pool.remove(gateway.engines[0]))
    assert refusal(reply.finish(), 503).code == "no_engine"
