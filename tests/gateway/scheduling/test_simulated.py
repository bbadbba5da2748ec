"""Whole workloads on simulated engines, whose clock is arithmetic. The runs are made up."""

import statistics
from dataclasses import replace

import pytest

from benchmarks.agent_runs import CACHE_TOKENS, SHARED_TOKENS, Case, Crowd, Turn, made_up_runs
from benchmarks.simulation.world import World
from gateway.scheduling.scheduler import Scheduler

RUNS = [[turn._replace(pause=min(turn.pause, 60)) for turn in run] for run in made_up_runs()]
AGENTS = Crowd(24, RUNS, SHARED_TOKENS)


def play(case, max_hold=480, seconds=1800, **options):
    return World(case, max_hold, **options).play(seconds, warm_up=600)


def gain(case, **options):
    held = play(case, **options)
    return held.turns / play(case, 0, **options).turns, held


def test_twice_the_agents_that_fit_get_far_more_turns():
    ratio, held = gain(Case([AGENTS]))
    assert ratio > 2.5 and max(held.waits[0]) < 600


@pytest.mark.parametrize("has_counts", [False, True])
def test_replicas_gain_without_talking_to_each_other(has_counts):
    ratio, _ = gain(Case([AGENTS], replicas=2), has_counts=has_counts)
    assert ratio > 2


def test_the_time_scale_is_learned():
    """Rollouts with quick tools, which all start at once."""
    runs = [[turn._replace(pause=min(turn.pause, 0.1)) for turn in run] for run in RUNS]
    case = Case([replace(AGENTS, clients=36, runs=runs)], is_batch=True)
    assert play(case).seconds < play(case, 0).seconds / 2


def test_a_cache_that_is_somewhat_smaller_than_stated_still_gains():
    ratio, _ = gain(Case([AGENTS]), true_capacity=int(0.8 * CACHE_TOKENS))
    assert ratio > 1.5


@pytest.mark.parametrize(
    "crowd, true_size",
    [
        (replace(AGENTS, clients=6), 1),
        (replace(AGENTS, runs=[[run[-1]._replace(pause=1, repeated=0)] for run in RUNS]), 1),
        (AGENTS, 4),
        (replace(AGENTS, clients=6), 0.1),
    ],
    ids=["room", "one-shot", "larger than stated", "far smaller than stated"],
)
def test_nothing_is_held_where_it_cannot_help(crowd, true_size):
    result = play(Case([crowd]), true_capacity=int(true_size * CACHE_TOKENS))
    assert result.turns > 100 and result.holds == 0


def test_no_harm_where_the_engine_has_time_to_compute_what_it_lost():
    runs = [
        [Turn(90 + (7 * run + 13 * i) % 60, 9000 + 300 * i, 8700 + 300 * i, 150) for i in range(6)]
        for run in range(200)
    ]
    ratio, held = gain(Case([Crowd(130, runs, 200)]), seconds=600)
    assert ratio > 0.97 and held.computed / held.turns > 5000


def test_no_harm_at_ten_times_what_fits():
    ratio, _ = gain(Case([replace(AGENTS, clients=120)]), seconds=3600)
    assert ratio > 0.97


def test_a_second_key_does_not_wait_behind_the_overload():
    chats = Crowd(4, [[Turn(20, 500, 0, 100), Turn(20, 700, 500, 100)]], 200)
    held, direct = (sorted(play(Case([AGENTS, chats]), hold).waits[1]) for hold in (480, 0))
    assert held[int(0.95 * len(held))] < direct[int(0.95 * len(direct))] / 10


@pytest.mark.parametrize("replicas", [1, 2])
def test_half_of_what_fits_gives_a_ratio_of_about_a_half(replicas):
    world, ratios = World(Case([replace(AGENTS, clients=6)], replicas=replicas), 480), []

    def sample():
        figures = [gateway.scheduler.figures() for gateway in world.gateways]
        ratios.append(max(each.working_set for each in figures) / CACHE_TOKENS)

    for second in range(600, 2400, 20):
        world.clock.at(second, sample)
    world.play(1800, warm_up=600)
    assert 0.3 < statistics.median(ratios) < 0.65


def test_teams_of_weights_three_and_one_get_about_three_turns_to_one():
    turns = [Turn(3, 30_000 + 300 * i, 29_700 + 300 * i if i else 0, 100) for i in range(12)]
    world = World(Case([Crowd(28, [turns], 200)] * 2), 480)
    world.gateways[0].scheduler = Scheduler(480, weights={"key-0": 3})
    heavy, light = map(len, world.play(600, warm_up=600).waits)
    assert 2.5 < heavy / light < 3.5
