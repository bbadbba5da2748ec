"""Routed experts and sampling masks, from an engine's deltas to each route that returns them."""

import msgspec
import numpy
import pytest

from gateway.engines.base import Delta, EngineRequest, Fault, Sampling, TokenInfo
from gateway.engines.experts import ExpertRows
from gateway.engines.link_messages import PATH, VERSION, decode_step
from gateway.generation import experts as collecting
from harness.scripted import HANG, chain
from tests.support.experts import decoded, routing
from tests.support.memory_engine import BREAK
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import generate, read_events, refusal

TOKENS = "/inference/v1/generate"
PROMPT = [10, 11, 12]
OUTPUT = chain(PROMPT, 6)


@pytest.fixture
def serve(stack, toy):
    """Takes a script for each engine. Unless one fails, requests go to the first."""

    def start(*scripts, **settings):
        gateway = stack.enter_context(MemoryGateway(toy, len(scripts), **settings))
        for engine, script in zip(gateway.engines, scripts, strict=True):
            engine.script = script
            engine.suspect.set()
        gateway.engines[0].suspect.clear()
        return gateway

    return start


def routed(salt=0, *, at_end=False, breaks_after=None, output=None):
    """Rows come with each step, as from vLLM's core, or at the end, as from its server."""

    def script(request):
        sampling, prompt = request.sampling, request.prompt
        ids = (output or chain(prompt, sampling.max_tokens))[: sampling.max_tokens]
        rows, given = routing(prompt + ids, salt), 0
        rows = rows[sampling.routed_experts_prompt_start :]
        for count, token_id in enumerate(ids, 1):
            delta = Delta("", [token_id], "length" if count == sampling.max_tokens else None)
            if sampling.logprobs is not None:
                delta.infos = [TokenInfo(-0.5, [])]
            if delta.finish_reason or not at_end:
                end = len(rows) - (len(ids) - count)
                delta.routed_experts, given = ExpertRows.of(rows[given:end]), end
            yield delta
            if count == breaks_after:
                yield BREAK

    return script


def masked(count=6, *, then=None):
    def script(request):
        for place, i in enumerate(chain(request.prompt, count), 1):
            reason = "length" if place == request.sampling.max_tokens else None
            yield Delta("", [i], reason, [TokenInfo(-0.5, [], None, [i, i + 1])])
        yield then

    return script


def body_of(stream=False, **params):
    return {"token_ids": PROMPT, "sampling_params": {"max_tokens": 6} | params, "stream": stream}


def choice_of(gateway, **params):
    response = gateway.http.post(TOKENS, json=body_of(**params))
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def experts_of(gateway, **params):
    return decoded(choice_of(gateway, **params)["routed_experts"])


@pytest.mark.parametrize("start", [0, 2, 3])
def test_each_route_returns_the_rows_from_the_start(serve, start):
    gateway = serve(routed())
    fields = {"max_tokens": 6, "routed_experts_prompt_start": start}
    expected = routing(PROMPT + OUTPUT)[start:].tolist()
    assert experts_of(gateway, **fields) == expected
    streamed = gateway.http.post(TOKENS, json=body_of(True, **fields))
    *chunks, last, _ = [event["data"] for event in read_events(streamed)]
    assert decoded(last["choices"][0]["routed_experts"]) == expected
    assert [chunk["choices"][0]["routed_experts"] for chunk in chunks] == [None] * 5
    native = generate(gateway, prompt=PROMPT, fields=["token_ids", "routed_experts"], **fields)
    assert decoded(native.events[-1]["routed_experts"]) == expected
    reply = gateway.http.post("/v1/completions", json={"prompt": PROMPT, "n": 2} | fields).json()
    assert [decoded(choice["routed_experts"]) for choice in reply["choices"]] == [expected] * 2


@pytest.mark.parametrize("prefix", ["", "/conversations/a"])
def test_a_chat_returns_them_unless_it_is_streamed(serve, prefix):
    gateway = serve(routed())
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6}
    body |= {"return_token_ids": True, "routed_experts_prompt_start": 2}
    reply = gateway.http.post(f"{prefix}/v1/chat/completions", json=body).json()
    (choice,) = reply["choices"]
    expected = routing(reply["prompt_token_ids"] + choice["token_ids"])[2:].tolist()
    assert decoded(choice["routed_experts"]) == expected
    streamed = gateway.http.post(f"{prefix}/v1/chat/completions", json=body | {"stream": True})
    assert streamed.status_code == 200 and "routed_experts" not in streamed.text


