import contextlib

import pytest

from harness.servers import PATIENT, tokenwire
from tests.gateway.weights.fleet import KEY, post
from tests.support.controls_contract import SAMPLED, ControlsContract, call
from tests.support.sse import refusal
from tests.support.tiny_models import TinyModels

pytestmark = pytest.mark.xdist_group("test_local_controls")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with contextlib.closing(TinyModels(tmp_path_factory.mktemp("tiny"))) as models:
        yield models


@pytest.fixture(scope="module")
def local_engine(tiny):
    options = ("--engine", "local", "--logprobs-mode", "processed_logprobs", *KEY, *PATIENT)
    with tokenwire(tiny.checkpoint(0), *options) as server:
        yield server.ready()


class TestLocal(ControlsContract):
    temperature = SAMPLED["temperature"]

    @pytest.fixture
    def server(self, local_engine):
        return local_engine

    def test_what_it_cannot_do_is_refused(self, server):
        adapter = post(server, "/v1/load_lora_adapter", lora_name="sql", lora_path="/sql")
        assert "no LoRA adapters" in refusal(adapter).message
        assert "no weight transfer" in refusal(post(server, "/start_weight_update")).message
        call(server, "/sleep")
        assert "Wake it first" in refusal(post(server, "/resume")).message
        call(server, "/wake_up")


class TestLocalOverTheLink(ControlsContract):
    temperature = SAMPLED["temperature"]

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, local_engine):
        options = ("--upstream", local_engine.url, "--upstream-admin-key", KEY[1])
        with tokenwire(*options, *KEY, *PATIENT) as gateway:
            yield gateway.ready()


@pytest.mark.parametrize("key", [(), ("--upstream-admin-key", "wrong")])
def test_a_gateway_without_the_engines_key_is_told_so(local_engine, key):
    with tokenwire("--upstream", local_engine.url, *key, *KEY, *PATIENT) as gateway:
        assert "--upstream-admin-key" in refusal(post(gateway.ready(), "/pause")).message
