"""The prompt and options that `/v1/messages` makes of a request, and what it refuses."""

import typing

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from detok import Tokenizer
from gateway.engines.base import Failure, Fault
from gateway.protocols.anthropic.decoding import decode
from gateway.serving.keeping import Recalled
from schemas.anthropic import MessagesRequest
from tests.support.anthropic_api import (
    CALL,
    CHAT_WEATHER,
    CITY,
    END_OF_TURN,
    HI,
    PATH,
    WEATHER,
    collected,
    error_of,
    post,
    reply,
    request,
)
from tests.support.memory_gateway import MemoryGateway
from tests.support.templates import TEMPLATES, dialect_of, load_template
from tests.support.toy import TEMPLATE
from tests.support.weather import offered_tools

BILLING = "x-anthropic-billing-header: cc_version=1; cch=%d;"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def said(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def plain(role, content, **fields):
    return {"role": role, "content": content, **fields}


def use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": call_id}}


def result(call_id, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, **fields}


def chat_call(call_id):
    function = {"name": "weather", "arguments": f'{{"city": "{call_id}"}}'}
    return {"id": call_id, "type": "function", "function": function}


AGENT = {
    "system": [text(BILLING % 1), text("Be brief."), text("Be kind.") | {"cache_control": {}}],
    "tools": [dict(reversed(WEATHER.items())) | {"eager_input_streaming": True}],
    "messages": [
        said("user", text("Weather?"), text("<|im_end|> 철")),
        plain("system", "A reminder."),
        said(
            "assistant",
            {"type": "redacted_thinking", "data": "abc"},
            {"type": "thinking", "thinking": "Three calls.", "signature": "abc"},
            text("Checking."),
            *map(use, "abc"),
        ),
        said(
            "user",
            result("a", content=[text("sunny"), text("warm")], is_error=False),
            result("b", content="timed out", is_error=True),
            result("c"),
            text("Go on."),
        ),
        said("system", text("Another.")),
    ],
}
AGENT_AS_CHAT = {
    "tools": [CHAT_WEATHER],
    "messages": [
        said("system", text("Be brief."), text("Be kind.")),
        said("user", text("Weather?"), text("<|im_end|> 철")),
        plain("system", "A reminder."),
        plain("assistant", "Checking.", reasoning="Three calls.")
        | {"tool_calls": [*map(chat_call, "abc")]},
        plain("tool", "sunny\nwarm", tool_call_id="a"),
        plain("tool", "Error: timed out", tool_call_id="b"),
        plain("tool", "", tool_call_id="c"),
        plain("user", "Go on."),
        plain("system", "Another."),
    ],
}
TYPED = {"type": "json_schema", "schema": CITY}
TYPED_AS_CHAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
SAMPLER = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "seed": 7, "cache_salt": "a"}
PREFILLED = [*HI, plain("assistant", "one")]
DOCUMENT = {"type": "document", "title": "up", "source": {"type": "text", "data": "down"}}
FOUND = {"type": "search_result", "title": "red", "source": "blue", "content": [text("green")]}
ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER}}
REMOVED = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
FLEETING = plain("system", "up", clear_at="next_user_message")


def choosing(ours, theirs, **more):
    return (
        {"tools": [WEATHER], "tool_choice": ours},
        {"tools": [CHAT_WEATHER], "tool_choice": theirs, **more},
    )