@pytest.mark.parametrize("stream", [False, True])
def test_many_rows_are_sent_in_pieces(serve, stream):
    gateway, prompt = serve(routed()), list(range(10, 110)) * 40
    body = {"prompt": prompt, "max_tokens": 2, "fields": ["routed_experts"], "stream": stream}
    response = gateway.http.post("/v1/generate", json=body)
    last = list(read_events(response))[-2]["data"] if stream else response.json()["choices"][0]
    assert decoded(last["routed_experts"]) == routing(prompt + chain(prompt, 2)).tolist()


def test_a_move_keeps_the_rows_that_have_come(serve):
    gateway = serve(routed(breaks_after=2), routed(salt=1))
    gateway.call(lambda: gateway.engines[1].note_weights("newer"))
    first, second = routing(PROMPT + OUTPUT), routing(PROMPT + OUTPUT, salt=1)
    assert experts_of(gateway) == numpy.concatenate([first[:4], second[4:]]).tolist()


@pytest.mark.parametrize("version", ["default", "newer"])
def test_rows_that_a_move_has_lost_are_made_again_only_by_the_same_weights(serve, version):
    gateway = serve(routed(at_end=True, breaks_after=2), routed(at_end=True))
    gateway.call(lambda: gateway.engines[1].note_weights(version))
    choice = choice_of(gateway)
    expected = routing(PROMPT + OUTPUT).tolist() if version == "default" else None
    assert (choice["token_ids"], decoded(choice["routed_experts"])) == (OUTPUT, expected)


@pytest.mark.parametrize("at_end", [False, True])
def test_an_output_that_a_stop_string_cuts_has_its_rows(serve, ids, at_end):
    said = ids("one two one one")
    gateway = serve(routed(at_end=at_end, output=said))
    (engine,) = gateway.engines
    engine.gives_experts = True
    choice = choice_of(gateway, stop="two", max_tokens=len(said))
    assert choice["token_ids"] == ids("one two")
    assert decoded(choice["routed_experts"]) == routing(PROMPT + ids("one two")).tolist()
    assert len(engine.requests) == 1 + at_end


def test_rows_that_are_ahead_of_their_ids_are_cut_with_them(serve, ids):
    said = ids("one two one one")
    ahead = Delta("", [], routed_experts=ExpertRows.of(routing(PROMPT + said)))
    experts = experts_of(serve([ahead, *said]), stop="two", max_tokens=len(said))
    assert experts == routing(PROMPT + ids("one two")).tolist()


@pytest.mark.parametrize("ending", [BREAK, HANG])
def test_the_second_request_may_fail_or_lose_its_client(serve, ids, ending):
    gateway = serve(lambda request: ids("one two") if request.prompt == PROMPT else [ending])
    (engine,) = gateway.engines
    engine.gives_experts = True
    reply = gateway.start(TOKENS, body_of(stop="two", max_tokens=20))
    if ending == HANG:
        reply.disconnect()
    else:
        (choice,) = reply.finish().json()["choices"]
        assert (choice["finish_reason"], choice["routed_experts"]) == ("stop", None)
    assert (len(engine.requests), engine.load, gateway.parts.admission.streams) == (2, 0, 0)


def test_an_engine_without_experts_is_asked_once(serve, ids):
    gateway = serve(ids("one two"))
    choice = choice_of(gateway, stop="two", max_tokens=20)
    assert (choice["routed_experts"], choice["sampling_mask"]) == (None, None)
    assert len(gateway.engines[0].requests) == 1


def test_an_engine_that_has_stopped_giving_experts_is_not_asked_again(serve, ids):
    gateway = serve(ids("one two"))
    gateway.engines[0].gives_experts = True
    assert [experts_of(gateway, stop="two", max_tokens=20) for _ in range(2)] == [None] * 2
    assert len(gateway.engines[0].requests) == 3


