"""Seeded damage to both ends of the link and to an upstream's events, beside a healthy stream."""

import asyncio
import copy
import json
import math
import random
from itertools import pairwise

import uvloop
from websockets.exceptions import ConnectionClosed

from gateway.engines.base import Fault
from harness.scripted import CUT, chain, chained, paced
from harness.servers import eventually
from tests.gateway.engines.peers import ask, encode, http_engine, ids_of, scripted_link
from tests.gateway.engines.test_link import next_step, open_link, submit
from tests.support.sse import generate

ODD = [None, True, -1, 2**31, 2**63, -(2**63), 1.5, 1e308, math.nan, "", "x", "é" * 300, [], [[]], [-1], {}, {"a": {}}]  # fmt: skip


def with_an_odd_value(rng, value):
    """A copy in which one value, at any depth, is replaced."""
    value = parent = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if parent[key] and isinstance(parent[key], list | dict) and rng.random() < 0.8:
            parent = parent[key]
        else:
            parent[key] = rng.choice(ODD)
            return value


def with_odd_bytes(rng, data):
    at = rng.randrange(len(data))
    return rng.choice([data[:at], data[:at] + rng.randbytes(2) + data[at + 1 :], data + data[at:]])


def in_pieces(rng, data):
    cuts = sorted({0, len(data), *(rng.randrange(len(data)) for _ in range(rng.randrange(6)))})
    return paced([data[start:end] for start, end in pairwise(cuts)], 0.001)


def is_valid(deltas):
    scores = [
        score for delta in deltas for score in (*(delta.infos or ()), *(delta.prompt_scores or ()))
    ]
    pairs = [pair for score in scores for pair in [(0, score.logprob), *score.top]]
    return (
        all(type(i) is int and 0 <= i < 2**31 for i in ids_of(deltas) + [i for i, _ in pairs])
        and all(math.isfinite(logprob) for _, logprob in pairs)
        and deltas[-1].finish_reason in (None, "stop", "length")
    )


def test_commands_to_an_engine(gateway, engine):
    rng = random.Random(1)
    engine.script = lambda body: paced(chained(body), 0.002) if body["token_ids"] == [9] else [1]
    sampling = {
        "max_tokens": 1, "min_tokens": 0, "stop_token_ids": [1], "temperature": 1.0, "top_k": 1,
        "seed": 1, "logit_bias": {5: 1.0}, "logprobs": 1, "prompt_logprobs": None,
        "structured_outputs": {"json": "{}"},
    }  # fmt: skip
    good = {"prompt": [5, 6], "sampling": sampling, "adapter": None, "cache_salt": "s", "priority": 0, "traceparent": None}  # fmt: skip
    with open_link(gateway) as link:
        link.recv()
        submit(link, "bystander", [9], max_tokens=200)
        waiting = {"bystander", *map(str, range(400))}
        for number in range(400):
            link.send(encode([with_an_odd_value(rng, good) | {"id": str(number)}]))
        for _ in range(80):
            with open_link(gateway) as other:
                other.send(with_odd_bytes(rng, encode([good | {"id": "a"}, "b"])))
                try:
                    submit(other, "next", max_tokens=1)
                    other.recv(30)
                    while "next" not in [delta.request_id for delta in next_step(other).deltas]:
                        pass
                except ConnectionClosed:
                    pass
        deltas = []
        while waiting:
            deltas += (step := next_step(link).deltas)
            waiting -= {delta.request_id for delta in step if delta.finish_reason or delta.failure}
    assert ids_of([d for d in deltas if d.request_id == "bystander"]) == chain([9], 200)
    assert {delta.failure.fault for delta in deltas if delta.failure} == {Fault.REFUSED}
    eventually(lambda: gateway.metric("tokenwire_streams") == 0)


