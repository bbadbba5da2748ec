"""A request that comes over the link is planned and admitted as one that comes by HTTP."""

import msgspec
import pytest
from uvicorn.protocols.utils import ClientDisconnected

from gateway.engines.base import CacheReport, Delta, EngineRequest, Fault, Sampling
from gateway.engines.link_messages import CACHE_REPORTS, PATH, VERSION, decode_step
from harness.scripted import HANG
from tests.support.memory_gateway import Reply


@pytest.fixture
def link(gateway):
    link = gateway.open_websocket(PATH, f"version={VERSION}")
    yield link
    link.disconnect()


def send(link, *commands):
    """Returns the deltas that come back."""
    link.messages.clear()
    link.send(msgspec.msgpack.encode(commands))
    return [delta for message in link.messages for delta in decode_step(message).deltas]


def test_every_setting_reaches_the_engine(link, engine):
    engine.adapters = ["tuned"]
    sampling = Sampling(
        max_tokens=2, min_tokens=1, stop_token_ids=[3], ignore_eos=True, temperature=0.5,
        top_p=0.25, top_k=3, min_p=0.125, seed=9, presence_penalty=1, frequency_penalty=-1,
        repetition_penalty=1.5, logit_bias={7: 2}, logprobs=1, prompt_logprobs=2,
        structured_outputs={"json_object": True},
    )  # fmt: skip
    request = EngineRequest(
        id="a", prompt=[5, 6], sampling=sampling, adapter="tuned", cache_salt="s", priority=2,
        traceparent=f"00-{'a' * 32}-{'b' * 16}-01",
    )  # fmt: skip
    deltas = send(link, request)
    assert msgspec.structs.replace(engine.last, id="a") == request
    assert [(d.request_id, d.finish_reason) for d in deltas] == [("a", None), ("a", "length")]


@pytest.mark.parametrize("prompt", [[10**6], [5] * 4096], ids=["a foreign id", "too long"])
def test_a_prompt_that_the_model_cannot_take_is_refused(link, engine, prompt):
    (delta,) = send(link, EngineRequest(id="a", prompt=prompt, sampling=Sampling(max_tokens=1)))
    assert delta.failure.fault is Fault.REFUSED
    assert not engine.requests


def test_a_full_server_sends_the_request_elsewhere_until_a_stream_is_aborted(new_gateway):
    gateway = new_gateway(max_streams=1)
    gateway.engines[0].script = [7, HANG]
    link = gateway.open_websocket(PATH, f"version={VERSION}")
    first, second = (EngineRequest(id=i, prompt=[5], sampling=Sampling(max_tokens=2)) for i in "ab")
    send(link, first)
    assert [delta.failure.fault for delta in send(link, second)] == [Fault.UNAVAILABLE]
    assert [delta.token_ids for delta in send(link, first.id, second)] == [[7]]


def test_the_engine_adds_no_stop_id_or_trace_of_its_own(gateway, engine):
    headers = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    link = gateway.open_websocket(PATH, f"version={VERSION}", headers)
    request = EngineRequest(id="a", prompt=[5], sampling=Sampling(max_tokens=1, stop_token_ids=[9]))
    send(link, request)
    assert msgspec.structs.replace(engine.last, id="a") == request


def test_only_a_gateway_that_asks_gets_cache_reports_and_only_news(gateway, engine, link):
    asking = gateway.open_websocket(PATH, f"version={VERSION}&{CACHE_REPORTS}=1")
    for report in (CacheReport(9, 0, 0, 0), CacheReport(9, 0, 0, 0), None):
        asking.messages.clear()
        link.messages.clear()
        engine.cache_report = lambda report=report: report
        gateway.pass_time(3)
        assert [decode_step(message).report for message in asking.messages] == [report]
        assert not link.messages
    asking.disconnect()


def test_an_earlier_gateway_reads_the_steps(link):
    class EarlierStep(msgspec.Struct, array_like=True):
        weight_version: str | None
        deltas: list[Delta]

    deltas = send(link, EngineRequest(id="a", prompt=[5], sampling=Sampling(max_tokens=1)))
    (message,) = link.messages
    assert msgspec.msgpack.decode(message, type=EarlierStep).deltas == deltas != []


def test_a_request_that_finds_no_engine_is_not_counted(new_gateway):
    gateway = new_gateway()
    link = gateway.open_websocket(PATH, f"version={VERSION}")
    gateway.engines.clear()
    (delta,) = send(link, EngineRequest(id="a", prompt=[5], sampling=Sampling(max_tokens=1)))
    assert delta.failure.fault is Fault.UNAVAILABLE
    assert not gateway.parts.counters.ledger.read()


def test_leaving_before_the_link_is_accepted_is_no_error(gateway, monkeypatch, caplog):
    async def gone(self, message):
        raise ClientDisconnected

    monkeypatch.setattr(Reply, "_receive", gone)
    with pytest.raises(ClientDisconnected):  # uvicorn takes this silently.
        gateway.open_websocket(PATH, f"version={VERSION}").finish()
    assert "ERROR" not in caplog.text
