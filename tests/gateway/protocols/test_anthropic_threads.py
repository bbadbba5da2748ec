"""Turns of `/v1/messages` extend the ids before them, in a thread or in a conversation."""

import anthropic
import pytest

from gateway.conversations.memory_replies import MemoryReplies
from gateway.conversations.stores import StoreDownError
from tests.support.anthropic_api import (
    CALL,
    CHAT_WEATHER,
    END_OF_TURN,
    HI,
    PATH,
    WEATHER,
    collected,
    error_of,
    post,
    reply,
    sdk_of,
)

CREATE = {"type": "create"}


def after(message):
    return {"type": "continue", "previous_message_id": message["id"]}


@pytest.fixture
def spell(ids):
    """As no tokenizer would, with reasoning that the template leaves out of a history."""
    return lambda rest: [
        *ids("<think>"),
        *ids("o"),
        *ids("n"),
        *ids("e</think>" + rest),
        END_OF_TURN,
    ]


def take_turns(engine, *outputs):
    waiting = iter(outputs)
    engine.script = lambda request: next(waiting)


def assert_extends(engine, outputs):
    prompts = [request.prompt for request in engine.requests[-len(outputs) :]]
    for prompt, output, following in zip(prompts, outputs, prompts[1:], strict=False):
        assert following[: len(prompt) + len(output)] == prompt + output


def run_tools(gateway, on_call=lambda: None, **options):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        on_call()
        return f"sunny in {city}"

    runner = sdk_of(gateway).beta.messages.tool_runner(
        model="toy", max_tokens=200, system="Be brief.", messages=HI, tools=[weather], **options
    )
    return runner.until_done().content[-1].text


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_is_token_exact(gateway, engine, toy, spell, stream):
    outputs = [spell(CALL), spell(f"up{CALL}{CALL}"), spell("Sunny.")]
    take_turns(engine, *outputs)
    assert run_tools(gateway, stream=stream) == "Sunny."
    assert_extends(engine, outputs)
    assert toy.decode(engine.last.prompt).count("sunny in Paris") == 3


def assert_has_the_whole_history(engine, toy):
    prompt = toy.decode(engine.last.prompt)
    for words in ("Be brief.", "Looks outside.", "Hello", '"Paris"', "sunny in Paris"):
        assert prompt.count(words) == 1


def test_without_a_store_the_runner_sends_whole_histories(new_gateway, toy, spell):
    gateway = new_gateway(store="none")
    response = post(gateway, thread=CREATE)
    assert "--store none" in error_of(response)
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
    take_turns(gateway.engines[0], spell(CALL), spell("Sunny."))
    assert run_tools(gateway) == "Sunny."
    assert_has_the_whole_history(gateway.engines[0], toy)


def test_the_runner_starts_again_when_its_thread_is_gone(new_gateway, toy, spell):
    gateway, restarted = new_gateway(), new_gateway()
    gateway.engines[0].script = spell(CALL)
    restarted.engines[0].script = spell("Sunny.")
    assert run_tools(gateway, lambda: setattr(gateway, "http", restarted.http)) == "Sunny."
    assert_has_the_whole_history(restarted.engines[0], toy)


def test_the_runner_goes_on_while_the_store_is_down(new_gateway, toy, spell, monkeypatch):
    async def fail(*_):
        raise StoreDownError

    def break_the_store():
        for name in ("use", "put"):
            monkeypatch.setattr(MemoryReplies, name, fail)

    gateway = new_gateway()
    take_turns(gateway.engines[0], spell(CALL), spell(CALL), spell(CALL), spell("Sunny."))
    assert run_tools(gateway, break_the_store) == "Sunny."
    assert toy.decode(gateway.engines[0].last.prompt).count("sunny in Paris") == 3


def test_only_its_own_key_finds_a_thread_and_only_if_it_asked_for_one(new_gateway, spell):
    gateway = new_gateway(api_key=["one", "two"])
    gateway.engines[0].script = spell("up")
    gateway.http.headers["x-api-key"] = "one"
    kept, not_kept = reply(gateway, False, thread=CREATE), reply(gateway, False)
    response = gateway.http.post("/v1/responses", json={"input": "up"}).json()
    missing = [post(gateway, thread=after(other)) for other in (not_kept, response, {"id": "철\n"})]
    assert post(gateway, thread=after(kept)).status_code == 200
    gateway.http.headers["x-api-key"] = "two"
    for refused in [*missing, post(gateway, thread=after(kept))]:
        assert "whole history" in error_of(refused, 404, "not_found_error")
        assert refused.json()["error"]["details"] == {"error_code": "thread_not_found"}


