"""The requests of `benchmarks.limits`. Each is made for a share of the limits, such as 0.1 or 1."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.texts import text
from gateway.json_limits import MAX_TOKEN_IDS, MAX_VALUES
from schemas import limits
from schemas.messages import MAX_MESSAGES
from schemas.responses_items import MAX_ITEMS
from schemas.tools import MAX_TOOLS

CONTEXT = 131072
BODY = (16 << 20) - 1000
TEXT = 4 << 20
VALUES = MAX_VALUES - 100
GENERATE, COMPLETIONS, CHAT = "/v1/generate", "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TOKENS = "/inference/v1/generate"
CONVERSATION = "/conversations/limits"
REPLY_ID = "{reply_id}".ljust(37, "_")
"""As long as a response's id, so that a body keeps its length."""
HEAD = "HTTP/1.1\r\nhost: 127.0.0.1\r\n"


@dataclass
class Case:
    name: str
    request: Callable[[float], bytes]
    copies: int = 1
    """How many are sent at once."""
    setup: Callable[[float], bytes] | None = None
    """A request to send first. Its Location stands for `{location}` in the others, and the id of
    its reply for `REPLY_ID`."""


def post(path, **body):
    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    return (
        f"POST {path} {HEAD}connection: close\r\ncontent-length: {len(data)}\r\n\r\n".encode()
        + data
    )


def get(path):
    return f"GET {path} {HEAD}connection: close\r\n\r\n".encode()


def ids(count):
    return [1000 + i % 40000 for i in range(int(count))]


def repeat(unit, size):
    """`unit` again and again, up to `size` bytes of JSON."""
    each = len(json.dumps(unit, ensure_ascii=False).encode()) - 2
    return unit * int(size / each)


def said(content):
    return [{"role": "user", "content": content}]


def calls(count, arguments="{}"):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [*said("Hi"), {"role": "assistant", "tool_calls": [call] * int(count)}, *said("Hi")]


def schema(size):
    definition = {"type": "string", "description": "x" * int(size - 100)}
    return {"type": "json_schema", "json_schema": {"schema": definition}}


def long_stops(share):
    length = int(limits.MAX_STOP_LENGTH * share) - 8
    return [f"{' a' * (length // 2)}{i} a" for i in range(limits.MAX_STOPS)]


def tools(count, **more):
    properties = {f"p{i}": {"type": "string", "description": "Some words"} for i in range(3)}
    function = {"parameters": {"type": "object", "properties": properties}, **more}
    named = [{"name": f"f{i}"} | function for i in range(int(count))]
    return [{"type": "function", "function": function} for function in named]


def functions(count, schema_field, **more):
    """As `tools`, in the flat form of the Responses and Messages APIs."""
    flat = (tool["function"] for tool in tools(count))
    return [{"name": each["name"], schema_field: each["parameters"], **more} for each in flat]


def call_items(count):
    """Each output is a message, and all the calls make one."""
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": "a"}
    outputs = int(count * (MAX_MESSAGES - 2) / MAX_ITEMS)
    return said("Hi") + [call] * (int(count) - outputs - 1) + [output] * outputs


def use_blocks(count, given):
    uses = [{"type": "tool_use", "id": "c", "name": "f", "input": given}] * int(count)
    results = [{"type": "tool_result", "tool_use_id": "c", "content": "a"}] * int(count)
    return [*said("Hi"), {"role": "assistant", "content": uses}, *said(results)]


def unknown(share):
    """Messages that have as many fields as an object may, each with a name of its own."""
    counts = range(int(share * VALUES / 512))
    return [said("Hi")[0] | {f"x{i}_{j}": 1 for j in range(250)} for i in counts]


def long_response(share):
    return post(RESPONSES, input=text(int(share * 100_000)), max_output_tokens=1)


def many_items(share):
    return post(RESPONSES, input=said("Hi") * int(share * MAX_MESSAGES), max_output_tokens=1)


def scored(share):
    return {"n": 128, "max_tokens": int(500 * share), "ignore_eos": True}


def pipelined(share):
    one = f"GET /nothing {HEAD}\r\n".encode()
    return one * int(5e6 * share / len(one)) + get("/health")


def trailers(share):
    head = f"POST /tokenize {HEAD}connection: close\r\ntransfer-encoding: chunked\r\n\r\n0\r\n"
    return head.encode() + b"a: b\r\n" * int(50e6 * share / 6) + b"\r\n"


