"""vLLM's own model runner, sampler and grammar masks, checked against transformers."""

import json

import openai
import pydantic
import pytest

from harness.servers import MODEL, PATIENT, WARM_CORES, standin, tokenwire, vllm_serve
from tests.support import anthropic_api
from tests.support.responses import respond
from tests.support.sse import generate, refusal
from tests.support.tagged_chats import check_structural_tags

pytestmark = pytest.mark.vllm

ENGINE = ("--max-model-len", "512", "--max-num-batched-tokens", "32", "--max-num-seqs", "8")
STORY = {"prompt": "A story:", "max_tokens": 6, "ignore_eos": True}
LOOP = {"prompt": "Say: cat" + " cat" * 6, "max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def ours():
    with tokenwire(
        MODEL, "--engine", "vllm", *PATIENT, "--", *ENGINE, env=standin("real") | WARM_CORES
    ) as server:
        server.http.timeout = 300
        yield server.ready()


@pytest.fixture(scope="module", params=["in process", "link", "python", "rust"])
def real(request, ours):
    if request.param == "in process":
        yield ours
        return
    if request.param == "link":
        with tokenwire("--upstream", ours.url, *PATIENT) as gateway:
            gateway.http.timeout = 300
            yield gateway.ready()
        return
    with vllm_serve(*ENGINE, rust=request.param == "rust", env=standin("real")) as engine:
        with tokenwire("--upstream", engine.ready().url, *PATIENT) as gateway:
            gateway.http.timeout = 300
            yield gateway.ready()


@pytest.fixture(scope="module")
def network():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def encode(load):
    return load(MODEL).encode


def logprobs_of(network, ids):
    """Row i is the distribution of the id after `ids[i]`."""
    import torch

    return network(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_greedy_ids_and_their_scores(real, network, encode):
    prompt = encode("Once upon a time, " * 9)  # More than one chunk of prefill.
    fields = ["token_ids", "logprobs"]
    reply = generate(
        real, prompt=prompt, temperature=0, max_tokens=4, fields=fields, top_logprobs=3
    )
    best = logprobs_of(network, prompt + reply.ids)[len(prompt) - 1 : -1].topk(3)
    assert reply.ids == best.indices[:, 0].tolist()
    assert reply.joined("logprobs") == pytest.approx(best.values[:, 0].tolist(), abs=1e-3)
    alternatives = [[entry["token_id"] for entry in top] for top in reply.joined("top_logprobs")]
    assert alternatives == best.indices.tolist()


def test_prompt_scores(real, network):
    prompt = list(range(1000, 1040))
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 0}
    reply = real.http.post("/v1/completions", json=body | {"return_tokens_as_token_ids": True})
    logprobs = reply.json()["choices"][0]["logprobs"]
    rows = logprobs_of(network, prompt)
    assert logprobs["token_logprobs"][0] is None
    for i, token_id in enumerate(prompt[1:]):
        wanted = [token_id, *rows[i].topk(2).indices.tolist()]
        expected = {f"token_id:{other}": rows[i, other].item() for other in wanted}
        actual = rows[i, token_id].item()
        assert logprobs["top_logprobs"][i + 1] == pytest.approx(expected, abs=1e-3)
        assert logprobs["token_logprobs"][i + 1] == pytest.approx(actual, abs=1e-3)


def test_prompt_logprobs_have_ranks(real, network):
    prompt = list(range(1000, 1008))
    body = {"prompt": prompt, "prompt_logprobs": 1, "max_tokens": 2}
    first, *rows = real.http.post("/v1/completions", json=body).json()["choices"][0][
        "prompt_logprobs"
    ]
    assert first is None
    for row, token_id, true in zip(
        rows, prompt[1:], logprobs_of(network, prompt)[:-1], strict=True
    ):
        assert row[str(true.argmax().item())]["rank"] == 1
        assert row[str(token_id)]["logprob"] == pytest.approx(true[token_id].item(), abs=1e-3)
        assert row[str(token_id)]["rank"] == pytest.approx(
            int((true >= true[token_id]).sum()), abs=3
        )


def test_only_allowed_ids_are_sampled(real):
    assert set(generate(real, **STORY, allowed_token_ids=[500, 501]).ids) <= {500, 501}


@pytest.mark.parametrize(
    "given",
    [{"choice": ["a.(철)\n", "a.(철)\nb"]}, {"grammar": 'root ::= "a.(철)\\n"'}],
    ids=["choice", "grammar"],
)
def test_structured_outputs(real, given):
    body = {"prompt": "A story:", "max_tokens": 16, "temperature": 0}
    assert generate(real, **body, structured_outputs=given).text in ("a.(철)\n", "a.(철)\nb")


def test_a_seed_repeats_and_each_choice_has_its_own(real, ours):
    alone = [generate(ours, **STORY, seed=seed).ids for seed in (7, 8)]
    both = generate(real, **STORY, seed=7, n=2)
    assert [both.choice(0).ids, both.choice(1).ids] == alone
    assert alone[0] != alone[1]


@pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"top_p": 0.02}, {"min_p": 0.9}], ids=str)
def test_the_tail_is_cut(real, network, encode, cut):
    """At this temperature nearly every id that is not cut off comes from the tail."""
    body = STORY | {"max_tokens": 1, "temperature": 1.5, "seed": 1, "n": 8}
    sampled = set(generate(real, **body, **cut).ids)
    odds, ids = (logprobs_of(network, encode(STORY["prompt"]))[-1] / 1.5).softmax(-1).sort(0, True)
    if not cut:
        assert len(sampled - set(ids[:20].tolist())) > 1
        return
    kept = {
        "top_k": 3,
        "top_p": int((odds.cumsum(0) < 0.02).sum()) + 1,
        "min_p": int((odds >= 0.9 * odds[0]).sum()),
    }[next(iter(cut))]
    assert kept < 20 and sampled <= set(ids[:kept].tolist())


