"""CPU for a request through every interface, beside both of vLLM's front ends.

python -m benchmarks.interfaces [--only WORD ...] [--rounds N]

`--only APIs` gives just the table of Responses and Messages, and `--only "APIs, tools"` a part.
"""

import argparse
import asyncio
import contextlib
import secrets
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import uvloop

from benchmarks import chat_apis, stacks
from benchmarks.chat_apis import APIS, CALL, SHAPES
from benchmarks.load import percentile, run_all, table
from benchmarks.texts import KINDS, text, tokenizer
from harness.servers import MODEL
from harness.tools import TOOLS

# The stand-in repeats the prompt, so the tools come last and the first message is what it says.
TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TOKENS = "/inference/v1/generate"
LONG = 30_000
STREAM = {"max_tokens": 128, "ignore_eos": True, "stream": True}


@dataclass
class Row:
    name: str
    path: str
    body: Callable[[], dict]
    requests: int
    concurrency: int
    ours: tuple = (None, {})
    """Our path and further fields, where vLLM has only something like it."""


def prompt(tokens, kind="english", **more):
    return lambda: {"prompt": text(tokens, kind), **more}


def token_ids(tokens, stream=True, **more):
    params = {"max_tokens": STREAM["max_tokens"], "ignore_eos": True, **more}
    return lambda: {
        "token_ids": tokenizer().encode(text(tokens)),
        "sampling_params": params,
        "stream": stream,
    }


def chat(tokens, tools=False, **more):
    def body():
        content = text(tokens)
        if tools:
            return {
                "messages": [user(f"{content[:300]}{CALL}{content[300:]}")],
                "tools": TOOLS,
                **more,
            }
        return {"messages": [user(content)], **more}

    return body


def user(content):
    return {"role": "user", "content": content}


