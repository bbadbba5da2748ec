"""Whole conversations through the real SDK, over each family's real template."""

import itertools
import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.scripted import ScriptedVllm
from harness.servers import tokenwire
from harness.tools import TOOLS
from tests.support.chats import FAMILIES, GEMMA, TEKKEN, load_dialect, locate

HERMES = '<tool_call>\n{"name":"find","arguments":{"days":1.0,  "city":"철"}}\n</tool_call>'
CALLS = {
    "toy": (HERMES, "<|im_end|>"),
    "qwen3": (f"<think>\nhm\n</think>\n\n{HERMES}", "<|im_end|>"),
    "qwen2.5": (HERMES, "<|im_end|>"),
    "llama3": ('<|python_tag|>{"name":"find","parameters":{"city":"철"}}', "<|eom_id|>"),
    "gemma4": ('<|tool_call>call:find{city:<|"|>철<|"|>}<tool_call|>', "<|tool_response>"),
}
THOUGHTS = {"qwen3": "<think>\nhm\n</think>\n\n", "toy": "<think>hm</think>"}
names = map(str, itertools.count())


class Rig:
    def __init__(self, family, chat, engine, gateway):
        self.family, self.chat, self.engine, self.gateway = family, chat, engine, gateway
        self.tools = TOOLS if family != "smollm2" else openai.omit

    def encode(self, text):
        return self.chat.tokenizer.encode(text, add_special_tokens=False)

    def sdk(self):
        self.name = next(names)
        url = f"{self.gateway.url}/conversations/{self.name}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0)

    def plain_prompt(self, messages):
        body = {"messages": messages} | ({"tools": self.tools} if self.tools else {})
        return self.gateway.http.post("/tokenize", json=body).json()["tokens"]


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    family = request.param
    source, template = locate(request, family)
    arguments = []
    if template:
        path = tmp_path_factory.mktemp("template") / "template.jinja"
        path.write_text(template)
        arguments = ["--chat-template", path]
    chat = load_dialect(request, family)
    with ScriptedVllm(source, chat.tokenizer) as engine:
        with tokenwire("--upstream", engine.url, *arguments) as gateway:
            yield Rig(family, chat, engine, gateway.ready())


@pytest.mark.parametrize("rig", FAMILIES, indirect=True)
@given(data=st.data())
@settings(max_examples=12)
def test_each_prompt_starts_with_the_last_prompt_and_output(rig, data):
    sdk, engine = rig.sdk(), rig.engine
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    kinds = ["text", "length", "stop string"] + ["call"] * (rig.family in CALLS)
    history, mask = [], []
    for kind in data.draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=5)):
        # One letter to a token, which is not how the text would be encoded.
        output = rig.encode(THOUGHTS.get(rig.family, ""))
        output += [i for letter in " Hello 철 END" for i in rig.encode(letter)]
        options = {"length": {"max_tokens": len(output) - 5}, "stop string": {"stop": "END"}}.get(
            kind, {}
        )
        output.append(rig.chat.renderer.end_of_turn)
        engine.script = rig.encode("".join(CALLS[rig.family])) if kind == "call" else output

        ask = {"model": "toy", "messages": messages, "tools": rig.tools} | options
        if data.draw(st.booleans()):
            reply = sdk.chat.completions.create(**ask).choices[0].message.model_dump()
        else:
            chunks = [c.choices[0].delta for c in sdk.chat.completions.create(**ask, stream=True)]
            pieces = [call.model_dump() for delta in chunks for call in delta.tool_calls or ()]
            calls = pieces[:1]
            for piece in pieces[1:]:
                calls[0]["function"]["arguments"] += piece["function"]["arguments"]
            content = "".join(delta.content or "" for delta in chunks).strip() or None
            reply = {"role": "assistant", "content": content, "tool_calls": calls}

        prompt = engine.last["token_ids"]
        assert prompt[: len(history)] == history
        new_text = rig.chat.tokenizer.decode(prompt[len(history) :], skip_special_tokens=False)
        whole_text = rig.chat.tokenizer.decode(
            rig.plain_prompt(messages), skip_special_tokens=False
        )
        assert whole_text.endswith(new_text) and messages[-1]["content"] in new_text

        count = {"length": options.get("max_tokens"), "stop string": len(output) - 1}.get(kind)
        sampled = engine.script[:count]
        mask += [0] * (len(prompt) - len(history)) + [1] * len(sampled)
        history = prompt + sampled
        if kind == "call":
            (call,) = reply["tool_calls"]
            arguments = json.loads(
                call["function"]["arguments"], parse_float=lambda s: int(float(s))
            )
            call["function"]["arguments"] = json.dumps(arguments, indent=1, sort_keys=True)
            messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}]
        else:
            messages += [reply, {"role": "user", "content": "More <|im_end|>"}]

    (branch,) = rig.gateway.http.get(f"/conversations/{rig.name}").json()["branches"]
    assert (branch["token_ids"], branch["mask"]) == (history, mask)
    assert branch["logprobs"] == [-0.5 * bit for bit in mask]


