import gc

import pytest

from tests.support.sse import generate, refusal

EOS = 1


def test_max_tokens_is_cut_to_the_room_that_the_prompt_leaves(gateway, engine):
    reply = generate(gateway, prompt=[5] * 4095, max_tokens=100)
    assert (engine.last.sampling.max_tokens, reply.ending) == (1, ("length", None))


def test_a_models_default_and_cap_for_max_tokens(new_gateway, toy):
    gateway = new_gateway()
    (engine,) = gateway.add_model("capped", toy, max_tokens=5, max_tokens_cap=8).ready
    for asked, given in ((None, 5), (7, 7), (9, 8)):
        generate(gateway, model="capped", prompt=[5], max_tokens=asked)
        assert engine.last.sampling.max_tokens == given


@pytest.mark.parametrize(
    ("param", "value"), [("stop_token_ids", [10**6]), ("logit_bias", {"1000000": 1})]
)
def test_no_engine_gets_an_id_that_the_model_lacks(gateway, engine, param, value):
    engine.script = [EOS]
    response = gateway.http.post("/v1/generate", json={"prompt": [5], param: value})
    assert refusal(response).param == param
    assert not engine.requests


@pytest.mark.parametrize("prompt", [[5] * 2000, "x" * 2000], ids=["ids", "text"])
def test_the_garbage_collector_is_spared_a_long_prompt(gateway, engine, prompt):
    generate(gateway, prompt=prompt, max_tokens=1)
    assert len(engine.last.prompt) >= 2000 and not gc.is_tracked(engine.last.prompt)
