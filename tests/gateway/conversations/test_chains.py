"""Stored responses and threads as their clients see them, with the store in memory."""

import openai
import pytest

from gateway.engines.base import Delta, Failure, Fault
from harness.scripted import HANG
from tests.gateway.conversations.client import END, Client, user, without_ids
from tests.gateway.conversations.responder import TOOLS, Responder, long_history
from tests.support.memory_engine import BREAK
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import read_events, refusal
from tests.support.toy import TEMPLATE

CALL = '<tool_call>{"name":"find",  "arguments":{"a":1.0}}</tool_call>'
TWO_TURNS = "user up assistant Hello user down assistant"
either_way = pytest.mark.parametrize("stream", [False, True])


def words(toy, engine):
    return " ".join(toy.decode(engine.last.prompt).split())


@pytest.fixture
def spelled(ids):
    """A reply that neither the tokenizer nor the template would write again."""
    return [*ids("<think>hm</think>"), *(i for letter in "Hello" for i in ids(letter)), END]


@pytest.fixture
def new_gateway(stack, toy, spelled):
    def new_gateway(**settings):
        gateway = stack.enter_context(MemoryGateway(toy, **settings))
        gateway.engines[0].script = spelled
        return gateway

    return new_gateway


@pytest.fixture
def gateway(new_gateway):
    gateway = new_gateway()
    yield gateway
    assert gateway.parts.budget.held == 0


@pytest.fixture
def engine(gateway):
    return gateway.engines[0]


@pytest.fixture
def client(gateway):
    return Responder(gateway)


