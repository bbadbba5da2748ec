"""What each wire format costs beside the native one and beside chat, taking turns on one server.

python -m benchmarks.routes
"""

import statistics
import tempfile

from benchmarks import chat_apis, stacks
from benchmarks.chat_apis import APIS, Shape
from benchmarks.interfaces import CHAT, COMPLETIONS, STREAM, TEMPLATE, Row, chat, measure, prompt
from benchmarks.load import table

STREAMS, ROUNDS, TOKENS = 256, 7, 256


def figures(ms, beside):
    return f"{ms * 1000:.1f}", f"{ms / beside:.2f}"


def compare_chat_apis():
    """The model has no parser here, so chat is as cheap as it can be."""
    shapes = [Shape("", 400, tokens, STREAMS, STREAMS) for tokens in (1, TOKENS)]
    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as file:
        file.write(TEMPLATE)
        file.flush()
        with stacks.start("tokenwire", ours=("--chat-template", file.name)) as stack:
            rounds = [
                [[chat_apis.measure(stack, api, s)[0] for s in shapes] for api in APIS.values()]
                for _ in range(ROUNDS)
            ]
    costs = [
        (
            statistics.median(long / TOKENS for _, long in pairs),
            statistics.median((long - short) / (TOKENS - 1) for short, long in pairs),
        )
        for pairs in zip(*rounds, strict=True)
    ]
    lines = [
        [name, *figures(cost[0], costs[0][0]), *figures(cost[1], costs[0][1])]
        for name, cost in zip(APIS, costs, strict=True)
    ]
    table(["API", "CPU µs/token", "vs chat", "Each token after the first", "vs chat"], lines)


def compare_with_native():
    rows = [
        Row("native", "/v1/generate", prompt(40, **STREAM), STREAMS, STREAMS),
        Row("completions", COMPLETIONS, prompt(40, **STREAM), STREAMS, STREAMS),
        Row("chat", CHAT, chat(40, **STREAM, return_token_ids=True), STREAMS, STREAMS),
    ]
    with stacks.start("tokenwire") as stack:
        rounds = [[measure(stack, row, True)[0] for row in rows] for _ in range(ROUNDS)]
    costs = [statistics.median(each) for each in zip(*rounds, strict=True)]
    lines = [
        [row.name, f"{cost * 1000 / STREAM['max_tokens']:.1f}", f"{cost / costs[0]:.2f}"]
        for row, cost in zip(rows, costs, strict=True)
    ]
    table(["Route", "CPU µs/token", "vs native"], lines)


if __name__ == "__main__":
    compare_with_native()
    compare_chat_apis()
