"""What teams, rates and traces cost a gateway, for a token and for a short request.

python -m benchmarks.teams [--before COMMIT] [--rounds 7]

The gateways take turns over the link to one engine. `--before` adds one of an earlier commit.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
from pathlib import Path

import uvloop

from benchmarks import stacks
from benchmarks.load import run_all, table
from benchmarks.streams import TOKENS, body
from harness.servers import ROOT, redis_server, tokenwire
from tests.support.otlp import Collector
from tests.support.teams import write_teams

STREAMS = 256
LOADS = [(STREAMS, TOKENS, STREAMS), (1024, 1, 64), (50, 1, 1)]
"""Requests, the tokens of each, and how many are open at once."""
LIMITS = {"requests_per_minute": 10**9, "tokens_per_minute": 10**9}


def cpu_for(gateway, requests, tokens, at_once):
    """In µs for each token that the requests got."""
    cpu, bodies = stacks.Stack(gateway, [gateway]).cpu_of, [body(tokens)] * requests
    before, ramp = cpu(), 0.5 * (tokens > 1)
    uvloop.run(run_all(gateway.port, "/v1/completions", bodies, at_once, ramp, key="key"))
    return (cpu() - before) / (requests * tokens) * 1e6


def ways(running, before):
    """The options and the environment of each gateway."""
    folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
    free = ("--teams", write_teams(folder / "free.toml", team=["key"]))
    limited = ("--teams", write_teams(folder / "limited.toml", team={"keys": ["key"]} | LIMITS))
    store = ("--store", f"redis://127.0.0.1:{running.enter_context(redis_server()).port}")
    collector = running.enter_context(Collector())
    collector.status = 204  # It then decodes nothing, and leaves the cores to the others.
    if before:
        archive = subprocess.check_output(["git", "archive", before], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        yield before, ("--api-key", "key"), {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}
    yield "One key", ("--api-key", "key"), {}
    yield "A team", free, {}
    yield "With rates", limited, {}
    yield "With rates in Redis", (*limited, *store), {}
    yield (
        "One key, with traces",
        ("--api-key", "key"),
        collector.env
        | {
            "OTEL_BSP_SCHEDULE_DELAY": "100"  # So that each round pays for its own spans.
        },
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with contextlib.ExitStack() as running:
        engine = running.enter_context(stacks.start("tokenwire")).front
        gateways = {
            name: running.enter_context(
                tokenwire("--upstream", engine.url, *words, env=env)
            ).ready()
            for name, words, env in ways(running, options.before)
        }
        for gateway in gateways.values():
            cpu_for(gateway, STREAMS, 8, 64)
        rows = {name: [name] for name in gateways}
        for load in LOADS:
            rounds = [
                {name: cpu_for(gateway, *load) for name, gateway in gateways.items()}
                for _ in range(options.rounds)
            ]
            for name, row in rows.items():
                ratio = statistics.median(each[name] / each["One key"] for each in rounds)
                row += [f"{statistics.median(each[name] for each in rounds):.1f}", f"{ratio:.2f}"]
    columns = ["µs a token", "µs a short request, 64 at once", "One at a time"]
    table(["Gateway", *(word for name in columns for word in (name, "Ratio"))], list(rows.values()))


if __name__ == "__main__":
    main()
