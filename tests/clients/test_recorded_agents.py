"""Requests that agent frameworks sent to a mock. Each scenario is replayed, with our own ids."""

import json
import re
from functools import partial
from itertools import groupby

import pytest
from openai.types.responses import ResponseItemList

from detok.loading import load_source
from tests.support.anthropic_api import collected, folded
from tests.support.grammars import accepts, local_grammar
from tests.support.responses import checked, checked_events, text_of
from tests.support.weather import ARGUMENTS, END_OF_TURN, KEY, PROSE, call, offered_tools

pytestmark = pytest.mark.shared

THOUGHT = "I need the weather."
MOCK_ID = re.compile(r"\b(resp|rs|msg|fc|ctc|call|toolu)_(\d+)\b")
SAYS_NOTHING = ("tools", "text", "output_config", "metadata", "reasoning")


def test_every_request_gets_the_right_answer(model, toy_folder, data, subtests):
    source = load_source(toy_folder)
    records = map(json.loads, (data / "agent-requests.jsonl").read_text().splitlines())
    count = 0
    for name, scenario in groupby(records, lambda record: (record["client"], record["scenario"])):
        with subtests.test(name[1], client=name[0]):
            replay = Replay(model, source, scenario := list(scenario))
            for record in scenario:
                replay.check(record)
                count += 1
    assert count >= 70


class Replay:
    def __init__(self, model, source, records):
        self.model, self.source = model, source
        self.replies = []
        self.setup = self.known = None
        """The last request's `setup_of`, and the ids of its prompt and reply."""
        # The mock counted its replies, and put the count in each of a reply's ids.
        sent = json.dumps([(record["path"], record["body"]) for record in records])
        self.numbers = sorted({int(number) for _, number in MOCK_ID.findall(sent)})

    def our_id(self, match):
        if not self.replies:
            return match[0]
        reply = self.replies[self.numbers.index(int(match[2]))]
        parts = reply.get("output") or reply["content"]
        if match[1] in ("call", "toolu"):
            return parts[-1].get("call_id") or parts[-1]["id"]
        ids = [reply["id"], *(part.get("id", "") for part in parts)]
        return next(ours for ours in ids if ours.startswith(f"{match[1]}_"))

    def with_our_ids(self, value):
        text = MOCK_ID.sub(self.our_id, json.dumps(value))
        for reply in self.replies[:1]:  # Every thought is the same.
            thought = (reply.get("output") or reply["content"])[0]
            opaque = json.dumps(thought.get("encrypted_content") or thought.get("signature"))
            text = text.replace('"OPAQUE"', opaque).replace('"SIG"', opaque)
        return json.loads(text)

    def send(self, record, path, body):
        headers = {"x-api-key": KEY, "authorization": f"Bearer {KEY}"}
        request = self.model.gateway.http.build_request(
            record["method"], path, json=body, headers=record["headers"]
        )
        del request.headers["authorization"]
        request.headers.update({name: headers[name] for name in record["auth"]})
        return self.model.gateway.http.send(request)

    def check(self, record):
        path, body = self.with_our_ids([record["path"], record["body"]])
        if body is None:
            self.check_stored(record["method"], path, self.send(record, path, None))
            return
        body["model"] = "toy"
        if path.endswith("_tokens"):
            count = self.send(record, path, body).raise_for_status().json()["input_tokens"]
            self.model.play(lambda prompt: PROSE)
            self.send(record, path.rpartition("/")[0], body | {"max_tokens": 99})
            assert count == len(self.model.engine.last["token_ids"])
            return
        self.model.play(lambda prompt: answer(body, prompt)[0])
        self.sent = self.send(record, path, body)
        assert self.sent.status_code == 200, self.sent.text
        if path == "/v1/messages":
            reply = (folded if body.get("stream") else collected)(self.sent)
        elif body.get("stream"):
            reply = checked_events(self.sent.content)[-1]["response"]
        else:
            reply = checked(self.sent.json())
        (prompt,) = self.model.prompts
        assert (blocks if path == "/v1/messages" else items)(reply) == answer(body, prompt)[1]
        self.check_prompt(body, prompt)
        self.check_grammar(body, answer(body, prompt)[0])
        assert reply["usage"]["input_tokens"] == len(self.model.engine.last["token_ids"])
        if "web_search" in json.dumps(body):
            assert "web_search" in self.sent.headers["x-ignored-fields"]
        self.replies.append(reply)
        self.setup = setup_of(body)
        self.known = self.model.engine.last["token_ids"] + self.model.sampled[0]

    def check_prompt(self, body, prompt):
        said = list(texts({k: v for k, v in body.items() if k not in SAYS_NOTHING}))
        assert [text for text in said if text not in prompt] == [
            text for text in said if text.startswith("x-anthropic-billing-header")
        ]
        sent = json.dumps(body)
        thoughts = len(re.findall(r'"encrypted_content": "|"item_reference", "id": "rs_', sent))
        assert prompt.count(THOUGHT) >= thoughts + said.count(THOUGHT)
        if re.search("previous_(response|message)_id", sent):
            assert "get_weather" in offered_tools(prompt)
            if setup_of(body) == self.setup:
                assert self.model.engine.last["token_ids"][: len(self.known)] == self.known

    def check_grammar(self, body, played):
        """The scripted engine does not obey one, so this does: it must take the reply that was
        played, and no prose where the client asked for a call or a typed answer."""
        grammar = self.model.engine.last["sampling_params"].get("structured_outputs")
        is_bound = is_typed(body) or re.search(
            r'"tool_choice": ("required|{"type": "any)', json.dumps(body)
        )
        assert grammar or not is_bound
        if grammar:
            matcher = partial(local_grammar, grammar, self.source, [END_OF_TURN])
            encode = partial(self.model.tokenizer.encode, add_special_tokens=False)
            assert accepts(matcher(), [*encode(played), END_OF_TURN])
            assert accepts(matcher(), [*encode(PROSE), END_OF_TURN]) != bool(is_bound)

    def check_stored(self, method, path, reply):
        first = self.replies[0]
        if method == "DELETE":
            assert reply.json().items() >= {"id": first["id"], "deleted": True}.items()
            assert self.model.gateway.http.get(path).status_code == 404
        elif path.endswith("/input_items"):
            (item,) = ResponseItemList.model_validate(reply.json(), strict=True).data
            assert (item.role, item.content[0].text) == ("user", "Weather in Paris?")
        elif "stream=true" in path:
            skipped = 4 if "starting_after=3" in path else 0
            assert reply.text.split("\n\n") == self.sent.text.split("\n\n")[skipped:]
        elif path.endswith("/cancel"):  # Its stream was read to the end.
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "response_ended")
        else:
            assert reply.json() == first


