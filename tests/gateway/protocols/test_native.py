import pytest
from msgspec.structs import asdict

from harness.scripted import HANG, chain
from schemas.native import GenerateReply
from tests.support.memory_engine import REFUSE
from tests.support.sse import Streamed, generate, read_events, refusal

EOS, END_OF_TURN = 1, 3


def test_a_text_stream_sends_no_empty_event_but_the_last(gateway, engine, ids):
    engine.script = [*ids("철수"), EOS]
    assert generate(gateway, prompt="a", fields=["text"]).events == [
        {"index": 0, "text": "철"},
        {"index": 0, "text": "수"},
        {"index": 0, "text": "", "finish_reason": "stop"},
    ]


def test_bytes_and_logprobs_have_one_entry_for_each_id(gateway, engine, ids):
    engine.script = [ids("철")]
    body = {"prompt": "a", "max_tokens": 3, "fields": ["bytes", "logprobs"], "stream": False}
    reply = GenerateReply(**gateway.http.post("/v1/generate", json=body).json())
    assert reply.choices[0].bytes == [[236], [178], [160]]
    assert reply.choices[0].logprobs == [-0.5] * 3


def test_an_id_prompt_is_never_encoded_again(gateway, engine, ids):
    letters = [i for letter in "Hello" for i in ids(letter)]
    assert letters != ids("Hello")
    generate(gateway, prompt=letters, max_tokens=1)
    assert engine.last.prompt == letters


@pytest.mark.parametrize(
    ("prompt", "add", "expected"),
    [("Hello", True, "<s>Hello"), ("<s>Hello", True, "<s>Hello"), ("Hello", False, "Hello")],
)
def test_one_bos(gateway, engine, ids, prompt, add, expected):
    generate(gateway, prompt=prompt, add_special_tokens=add, max_tokens=1)
    assert engine.last.prompt == ids(expected)


def test_null_means_absent_and_defaults_come_from_the_model(gateway, engine):
    engine.script = [EOS]
    generate(gateway, prompt=[5], top_p=None, stop=None, seed=None, max_tokens=None, fields=None)
    expected = {"top_p": 0.9, "temperature": 1.0, "top_k": 0, "max_tokens": 4095}
    assert asdict(engine.last.sampling).items() >= expected.items()


def test_n_is_expanded_with_a_seed_for_each(gateway, engine):
    reply = generate(gateway, prompt=[5], n=3, seed=2**63 - 2, max_tokens=4)
    seeds = {request.sampling.seed for request in engine.requests}
    assert seeds == {2**63 - 2, 2**63 - 1, -(2**63)}
    assert [reply.choice(i).ids for i in range(3)] == [chain([5], 4)] * 3
    assert reply.usage == {"prompt_tokens": 1, "completion_tokens": 12, "total_tokens": 13}


def test_a_padding_id_is_output_and_prompt(gateway, engine, ids, toy):
    engine.script = output = [*ids("Hello"), toy.vocab_size + 3, *ids(" world")]
    assert generate(gateway, prompt=output, max_tokens=3).text == "Hello world"


@pytest.mark.parametrize("skip", [True, False])
def test_a_stop_id_keeps_its_place_and_loses_its_text(gateway, engine, ids, skip):
    engine.script = [*ids("Hello"), END_OF_TURN]
    reply = generate(gateway, prompt="a", stop_token_ids=[END_OF_TURN], skip_special_tokens=skip)
    assert (reply.ids, reply.text, reply.ending) == (engine.script, "Hello", ("stop", END_OF_TURN))


def test_ignore_eos(gateway, engine, ids):
    engine.script = [EOS, *ids("Hello")]
    reply = generate(gateway, prompt="a", ignore_eos=True, max_tokens=2, skip_special_tokens=False)
    assert reply.text == "</s>Hello"


def test_a_stop_string_waits_for_min_tokens(gateway, engine, ids):
    engine.script = ids("a.b.c.")
    assert generate(gateway, prompt="a", stop=".", min_tokens=4).text == "a.b.c"