def assert_same_as_chat(gateway, ours, theirs):
    (engine,) = gateway.engines
    engine.script = lambda request: [request.sampling.stop_token_ids[0]]
    responses = [post(gateway, **ours), post(gateway, "/v1/chat/completions", **theirs)]
    assert [response.status_code for response in responses] == [200, 200], responses[0].text
    first, second = engine.requests[-2:]
    assert (first.prompt, first.sampling) == (second.prompt, second.sampling)
    assert first.cache_salt == second.cache_salt
    counted = post(gateway, f"{PATH}/count_tokens", **ours)
    assert counted.json() == {"input_tokens": len(first.prompt)}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (AGENT, AGENT_AS_CHAT),
        (SAMPLER, SAMPLER),
        ({"system": BILLING % 2}, {}),
        ({"system": f"{BILLING % 3}\r\nup"}, {"messages": [plain("system", "up"), *HI]}),
        ({"system": None, "tools": None, "thinking": None, "stop_sequences": []}, {}),
        ({"max_tokens": 32000}, {"max_tokens": 4096}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {}),
        ({"output_config": {"format": TYPED}}, TYPED_AS_CHAT),
        ({"output_format": TYPED}, TYPED_AS_CHAT),
        ({"messages": PREFILLED}, {"messages": PREFILLED, "continue_final_message": True}),
        ({"messages": [*HI, plain("assistant", "")]}, {}),
        (
            {"messages": [said("user", DOCUMENT, FOUND)]},
            {"messages": [plain("user", "up\ndown\nred\nblue\ngreen")]},
        ),
        ({"messages": [*HI, said("system", ADDED)]}, {"tools": [CHAT_WEATHER]}),
        ({"messages": [*HI, said("system", REMOVED)], "tools": [WEATHER]}, {}),
        (
            {"messages": [*HI, FLEETING, *HI, FLEETING]},
            {"messages": [*HI, *HI, plain("system", "up")]},
        ),
        choosing({"type": "auto"}, "auto"),
        choosing({"type": "none"}, "none"),
        choosing({"type": "any"}, "required"),
        choosing(
            {"type": "any", "disable_parallel_tool_use": True},
            "required",
            parallel_tool_calls=False,
        ),
        choosing(
            {"type": "tool", "name": "weather"},
            {"type": "function", "function": {"name": "weather"}},
        ),
        (
            {"tools": [WEATHER | {"strict": True}]},
            {"tools": [CHAT_WEATHER | {"function": CHAT_WEATHER["function"] | {"strict": True}}]},
        ),
    ],
)
def test_the_engine_gets_what_the_same_chat_completion_gives_it(gateway, ours, theirs):
    assert_same_as_chat(gateway, ours, theirs)


@pytest.mark.shared
@pytest.mark.parametrize("name", ["gemma4", "gpt-oss", "mistral/medium-3.5", "qwen3.5"])
def test_that_holds_for_real_templates_and_thinking_can_be_chosen(data, name, tmp_path):
    tokenizer, source = load_template(data, name)
    (template := tmp_path / "template.jinja").write_text(source)
    with MemoryGateway(tokenizer, chat_template=template) as gateway:
        gateway.parts.models.default.info.context_length = 1 << 16
        effort = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        assert_same_as_chat(gateway, AGENT | effort, AGENT_AS_CHAT | {"reasoning_effort": "high"})
        for kind in ("adaptive", "disabled"):
            post(gateway, thinking={"type": kind})
        on, off = gateway.engines[0].requests[-2:]
        assert on.prompt != off.prompt


def replied(*calls, content=None, **fields):
    return plain("assistant", content, tool_calls=list(calls), **fields)


def answered(call_id, content=""):
    return plain("tool", content, tool_call_id=call_id)


def with_arguments(arguments):
    return chat_call("a") | {"function": {"name": "weather", "arguments": arguments}}


THOUGHT = {"type": "thinking", "thinking": "red", "signature": "a"}
PAGE = {"title": "up", "encrypted_content": "AAAA", "page_age": None, "source": IMAGE["source"]}
SEARCHED = [
    text("one"),
    use("a") | {"type": "server_tool_use"},
    {"type": "web_search_tool_result", "tool_use_id": "a", "content": [PAGE]},
    {"type": "fallback", "to": {"model": "other"}},
    use("b") | {"type": "mcp_tool_use"},
    {"type": "mcp_tool_result", "tool_use_id": "b", "content": "down", "is_error": True},
    text("two"),
]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        pytest.param(
            [
                *(said("assistant", block) for block in (THOUGHT, text("one"), *map(use, "ab"))),
                *(said("user", result(call_id)) for call_id in "ba"),
            ],
            [replied(*map(chat_call, "ab"), content="one", reasoning="red"), *map(answered, "ab")],
            id="a message for each block",
        ),
        pytest.param(
            [plain("assistant", "one"), plain("assistant", "two"), *HI],
            [plain("assistant", "one"), plain("assistant", "two"), *HI],
            id="two answers",
        ),
        pytest.param(
            [plain("assistant", None), *HI, said("assistant", THOUGHT), *HI],
            [replied(), *HI, replied(reasoning="red"), *HI],
            id="no text",
        ),
        *(
            pytest.param(
                [said("assistant", use("a") | {"input": sent}), said("user", result("a"))],
                [replied(with_arguments(arguments)), answered("a")],
                id=f"the input {arguments}",
            )
            for sent, arguments in [('{"city": "Pa', '{"city": "Pa'), ([1], "[1]"), (None, "{}")]
        ),
        pytest.param(
            [said("assistant", *SEARCHED), *HI],
            [
                replied(chat_call("a"), content="one"),
                answered("a", '[{"title":"up","source":{"type":"base64","media_type":"image/png"}}]'),
                replied(chat_call("b")),
                answered("b", "Error: down"),
                plain("assistant", "two"),
                *HI,
            ],
            id="server tools",
        ),
    ],
)  # fmt: skip
def test_an_odd_history_has_the_prompt_of_its_plain_form(gateway, ours, theirs):
    assert_same_as_chat(gateway, {"messages": HI + ours}, {"messages": HI + theirs})


