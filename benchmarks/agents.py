"""Agents' runs as plain chat requests on real vLLM, direct and through tokenwire.

python -m benchmarks.agents [CASE...]

A step takes a modelled time, and no GPU is used. Runs have a sixteenth of their tokens, the clock
runs up to `--speed` times as fast, and every figure is scaled back. Both arms get the same runs in
the same order, in words that no cache has seen. Several engines are behind SMG `cache_aware`.

Each client starts at a random turn of its first run, and a warm-up is not counted.
A batch starts at its first turns, and all of it is counted.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time
from typing import NamedTuple

import psutil
import uvloop

from benchmarks.agent_runs import cases
from benchmarks.agents_clients import Clients
from benchmarks.agents_servers import Servers
from benchmarks.load import percentile

SATURATED_PERCENT = 80
HEADER = (
    "Case", "Front", "Turns a minute", "vs direct", "Prompt tokens computed a turn", "Cached",
    "Finished runs", "Wait for a first token: median, p99, longest (s)", "Also",
)  # fmt: skip


class Period(NamedTuple):
    warm_up: float
    """In modelled minutes."""
    seconds: float
    """Real ones, which are counted."""


class Result(NamedTuple):
    tallies: list
    minutes: float
    prompt_tokens: float
    cached_tokens: float

    @property
    def rate(self):
        return self.tallies[0].turns / self.minutes


async def measure(salt, case, arm, speed, period):
    clients = Clients(case, [front.port for front in arm.fronts], speed, salt)
    playing = None
    if not case.is_batch:
        playing = asyncio.create_task(clients.play())
        await asyncio.wait([playing], timeout=period.warm_up * 60 / speed)
    before = await asyncio.to_thread(arm.tokens)
    clients.restart_count()
    began = time.perf_counter()
    if playing:
        await asyncio.wait([playing], timeout=period.seconds)
        playing.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await (playing or clients.play())
    minutes = (time.perf_counter() - began) * speed / 60
    after = await asyncio.to_thread(arm.tokens)
    return Result(clients.tallies, minutes, after[0] - before[0], after[1] - before[1])


def run_together(name, case, arms, speed, period):
    """Each arm's result. It warns if the cores were too busy to keep the steps' times."""
    loads, salt = [], random.random()

    async def watch():
        psutil.cpu_percent()
        while True:
            await asyncio.sleep(1)
            loads.append(psutil.cpu_percent())

    async def run():
        watching = asyncio.create_task(watch())
        results = await asyncio.gather(*(measure(salt, case, arm, speed, period) for arm in arms))
        watching.cancel()
        return results

    results = uvloop.run(run())
    if (busy := sum(load > SATURATED_PERCENT for load in loads)) > len(loads) / 20:
        print(
            f"Warning: in {name} the CPU was saturated for {busy} s of {len(loads)}, "
            "so steps may have been late. Stop other work, or lower --speed."
        )
    return results


def compare(name, case, servers, period):
    """tokenwire's result and the direct one. Arms of one engine each run side by side."""
    starters = [servers.through_tokenwire, servers.direct]
    results = []
    for group in [starters] if case.engines == 1 else [[start] for start in starters]:
        with contextlib.ExitStack() as running:
            arms = [start(case, running) for start in group]
            results += run_together(name, case, arms, servers.speed, period)
    return results


def row(case, result, direct):
    first, *others = result.tallies
    computed = result.prompt_tokens - result.cached_tokens
    waits = statistics.median(first.waits), percentile(first.waits, 0.99), max(first.waits)
    also = [f"Second key's p99 wait: {percentile(other.waits, 0.99):.1f} s" for other in others]
    also += [f"Done in {result.minutes:.0f} minutes"] * case.is_batch
    return [
        f"{result.rate:.1f}",
        f"{result.rate / direct.rate:.2f}",
        f"{computed / sum(tally.turns for tally in result.tallies):,.0f}",
        f"{result.cached_tokens / result.prompt_tokens:.0%}",
        str(first.runs),
        ", ".join(f"{wait:.1f}" if wait < 10 else f"{wait:.0f}" for wait in waits),
        ". ".join(also),
    ]


def report(name, case, servers, period):
    ours, direct = compare(name, case, servers, period)
    for front, result in ("direct" if case.engines == 1 else "SMG", direct), ("tokenwire", ours):
        print_row([name, front, *row(case, result, direct)])


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def slowdown(name):
    """These cases have so many more requests and steps that two cores need a slower clock."""
    return {"replicas": 2, "short-chats": 4}.get(name, 1)


def main():
    known = cases(half=1)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(known))
    parser.add_argument("--speed", type=float, default=64, help="modelled seconds in a real one")
    parser.add_argument(
        "--seconds", type=float, default=120, help="real seconds to count in a case"
    )
    parser.add_argument("--warm-up", type=float, default=10, help="modelled minutes not to count")
    parser.add_argument(
        "--way",
        choices=["upstream", "in-process", "link"],
        default="upstream",
        help="how tokenwire reaches vLLM; for several engines, in-process is the link",
    )
    parser.add_argument("--enable-prompt-tokens-details", action="store_true", help="for vLLM")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    names = sorted(options.cases or known, key=slowdown)
    for divisor, group in itertools.groupby(names, key=slowdown):
        speed = options.speed / divisor
        with Servers(speed, options.way, options.enable_prompt_tokens_details) as servers:
            for name in group:
                report(name, known[name], servers, Period(options.warm_up, options.seconds))


if __name__ == "__main__":
    main()