def test_a_thread_is_counted_as_it_is_extended_also_after_a_prefill(gateway, engine, ids, spell):
    outputs = [[*ids(" t"), *ids("wo"), END_OF_TURN], spell("up"), spell("down")]
    take_turns(engine, *outputs)
    prefilled = [*HI, {"role": "assistant", "content": "one"}]
    message = reply(gateway, True, thread=CREATE, messages=prefilled, system="Be brief.")
    for _ in range(2):
        count = post(gateway, f"{PATH}/count_tokens", thread=after(message)).json()
        message = reply(gateway, False, thread=after(message))
        assert count == {"input_tokens": len(engine.last.prompt)}
    assert_extends(engine, outputs)


def test_a_change_of_tools_lasts(gateway, engine, toy, spell):
    engine.script = spell("up")
    message = reply(gateway, False, thread=CREATE, tools=[WEATHER], system="Be brief.")
    for kind, is_offered in [("tool_removal", False), ("tool_addition", True)]:
        change = {"type": kind, "tool": {"type": "tool_reference", "name": "weather"}}
        for messages in ([*HI, {"role": "system", "content": [change]}], HI):
            message = reply(gateway, False, thread=after(message), messages=messages)
            prompt = toy.decode(engine.last.prompt)
            assert ("Looks outside." in prompt, "Be brief." in prompt) == (is_offered, True)
    assert prompt.count("Hello") == 5


def test_a_thread_refuses_a_message_that_it_would_have_to_forget(gateway):
    fleeting = {"role": "system", "content": "up", "clear_at": "next_user_message"}
    with pytest.raises(anthropic.types.ThreadUnsupportedRequestError):
        sdk_of(gateway).beta.messages.create(
            model="toy", max_tokens=9, messages=[*HI, fleeting], thread=CREATE
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_is_extended_also_across_protocols(new_gateway, spell, stream):
    gateway = new_gateway()
    (engine,) = gateway.engines
    outputs = [spell(f"up{CALL}down"), spell("red"), spell("blue"), spell("green")]
    take_turns(engine, *outputs)
    client = sdk_of(gateway, "http://localhost/conversations/a").messages
    history, fields = [*HI], {"model": "toy", "max_tokens": 200, "tools": [WEATHER]}

    def ask(**more):
        if not stream:
            return client.create(messages=history, **fields, **more)
        with client.stream(messages=history, **fields, **more) as events:
            return events.get_final_message()

    first = ask(thinking={"type": "adaptive"})
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "text"]
    call_id = first.content[2].id
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "sunny"}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    history += [{"role": "assistant", "content": ask().content}, *HI]

    call = {"id": call_id, "function": {"name": "weather", "arguments": '{"city":"Paris"}'}}
    as_chat = [
        *HI,
        {"role": "assistant", "content": "up\ndown", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": "sunny"},
        {"role": "assistant", "content": "red"},
        *HI,
    ]
    post(gateway, "/conversations/a/v1/chat/completions", messages=as_chat, tools=[CHAT_WEATHER])
    history += [{"role": "assistant", "content": "blue"}, {"role": "system", "content": "up"}, *HI]
    count = client.count_tokens(model="toy", messages=history, tools=[WEATHER])
    assert ask().usage.input_tokens == count.input_tokens

    assert_extends(engine, outputs)
    (branch,) = gateway.http.get("/conversations/a").json()["branches"]
    assert branch["token_ids"] == engine.last.prompt + outputs[-1]


def test_a_thread_in_a_conversation_is_one_branch(new_gateway, spell):
    gateway = new_gateway()
    gateway.engines[0].script = spell("up")
    path = f"/conversations/a{PATH}"
    first = collected(post(gateway, path, thread=CREATE, system="Be brief.", tools=[WEATHER]))
    assert post(gateway, path, thread=after(first)).headers["x-conversation-turn"] == "extended"
    assert len(gateway.http.get("/conversations/a").json()["branches"]) == 1


def test_responses_can_go_on_with_its_tools(new_gateway, spell):
    gateway = new_gateway()
    gateway.engines[0].script = spell("up")
    post(gateway, f"/conversations/a{PATH}", system="Be brief.", tools=[WEATHER])
    body = {
        "instructions": "Be brief.",
        "input": [*HI, {"role": "assistant", "content": "up"}, *HI],
        "tools": [{"type": "function", "strict": False} | CHAT_WEATHER["function"]],
    }
    response = gateway.http.post("/conversations/a/v1/responses", json=body)
    assert response.headers["x-conversation-turn"] == "extended"


def test_an_input_that_is_no_unicode_can_still_be_sent_back(new_gateway, spell):
    gateway = new_gateway()
    gateway.engines[0].script = spell(CALL.replace("Paris", "\\ud83d"))
    path = f"/conversations/a{PATH}"
    call = reply(gateway, False, path, tools=[WEATHER])["content"][-1]
    assert call["input"] == {"arguments": '{"city": "\\ud83d"}'}
    result = {"type": "tool_result", "tool_use_id": call["id"], "is_error": True}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    response = post(gateway, path, tools=[WEATHER], messages=HI + turns)
    assert response.headers["x-conversation-turn"] == "extended"
