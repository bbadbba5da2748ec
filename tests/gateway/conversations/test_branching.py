"""Replies that come back with a stop string, the reasons for a branch, and what a turn reads."""

import pytest

from tests.gateway.conversations.client import END, Client, user
from tests.gateway.conversations.stores import *  # noqa: F403
from tests.gateway.conversations.stores import serving

STOPS = ["Observation:", "</code>"]
NEXT = "<|im_end|>\n<|im_start|>user\nb<|im_end|>\n<|im_start|>assistant\n"
TOOLS = [{"type": "function", "function": {"name": "find"}}]


@pytest.fixture
def gateway(toy):
    with serving(toy, "memory") as gateway:
        yield gateway


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("says", "options", "sent_back", "added"),
    [
        ("x\n</code>", {}, "x\n</code>", NEXT),
        ("x\n</code>", {}, "x</code>", NEXT),
        ("x\n</code>", {}, "x\n</code>\nCalling tools: é", "\nCalling tools: é" + NEXT),
        ("x Hello", {"stop": ["He"]}, "x Help", "p" + NEXT),
        ("x\nObservation:", {}, "x\n</code>", "\n</code>" + NEXT),
        ("x\n", {"max_tokens": 2}, "x\n</code> y", "</code> y" + NEXT),
        ("x<|im_end|>", {}, "x</code>", NEXT.removeprefix("<|im_end|>")),
        ("x<|im_end|>", {}, "x</code>\ny", "\n<|im_start|>assistant\ny" + NEXT),
    ],
)
def test_a_reply_with_its_stop_string_extends(
    gateway, toy, ids, says, options, sent_back, added, stream
):
    client, engine = Client(gateway), gateway.engines[0]
    engine.script = ids(says)
    client.say("a", **{"stop": STOPS, "stream": stream} | options)
    stored = engine.last.prompt + engine.script
    engine.script = [*ids("up"), END]
    assert client.say("a", sent_back, "b") == "extended"
    assert engine.last.prompt[: len(stored)] == stored
    assert toy.decode(engine.last.prompt[len(stored) :], skip_special_tokens=False) == added
    assert client.say("a", sent_back, "b", "up", "c") == "extended"
    (branch,) = client.request("GET").json()["branches"]
    assert sum(branch["mask"]) == len(ids(says)) + 2 * len(engine.script)


@pytest.mark.parametrize("sent_back", ["x\ny</code>", "y\n</code>", "x\n</cod", "x\nmore"])
def test_any_other_addition_is_an_edit(gateway, ids, sent_back):
    client = Client(gateway)
    gateway.engines[0].script = ids("x\n</code>")
    client.say("a", stop=STOPS)
    assert client.say("a", sent_back, "b", stop=STOPS) == "branched"


def edited(index, **fields):
    return lambda history: {
        "messages": [m | fields if i == index else m for i, m in enumerate(history)]
    }


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (edited(0, content="é"), "messages[0] (system) differs"),
        (edited(1, content="é"), "messages[1] (user) differs"),
        (edited(2, content="é"), "messages[2] (assistant) differs from the stored reply"),
        (edited(2, reasoning="é"), "messages[2] (assistant) has other reasoning"),
        (edited(4, content="é"), "messages[4] (user) differs"),
        (edited(5, content="é"), "messages[5] (assistant) differs from the stored reply"),
        (lambda h: {"messages": h[:2]}, "these messages already have a reply"),
        (lambda h: {"messages": h[:4]}, "the stored turn has more messages before its reply"),
        (lambda h: {"messages": h[:5]}, "that turn already has a reply after it"),
        (lambda h: {"messages": h, "tools": TOOLS}, "the stored turns have other tools"),
        (
            lambda h: {"messages": h, "tools": TOOLS, "chat_template_kwargs": {"a": 1}},
            "the stored turns have other tools and chat_template_kwargs",
        ),
    ],
)
def test_the_reason_names_the_cause(gateway, change, reason):
    client = Client(gateway)
    history = client.grow([{"role": "system", "content": "s"}, user("a")])
    history = client.grow([*history, user("b"), user("c")], "extended")
    response = client.post(**change([*history, user("d")]))
    assert response.headers["x-conversation-reason"] == reason


@pytest.mark.tools
def test_a_turn_reads_from_redis_only_the_ids_of_its_own_branch(toy, shared_redis):
    def sent():
        return shared_redis.info("stats")["total_net_output_bytes"]

    with serving(toy, shared_redis.url) as one, serving(toy, shared_redis.url) as two:
        texts = [letter * 2000 for letter in "qwxyzjkv"]
        for text in texts:
            Client(one, "a").say(text)
        Client(two).say("a")
        before = sent()
        assert Client(two, "a").say(texts[3], "up", "b") == "extended"
        assert 4 * 2000 < sent() - before < 2 * 4 * 2000

        Client(one, "a").request("DELETE")  # What the other replica knows of it is now stale.
        for text in [*texts[::-1], "a", "b"]:
            Client(one, "a").say(text, metadata={"a": "æpromptĀ"})
        assert Client(two, "a").say(texts[3], "up", "c") == "extended"
        assert toy.decode(two.engines[0].last.prompt).count(texts[3]) == 1
