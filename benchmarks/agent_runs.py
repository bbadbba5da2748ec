"""The traffic that the scheduler is measured on, as counts of tokens and seconds.

`benchmarks.agents` plays these cases on real vLLM, and `benchmarks.simulation` on a model of it.
"""

import json
import os
import random
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

CACHE_TOKENS = 800_000
SHARED_TOKENS = 9000
"""What every agent's prompt starts with: its tools and instructions."""
AGENTS_THAT_FIT = 12
_LONGEST_RUN, _LONGEST_PROMPT = 60, 131_072


class Turn(NamedTuple):
    pause: float
    """Seconds from the end of the last reply."""
    prompt: int
    repeated: int
    """The tokens at the prompt's start that are also those of the last prompt."""
    output: int


@dataclass(frozen=True)
class Crowd:
    """Clients with one key, each of which plays a run and then takes the next."""

    clients: int
    runs: list[list[Turn]]
    shared: int
    """The tokens at the start of every run that all have in common."""


@dataclass(frozen=True)
class Case:
    """The first crowd's turns are counted. A second one has a key of its own."""

    crowds: list[Crowd]
    engines: int = 1
    replicas: int = 1
    is_batch: bool = False
    """Each client plays one run, and the measure is the time until all have ended."""


def _made_up_run(chance):
    """Log-normal sizes and pauses, with about the medians and means of the recorded runs."""
    turns = [Turn(0, chance.randint(14_000, 24_000), 0, 200)]
    for _ in range(min(_LONGEST_RUN, chance.randint(5, 100)) - 1):
        last = turns[-1]
        repeated = last.prompt - chance.randrange(64)
        prompt = repeated + last.output + int(chance.lognormvariate(6, 1.7)) + 64
        if prompt > _LONGEST_PROMPT:
            break
        pause = 3 + chance.lognormvariate(1.7, 2)
        output = min(8000, 50 + int(chance.lognormvariate(5.1, 1.2)))
        turns.append(Turn(pause, prompt, repeated, output))
    return turns


def made_up_runs():
    chance = random.Random(0)
    return [_made_up_run(chance) for _ in range(380)]


@cache
def agent_runs(half):
    """Half 0 is for tuning and half 1 for reports. Recorded runs are used if they are there."""
    path = Path(os.environ.get("TOKENWIRE_TEST_DATA", "../shared/data"), "agent-runs.jsonl")
    if path.exists():
        lines = path.read_text().splitlines()
        runs = [[Turn(*turn) for turn in json.loads(line)["turns"]] for line in lines]
    else:
        runs = made_up_runs()
    return runs[half::2]


def _chat(chance):
    turns = [Turn(chance.uniform(0, 20), chance.randint(300, 700), 0, chance.randint(50, 300))]
    for _ in range(chance.randint(1, 7)):
        last = turns[-1]
        prompt = last.prompt + last.output + chance.randint(20, 200)
        turns.append(Turn(chance.uniform(5, 40), prompt, last.prompt, chance.randint(50, 300)))
    return turns


def cases(half, seed=0):
    """By name. The seed orders the runs."""
    chance = random.Random(seed)
    recorded = chance.sample(agent_runs(half), len(agent_runs(half)))
    chats = [_chat(chance) for _ in range(2000)]

    def agents(times_what_fits, longest_pause=60):
        runs = [[t._replace(pause=min(t.pause, longest_pause)) for t in run] for run in recorded]
        return Crowd(round(times_what_fits * AGENTS_THAT_FIT), runs, SHARED_TOKENS)

    one_shots = [[turn._replace(pause=1, repeated=0)] for run in recorded for turn in run[::8]]
    chance.shuffle(one_shots)
    return {
        "twice": Case([agents(2)]),
        "four-times": Case([agents(4)]),
        "replicas": Case([agents(6)], engines=3, replicas=2),
        "rollouts": Case([agents(3, longest_pause=1)], is_batch=True),
        "under-capacity": Case([agents(2 / 3)]),
        "one-shot": Case([Crowd(24, one_shots, SHARED_TOKENS)]),
        "short-chats": Case([Crowd(48, chats, 200)]),
        "ten-times": Case([agents(10)]),
        "second-key": Case([agents(2), Crowd(4, chats, 200)]),
    }


def more_cases(half, seed=0):
    """Cases that only the simulation has time for."""
    known = cases(half, seed)
    (agents,), (chats,) = known["twice"].crowds, known["short-chats"].crowds
    recorded = random.Random(seed).sample(agent_runs(half), len(agent_runs(half)))
    documents = [
        [Turn(5 * turn.pause, 8 * turn.prompt, 8 * turn.repeated, turn.output) for turn in run]
        for run in chats.runs
    ]
    return {
        "three-engines": Case([replace(agents, clients=72)], engines=3),
        "four-replicas": Case([agents], replicas=4),
        "six-times": Case([replace(agents, clients=72)]),
        # Pauses as recorded, of up to hours, so that fewer of the agents are at work.
        "long-pauses": Case([Crowd(48, recorded, SHARED_TOKENS)]),
        "long-pauses-light": Case([Crowd(20, recorded, SHARED_TOKENS)]),
        # The cache overflows, but the engine has the time to compute what it lost.
        "slow-readers": Case([Crowd(150, documents, 200)]),
        "slow-readers-replicas": Case([Crowd(150, documents, 200)], replicas=2),
    }