def test_steps_from_an_engine():
    rng = random.Random(2)
    score = [-1.0, [[7, -1.0]]]
    packed = {"columns": 1, "ids": bytes(4), "logprobs": bytes(8)}

    async def scenario():
        async with scripted_link() as (engine, peer):
            bystander = ask(engine, "bystander", [5])
            for number in range(500):
                reply = ask(engine, str(number), [5, 6], logprobs=1, prompt_logprobs=1)
                fields = [[7], "length", [score], rng.choice([[score], packed]), None]
                damaged = [str(number), *with_an_odd_value(rng, fields)]
                ending = [str(number), [], None, None, None, ["unavailable", "The end."]]
                await peer.send_bytes(encode([None, [damaged, ["bystander", [number]], ending]]))
                deltas = await reply
                assert is_valid(deltas) and (
                    not ids_of(deltas) or len(deltas[0].prompt_scores) == 1
                )
            await peer.send_bytes(encode([None, [["bystander", [], "stop"]]]))
            assert ids_of(await bystander) == list(range(500))

        for _ in range(30):  # What names no request ends the link, and every stream hears of that.
            async with scripted_link() as (engine, peer):
                reply = ask(engine, "a", [5])
                await peer.send_bytes(
                    with_odd_bytes(rng, encode([None, [["a", [7], None, [score]]]]))
                )
                await peer.close()
                deltas = await reply
                assert is_valid(deltas) and deltas[-1].failure.fault is Fault.BROKE

    uvloop.run(scenario())


def event(token_id, reason=None):
    position = {"token_id": token_id, "logprob": -1.0}
    logprobs = {"content": [position | {"top_logprobs": [position.copy()]}]}
    return {"choices": [{"token_ids": [token_id], "finish_reason": reason, "logprobs": logprobs}]}


def as_sse(*events):
    return b"".join(b"data: %b\n\n" % json.dumps(item).encode() for item in events)


def test_events_from_an_upstream(new_engine, caplog):
    rng, upstream = random.Random(3), new_engine()
    whole = as_sse(event(7), event(8), event(9, "length"))
    scored = event(7, "length") | {"prompt_logprobs": [None, {"6": {"logprob": -1.0}}]}
    cases = []
    for _ in range(60):
        odd = with_an_odd_value(rng, event(8))
        cases += [
            ("split", in_pieces(rng, rng.choice([whole, b": hi\n" + whole.replace(b"\n", b"\r\n")]))),
            ("cut", [whole[: rng.randrange(1, len(whole) - 2)], 0.01, *rng.choice([[CUT], []])]),
            ("no event", [as_sse(event(7)), rng.choice([b"data: ", b"d", b"data:["]), as_sse(event(8, "length"))]),
            ("odd", in_pieces(rng, as_sse(event(7), odd, event(9, "length")))),
            ("odd", in_pieces(rng, with_odd_bytes(rng, whole) + b"\n")),
            ("scored", json.dumps(with_an_odd_value(rng, scored)).encode()),
            ("scored", with_odd_bytes(rng, json.dumps(scored).encode())),
        ]  # fmt: skip
    upstream.script = lambda body: (
        cases[body["token_ids"][0]][1]
        if body["request_id"] != "bystander"
        else paced(chained(body), 0.002)
    )

    async def scenario():
        async with http_engine(upstream.url) as engine:
            bystander = ask(engine, "bystander", [5], max_tokens=100)
            replies = [
                ask(engine, str(i), [i, 6], max_tokens=1, logprobs=1, prompt_logprobs=1 if kind == "scored" else None)
                for i, (kind, _) in enumerate(cases)
            ]  # fmt: skip
            return await asyncio.gather(bystander, *replies)

    bystander, *replies = uvloop.run(scenario())
    assert ids_of(bystander) == chain([5], 100)
    for (kind, script), deltas in zip(cases, replies, strict=True):
        assert is_valid(deltas), script
        if kind == "split":
            assert (ids_of(deltas), deltas[-1].finish_reason) == ([7, 8, 9], "length")
        elif kind in ("cut", "no event"):
            assert ids_of(deltas) in ([], [7], [7, 8]) and deltas[-1].failure.fault is Fault.BROKE
    assert not [record for record in caplog.records if record.exc_info and "gateway" in record.name]


def test_a_wrong_id_from_an_upstream_is_the_engines_failure(gateway, engine):
    for token_id in (-1, 2**31, 2**70):
        engine.script = [7, 0.02, event(token_id), 1]
        reply = generate(gateway, prompt=[5])
        assert (reply.ids, reply.error["code"]) == ([7], "engine_failed")