def tiny_chunks(share):
    head = f"POST /tokenize {HEAD}connection: close\r\ntransfer-encoding: chunked\r\n\r\n"
    return head.encode() + b"1\r\n \r\n" * int(4e6 * share) + b"0\r\n\r\n"


ONE = {"max_tokens": 1}
A = 253  # " a" in the benchmarks' model.
CASES = [
    Case("Pipelined `GET`s", pipelined),
    Case("Chunked trailers", trailers),
    Case("One-byte chunks", tiny_chunks),
    Case("A body of numbers", lambda s: post(CHAT, modalities=[1] * int(s * BODY / 2))),
    Case("Bad `logit_bias` entries", lambda s: post(
        GENERATE, prompt="Hi", logit_bias={f"x{i}": "" for i in range(int(s * VALUES / 2))})),
    Case("A text past the context", lambda s: post(
        GENERATE, prompt=repeat("a1 ", s * TEXT), **ONE)),
    Case("Ids past the context", lambda s: post(GENERATE, prompt=ids(s * MAX_TOKEN_IDS), **ONE)),
    Case("Full bodies, 100 at once", lambda s: post(
        COMPLETIONS, prompt="Hi", user=repeat("a", BODY), **ONE), copies=100),
    Case("Batches of long texts, 20 at once", lambda s: post(
        COMPLETIONS, prompt=[repeat("a1 ", 190_000)] * 80 + [repeat("a1 ", 300_000)], **ONE),
        copies=20),
    Case("Full context, `n` 128", lambda s: post(
        GENERATE, prompt=ids(s * (CONTEXT - 2)), n=128, **ONE)),
    Case("Special ids, `n` 128", lambda s: post(
        COMPLETIONS, prompt=[2] * int(s * (CONTEXT - 2)), n=128, **ONE)),
    Case("2,048 prompts with 256 stops", lambda s: post(
        COMPLETIONS, prompt=[text(20)] * int(s * 2048), stop=long_stops(1), max_tokens=2)),
    Case("1 MiB schema, `n` 128", lambda s: post(
        GENERATE, prompt='"Hi"', n=128, response_format=schema(s * limits.MAX_SCHEMA_BYTES),
        **ONE)),
    Case("`resume_from` under long stops", lambda s: post(
        GENERATE, prompt=[A], resume_from=[A] * int(s * 131000), stop=long_stops(1),
        max_tokens=int(s * 131000) + 1)),
    Case("`echo`, `n` 128, streamed", lambda s: post(
        COMPLETIONS, prompt=ids(s * (CONTEXT - 2)), n=128, echo=True, return_token_ids=True,
        stream=True, **ONE)),
    Case("`echo` with 20 logprobs", lambda s: post(
        COMPLETIONS, prompt=ids(s * 99000), echo=True, logprobs=20, **ONE)),
    Case("`echo` with a logprob, `n` 128", lambda s: post(
        COMPLETIONS, prompt=ids(s * 8190), n=128, echo=True, logprobs=1, **ONE)),
    Case("Chat logprobs, `n` 128, collected", lambda s: post(
        CHAT, messages=said("Hi"), logprobs=True, top_logprobs=20, **scored(s))),
    Case("Token route: ids past the context", lambda s: post(
        TOKENS, token_ids=ids(s * MAX_TOKEN_IDS), sampling_params=ONE)),
    Case("Token route: full context, `n` 128", lambda s: post(
        TOKENS, token_ids=ids(s * (CONTEXT - 2)), return_token_ids=True, stream=True,
        sampling_params=ONE | {"n": 128})),
    Case("Token route: 20 prompt logprobs", lambda s: post(
        TOKENS, token_ids=ids(s * 99000), sampling_params=ONE | {"prompt_logprobs": 20})),
    Case("Token route: logprobs, `n` 128", lambda s: post(
        TOKENS, token_ids=[A], sampling_params=scored(s) | {"logprobs": 20})),
    Case("Empty text parts", lambda s: post(
        CHAT, messages=said([{"type": "text", "text": ""}] * int(s * VALUES / 5)), **ONE)),
    Case("Tool calls", lambda s: post(CHAT, messages=calls(s * VALUES / 7), **ONE)),
    Case("Arguments full of values", lambda s: post(
        CHAT, messages=calls(1, json.dumps({"a": [1] * int(s * BODY / 3)})), **ONE)),
    Case("Messages and tools", lambda s: post(
        CHAT, messages=said("Hi") * int(s * MAX_MESSAGES), tools=tools(s * MAX_TOOLS),
        tool_choice="none", **ONE)),
    Case("Strict tools", lambda s: post(
        CHAT, messages=said("Hi"), tools=tools(s * MAX_TOOLS, strict=True), **ONE)),
    Case("A message of markers", lambda s: post(
        CHAT, messages=said(repeat("<|im_end|>철<", s * BODY)), **ONE)),
    Case("4 KB chats, 1,000 at once", lambda s: post(CHAT, messages=calls(80), **ONE), copies=1000),
    Case("A conversation's turn, `n` 128", lambda s: post(
        CONVERSATION + CHAT, messages=said(text(int(s * 100_000))), n=128, **ONE)),
    Case("Its export, 4 at once", lambda s: get(CONVERSATION), copies=4, setup=lambda s: post(
        CONVERSATION + CHAT, messages=said(text(int(s * 100_000))), n=128, **ONE)),
    Case("A resumable stream, read 200 times at once", lambda s: get("{location}"), copies=200,
        setup=lambda s: post(
            GENERATE, prompt="Hi", resumable=True, top_logprobs=20, **scored(s / 5))),
    Case("Responses: items", many_items),
    Case("Responses: calls and outputs", lambda s: post(
        RESPONSES, input=call_items(s * MAX_ITEMS), max_output_tokens=1)),
    Case("Responses: tools, streamed", lambda s: post(
        RESPONSES, input="Hi", tools=functions(s * MAX_TOOLS, "parameters", type="function"),
        tool_choice="none", stream=True, max_output_tokens=1)),
    Case("Responses: a tool of 16 MiB, streamed", lambda s: post(
        RESPONSES, input="Hi", tool_choice="none", stream=True, max_output_tokens=1,
        tools=functions(1, "parameters", type="function", description=repeat("a", s * BODY)))),
    Case("Responses: unknown fields", lambda s: post(
        RESPONSES, input=unknown(s), max_output_tokens=1)),
    Case("Responses: a long chain, 20 at once", lambda s: post(
        RESPONSES, input="Hi", previous_response_id=REPLY_ID, max_output_tokens=1),
        copies=20, setup=long_response),
    Case("Responses: input items, 20 at once", lambda s: get(
        f"{RESPONSES}/{REPLY_ID}/input_items?limit=100"), copies=20, setup=many_items),
    Case("Responses: counting", lambda s: post(
        RESPONSES + "/input_tokens", input=repeat("a1 ", s * TEXT - 1000))),
    Case("Messages: messages and tools", lambda s: post(
        MESSAGES, messages=said("Hi") * int(s * MAX_MESSAGES), tool_choice={"type": "none"},
        tools=functions(s * MAX_TOOLS, "input_schema"), **ONE)),
    Case("Messages: empty text blocks", lambda s: post(
        MESSAGES, messages=said([{"type": "text", "text": ""}] * int(s * VALUES / 5)), **ONE)),
    Case("Messages: tool uses and results", lambda s: post(
        MESSAGES, messages=use_blocks(s * (MAX_MESSAGES - 3), {}), **ONE)),
    Case("Messages: an input full of values", lambda s: post(
        MESSAGES, messages=use_blocks(1, {"a": [1] * int(s * VALUES)}), **ONE)),
    Case("Messages: unknown fields", lambda s: post(
        MESSAGES, messages=unknown(s), **ONE)),
    Case("Messages: a long thread's start", lambda s: post(
        MESSAGES, messages=said(text(int(s * 100_000))), thread={"type": "create"}, **ONE)),
    Case("Messages: counting", lambda s: post(
        MESSAGES + "/count_tokens", messages=said(repeat("a1 ", s * TEXT - 1000)))),
    Case("`/tokenize`, with `token_strs`", lambda s: post(
        "/tokenize", prompt=repeat("a1 ", s * TEXT), return_token_strs=True)),
    Case("`/tokenize`, with a byte that has no id", lambda s: post(
        "/tokenize", prompt="\x04" + repeat("a1 ", s * (1 << 20) - 1), count_only=True)),
    Case("`/tokenize`, one word", lambda s: post("/tokenize", prompt=repeat("ab", s * TEXT))),
    Case("`/detokenize`, 4 at once", lambda s: post(
        "/detokenize", tokens=ids(s * MAX_TOKEN_IDS)), copies=4),
]  # fmt: skip