@pytest.fixture
def asking(ids):
    return lambda text: ids(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")


@either_way
def test_a_chain_is_token_exact_and_exports_as_a_conversation(
    gateway, client, engine, ids, spelled, asking, stream
):
    chain = client.chain("up", "down", "red", stream=stream)
    assert client.turns == ["started", "extended", "extended"]
    expected = asking("up") + spelled
    for text in ("down", "red"):
        expected += ids("\n") + asking(text) + spelled
    assert engine.last.prompt + spelled == expected

    named = Client(gateway)
    named.say("up")
    named.say("up", "Hello", "down")
    named.say("up", "Hello", "down", "Hello", "red")
    for response in chain:
        assert without_ids(client.export(response)) == without_ids(named.request("GET"))
        assert client.request("GET", response).json() == response


@either_way
def test_a_tool_loop_is_token_exact(client, engine, ids, stream):
    options = {"tools": TOOLS, "instructions": "Be brief.", "stream": stream}
    engine.script = [*ids(f"<think>hm</think>So{CALL}"), END]
    first = client.say("up", **options)
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"]}
    client.say([result | {"output": "sun"}], first, **options)
    before, after = (request.prompt for request in engine.requests)
    new = (
        "\n<|im_start|>tool\n<tool_response>sun</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )
    assert after == before + engine.script + ids(new)


def test_an_export_has_the_branches_that_pass_through_its_response(client):
    first, second, _ = client.chain("up", "down", "red")
    fork = client.say("green", first)
    assert client.turns[-1] == "branched"
    assert [client.shape(each) for each in (first, second, fork)] == [[2, 3], [3], [2]]


def test_two_turns_at_once_are_a_fork(gateway, client, engine, spelled):
    first = client.say("up")
    engine.script = [HANG]
    waiting = gateway.start("/v1/responses", {"input": "a", "previous_response_id": first["id"]})
    engine.script = spelled
    client.say("b", first)
    waiting.disconnect()
    waiting.finish()
    assert (client.turns[-1], client.shape(first)) == ("branched", [2])


def test_other_instructions_start_a_branch_with_all_of_the_history(client, engine, toy):
    first = client.say("up", instructions="one")
    second = client.say("down", first, instructions="two")
    assert words(toy, engine) == f"system two {TWO_TURNS}"
    last = client.say("red", second, instructions="two")
    assert (client.turns, client.shape(last)) == (["started", "branched", "extended"], [1, 2])


@pytest.mark.parametrize("setup", [{"instructions": "one"}, {"tools": TOOLS}])
def test_a_turn_that_does_not_extend_the_previous_ids_says_so(client, setup):
    without = client.say("down", client.say("up", **setup))
    client.say("green", client.say("red", without, **setup), **setup)
    assert client.turns == ["started", "branched", "branched", "extended"]


@pytest.mark.parametrize(
    ("top", "outcome"), [("", "extended"), ("{{ reasoning_effort }}", "branched")]
)
def test_another_effort_branches_only_if_it_changes_the_history(
    new_gateway, tmp_path, top, outcome
):
    (tmp_path / "chat.jinja").write_text(top + TEMPLATE)
    client = Responder(new_gateway(chat_template=str(tmp_path / "chat.jinja")))
    client.say("down", client.say("up", reasoning={"effort": "low"}))
    assert client.turns == ["started", outcome]


def test_another_model_gets_the_history_and_none_of_the_ids(gateway, client, toy, ids, spelled):
    first = client.say("up")
    (other,) = gateway.add_model("other", toy).ready
    other.script = spelled
    client.say("down", first, model="other")
    assert (words(toy, other), client.turns[-1]) == (TWO_TURNS, "branched")


def test_counting_gives_the_length_of_the_extended_prompt(client, engine):
    first = client.say("up")
    count = client.post("down", first, "/v1/responses/input_tokens").json()["input_tokens"]
    client.say("down", first)
    assert (count, client.turns[-1]) == (len(engine.last.prompt), "extended")


def test_with_store_false_nothing_is_kept_and_the_prompt_is_still_exact(client, engine, spelled):
    first = client.say("up")
    second = client.say("down", first, store=False)
    before, after = (request.prompt for request in engine.requests)
    assert after[: len(before + spelled)] == before + spelled
    assert engine.last.sampling.logprobs is None
    assert (second["store"], client.has(second), client.shape(first)) == (False, False, [1])


def test_a_chain_in_a_named_conversation_is_exported_by_both_names(gateway, engine):
    named = Client(gateway)
    client = Responder(gateway, base=named.path)
    first, last = client.chain("up", "down")
    assert client.turns == ["started", "extended"]
    assert client.branches(last) == named.request("GET").json()["branches"]
    assert len(client.request("GET", last, "/input_items").json()["data"]) == 4
    assert client.request("DELETE", first).status_code == 200


def test_a_response_outlives_the_conversation_whose_turn_it_extended(gateway, engine, spelled):
    named = Client(gateway)
    history = named.grow([{"role": "user", "content": "up"}])
    given = [{"role": m["role"], "content": m["content"]} for m in [*history, history[0]]]
    response = Responder(gateway, base=named.path).say(given)
    named.request("DELETE")
    before = engine.last.prompt + spelled
    Responder(gateway).say("red", response)
    assert engine.last.prompt[: len(before)] == before


def test_a_truncated_prompt_never_becomes_the_history(client, engine):
    first = client.say(long_history(15_000), truncation="auto")
    assert client.has(first)
    assert refusal(client.post("down", first)).code == "context_length_exceeded"


def test_items_are_found_by_their_ids(client, engine, toy):
    first = client.say("up")
    (asked,) = client.request("GET", first, "/input_items").json()["data"]
    references = [
        {"type": "item_reference", "id": item["id"]} for item in [asked, *first["output"]]
    ]
    given = [*references, {"role": "user", "content": "down"}]
    client.say(given)
    assert words(toy, engine) == TWO_TURNS
    client.request("DELETE", first)
    refusal(client.post(given), 404)


def test_references_keep_old_outputs_but_not_each_turns_copy_of_the_history(new_gateway):
    client, given, responses = Responder(new_gateway(conversation_bytes=400_000)), [], []
    for _ in range(12):
        responses.append(client.say([*long_history(15_000), *given], truncation="auto"))
        given += [{"type": "item_reference", "id": responses[-1]["output"][-1]["id"]}, user("up")]
    assert [client.has(responses[0]), client.has(responses[-1])] == [False, True]
    client.request("DELETE", responses[0])
    refusal(client.post(given), 404)


def test_the_sdk_pages_through_all_that_a_response_was_made_from(gateway, client):
    sdk = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=gateway.http)
    texts = [str(number) for number in range(25)]
    first = client.say([{"role": "user", "content": text} for text in texts])
    last = client.say("down", first)
    items = sdk.responses.input_items

    def said(page):
        return [item.content[0].text for item in page]

    expected = [*texts, "hm", "Hello", "down"]
    assert said(items.list(last["id"]).data) == expected[::-1][:20]
    assert said(items.list(last["id"], limit=7)) == expected[::-1]
    assert said(items.list(last["id"], limit=7, order="asc")) == expected
    for query in ({"limit": "0"}, {"limit": "²"}, {"order": "up"}, {"after": "msg_none"}):
        assert [refusal(client.request("GET", last, "/input_items", **query)).param] == [*query]


def test_deleting_a_response_leaves_the_history_of_later_ones(client):
    first, second = client.chain("up", "down")
    deleted = {"id": first["id"], "object": "response", "deleted": True}
    assert client.request("DELETE", first).json() == deleted
    assert refusal(client.post("red", first)).code == "previous_response_not_found"
    assert (client.has(first), client.export(first).status_code) == (False, 404)
    assert client.shape(client.say("red", second)) == [3]


def test_another_key_is_told_what_it_would_be_of_a_response_that_is_gone(new_gateway):
    gateway = new_gateway(api_key=["ann", "bo"])
    ann, bo = Responder(gateway, "ann"), Responder(gateway, "bo")
    response = ann.say("up")

    def answers(client):
        replies = [
            client.request("GET", response),
            client.request("GET", response, "/input_items"),
            client.request("DELETE", response),
            client.export(response),
            client.post([{"type": "item_reference", "id": response["output"][0]["id"]}]),
            client.post("down", response),
        ]
        return [(reply.status_code, reply.text) for reply in replies]

    to_another = answers(bo)
    assert [status for status, _ in to_another] == [404, 404, 404, 404, 404, 400]
    assert ann.request("DELETE", response).status_code == 200
    assert answers(ann) == to_another


def test_a_response_is_stored_before_its_stream_says_that_it_finished(gateway, client):
    replies, seen = gateway.parts.conversations.replies, []
    keep = replies.keep

    async def watched(*arguments):
        seen.append(b"response.completed" in reply.body)
        return await keep(*arguments)

    replies.keep = watched
    gateway.engines[0].script = [1.0, *gateway.engines[0].script]
    reply = gateway.start("/v1/responses", {"input": "up", "stream": True})
    gateway.pass_time(1)
    assert (seen, b"response.completed" in reply.finish().content) == ([False], True)


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_turn_is_no_part_of_a_chain(client, engine, spelled, background):
    first = client.say("up")
    engine.script = [5, BREAK]
    failed = client.post("down", first, background=background)
    if background:
        assert client.request("GET", failed.json()).json()["status"] == "failed"
    else:
        refusal(failed, 502)
    engine.script = spelled
    client.say("down", first)
    assert (client.turns[-1], client.shape(first)) == ("extended", [2])


def test_a_full_store_fails_no_request_and_its_oldest_responses_go(new_gateway):
    gateway = new_gateway(conversation_bytes=100_000)
    client, named = Responder(gateway), Client(gateway)
    named.say("up")
    oldest, *_, newest = [client.say("up") for _ in range(30)]
    assert (client.has(oldest), client.has(newest), named.shape()) == (False, True, [1])
    assert refusal(client.post("down", oldest)).code == "previous_response_not_found"
    metrics = gateway.call(gateway.parts.metrics.render)
    assert b'tokenwire_stored_replies_total{result="stored"} 30' in metrics


@either_way
@pytest.mark.parametrize("settings", [{"store": "none"}, {"conversation_bytes": 1000}], ids=str)
def test_a_response_that_cannot_be_kept_says_so(new_gateway, settings, stream):
    client = Responder(new_gateway(**settings))
    response = client.say("up", stream=stream)
    assert (response["status"], response["store"]) == ("completed", False)
    assert not client.has(response)
    assert refusal(client.post("down", response)).code == "previous_response_not_found"


@either_way
@pytest.mark.parametrize("refuses", [False, True])
def test_an_engine_without_logprobs_serves_a_default_request(
    client, engine, spelled, refuses, stream
):
    def script(request):
        if refuses and request.sampling.logprobs is not None:
            return [Failure(Fault.REFUSED, "Logprobs are not supported on this device.")]
        return [*(Delta("", [i]) for i in spelled[:-1]), Delta("", [END], finish_reason="stop")]

    engine.script = script
    _, last = client.chain("up", "down", stream=stream)
    (branch,) = client.branches(last)
    assert branch["token_ids"] == engine.last.prompt + spelled
    assert branch["logprobs"] == [None if sampled else 0.0 for sampled in branch["mask"]]
    asked = client.post("up", include=["message.output_text.logprobs"])
    assert asked.status_code == (400 if refuses else 502)


def test_a_chains_storage_is_linear(gateway, client):
    accounts = gateway.parts.conversations.store.replies._accounts
    costs, response = [], None
    for _ in range(40):
        response = client.say("up", response)
        costs.append(accounts[""].cost)
    assert costs[-1] - costs[-2] < 1.02 * (costs[2] - costs[1])


@either_way
def test_a_thread_is_token_exact(gateway, engine, ids, spelled, asking, stream):
    def say(messages, **more):
        body = {"model": "toy", "max_tokens": 99, "messages": messages, "stream": stream, **more}
        reply = gateway.http.post("/v1/messages", json=body)
        assert reply.status_code == 200, reply.text
        message = next(read_events(reply))["data"]["message"] if stream else reply.json()
        return message, {"type": "continue", "previous_message_id": message["id"]}

    start = {"role": "assistant", "content": "one"}
    _, thread = say([user("up")], system="Be brief.", thread={"type": "create"})
    expected = engine.last.prompt + spelled + ids("\n") + asking("down") + ids("one")
    engine.script = [*ids(" "), *ids("t"), *ids("wo"), END]
    _, thread = say([user("down"), start], thread=thread)
    last, _ = say([user("red")], thread=thread)
    assert engine.last.prompt == expected + engine.script + ids("\n") + asking("red")
    assert Responder(gateway).shape(last) == [3]
    assert not Responder(gateway).has(last)
