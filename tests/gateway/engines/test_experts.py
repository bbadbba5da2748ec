"""Routed experts and sampling masks over sockets: from a stock vLLM, and then over the link."""

import base64
import json

import numpy
import pytest

from gateway.engines.base import Fault
from gateway.engines.experts import ExpertRows, read_npy_header
from gateway.engines.vllm_replies import MAX_CHUNK_BYTES
from harness.scripted import HANG, ScriptedVllm
from harness.servers import PATIENT, tokenwire
from tests.gateway.engines.peers import ask, scripted_link
from tests.support.experts import encoded, routing
from tests.support.loops import in_a_loop

PROMPT = list(range(10, 110)) * 10
LAYERS = 1000
"""So many that the rows are over the limits on an event and on a delta of the link."""


pytestmark = pytest.mark.xdist_group("experts")


@pytest.fixture(scope="module")
def _pair(toy_folder, toy):
    """Not the one that other modules share, as a gateway remembers that an engine has experts."""
    with ScriptedVllm(toy_folder, toy) as engine:
        with tokenwire("--upstream", engine.url, *PATIENT) as gateway:
            yield engine, gateway.ready()
            assert "Traceback" not in gateway.log


@pytest.fixture(scope="module")
def behind_a_link(_pair):
    with tokenwire("--upstream", _pair[1].ready().url, *PATIENT) as front:
        yield front.ready()


@pytest.fixture(params=["stock", "link"])
def front(request, gateway):
    return gateway if request.param == "stock" else request.getfixturevalue("behind_a_link")


def chunk(ids, reason=None, **more):
    return {"choices": [{"token_ids": ids, "finish_reason": reason, **more}]}


def choice_of(front, **params):
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 2} | params}
    response = front.http.post("/inference/v1/generate", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def test_rows_of_many_megabytes_arrive_whole(front, engine):
    text = encoded(routing([*PROMPT, 20, 21], layers=LAYERS)[5:])
    assert len(text) > MAX_CHUNK_BYTES
    engine.script = [20, chunk([21], "length", routed_experts=text)]
    assert choice_of(front, routed_experts_prompt_start=5)["routed_experts"] == text
    assert engine.last["sampling_params"]["routed_experts_prompt_start"] == 5
    unread = front.http.post("/v1/generate", json={"prompt": PROMPT, "stream": False})
    assert unread.json()["choices"][0]["token_ids"] == [20, 21]


def test_rows_come_with_prompt_scores(front, engine):
    text = encoded(routing([*PROMPT, 20], layers=LAYERS))
    scores = [None, *({i: {"logprob": -2.0, "rank": 1}} for i in PROMPT[1:])]
    reply = chunk([20], "length", routed_experts=text) | {"prompt_logprobs": scores}
    engine.script = json.dumps(reply).encode()
    assert choice_of(front, max_tokens=1, prompt_logprobs=0)["routed_experts"] == text


@pytest.mark.parametrize(
    "given",
    [
        "not base64!",
        "AAAA",
        encoded(numpy.zeros((1001, 4), "u1")),
        encoded(numpy.zeros((1001, 4, 2), "f4")),
        encoded(numpy.zeros((1001, 0, 2), "u1")),
        encoded(numpy.zeros((1001, 4, 2), "u1", order="F")),
        encoded(numpy.zeros((7, 4, 2), "u1")),
        {"data": "AAAA", "shape": [1, 1, 3]},
    ],
    ids=["text", "no npy", "flat", "floats", "no layers", "by columns", "few", "an object"],
)
def test_what_is_not_the_outputs_experts_is_left_out(gateway, engine, given):
    engine.script = [20, chunk([21], "length", routed_experts=given)]
    choice = choice_of(gateway)
    assert (choice["token_ids"], choice["routed_experts"]) == ([20, 21], None)


def test_masks_arrive_without_logprobs(front, engine):
    masks = [[20, 5], [21], [7, 22]]
    engine.script = [
        chunk([20], sampling_mask=masks[:1]),
        chunk([21, 22], "length", sampling_mask=masks[1:]),
    ]
    choice = choice_of(front, max_tokens=3)
    assert (choice["sampling_mask"], choice["logprobs"]) == (masks, None)
    assert "logprobs" not in engine.last["sampling_params"]


def test_masks_that_are_not_one_for_each_id_are_left_out(gateway, engine):
    engine.script = [chunk([20, 21], "length", sampling_mask=[[20]])]
    assert choice_of(gateway)["sampling_mask"] is None


@in_a_loop
async def test_an_earlier_engine_is_not_given_a_start_that_it_would_skip():
    async with scripted_link() as (engine, _):
        (delta,) = await ask(engine, "a", [5, 6], routed_experts_prompt_start=1)
    assert delta.failure.fault is Fault.REFUSED
    assert "routed_experts_prompt_start" in delta.failure.message


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
def test_the_header_is_that_of_numpy(dtype):
    array = routing(PROMPT).astype(dtype)
    rows = ExpertRows.of(array)
    file = rows.npy_header(len(rows)) + b"".join(piece.data for piece in rows.pieces())
    assert base64.b64encode(file).decode() == encoded(array)
    assert read_npy_header(file) == (rows.with_data(b""), 128)
    assert [read_npy_header(file[:length]) for length in (0, 5, 9, 127)] == [None] * 4


def test_rows_are_fetched_for_an_output_that_a_stop_string_cuts(front, engine, ids):
    def script(body):
        prompt, said = body["token_ids"], ids("one two")
        if body["sampling_params"]["max_tokens"] > 1:
            return [*said, HANG]
        return [chunk([9], "length", routed_experts=encoded(routing([*prompt, 9])))]

    engine.script = script
    choice_of(front, max_tokens=1)  # From this reply on, the engine is known to have experts.
    choice = choice_of(front, max_tokens=20, stop="two")
    assert choice["routed_experts"] == encoded(routing(PROMPT + ids("one two")))
