"""200 streams on real vLLM while engines are killed, terminated and frozen in turn.

python -m benchmarks.chaos [--engines python|rust|tokenwire] [--rounds 10]

The stand-in's `chain` mode makes each id a hash of its context, so every stream has one right
output. Each round first gets it from an undisturbed run. The streams belong to three teams, whose
counters and log lines must add up to what their clients received.
"""

import argparse
import asyncio
import contextlib
import itertools
import signal
import sys
import tempfile

import uvloop

from benchmarks.chaos_usage import TEAMS, TEAMS_FILE, Receipts
from benchmarks.load import percentile, run_all, table
from benchmarks.stacks import engine_env
from benchmarks.texts import text
from harness.servers import MODEL, eventually, tokenwire, vllm_serve

STREAMS = 200
SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}


def outputs(replies):
    """Each stream's ids, text and usage, in no particular order."""
    return sorted(
        (
            [i for event in reply.events for i in event.get("token_ids", ())],
            "".join(event.get("text", "") for event in reply.events),
            reply.events[-1]["usage"]["total_tokens"],
        )
        for reply in replies
    )


async def run_round(gateway, bodies, receipts, disturb=None):
    if disturb:
        asyncio.get_running_loop().call_later(1.5, disturb)

    async def run_team(team, share):
        replies = await run_all(gateway.port, "/v1/generate", share, len(share), 0.5, team)
        for reply in replies:
            receipts.add(team, reply)
        return replies

    runs = (run_team(team, bodies[i :: len(TEAMS)]) for i, team in enumerate(TEAMS))
    return [reply for replies in await asyncio.gather(*runs) for reply in replies]


def start_engine(kind):
    env = engine_env("chain")
    if kind == "tokenwire":
        options = ("--drain-timeout", "0", "--", "--max-num-seqs", "256")
        return tokenwire(MODEL, "--engine", "vllm", *options, env=env)
    return vllm_serve("--max-num-seqs", "256", rust=kind == "rust", env=env)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", default="rust", choices=["python", "rust", "tokenwire"])
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    pauses, moves, wrong = ({name: [] for name in SIGNALS} for _ in range(3))
    receipts = Receipts()
    with contextlib.ExitStack() as running:
        engines = [running.enter_context(start_engine(options.engines)) for _ in range(3)]
        teams = running.enter_context(tempfile.NamedTemporaryFile("w", suffix=".toml"))
        print(TEAMS_FILE, file=teams, flush=True)
        upstreams = ",".join(engine.url for engine in engines)
        gateway = running.enter_context(tokenwire("--upstream", upstreams, "--teams", teams.name))
        gateway.ready()
        plan = zip(
            range(options.rounds),
            itertools.cycle(SIGNALS),
            itertools.cycle(engines[::-1] + engines[:1]),
        )
        for _, name, victim in plan:
            eventually(lambda: gateway.metric("tokenwire_engine_up") == 3, 300, 0.5)
            bodies = [
                {"prompt": text(40), "max_tokens": 160, "ignore_eos": True} for _ in range(STREAMS)
            ]
            expected = outputs(uvloop.run(run_round(gateway, bodies, receipts)))
            before = gateway.metric("tokenwire_failovers_total")

            def disturb(victim=victim, name=name):
                if name == "terminate":  # As Kubernetes does: to the first process only.
                    victim.process.send_signal(SIGNALS[name])
                else:
                    victim.signal_all(SIGNALS[name])

            replies = uvloop.run(run_round(gateway, bodies, receipts, disturb))
            moved = round(gateway.metric("tokenwire_failovers_total") - before)
            moves[name].append(moved)
            wrong[name].append(sum(a != b for a, b in zip(outputs(replies), expected, strict=True)))
            pauses[name] += sorted((max(reply.gaps) for reply in replies), reverse=True)[:moved]
            victim.kill()
            victim.start()
        bills = receipts.compare(gateway)

    rows = [
        [name, len(moves[name]), sum(moves[name]), sum(wrong[name])]
        + [f"{percentile(pauses[name] or [0], share) * 1000:.0f}" for share in (0.5, 0.99)]
        for name in SIGNALS
    ]
    table(
        [options.engines, "Rounds", "Streams moved", "Wrong", "Median pause, ms", "p99, ms"], rows
    )
    table(["Team", "Tokens", "Received", "Counters", "Log lines"], bills)
    if any(len(set(row[2:])) > 1 for row in bills):
        sys.exit("The bills differ from what clients received.")


if __name__ == "__main__":
    main()