def test_nothing_runs_past_a_stop_inside_one_batch(gateway, engine, ids):
    engine.script = [ids("red green blue yellow"), HANG]
    reply = generate(gateway, prompt="a", stop="green", fields=["token_ids", "text", "logprobs"])
    assert (reply.ids, reply.text) == (ids("red green"), "red ")
    assert reply.joined("logprobs") == [-0.5, -0.5]
    assert (reply.ending, reply.usage["completion_tokens"]) == (("stop", "green"), 2)


def test_stops_work_with_ids_only(gateway, engine, ids):
    engine.script = [*ids("red green blue"), HANG]
    assert generate(gateway, prompt=[5], stop="ee", fields=["token_ids"]).ids == ids("red green")


def test_held_text_is_released_at_the_end(gateway, engine, ids):
    engine.script = [*ids("up EN"), ids("철")[0], EOS]
    assert generate(gateway, prompt="a", stop="END").text == "up EN\ufffd"


def test_an_idle_stream_gets_comments(gateway, engine):
    engine.script = [25.0, 5, 25.0, EOS]
    reply = gateway.start("/v1/generate", {"prompt": "a"})
    for _ in range(51):
        gateway.pass_time(1)
    assert Streamed.of(read_events(reply.finish())).comments >= 2


def test_a_slow_refusal_by_the_engine_is_still_a_400(gateway, engine):
    engine.script = [5.0, REFUSE]
    reply = gateway.start(
        "/v1/generate", {"prompt": "a", "response_format": {"type": "json_object"}}
    )
    for _ in range(6):
        gateway.pass_time(1)
    assert refusal(reply.finish()).message == REFUSE.message


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"promt": "a", "prompt": None}, "promt", "Did you mean 'prompt'?"),
        ({"max_token": 3}, "max_token", "Did you mean 'max_tokens'?"),
        ({"prompt": None}, "prompt", "required"),
        ({"prompt": []}, "prompt", "no tokens"),
        ({"prompt": 7}, "prompt", "a string or a list of token ids"),
        ({"prompt": [1, True]}, "prompt[1]", "integer"),
        ({"prompt": [10**6]}, "prompt", "outside the model's vocabulary"),
        ({"prompt": [5] * 4096}, "prompt", "maximum context length is 4096"),
        ({"prompt": "x" * 10**6}, "prompt", "1000000 characters"),
        ({"fields": []}, "fields", "at least 1"),
        ({"fields": ["ids"]}, "fields[0]", "'token_ids'"),
        ({"stop": [""]}, "stop[0]", "at least 1"),
        ({"stop": ["a"] * 257}, "stop", "at most 256"),
        ({"max_tokens": 1.5}, "max_tokens", "integer"),
        ({"n": 129}, "n", "128"),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "at most 4"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x", "pattern"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema must"),
        ({"resumable": True, "stream": False}, "resumable", "needs a stream"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_cause(gateway, engine, body, param, words):
    error = refusal(gateway.http.post("/v1/generate", json={"prompt": "a"} | body))
    assert error.param == param and words in error.message and len(error.message) < 200
    assert not engine.requests


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{'prompt': 1}", b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 10**5,
     b'{"prompt": "a", "temperature": NaN}'],
    ids=lambda body: repr(body[:24]),
)  # fmt: skip
def test_a_body_that_is_not_a_json_object(gateway, body):
    assert refusal(gateway.http.post("/v1/generate", content=body)).code == "invalid_json"


def test_a_body_as_people_save_it(gateway):
    body = '{"prompt": "a",\r\n "max_tokens": 1.0}\r\n'.encode("utf-8-sig")
    assert gateway.http.post("/v1/generate", content=body).status_code == 200


def test_an_unknown_model_or_route(gateway):
    response = gateway.http.post("/v1/generate", json={"prompt": "a", "model": "other"})
    assert "'toy'" in refusal(response, 404).message
    refusal(gateway.http.post("/v1/nothing", json={}), 404)
    refusal(gateway.http.get("/v1/generate"), 405)


@pytest.mark.parametrize(("seed", "seeds"), [(-1, [None] * 3), (-2, [-2, 0, 1])])
def test_no_engine_gets_the_seed_that_vllm_takes_for_none(gateway, engine, seed, seeds):
    generate(gateway, prompt="a", max_tokens=1, n=3, seed=seed)
    sent = [request.sampling.seed for request in engine.requests]
    assert sorted(sent, key=str) == seeds