def rows(count, layers=4):
    return ExpertRows.of(numpy.zeros((count, layers, 2), "u1"))


@pytest.mark.parametrize("given", [(3, 0), (3, 2), (3, 1, 5)], ids=["few", "many", "reshaped"])
def test_rows_that_do_not_fit_the_ids_are_left_out(serve, given, caplog):
    first, second = rows(given[0]), rows(*given[1:])
    gateway = serve(
        [Delta("", [20], routed_experts=first), Delta("", [21], "length", routed_experts=second)]
    )
    choice = choice_of(gateway, max_tokens=2)
    assert (choice["token_ids"], choice["routed_experts"]) == ([20, 21], None)
    assert "no routed experts" in caplog.text


def test_rows_over_the_limit_are_left_out(serve, monkeypatch):
    monkeypatch.setattr(collecting, "MAX_EXPERT_BYTES", 200)
    assert experts_of(serve(routed())) is None


def test_rows_count_against_the_memory_budget(serve):
    gateway = serve([Delta("", [20], routed_experts=rows(1 << 20)), HANG])
    reply, budget = gateway.start(TOKENS, body_of()), gateway.parts.budget
    gateway.pass_time(1)
    assert budget.held >= 8 << 20
    reply.disconnect()
    assert budget.held == 0


def linked(gateway, **fields):
    """The deltas that the engine's end of a link sends for one request."""
    link = gateway.open_websocket(PATH, f"version={VERSION}")
    request = EngineRequest(id="a", prompt=PROMPT, sampling=Sampling(max_tokens=1), **fields)
    link.send(msgspec.msgpack.encode([request]))
    assert not link.is_done
    return [delta for message in link.messages[1:] for delta in decode_step(message).deltas]


def test_the_link_sends_rows_in_pieces_and_only_if_they_are_wanted(serve):
    gateway = serve(lambda _: [Delta("", [20], "length", routed_experts=rows(1 << 18))])
    *pieces, last = linked(gateway, wants_experts=True)
    assert ([len(piece.routed_experts) for piece in pieces], last.token_ids) == (
        [1 << 15] * 8,
        [20],
    )
    assert linked(gateway) == [Delta("a", [20], "length")]


def test_rows_that_the_link_has_no_room_for_fail_only_their_request(serve):
    gateway = serve([Delta("", [20], routed_experts=rows(1 << 19)), HANG])
    gateway.parts.budget.capacity = 8 << 20
    (delta,) = linked(gateway, wants_experts=True)
    assert (delta.failure.fault, gateway.engines[0].load) == (Fault.UNAVAILABLE, 0)


def test_a_resumable_stream_takes_no_experts(serve):
    body = {"prompt": PROMPT, "fields": ["routed_experts"], "resumable": True}
    assert refusal(serve(routed()).http.post("/v1/generate", json=body)).param == "fields"


@pytest.mark.parametrize("logprobs", [None, 0])
def test_each_id_has_its_mask(serve, logprobs):
    gateway, expected = serve(masked()), [[i, i + 1] for i in OUTPUT]
    choice = choice_of(gateway, logprobs=logprobs)
    assert (choice["sampling_mask"], choice["logprobs"] is None) == (expected, logprobs is None)
    streamed = gateway.http.post(TOKENS, json=body_of(True, logprobs=logprobs))
    chunks = [event["data"] for event in read_events(streamed)][:-1]
    assert [chunk["choices"][0]["sampling_mask"] for chunk in chunks] == [[m] for m in expected]
    native = generate(gateway, prompt=PROMPT, max_tokens=6, fields=["sampling_mask"])
    assert native.joined("sampling_mask") == expected


def test_masks_do_not_show_as_logprobs(serve):
    reply = serve(masked()).http.post("/v1/completions", json={"prompt": PROMPT, "max_tokens": 6})
    assert reply.json()["choices"][0]["logprobs"] is None


def test_masks_stay_beside_their_ids_after_a_move_to_an_engine_without_them(serve):
    gateway = serve(masked(2, then=BREAK), lambda request: chain(request.prompt, 4))
    assert choice_of(gateway)["sampling_mask"] == [[i, i + 1] for i in OUTPUT[:2]] + [None] * 4
