"""What a team's rates add to a short request, in one replica and through a Redis.

python -m benchmarks.rates [--rounds 9]

Each gateway has a team with both limits and a team with none, which take turns. The engine is
scripted, and answers at once.
"""

import argparse
import contextlib
import statistics
import tempfile

import uvloop

from benchmarks.load import run_all, table
from benchmarks.stacks import Stack
from detok import Tokenizer
from harness.scripted import ScriptedVllm
from harness.servers import MODEL, redis_server, tokenwire

TEAMS_FILE = """
[free]
keys = ["free"]
[limited]
keys = ["limited"]
requests_per_minute = 1e9
tokens_per_minute = 1e9
"""
BODY = {"prompt": list(range(100, 140)), "max_tokens": 1}
REQUESTS = {1: 100, 64: 320}
"""In a round, by how many are open at once."""


def measure(gateway, key, concurrency):
    """The gateway's CPU for a request, and the median time to a reply's end, both in µs."""
    cpu, bodies = Stack(gateway, [gateway]).cpu_of, [BODY] * REQUESTS[concurrency]
    before = cpu()
    replies = uvloop.run(run_all(gateway.port, "/v1/generate", bodies, concurrency, key=key))
    seconds = statistics.median(reply.arrivals[-1] - reply.sent for reply in replies)
    return (cpu() - before) / len(bodies) * 1e6, seconds * 1e6


def compare(gateway, concurrency, rounds):
    """The CPU with no limits, and what limits add to that and to the time."""
    pairs = [
        [measure(gateway, key, concurrency) for key in ("free", "limited")] for _ in range(rounds)
    ]
    figures = (
        statistics.median(free[0] for free, _ in pairs),
        *(statistics.median(limited[i] - free[i] for free, limited in pairs) for i in (0, 1)),
    )
    return [round(figure) for figure in figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, rows = parser.parse_args().rounds, []
    with contextlib.ExitStack() as running:
        teams = running.enter_context(tempfile.NamedTemporaryFile("w", suffix=".toml"))
        print(TEAMS_FILE, file=teams, flush=True)
        engine = running.enter_context(ScriptedVllm(MODEL, Tokenizer.load(MODEL)))
        engine.script = [7]
        redis = running.enter_context(redis_server())
        for name, store in (("memory", "memory"), ("Redis", f"redis://127.0.0.1:{redis.port}")):
            with tokenwire(
                "--upstream", engine.url, "--teams", teams.name, "--store", store
            ) as one:
                measure(one.ready(), "limited", 64)
                rows += [[name, count, *compare(one, count, rounds)] for count in REQUESTS]
    table(["Store", "At once", "CPU with no limit, µs", "CPU added, µs", "Time added, µs"], rows)


if __name__ == "__main__":
    main()
