"""An export holds exactly the turns that the run had, whatever the client does to its history."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.scripted import ERROR
from harness.servers import eventually
from harness.tools import TOOLS
from tests.gateway.conversations.client import END, Client, user
from tests.support.sse import refusal, unread_stream

CALLS = "".join(f'<tool_call>{{"name":"find","arguments":{{"n":{n}}}}}</tool_call>' for n in (1, 2))


@pytest.fixture
def client(gateway):
    return Client(gateway)


@pytest.fixture
def says(engine, ids):
    def set_script(text):
        engine.script = [*ids(text), END]

    return set_script


@pytest.fixture
def shown(engine, toy):
    return lambda: toy.decode(engine.last["token_ids"], skip_special_tokens=False)


def without_reasoning(messages):
    return [{k: v for k, v in m.items() if "reasoning" not in k} for m in messages]


def with_reasoning(message, text):
    return message | {"reasoning": text, "reasoning_content": text}


def rename(history, calls, results):
    for call, name in zip(history[1]["tool_calls"], calls, strict=True):
        call["id"] = name
    for result, name in zip(history[2:4], results, strict=True):
        result["tool_call_id"] = name


@pytest.mark.parametrize(
    ("calls", "results", "outcome", "shape"),
    [
        ("ab", "ab", "extended", [3]),
        ("xy", "xy", "extended", [3]),
        ("ba", "ba", "extended", [3]),
        ([None, None], [None, None], "extended", [3]),
        ("ab", "ba", "branched", [2, 2]),
        ("ba", "ab", "branched", [2, 2]),
        ("ab", "az", "branched", [2, 2]),
    ],
)
def test_a_result_keeps_to_its_call(client, says, calls, results, outcome, shape):
    says(CALLS)
    history = client.grow([user("a")], tools=TOOLS)
    history += [{"role": "tool", "content": text} for text in ("sun", "rain")]
    rename(history, "ab", "ab")
    says("up")
    history = copy.deepcopy(client.grow(history, tools=TOOLS))
    rename(history, calls, results)
    assert client.say(messages=[*history, user("b")], tools=TOOLS) == outcome
    assert client.shape() == shape


def test_the_model_is_shown_what_the_client_edited(new_engine, new_gateway, ids, toy, tmp_path):
    template = tmp_path / "template.jinja"
    shows_all = "{{ m.role }} {{ m.reasoning_content }} {{ m.tool_call_id }}\n"
    template.write_text(toy.chat_template.replace("{{ m.role }}\n", shows_all))
    engine = new_engine()
    client = Client(new_gateway([engine], "--chat-template", template, "--reply-format=hermes"))
    engine.script = [*ids(f"<think>red</think>{CALLS}"), END]
    history = client.grow([user("a")], tools=TOOLS)
    history += [{"role": "tool", "content": text} for text in ("sun", "rain")]
    rename(history, "ab", "ab")
    engine.script = [*ids("up"), END]
    history = [*client.grow(history, tools=TOOLS), user("b")]

    rename(history, "ab", "ba")
    assert client.say(messages=history, tools=TOOLS) == "branched"
    assert "b\n<tool_response>sun" in toy.decode(engine.last["token_ids"])
    history[1] = with_reasoning(history[1], "blue")
    assert client.say(messages=history, tools=TOOLS) == "branched"
    prompt = toy.decode(engine.last["token_ids"])
    assert "blue" in prompt and "red" not in prompt


@pytest.mark.parametrize("place", [1, 3])
@pytest.mark.parametrize(
    ("sampled", "sent", "outcome"),
    [
        ("red", "", "extended"),
        ("red", " red\n", "extended"),
        ("red", "blue", "branched"),
        ("", "blue", "branched"),
    ],
)
def test_reasoning_may_be_dropped_but_not_edited(client, says, place, sampled, sent, outcome):
    says(f"<think>{sampled}</think>up")
    history = client.grow([*client.grow([user("a")]), user("b")])
    history[place] = with_reasoning(history[place], sent)
    history = client.grow([*history, user("c")], outcome)
    client.grow([*history, user("d")], "extended")


@pytest.mark.parametrize(("sent", "outcome"), [("", "extended"), ("blue", "branched")])
@pytest.mark.parametrize("n", [1, 2])
def test_so_may_reasoning_that_the_client_wrote(client, says, n, sent, outcome):
    says("up")
    given = {"role": "assistant", "content": "b", "reasoning": "red"}
    history = client.grow([user("a"), given, user("c")], n=n)
    history[1] = with_reasoning(given, sent)
    client.grow([*history, user("d")], outcome)


def test_a_cut_reply_keeps_reasoning_that_its_prefill_dropped(client, says, ids):
    says("<think>red</think>one two")
    history = client.grow([user("a")], max_tokens=len(ids("<think>red</think>one")))
    edited = [history[0], with_reasoning(history[1], "blue")]
    says(" two")
    client.grow(without_reasoning(history), "extended", continue_final_message=True)
    client.grow([history[0], history[1] | {"content": "one two"}, user("b")], "extended")
    client.grow(edited, "branched", continue_final_message=True)


@pytest.mark.parametrize("second", ["b", "edited"])
def test_a_retry_goes_on_from_the_reply_that_the_client_kept(client, says, shown, second):
    for thought in ("red", "blue"):
        says(f"<think>{thought}</think>up")
        history = without_reasoning(client.grow([user("a")]))
    says("down")
    client.grow([*history, user("b")], "extended")
    client.grow([*history, user(second)], "branched")
    assert "blue" in shown() and client.shape() == [1, 2, 2]


def test_a_reply_that_the_client_went_back_to_is_the_one_it_has(client, says, shown):
    says("<think>red</think>up")
    first = client.grow([user("a")])
    says("<think>blue</think>up")
    client.grow([user("a")])
    client.grow([*first, user("b")])
    client.grow([*without_reasoning(first), user("b")])
    assert "red" in shown()


def test_equal_choices_each_go_on_but_a_retry_stays_with_its_own(client, says):
    says("up")
    history = client.grow([user("a")], n=3)
    for text, outcome in [("b", "extended"), ("c", "extended"), ("b", "branched")]:
        client.grow([*history, user(text)], outcome)
    assert client.shape() == [1, 2, 2, 2]


@pytest.mark.parametrize("stream", [False, True])
def test_if_one_choice_fails_none_finishes(client, engine, ids, stream):
    scripts = iter([[*ids("up"), END]])
    engine.script = lambda body: next(scripts, [7, 0.3, ERROR])
    text = client.post("a", n=2, stream=stream).text
    assert '"error"' in text and '"finish_reason":"' not in text
    refusal(client.request("GET"), 404)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_keeps_each_logprob_in_its_place(client, engine, stream):
    logprobs = [-place / 1024 for place in range(1, 3001)]

    def steps(body):
        start = 0
        for length in (1, 1000, 3, 1995, 1):
            content = [
                {"token_id": 70, "logprob": logprob, "top_logprobs": []}
                for logprob in logprobs[start : start + length]
            ]
            start += length
            choice = {"index": 0, "token_ids": [70] * length, "logprobs": {"content": content}}
            yield {"choices": [choice | {"finish_reason": "length" if start == 3000 else None}]}

    engine.script = steps
    client.say("a", max_tokens=3000, logprobs=True, stream=stream)
    (branch,) = client.request("GET").json()["branches"]
    assert branch["logprobs"][branch["turns"][0]["start"] :] == logprobs


def test_a_reply_whose_client_leaves_halfway_through_it_is_withdrawn(client, engine, gateway):
    engine.script = [[70] * 1000]
    body = {"messages": [user("a")], "max_tokens": 1000, "n": 32}
    body |= {"logprobs": True, "top_logprobs": 20}  # 30 MB, which no socket buffers.
    with unread_stream(gateway, f"{client.path}/v1/chat/completions", body) as response:
        assert (response.status_code, len(client.shape())) == (200, 32)
    eventually(lambda: client.request("GET").status_code == 404)


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_turn_fails_if_its_conversation_is_deleted(client, engine, says, is_made_anew):
    says("up")
    client.say("a")
    with ThreadPoolExecutor() as pool:
        engine.core_frozen = True
        turn = pool.submit(client.post, "a", "up", "b")
        eventually(lambda: engine.running)
        assert client.request("DELETE").status_code == 204
        if is_made_anew:
            anew = pool.submit(client.say, "c")
            eventually(lambda: engine.running == 2)
        engine.core_frozen = False
        assert refusal(turn.result(), 409).code == "conversation_gone"
    if is_made_anew:
        assert (anew.result(), client.shape()) == ("started", [1])
    else:
        refusal(client.request("GET"), 404)
