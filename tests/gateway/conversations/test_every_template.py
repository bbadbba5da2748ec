"""Token-exact conversations through a whole gateway, over every template that we have."""

from datetime import datetime

import pytest
from transformers.utils import chat_template_utils

from harness.servers import MODEL
from tests.gateway.conversations.client import Client, user
from tests.support.chats import chat_input, make_dialect
from tests.support.memory_gateway import MemoryGateway
from tests.support.templates import TEMPLATES, dialect_of

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": PARAMETERS}}]
ANSWER = {"role": "assistant", "content": "It is sunny today.", "reasoning": "Hm."}
CALLS = {
    "role": "assistant",
    "content": None,
    "reasoning": "Hm.",
    "tool_calls": [
        {"id": f"abcdefgh{n}", "function": {"name": "find", "arguments": {"city": city}}}
        for n, city in enumerate(("Cork", "Brest"))
    ],
}


class Talk:
    """One conversation with a model that replies as its template would."""

    def __init__(self, gateway, dialect, **options):
        self.client, self.messages = Client(gateway), []
        self.options = {"reasoning_effort": "high"} | options
        self.renderer, self.tokenizer = dialect.renderer, dialect.tokenizer
        (self.engine,) = gateway.engines
        self.ids = []

    def text(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def whole_prompt(self, messages, **options):
        chat = chat_input(messages=messages, **self.options, **options)
        return self.renderer.render(chat).ids

    def written(self, reply):
        prompt = self.whole_prompt([user("?")])
        whole = self.whole_prompt([user("?"), reply], add_generation_prompt=False)
        shared = next(
            (i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt)
        )
        closes = "</think>" if "<think>" in self.text(prompt[shared:]) else ""
        ids = self.tokenizer.encode(closes, add_special_tokens=False) + whole[shared:]
        next_role = "<|observation|>" if "tool_calls" in reply else "<|user|>"
        ids.append(self.tokenizer.added_tokens.get(next_role))
        return ids[: 1 + next(i for i, each in enumerate(ids) if each in self.renderer.eos_ids)]

    def say(self, new, reply, *, cut=False):
        """The reply as the client gets it, and the text that this turn added to the prompt."""
        self.engine.script = sampled = self.written(reply)
        if cut:
            count = next(n for n in range(len(sampled)) if "sunny" in self.text(sampled[:n]))
            sampled = sampled[:count]
        limit = {"max_tokens": len(sampled)} if cut else {}
        outcome = "extended" if self.ids else "started"
        self.messages = self.client.grow(self.messages + new, outcome, **self.options, **limit)
        prompt = self.engine.last.prompt
        assert prompt[: len(self.ids)] == self.ids
        added = self.text(prompt[len(self.ids) :])
        self.last_before = self.text(self.ids[-1:])
        self.ids = prompt + sampled
        return self.messages[-1], added

    def check(self, new, reply, *, cut=False):
        """Takes a turn, whose new text must be just what the template writes after the last reply."""
        whole = self.text(self.whole_prompt(self.messages + new))
        reply, added = self.say(new, reply, cut=cut)
        assert all(message["content"] in added for message in new)
        assert whole.endswith(added)
        ends = (
            (self.last_before, "<|end|>") if self.last_before == "<|return|>" else self.last_before
        )
        assert whole.removesuffix(added).endswith(ends)
        return reply


def results(reply):
    calls = reply["tool_calls"]
    return [
        {"role": "tool", "tool_call_id": c["id"], "content": f"Result {c['id']}"} for c in calls
    ]


def serve(dialect, folder):
    (path := folder / "template.jinja").write_text(dialect.default_template)
    return MemoryGateway(dialect.tokenizer, chat_template=path)


@pytest.fixture(scope="module", params=["smollm2", *TEMPLATES])
def served(request, tmp_path_factory, load):
    name = request.param
    if name == "smollm2":
        dialect = make_dialect(load(MODEL))
    else:
        dialect = dialect_of(request.getfixturevalue("data"), name)
    with serve(dialect, tmp_path_factory.mktemp("template")) as gateway:
        yield name, gateway, dialect


def test_plain_turns_and_a_cut_reply(served):
    _, *parts = served
    talk = Talk(*parts)
    talk.check([user("One")], ANSWER)
    talk.check([user("Two")], ANSWER, cut=True)
    talk.check([user("Three")], ANSWER)
    assert talk.client.shape() == [3]


def test_tool_rounds_and_the_user_turn_after_them(served):
    name, *parts = served
    talk = Talk(*parts, tools=TOOLS)
    reply = talk.check([{"role": "system", "content": "Be brief."}, user("One")], CALLS)
    if name != "muse/spark":  # Its long system message leaves no room, at one id to a byte.
        reply = talk.check(results(reply), CALLS)
    talk.check(results(reply), ANSWER)
    reply = talk.check([user("Two")], CALLS)
    talk.say([*results(reply), user("Hurry.")], ANSWER)
    assert talk.client.shape() == [5 - (name == "muse/spark")]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_system_message_stays_in_its_place(served, role):
    _, *parts = served
    talk = Talk(*parts)
    talk.check([user("One")], ANSWER)
    _, added = talk.say([{"role": role, "content": "Use metres."}, user("Two")], ANSWER)
    assert 0 <= added.find("Use metres.") < added.find("Two")
    talk.check([user("Three")], ANSWER)


@pytest.mark.shared
def test_a_new_date_in_the_prompt_does_not_branch(data, tmp_path, monkeypatch):
    dialect = dialect_of(data, "gpt-oss")
    with serve(dialect, tmp_path) as gateway:
        talk = Talk(gateway, dialect)
        talk.check([user("One")], ANSWER)
        later = type("Later", (), {"now": staticmethod(lambda: datetime(2099, 1, 1))})
        monkeypatch.setattr(chat_template_utils, "datetime", later)
        assert "2099" in talk.text(talk.whole_prompt([user("One")]))
        talk.check([user("Two")], ANSWER)
        assert "2099" not in talk.text(talk.ids)


@pytest.mark.shared
def test_results_name_their_own_call_where_the_template_takes_one_call(data):
    dialect = dialect_of(data, "gpt-oss")
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    reply = {"role": "assistant", "tool_calls": calls}
    chat = chat_input(messages=[user("?"), reply, *results(reply)[::-1]])
    new = dialect.renderer.extend(chat, 2, dialect.tokenizer.added_tokens["<|call|>"])
    result = (
        '<|start|>functions.{0} to=assistant<|channel|>commentary<|message|>"Result {0}"<|end|>'
    )
    text = dialect.tokenizer.decode(new.ids, skip_special_tokens=False)
    assert text == result.format("b") + result.format("a") + "<|start|>assistant"


def test_a_call_that_was_cut_in_a_stream_is_matched_by_its_text(toy, ids):
    def history(arguments):
        call = {"id": "a", "function": {"name": "find", "arguments": arguments}}
        reply = {"role": "assistant", "tool_calls": [call]}
        return [user("One"), reply, *results(reply)]

    with MemoryGateway(toy) as gateway:
        client, (engine,) = Client(gateway), gateway.engines
        engine.script = cut = ids('<tool_call>{"name": "find", "arguments": {"city": "Co')
        options = {"tools": TOOLS, "max_tokens": len(cut)}
        assert "tool_calls" in client.post("One", stream=True, **options).text
        earlier = engine.last.prompt + cut

        client.grow(history('{"city": "Co'), "extended", **options)
        assert engine.last.prompt[: len(earlier) + 1] == earlier + ids("<|im_end|>")
        client.grow(history('{"city": "Br'), "branched", **options)


@pytest.mark.parametrize("stop", ["today", "</code>"], ids=["stopped", "ended"])
def test_a_reply_that_comes_back_with_a_stop_string_loses_no_text(served, stop):
    name, *parts = served
    talk = Talk(*parts)
    talk.engine.script = talk.written(ANSWER)
    question, reply = talk.client.grow([user("One?")], stop=stop, **talk.options)
    (before,) = talk.client.request("GET").json()["branches"]
    reply["content"] += f"{stop}\nCalling tools: find"
    response = talk.client.post(messages=[question, reply, user("Two?")], **talk.options)
    if stop == "</code>" and response.headers["x-conversation-turn"] == "branched":
        assert name.startswith(("gemma4", "mistral", "nemo"))  # They join two replies in a row.
        assert "the template" in response.headers["x-conversation-reason"]
        assert "Calling tools: find" in talk.text(talk.engine.last.prompt)
        return
    prompt, count = talk.engine.last.prompt, len(before["token_ids"])
    assert prompt[:count] == before["token_ids"]
    added = talk.text(prompt[count:])
    assert (added.count("Calling tools: find"), added.count("Two?"), "sunny" in added) == (
        1,
        1,
        False,
    )
