"""Background responses through OpenAI's SDK, on one replica and on several that share a Redis."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest
import redis

from harness.scripted import ERROR, HANG, held
from harness.servers import eventually, free_port, redis_server
from tests.support.memory_gateway import MemoryGateway
from tests.support.responses import checked, checked_events, events_of
from tests.support.sse import refusal

END = 3
ASK = {"model": "toy", "input": "Hi", "background": True}


@pytest.fixture
def connect(stack):
    def connect(gateway, key="none", below=""):
        url = f"{gateway.url}{below}/v1"
        return stack.enter_context(openai.OpenAI(base_url=url, api_key=key, max_retries=0))

    return connect


@pytest.fixture
def hold(ids):
    """Makes an engine write "one ", and then "two" once the returned event is set."""

    def hold(engine):
        released, first = threading.Event(), ids("one ")
        engine.script = lambda _: held([*first, *ids("two"), END], len(first), released)
        return released

    return hold


def ended(sdk, response):
    eventually(lambda: sdk.responses.retrieve(response.id).status != "in_progress")
    return sdk.responses.retrieve(response.id)


def streamed(gateway, response_id, **query):
    return gateway.http.get(f"/v1/responses/{response_id}", params={"stream": "true", **query})


def start_and_drop(sdk, count=5):
    with sdk.responses.create(**ASK, stream=True) as stream:
        events = list(islice(stream, count))
    return events[0].response, events


def log_lines(gateway):
    return [json.loads(line) for line in gateway.log.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("below", ["", "/conversations/in-background"])
def test_it_runs_with_no_client_and_is_then_stored_like_any_other(
    gateway, engine, connect, hold, ids, below
):
    released, sdk = hold(engine), connect(gateway, below=below)
    with connect(gateway, below=below) as leaving:
        first = leaving.responses.create(**ASK)
    assert (first.status, first.background, first.output) == ("in_progress", True, [])
    assert checked(sdk.responses.retrieve(first.id).to_dict())["status"] == "in_progress"
    with pytest.raises(openai.BadRequestError, match="has not finished"):
        sdk.responses.create(model="toy", input="More", previous_response_id=first.id)

    released.set()
    done = ended(sdk, first)
    assert (done.status, done.output_text) == ("completed", "one two")
    assert checked_events(streamed(gateway, first.id).content)[-1]["response"] == done.to_dict()
    with pytest.raises(openai.BadRequestError, match="Cannot cancel a completed response"):
        sdk.responses.cancel(first.id)

    so_far = [*engine.last["token_ids"], *ids("one "), *ids("two"), END]
    second = sdk.responses.with_raw_response.create(**ASK, previous_response_id=first.id)
    assert ended(sdk, second.parse()).status == "completed"
    assert second.headers["x-conversation-turn"] == "extended"
    assert engine.last["token_ids"][: len(so_far)] == so_far
    (branch,) = gateway.http.get(below or f"/conversations/{first.id}").json()["branches"]
    assert len(branch["turns"]) == 2


def test_a_stream_resumes_after_any_event(gateway, engine, sdk, hold):
    released = hold(engine)
    response, first = start_and_drop(sdk)
    with sdk.responses.stream(response_id=response.id, starting_after=4) as helper:
        rest = sdk.responses.retrieve(response.id, stream=True, starting_after=4)
        released.set()
        assert next(helper).sequence_number == 5
        assert helper.get_final_response().output_text == "one two"
    assert sdk.responses.retrieve(response.id).status == "completed"

    whole = streamed(gateway, response.id).content
    events, blocks = checked_events(whole), whole.split(b"\n\n")
    assert [event.to_dict() for event in [*first, *rest]] == events
    for last in range(-1, len(events)):
        again = streamed(gateway, response.id, starting_after=last)
        assert (again.status_code, again.content) == (200, b"\n\n".join(blocks[last + 1 :]))
    for wrong in (len(events), -2, "x", "9" * 5000):
        assert (
            refusal(streamed(gateway, response.id, starting_after=wrong)).param == "starting_after"
        )


def test_keep_alives_are_numbered_events_that_stay(new_engine, new_gateway, connect):
    engine = new_engine()
    engine.script = [HANG]
    gateway = new_gateway([engine], "--keep-alive", "0.4")
    sdk = connect(gateway)
    response, events = start_and_drop(sdk, 4)
    assert [event.type for event in events[1:]] == ["response.in_progress"] * 3
    sdk.responses.cancel(response.id)
    assert checked_events(streamed(gateway, response.id).content)[:4] == [
        event.to_dict() for event in events
    ]


def test_long_values_keep_their_place(gateway, engine, sdk, ids):
    engine.script = [*[ids("a") * 10] * 60, END]
    response = sdk.responses.create(
        **ASK, top_logprobs=20, include=["message.output_text.logprobs"]
    )
    last = events_of(streamed(gateway, response.id).content)[-1]["response"]
    assert len(last["output"][0]["content"][0]["logprobs"]) == 600
    assert gateway.http.get(f"/v1/responses/{response.id}").json() == last


def test_cancel_and_delete_abort_the_engine(gateway, engine, sdk, ids):
    engine.script = [*ids("one"), HANG]
    response, _ = start_and_drop(sdk)
    reader = sdk.responses.retrieve(response.id, stream=True)
    cancelled = sdk.responses.cancel(response.id)
    assert cancelled.status == "cancelled" and cancelled.output[0].status == "incomplete"
    assert sdk.responses.cancel(response.id) == sdk.responses.retrieve(response.id) == cancelled
    assert list(reader)[-1].response == cancelled
    eventually(lambda: engine.running == 0)

    response, _ = start_and_drop(sdk)
    sdk.responses.delete(response.id)
    eventually(lambda: engine.running == 0)
    refusal(streamed(gateway, response.id), 404)
    for call in (sdk.responses.retrieve, sdk.responses.cancel, sdk.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(response.id)


def test_what_is_refused(gateway, engine, sdk):
    engine.script = [7, END]
    assert refusal(gateway.http.post("/v1/responses", json=ASK | {"store": False})).param == "store"
    plain = sdk.responses.create(model="toy", input="Hi")
    assert "background" in refusal(streamed(gateway, plain.id)).message
    assert "background" in refusal(gateway.http.post(f"/v1/responses/{plain.id}/cancel")).message
    too_long = ASK | {"input": "a b " * 4000, "stream": True}
    assert refusal(gateway.http.post("/v1/responses", json=too_long)).param == "input"


@pytest.mark.parametrize(
    ("settings", "status", "code"),
    [({"store": "none"}, 400, "invalid_value"), ({"conversation_bytes": 2000}, 503, "store_full")],
)
def test_one_that_could_not_be_retrieved_does_not_run(toy, settings, status, code):
    with MemoryGateway(toy, **settings) as gateway:
        assert refusal(gateway.http.post("/v1/responses", json=ASK), status).code == code
        parts = gateway.parts
        assert not (parts.admission.streams or parts.budget.held or parts.resumable.streams)


def test_keys_limits_failure_and_drain(new_engine, new_gateway, connect, hold):
    engine = new_engine()
    limits = ("--max-streams-per-key", "1", "--max-moves", "0", "--keep-alive", "0.4")
    lifetimes = ("--resume-timeout", "0.1", "--conversation-timeout", "2")
    gateway = new_gateway([engine], "--api-key", "a,b", *limits, *lifetimes)
    sdk, other = connect(gateway, "a"), connect(gateway, "b")

    engine.script = [7, ERROR]
    _, events = start_and_drop(sdk, 99)
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "server_error")
    assert sdk.responses.retrieve(events[0].response.id) == events[-1].response

    released = hold(engine)
    response = sdk.responses.create(**ASK)
    with pytest.raises(openai.RateLimitError):
        sdk.responses.create(**ASK)
    for call in (other.responses.retrieve, other.responses.cancel, other.responses.delete):
        with pytest.raises(openai.NotFoundError):
            call(response.id)
    with pytest.raises(openai.NotFoundError):
        other.responses.retrieve(response.id, stream=True)
    start_and_drop(other, 20)  # Keep-alives take seconds to fill that, so both lifetimes pass.
    assert sdk.responses.retrieve(response.id).status == "in_progress"

    gateway.process.send_signal(signal.SIGTERM)
    eventually(lambda: gateway.status() == 503)
    released.set()
    assert gateway.exit_code() == 0
    lines = [line for line in log_lines(gateway) if line["route"] == "/v1/responses"]
    assert [line["outcome"] for line in lines] == ["engine_failed", "too_many_streams", "ok", "ok"]
    assert lines[-1]["completion_tokens"] > 1 and "Traceback" not in gateway.log


@pytest.fixture
def store(stack):
    return stack.enter_context(redis_server())


@pytest.mark.tools
@pytest.mark.parametrize("has_peers", [True, False])
def test_any_replica_serves_it(new_engine, new_gateway, connect, hold, store, has_peers):
    engine, port = new_engine(), free_port()

    def replica(host):
        peers = ("--peers", f"dns+http://localhost:{port}", "--replica-address", host) * has_peers
        options = ("--api-key", "a,b", "--store", f"redis://127.0.0.1:{store.port}", *peers)
        return new_gateway([engine], *options, host=host, port=port)

    holder, second = replica("127.0.0.1"), replica("127.0.0.2")
    here, there, released = connect(holder, "a"), connect(second, "a"), hold(engine)
    cancelled, deleted, finished = (start_and_drop(here)[0] for _ in range(3))
    with pytest.raises(openai.NotFoundError):
        connect(second, "b").responses.retrieve(finished.id, stream=True)
    assert there.responses.cancel(cancelled.id).status == "cancelled"
    there.responses.delete(deleted.id)
    eventually(lambda: engine.running == 1)
    with pytest.raises(openai.NotFoundError):
        here.responses.retrieve(deleted.id, stream=True)

    assert there.responses.retrieve(finished.id).status == "in_progress"
    if has_peers:
        rest = there.responses.retrieve(finished.id, stream=True, starting_after=4)
        released.set()
        first, *_, last = rest
        assert (first.sequence_number, last.type) == (5, "response.completed")
        assert there.responses.retrieve(finished.id) == last.response
    else:
        with pytest.raises(openai.APIStatusError, match="--peers"):
            there.responses.retrieve(finished.id, stream=True)
        released.set()
        assert ended(there, finished).output_text == "one two"
    assert "Traceback" not in holder.log + second.log
    if has_peers:  # The deleted one's events have left the holder's memory.
        (line,) = eventually(lambda: [x for x in log_lines(holder) if x["method"] == "DELETE"])
        assert (line["route"], line["status"]) == ("/v1/streams/{stream_id}", 204)


@pytest.mark.tools
def test_a_replica_that_stops_fails_its_responses(new_engine, new_gateway, connect, store, stack):
    engine, url = new_engine(), f"redis://127.0.0.1:{store.port}"
    engine.script = [7, HANG]
    holder, other = (new_gateway([engine], "--store", url, "--drain-timeout", "0") for _ in "ab")
    here, there, client = connect(holder), connect(other), stack.enter_context(redis.from_url(url))

    lost, deleted = (start_and_drop(here)[0] for _ in range(2))
    holder.signal_all(signal.SIGSTOP)
    for lease in client.keys("*:lease:*"):
        assert 0 < client.ttl(lease) <= 15
        client.pexpire(lease, 1)
    there.responses.delete(deleted.id)
    assert checked(ended(there, lost).to_dict())["error"]["code"] == "server_error"
    holder.signal_all(signal.SIGCONT)
    eventually(lambda: engine.running == 0)
    assert here.responses.retrieve(lost.id).status == "failed"

    cut, _ = start_and_drop(here)
    holder.process.send_signal(signal.SIGTERM)
    assert holder.exit_code() == 0
    assert "shut down" in there.responses.retrieve(cut.id).error.message
    with pytest.raises(openai.NotFoundError):  # Its replica came back, and did not store it again.
        there.responses.retrieve(deleted.id)


@pytest.mark.tools
def test_nobody_hears_of_the_end_before_the_store(new_engine, new_gateway, connect, hold, store):
    engine = new_engine()
    gateway = new_gateway([engine], "--store", f"redis://127.0.0.1:{store.port}")
    sdk, released = connect(gateway), hold(engine)
    stream = sdk.responses.create(**ASK, stream=True)
    store.signal_all(signal.SIGSTOP)
    released.set()
    with ThreadPoolExecutor() as pool:
        events = pool.submit(list, stream)
        try:
            eventually(lambda: engine.running == 0 and "store failed" in gateway.log)
            assert not events.done()
        finally:
            store.signal_all(signal.SIGCONT)
        last = events.result()[-1]
    assert last.type == "response.completed"
    assert sdk.responses.retrieve(last.response.id) == last.response