def rows():
    for size, tokens, count in (("20", 20, 128), ("30k", LONG, 16)):
        streamed = [
            ("native", COMPLETIONS, prompt(tokens, **STREAM), ("/v1/generate", {})),
            ("completions", COMPLETIONS, prompt(tokens, **STREAM)),
            ("completions, logprobs", COMPLETIONS, prompt(tokens, **STREAM, logprobs=5)),
            ("completions, stops", COMPLETIONS, prompt(tokens, **STREAM, stop=["\nQ:", "the end"])),
            ("completions, collected", COMPLETIONS, prompt(tokens, **STREAM | {"stream": False})),
            ("token route", TOKENS, token_ids(tokens)),
            ("token route, a rollout", TOKENS, token_ids(tokens, stream=False, logprobs=1)),
            ("chat", CHAT, chat(tokens, **STREAM)),
            ("chat, logprobs", CHAT, chat(tokens, **STREAM, logprobs=True, top_logprobs=5)),
            ("chat, tools", CHAT, chat(max(tokens, 80), tools=True, **STREAM)),
            ("conversation", CHAT, chat(tokens, **STREAM), ("conversation", {})),
        ]
        for name, path, body, *ours in streamed:
            yield Row(f"{name}: {size} in, 128 out", path, body, count, count, *ours)
        body = prompt(tokens, **STREAM, n=4)
        yield Row(
            f"completions, n=4: {size} in, 128 out", COMPLETIONS, body, count // 4, count // 4
        )
    for kind in KINDS[1:]:
        yield Row(
            f"completions, {kind}: 20 in, 128 out",
            COMPLETIONS,
            prompt(20, kind, **STREAM),
            128,
            128,
        )

    once = {"max_tokens": 1, "stream": True}
    yield Row("short completion: 20 in, 1 out", COMPLETIONS, prompt(20, **once), 1024, 32)
    yield Row("short chat: 20 in, 1 out", CHAT, chat(20, **once), 1024, 32)
    for kind in KINDS:
        yield Row(
            f"long prompt, {kind}: 30k in, 1 out", COMPLETIONS, prompt(LONG, kind, **once), 24, 2
        )
    history = [{"role": role, "content": text(LONG // 40)} for role in ("user", "assistant") * 20]
    yield Row(
        "history seen before: 30k in, 1 out",
        CHAT,
        lambda: {"messages": [*history, user(text(50))], **once},
        48,
        2,
    )

    for size, tokens, count in (("20", 20, 1024), ("30k", LONG, 24)):
        for kind in KINDS:
            yield Row(f"tokenize, {kind}: {size}", "/tokenize", prompt(tokens, kind), count, 2)

            def ids(tokens=tokens, kind=kind):
                return {"tokens": tokenizer().encode(text(tokens, kind))}

            yield Row(f"detokenize, {kind}: {size}", "/detokenize", ids, count, 2)
        yield Row(
            f"count: {size}", "/tokenize", prompt(tokens), count, 2, (None, {"count_only": True})
        )


def measure(stack, row, is_ours):
    path, more = row.ours if is_ours else (None, {})
    if path == "conversation":
        path = lambda: f"/conversations/{secrets.token_hex()}{CHAT}"  # noqa: E731
    bodies = [row.body() | more | {"model": MODEL} for _ in range(row.requests)]
    before = stack.cpu_of()
    replies = uvloop.run(run_all(stack.front.port, path or row.path, bodies, row.concurrency))
    events = sum(reply.body.count(b"data: {") for reply in replies)
    return (stack.cpu_of() - before) / row.requests * 1000, events / row.requests


def gap_beside_long_prompts(stack):
    """The p99 gap of 32 streams, alone and then with a 100,000-token prompt every 0.25 s."""

    async def run(prompts):
        bodies = [prompt(20, **STREAM | {"max_tokens": 256}, model=MODEL)() for _ in range(32)]
        long = [prompt(100_000, max_tokens=1, model=MODEL)() for _ in range(prompts)]
        streams = run_all(stack.front.port, COMPLETIONS, bodies, 32)
        replies, _ = await asyncio.gather(
            streams, run_all(stack.front.port, COMPLETIONS, long, prompts, 4)
        )
        return percentile([gap for reply in replies for gap in reply.gaps], 0.99) * 1000

    return [statistics.median(uvloop.run(run(prompts)) for _ in range(3)) for prompts in (0, 16)]


@contextlib.contextmanager
def servers_named(*names):
    with (
        tempfile.NamedTemporaryFile("w", suffix=".jinja") as file,
        contextlib.ExitStack() as running,
    ):
        file.write(TEMPLATE)
        file.flush()
        ours = ("--chat-template", file.name, "--reply-format", "hermes")
        theirs = (*ours[:2], "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
        options = {"ours": ours, "theirs": theirs, "engine": stacks.LONG_CONTEXT}
        yield {n: running.enter_context(stacks.start(n, **options)) for n in names}


def compare_rows(servers, chosen, round_count):
    results = []
    for row in chosen:
        rounds = [
            [measure(stack, row, name == "tokenwire") for name, stack in servers.items()]
            for _ in range(round_count)
        ]
        ours, rust, python = (statistics.median(r[i][0] for r in rounds) for i in range(3))
        events = "/".join(f"{events:.0f}" for _, events in rounds[-1])
        ratios = (f"{ours / rust:.2f}", f"{ours / python:.2f}")
        results.append([row.name, *(f"{ms:.2f}" for ms in (ours, rust, python)), *ratios, events])
    table(["CPU ms for a request", *servers, "vs rust", "vs python", "Events"], results)


def compare_apis(servers, shapes, round_count):
    """Within a shape all take turns, but for vLLM's chat, which the other table has."""
    runs = [("tokenwire", "chat")]
    runs += [(name, api) for api in ("responses", "messages") for name in ("tokenwire", "python")]
    results = []
    for shape in shapes:
        rounds = [
            {
                (name, api): chat_apis.measure(servers[name], APIS[api], shape, name == "tokenwire")
                for name, api in runs
            }
            for _ in range(round_count)
        ]
        costs = {run: statistics.median(each[run][0] for each in rounds) for run in runs}
        for api in ("responses", "messages"):
            three = [("tokenwire", api), ("tokenwire", "chat"), ("python", api)]
            ours, *others = (costs[run] for run in three)
            figures = [ours, *others, *(ours / other for other in others)]
            events = "/".join(f"{rounds[-1][run][1]:.0f}" for run in three)
            name = shape.name.replace("APIs", api)
            results.append([name, *(f"{figure:.2f}" for figure in figures), events])
    header = ["tokenwire", "its chat", "python", "vs chat", "vs python", "Events"]
    table(["CPU ms for a request", *header], results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="Rows whose name has one of these.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen, shapes = (
        [each for each in given if any(word in each.name for word in options.only)]
        for given in (rows(), SHAPES)
    )
    names = ("tokenwire", "python") if shapes and not chosen else ("tokenwire", "rust", "python")
    with servers_named(*names) as servers:
        if chosen:
            compare_rows(servers, chosen, options.rounds)
        if shapes:
            compare_apis(servers, shapes, options.rounds)
        if any(word in "gap" for word in options.only):
            gaps = {name: gap_beside_long_prompts(stack) for name, stack in servers.items()}
            lines = [
                [name, f"{alone:.1f}", f"{beside:.1f}"] for name, (alone, beside) in gaps.items()
            ]
            table(["p99 gap, ms", "Alone", "While 100,000-token prompts arrive"], lines)


if __name__ == "__main__":
    main()
