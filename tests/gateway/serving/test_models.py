import pytest

from detok import Tokenizer
from tests.support.memory_engine import BREAK
from tests.support.sse import generate, refusal
from tests.support.toy import make_toy_model


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return Tokenizer.load(make_toy_model(tmp_path_factory.mktemp("other"), words="Hello moon"))


def test_each_model_has_its_own_engines_tokenizer_and_defaults(new_gateway, toy, other):
    gateway = new_gateway()
    (first,), (second,) = gateway.engines, gateway.add_model("other", other).ready
    for model in ("toy", "other", "toy"):
        generate(gateway, model=model, prompt="Hello moon", max_tokens=1)

    assert toy.encode("Hello moon") != other.encode("Hello moon")
    assert [request.prompt for request in first.requests] == [toy.encode("Hello moon")] * 2
    assert [request.prompt for request in second.requests] == [other.encode("Hello moon")]
    assert (first.last.sampling.top_p, second.last.sampling.top_p) == (0.9, 1.0)


def test_a_stream_never_moves_to_another_models_engine(new_gateway, other):
    gateway = new_gateway()
    pool = gateway.add_model("other", other)
    pool.ready[0].script = [7, BREAK]
    assert "No other engine" in generate(gateway, model="other", prompt=[5]).error["message"]

    pool.ready.clear()
    refusal(gateway.http.post("/v1/generate", json={"model": "other", "prompt": [5]}), 503)
    assert not gateway.engines[0].requests
    assert len(generate(gateway, model="toy", prompt=[5], max_tokens=1).ids) == 1


def test_an_adapter_picks_the_model_and_the_engine_that_have_it(new_gateway, other):
    gateway = new_gateway()
    plain, tuned = gateway.add_model("other", other, engines=2).ready
    tuned.adapters = ["tuned"]
    for token_id in range(5, 13):
        generate(gateway, model="tuned", prompt=[token_id], max_tokens=1)
    assert [request.adapter for request in tuned.requests] == ["tuned"] * 8
    assert not plain.requests and not gateway.engines[0].requests


def test_keys_share_no_cached_prefix(new_gateway):
    gateway = new_gateway(api_key=["a", "b"])
    for key in "aab":
        generate(gateway, {"authorization": f"Bearer {key}"}, prompt=[5], max_tokens=1)
    first, again, other = (request.cache_salt for request in gateway.engines[0].requests)
    assert first == again != other
