"""A gateway over a tokenwire over a stock engine, which a trainer pauses and updates directly."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec

from gateway.engines.base import PAUSED, EngineRequest, Sampling
from gateway.engines.link_messages import PATH, STATES, decode_step
from harness.scripted import HANG, chain, chained, held
from harness.servers import eventually
from tests.gateway.weights.fleet import KEY, get
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import generate


def test_streams_wait_out_each_kind_of_pause_and_are_marked(new_engine, new_gateway, toy):
    engine = new_engine()
    engine.dev_mode = True
    back = new_gateway([engine], *KEY)
    front = new_gateway([back])
    (hello,) = toy.encode("Hello", add_special_tokens=False)
    body = {"prompt": [5], "stop": "Hello", "return_weight_versions": True}
    with ThreadPoolExecutor() as threads, front:  # After a failure, only its end frees a thread.
        for mode in ("keep", "abort", "wait"):
            released, old = threading.Event(), engine.weights
            before = front.metric("tokenwire_completion_tokens_total")
            engine.script = lambda _, released=released: held([7, 8, hello, HANG], 1, released)
            first = None if mode == "wait" else threads.submit(generate, front, **body)
            if first:
                eventually(lambda n=before: front.metric("tokenwire_completion_tokens_total") > n)
            httpx.post(f"{engine.url}/pause?mode={mode}", trust_env=False).raise_for_status()
            engine.script = lambda b: chained(b) if b["token_ids"] == [6] else [8, hello, HANG]
            second = threads.submit(generate, front, prompt=[6], max_tokens=2)
            eventually(lambda: front.metric("tokenwire_engine_paused"))
            assert front.status() == 200
            engine.weights = mode
            eventually(lambda m=mode: get(back, "/engines")["engines"][0]["weight_version"] == m)
            released.set()
            httpx.post(f"{engine.url}/resume", trust_env=False).raise_for_status()
            assert second.result().ids == chain([6], 2)
            if first:
                assert first.result().ids == [7, 8, hello]
                spans = [tuple(s.values()) for s in first.result().events[-1]["weight_versions"]]
                assert spans == [(old, 0, 1), (mode, 1, 3)]
        assert front.metric("tokenwire_failovers_total") == 0


def test_each_request_has_the_origin_of_its_own_engine(toy):
    with MemoryGateway(toy, 2) as gateway:
        first, second = gateway.engines
        second.weight_version, second.logprobs_mode = "new", "processed_logprobs"
        link = gateway.open_websocket(PATH, f"version=1&{STATES}=1")

        def steps_for(request_id):
            link.messages.clear()
            request = EngineRequest(id=request_id, prompt=[5], sampling=Sampling(max_tokens=1))
            link.send(msgspec.msgpack.encode([request]))
            return [decode_step(message) for message in link.messages]

        gateway.call(lambda: first.note_pause(True))
        state = decode_step(link.messages[-1]).state
        assert (state.is_paused, state.may_be_frozen, state.logprobs_mode) == (False, True, None)
        origin = steps_for("a")[0].deltas[0].origin
        assert (origin.weights, origin.logprobs_mode) == ([(0, "new")], "processed_logprobs")
        gateway.call(second.note_cache_reset)
        assert decode_step(link.messages[-1]).state.cache_resets == 1
        gateway.call(lambda: second.note_pause(True))
        told, refused = steps_for("b")
        assert (told.state.is_paused, refused.deltas[0].failure) == (True, PAUSED)