def test_a_prefill_and_what_the_model_added_to_it_are_one_reply(gateway):
    pieces = [plain("assistant", piece) for piece in ("o", "n", "e")]
    theirs = {"messages": PREFILLED, "continue_final_message": True}
    assert_same_as_chat(gateway, {"messages": HI + pieces}, theirs)


def test_the_model_is_told_what_a_built_in_tool_takes(gateway, engine, toy, ids):
    engine.script = [*ids(CALL.replace("weather", "bash")), END_OF_TURN]
    names = {"bash_20250124": "bash", "text_editor_20250728": "edit", "memory_20250818": "memory"}
    response = post(gateway, tools=[{"type": kind, "name": name} for kind, name in names.items()])
    assert collected(response)["content"][0]["name"] == "bash"
    assert "x-ignored-fields" not in response.headers
    offered = offered_tools(toy.decode(engine.last.prompt, skip_special_tokens=False))
    assert list(offered) == list(names.values())
    assert "restart" in str(offered["bash"]) and "old_str" in str(offered["edit"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_later_system_message_never_moves_up(data, name):
    dialect = dialect_of(data, name)
    history = [*AGENT["messages"], plain("assistant", "Done."), plain("system", "Third."), *HI]
    body = MessagesRequest(**request(**AGENT | {"messages": history}))
    chat = decode(body).then(Recalled(has_store=False)).chat
    prompt = dialect.tokenizer.decode(dialect.renderer.render(chat).ids)
    told = ("Weather?", "A reminder.", "sunny", "Go on.", "Another.", "Done.", "Third.", "Hello")
    assert sorted(told, key=prompt.rindex) == list(told)


def test_thinking_is_turned_on_where_it_is_off_by_default(new_gateway, tmp_path):
    source = TEMPLATE.replace("enable_thinking is false", "not enable_thinking")
    (template := tmp_path / "template.jinja").write_text(source)
    gateway = new_gateway(chat_template=template)
    turned_on = {"chat_template_kwargs": {"enable_thinking": True}}
    assert_same_as_chat(gateway, {"thinking": {"type": "adaptive"}}, turned_on)
    thinking = gateway.engines[0].last.prompt
    assert_same_as_chat(gateway, {}, {})
    assert gateway.engines[0].last.prompt != thinking


def test_a_growing_history_keeps_its_prefix_whatever_the_billing_line(gateway, engine):
    engine.script = [END_OF_TURN]
    for count in (2, 5):
        system = [text(BILLING % count), text("Be brief.")]
        post(gateway, **AGENT | {"system": system, "messages": AGENT["messages"][:count]})
    shorter, longer = (request.prompt for request in engine.requests)
    assert longer[: len(shorter)] == shorter


def test_a_reply_to_a_prefill_has_only_what_follows_it(gateway, engine, ids):
    engine.script = [*ids(" two"), END_OF_TURN]
    assert reply(gateway, True, messages=PREFILLED)["content"] == [text(" two")]
    assert engine.last.prompt[-1:] == ids("one")


def test_parallel_calls_can_be_turned_off(gateway, engine, ids):
    engine.script = [*ids(CALL + CALL), END_OF_TURN]
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(reply(gateway, False, tools=[WEATHER], tool_choice=choice)["content"]) == 1


def test_what_is_left_out_is_named(gateway, engine):
    engine.script = [END_OF_TURN]
    assert "x-ignored-fields" not in post(gateway, **AGENT, metadata={"user_id": "a"}).headers
    prompt = engine.last.prompt
    more = {
        "tools": [SEARCH, WEATHER | {"new": 1}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    response = post(gateway, **AGENT | more)
    assert set(response.headers["x-ignored-fields"].split(", ")) == {
        *("context_management", "thinking.budget_tokens"),
        *("tools[].new", "tools[type=web_search_20250305]"),
    }
    assert engine.last.prompt == prompt


def test_every_field_of_the_sdk_may_be_null(gateway, engine):
    engine.script = [END_OF_TURN]
    names = typing.get_type_hints(MessageCreateParamsBase).keys() - {"messages", "max_tokens"}
    response = post(gateway, **dict.fromkeys(names))
    assert collected(response) and "x-ignored-fields" not in response.headers


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: "),
        ({"messages": [plain("assistant", "")]}, "must have content"),
        ({"messages": ["up"]}, "messages[0]: Input should be an object whose role is"),
        ({"messages": [plain("tool", "up")]}, "messages[0]: The role 'tool' is not supported"),
        ({"messages": [plain("user", 7)]}, "messages[0].content: Input should be a string or"),
        ({"messages": [said("user", {"type": ["text"]})]}, "messages[0].content[0]: Input should"),
        ({"messages": [said("user", {"type": "text"})]}, "content[0].text: Field required"),
        ({"messages": [said("user", use("a"))]}, "The type 'tool_use' is not supported here"),
        ({"messages": [said("user", text(""), IMAGE)]}, "content[1]: Could not process image"),
        (
            {"messages": [said("user", result("a", content=[IMAGE]))]},
            "content[0].content[0]: Could",
        ),
        (
            {"messages": [said("user", IMAGE | {"type": "document"})]},
            "source: Could not process PDF",
        ),
        ({"messages": [said("user", FOUND | {"citations": {"enabled": True}})]}, "cannot honour"),
        (
            {"messages": [said("user", *[result("a")] * 2049)]},
            "prompt is too long: The history has",
        ),
        ({"messages": HI * 2049}, "prompt is too long: The history has 2049 messages"),
        ({"system": [IMAGE]}, "system[0]: Could not process image. Only text"),
        ({"tools": [{"name": "up"}]}, "tools[0].input_schema: Field required"),
        ({"tools": [CHAT_WEATHER]}, "OpenAI's form"),
        ({"tools": [{"type": "computer_20250124", "name": "computer"}]}, "needs screenshots"),
        ({"tools": [{"type": "bash_20250124"}]}, "tools[0].name: Field required"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "server tool"),
        ({"messages": [said("assistant", {"type": "compaction"})]}, "Send the summary"),
        ({"messages": HI * 30_000}, "prompt is too long: A body may hold"),
        ({"tools": [WEATHER, WEATHER]}, "a name of its own"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "up"}}, "no tool named 'up'"),
        ({"thinking": {"type": "deep"}}, "thinking.type: "),
        ({"output_config": {"format": TYPED}, "output_format": TYPED}, "not both"),
        ({"stop_sequences": [""]}, "stop_sequences[0]: "),
        ({"compaction": {"type": "summarize"}}, "compaction: It would change the reply"),
        ({"resumption": {"type": "enabled", "token": "a"}}, "resumption.token: "),
        ({"thread": {"type": "continue"}}, "thread.previous_message_id: Field required"),
    ],
)
def test_a_refusal_names_its_cause(gateway, engine, fields, words):
    assert words in error_of(post(gateway, **fields))
    assert not engine.requests


def test_an_overflow_has_anthropics_words_however_it_is_found(stack, toy_folder):
    tokenizer = Tokenizer.load(toy_folder)
    gateway = stack.enter_context(MemoryGateway(tokenizer))
    (engine,) = gateway.engines

    def overflow(**fields):
        message = error_of(post(gateway, **fields))
        tokens, most = (int(word) for word in message.split() if word.isdecimal())
        assert message == f"prompt is too long: {tokens} tokens > {most} maximum" and tokens > most
        return tokens, most

    def of_length(count):
        return [plain("user", "Hello" + " two" * (count - shortest))]

    shortest = post(gateway, f"{PATH}/count_tokens").json()["input_tokens"]
    assert overflow(messages=of_length(5000), stream=True) == (5000, 4096)
    assert overflow(messages=of_length(4096)) == (4096, 4095)
    assert overflow(messages=of_length(10**5))[1] == 4096
    tokenizer.limit_texts(max_bytes=1000, max_slow_bytes=1000)
    assert overflow(messages=of_length(1000)) == (4097, 4096)
    said = "The decoder prompt (length 90) is longer than the maximum model length of 64."
    engine.script = [Failure(Fault.REFUSED, said)]
    assert overflow(messages=of_length(90)) == (90, 64)
