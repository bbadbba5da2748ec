"""What OpenAI's two wire formats cost beside the native one, taking turns on one server.

python -m benchmarks.routes
"""

import statistics

from benchmarks import stacks
from benchmarks.interfaces import CHAT, COMPLETIONS, STREAM, Row, chat, measure, prompt
from benchmarks.load import table

STREAMS, ROUNDS = 256, 7


def main():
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
    main()