@pytest.mark.parametrize("rig", FAMILIES, indirect=True)
@pytest.mark.parametrize("cut", [False, True])
def test_canonical_ids_give_the_templates_own_prompt(rig, cut):
    sdk = rig.sdk()
    rig.engine.script = [*rig.encode("Hello world"), rig.chat.renderer.end_of_turn]
    messages = [{"role": "user", "content": "one"}]
    ask = {"model": "toy", "tools": rig.tools, "max_tokens": len(rig.engine.script) - cut}
    sdk.chat.completions.create(messages=messages, **ask)
    messages += [
        {"role": "assistant", "content": "Hello world"},
        {"role": "user", "content": "two"},
    ]
    sdk.chat.completions.create(messages=messages, **ask)
    ours = rig.engine.last["token_ids"]
    if rig.family == "gemma4":  # Its prompts close an empty thought, which its history leaves out.
        thought = rig.encode("<|channel>thought\n<channel|>")
        start = ours.index(thought[0])
        del ours[start : start + len(thought)]
    assert ours == rig.plain_prompt(messages)


@pytest.mark.parametrize("rig", [TEKKEN], indirect=True)
def test_what_a_template_moves_to_the_last_user_message_is_written_again(rig):
    create = rig.sdk().chat.completions.with_raw_response.create
    rig.engine.script = rig.encode("Hi</s>")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one"}]
    create(model="toy", messages=messages, tools=TOOLS)
    first = rig.engine.last["token_ids"]
    messages += [{"role": "assistant", "content": "Hi"}, {"role": "user", "content": "two"}]
    headers = create(model="toy", messages=messages, tools=TOOLS).headers
    assert headers["x-conversation-turn"] == "extended"
    second = rig.plain_prompt([messages[0], messages[-1]])[1:]
    assert rig.engine.last["token_ids"] == first + rig.engine.script + second


@pytest.mark.parametrize("rig", [GEMMA], indirect=True)
def test_a_result_is_never_put_outside_a_turn(rig):
    create = rig.sdk().chat.completions.with_raw_response.create
    rig.engine.script = rig.encode(CALLS["gemma4"][0] + "<turn|>")
    messages = [{"role": "user", "content": "one"}]
    named = {"type": "function", "function": {"name": "find"}}
    reply = (
        create(model="toy", messages=messages, tools=TOOLS, tool_choice=named)
        .parse()
        .choices[0]
        .message
    )
    messages += [
        reply,
        {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "sunny"},
    ]
    assert (
        "keeps open"
        in create(model="toy", messages=messages, tools=TOOLS).headers["x-conversation-reason"]
    )


@pytest.mark.parametrize("rig", FAMILIES, indirect=True)
def test_a_reply_may_follow_a_reply(rig):
    create = rig.sdk().chat.completions.with_raw_response.create
    rig.engine.script = [*rig.encode("H"), *rig.encode("i"), rig.chat.renderer.end_of_turn]
    reply = {"role": "assistant", "content": "Hi"}
    messages, history = [{"role": "user", "content": "one"}], []
    for new in ([], [reply], [reply, {"role": "user", "content": "two"}]):
        messages += new
        headers = create(model="toy", messages=messages).headers
        assert headers["x-conversation-turn"] == ("extended" if new else "started")
        assert rig.engine.last["token_ids"][: len(history)] == history
        history = rig.engine.last["token_ids"] + rig.engine.script
