"""The scheduler against plain routing, on simulated engines. An hour of traffic takes seconds.

python -m benchmarks.simulation [CASE...]

Tune with `--half 0`, and report with the default.
"""

import argparse
import statistics

from benchmarks.agent_runs import CACHE_TOKENS, cases, more_cases
from benchmarks.load import table
from benchmarks.simulation.world import World

WARM_UP_SECONDS = 600
HEADER = [
    "Case", "Turns a minute: not held, held", "Ratio", "Prompt tokens computed a turn",
    "Median wait (s)", "Longest wait (s)", "Requests held",
]  # fmt: skip


def play(name, max_hold, options):
    """One result for each seed."""
    return [
        World(
            (cases(options.half, seed) | more_cases(options.half, seed))[name],
            max_hold,
            has_counts=options.counts,
            true_capacity=int(options.true_size * CACHE_TOKENS),
            seed=seed,
        ).play(60 * options.minutes, WARM_UP_SECONDS)
        for seed in range(options.seeds)
    ]


def figures(results):
    turns = sum(result.turns for result in results)
    waits = [wait for result in results for wait in result.waits[0]]
    rate = 60 * turns / sum(result.seconds for result in results)
    computed = sum(result.computed for result in results) / turns
    return rate, computed, statistics.median(waits), max(waits)


def main():
    known = [*cases(0), *more_cases(0)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(known))
    parser.add_argument("--half", type=int, choices=[0, 1], default=1, help="of the runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--max-hold", type=float, default=480)
    parser.add_argument("--counts", action="store_true", help="engines count cached tokens")
    parser.add_argument("--true-size", type=float, default=1, help="of a cache, over its stated")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.cases or known:
        held = play(name, options.max_hold, options)
        rates, computed, median, longest = zip(
            figures(play(name, 0, options)), figures(held), strict=True
        )
        holds, requests = sum(r.holds for r in held), sum(r.requests for r in held)
        rows.append(
            [
                name,
                "{:.1f}, {:.1f}".format(*rates),
                f"{rates[1] / rates[0]:.2f}",
                "{:,.0f} to {:,.0f}".format(*computed),
                "{:.1f}, {:.1f}".format(*median),
                "{:.0f}, {:.0f}".format(*longest),
                f"{holds / requests:.0%}",
            ]
        )
    table(HEADER, rows)


if __name__ == "__main__":
    main()
