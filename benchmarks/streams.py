"""CPU per streamed token, latency and memory of each server, side by side.

python -m benchmarks.streams [--stacks NAME ...] [--streams N ...] [--chart FILE]
"""

import argparse
import contextlib
import itertools
import statistics

import uvloop

from benchmarks import stacks
from benchmarks.load import percentile, run_all, table
from benchmarks.texts import text
from harness.servers import MODEL

STACKS = [
    *("tokenwire", "rust", "python", "tokenwire+tokenwire"),
    *("smg+rust", "tokenwire+rust", "relay+rust", "smg-grpc"),
]
TOKENS = 256


def body(tokens):
    return {
        "model": MODEL,
        "prompt": text(40),
        "max_tokens": tokens,
        "ignore_eos": True,
        "stream": True,
        "return_token_ids": True,
    }


def measure(stack, streams):
    def run(count, tokens, ramp):
        bodies = [body(tokens) for _ in range(count)]
        return uvloop.run(run_all(stack.front.port, "/v1/completions", bodies, streams, ramp))

    before = stack.cpu_of(), stack.cpu_of(stack.front)
    replies = run(streams, TOKENS, 0.5)
    tokens = streams * TOKENS
    result = {
        "cpu": (stack.cpu_of() - before[0]) / tokens * 1e6,
        "front": (stack.cpu_of(stack.front) - before[1]) / tokens * 1e6,
        "events": sum(reply.body.count(b"data: {") for reply in replies) / tokens,
        "gap": percentile([gap for reply in replies for gap in reply.gaps], 0.99) * 1000,
        "memory": stack.megabytes_of(),
    }
    if streams == 1:
        replies = run(20, 2, 0)
    waits = [first_token(reply) - reply.sent for reply in replies]
    return result | {"first": statistics.median(waits) * 1000 - stacks.STEP_MS}


def first_token(reply):
    """The Rust front end opens with a chunk that has no token in it."""
    chunks = zip(reply.arrivals, reply.chunks, strict=True)
    empty = (b'"token_ids":[]', b'"token_ids": []')
    return next(at for at, chunk in chunks if chunk.count(b"data:") > sum(map(chunk.count, empty)))


def draw(results, path):
    from matplotlib import pyplot

    names = sorted(results, key=lambda name: -results[name]["cpu"])
    pyplot.rcParams |= {"svg.fonttype": "none", "font.family": "sans-serif"}
    figure, axes = pyplot.subplots(figsize=(7.5, 3.4), layout="constrained")
    colours = ["#0b6bcb" if "tokenwire" in name else "#9aa4b0" for name in names]
    labels = [name.replace("+", " → ") for name in names]
    bars = axes.barh(labels, [results[name]["cpu"] for name in names], color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_xlabel("CPU µs per token at 256 streams, all tiers but the engine core")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stacks", nargs="+", default=STACKS)
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 32, 256, 512])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart")
    options = parser.parse_args()

    results = {}
    with contextlib.ExitStack() as running:
        servers = {name: running.enter_context(stacks.start(name)) for name in options.stacks}
        for stack in servers.values():
            uvloop.run(run_all(stack.front.port, "/v1/completions", [body(8)] * 256, 64))
        for streams in options.streams:
            # The servers take turns, so that a change in the machine's speed falls on all alike.
            rounds = {name: [] for name in servers}
            for _, name in itertools.product(range(options.rounds), servers):
                try:
                    rounds[name].append(measure(servers[name], streams))
                except (RuntimeError, OSError) as error:
                    print(f"{name} failed a round at {streams} streams: {error}", flush=True)
            results[streams] = {
                name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
                for name, runs in rounds.items()
                if runs
            }

    header = ["Streams", "Server", "CPU µs/token", "of it the front", "vs rust", "Events/token"]
    rows = [
        [
            *(streams, name, f"{r['cpu']:.1f}", f"{r['front']:.1f}" if "+" in name else ""),
            f"{r['cpu'] / by_name['rust']['cpu']:.2f}" if "rust" in by_name else "",
            *(f"{r['events']:.2f}", f"{r['first']:.1f}", f"{r['gap']:.1f}", round(r["memory"])),
        ]
        for streams, by_name in results.items()
        for name, r in by_name.items()
    ]
    table([*header, "Added first token, ms", "p99 gap, ms", "MB"], rows)
    if options.chart:
        draw(results[256], options.chart)


if __name__ == "__main__":
    main()