def setup_of(body):
    """A chain is token-exact while these stay the same."""
    return body.get("instructions"), body.get("reasoning")


def is_typed(body):
    return "format" in (body.get("text") or body.get("output_config") or {})


def answer(body, prompt):
    """What the model writes, and the parts that the client must get for it."""
    if prompt.endswith("The weather is"):
        return " fine.\nGoodbye.", [("text", " fine."), ("stop_sequence", "\n")]
    tools = offered_tools(prompt)
    if not tools or "<tool_response>" in prompt:
        text = json.dumps(ARGUMENTS) if is_typed(body) else PROSE
        part = ("text", text)
    elif (tool := body["tools"][0]).get("type") == "custom":
        text, part = call("sql", {"input": "SELECT 1"}), ("custom", "sql", "SELECT 1")
    else:
        name = f"{tool['name']}.get_weather" if "tools" in tool else tool["name"]
        text, part = call(*tools, ARGUMENTS), ("call", name, ARGUMENTS)
    return f"<think>{THOUGHT}</think>{text}", [("thought", THOUGHT), part]


def items(response):
    assert response["status"] == "completed"

    def part(item):
        name = ".".join(filter(None, (item.get("namespace"), item.get("name"))))
        if item["type"] == "function_call":
            return "call", name, json.loads(item["arguments"])
        if item["type"] == "custom_tool_call":
            return "custom", name, item["input"]
        return {"reasoning": "thought", "message": "text"}[item["type"]], text_of(item)

    return [part(item) for item in response["output"]]


def blocks(message):
    def part(block):
        if block["type"] == "tool_use":
            sent = block["input"]  # A stream's is still text.
            return "call", block["name"], json.loads(sent) if isinstance(sent, str) else sent
        return {"thinking": "thought", "text": "text"}[block["type"]], block[block["type"]]

    parts = [part(block) for block in message["content"]]
    if message["stop_reason"] == "stop_sequence":
        return [*parts, ("stop_sequence", message["stop_sequence"])]
    assert message["stop_reason"] == ("tool_use" if parts[-1][0] == "call" else "end_turn")
    return parts


def texts(value, key=None):
    """All that a body has someone say or think."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from texts(inner, name)
    elif isinstance(value, list):
        for inner in value:
            yield from texts(inner)
    elif key in (
        "instructions",
        "system",
        "input",
        "content",
        "text",
        "output",
        "thinking",
        "name",
    ):
        yield value