@pytest.mark.parametrize(
    ("penalty", "text"),
    [
        ({"repetition_penalty": 2}, LOOP["prompt"]),
        ({"presence_penalty": 2}, "Say: cat cat cat"),
        ({"frequency_penalty": 2}, "1, 1, 1,"),  # Here a presence penalty would change nothing.
    ],
    ids=["repetition", "presence", "frequency"],
)
def test_a_penalty(real, network, encode, penalty, text):
    import torch

    prompt = encode(text)
    output = generate(real, **LOOP | {"prompt": prompt, "max_tokens": 8}, **penalty).ids
    logits = network(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    assert output != logits.argmax(-1).tolist(), "The penalty changed nothing"
    factor = penalty.get("repetition_penalty", 1)
    for i, row in enumerate(logits):
        seen = list(set(prompt + output[:i]))
        row[seen] = torch.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
        for token_id in set(output[:i]):
            row[token_id] -= penalty.get("frequency_penalty", 0) * output[:i].count(token_id)
            row[token_id] -= penalty.get("presence_penalty", 0)
    assert output == logits.argmax(-1).tolist()


def test_min_tokens_holds_a_stop_id_back(real):
    first = generate(real, **LOOP | {"max_tokens": 1}).ids
    assert generate(real, **LOOP, stop_token_ids=first).ids == first
    assert first[0] not in generate(real, **LOOP, stop_token_ids=first, min_tokens=3).ids[:3]


def test_logit_bias(real, request):
    if request.node.callspec.params["real"] == "rust":
        pytest.skip("That front end refuses it, which test_engines.py checks.")
    assert generate(real, **LOOP | {"max_tokens": 2}, logit_bias={"500": 100}).ids == [500, 500]


class Answer(pydantic.BaseModel):
    is_blue: bool


def test_a_grammar_masks_every_choice_and_a_forced_call(real):
    sdk = openai.OpenAI(base_url=f"{real.url}/v1", api_key="none", max_retries=0)
    ask = {"model": MODEL, "messages": [{"role": "user", "content": "Is the sky blue?"}]}
    ask |= {"temperature": 0, "max_tokens": 40}
    reply = sdk.chat.completions.parse(**ask, response_format=Answer, n=2)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Answer, Answer]

    forced = {"type": "function", "function": {"name": "Answer"}}
    tools = [openai.pydantic_function_tool(Answer)]
    message = sdk.chat.completions.create(**ask, tools=tools, tool_choice=forced).choices[0].message
    Answer(**json.loads(message.tool_calls[0].function.arguments))


def test_structural_tags(real):
    check_structural_tags(real)


SKY = {"properties": {"sky": {"enum": ["blue", "grey"]}}, "required": ["sky"]}
SKY |= {"type": "object", "additionalProperties": False}


def test_a_typed_response_and_a_token_exact_one_after_it(ours):
    ask = {"temperature": 0, "return_token_ids": True}
    typed = {"format": {"type": "json_schema", "name": "sky", "schema": SKY}}
    question = "The sky?" + " Sky?" * 50  # vLLM caches only whole blocks.
    first = respond(ours, input=question, text=typed, max_output_tokens=32, stream=True, **ask)
    assert json.loads(first["output"][0]["content"][0]["text"])["sky"] in ("blue", "grey")
    last = respond(ours, input="Why?", previous_response_id=first["id"], max_output_tokens=1, **ask)
    known = first["prompt_token_ids"] + first["token_ids"]
    assert last["prompt_token_ids"][: len(known)] == known
    assert last["usage"]["input_tokens_details"]["cached_tokens"] > 0


def test_a_message_with_a_forced_call(ours):
    tools = [{"name": "look", "input_schema": SKY}]
    ask = {"tools": tools, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    message = anthropic_api.reply(ours, True, model=MODEL, temperature=0, max_tokens=64, **ask)
    (use,) = message["content"]
    assert (message["stop_reason"], use["name"]) == ("tool_use", "look")
    assert json.loads(use["input"])["sky"] in ("blue", "grey")


def test_a_tag_that_xgrammar_cannot_read_is_refused_with_the_cause(real, request):
    parameters = {"properties": {"a": {"type": "string", "pattern": "^[b-a]$"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    response = real.http.post("/v1/chat/completions", json=body | {"tool_choice": "required"})
    message = refusal(response).message
    hides_cause = request.node.callspec.params["real"] == "python"
    assert ("a pattern" if hides_cause else "lower bound") in message
