"""Replicas that count in one real Redis, also while it is full, hung or gone."""

import asyncio
import random
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
import redis

from gateway.serving.rates import counting
from gateway.serving.rates.limits import OverRateError, RateLimits
from gateway.team import Team
from harness.servers import redis_server

pytestmark = pytest.mark.tools

DAY_OF_TOKENS = 60 * 24
"""For a team with one token a minute. A test's own seconds are nothing beside such a debt."""
TEAM = Team(name="red", owner="red", requests_per_minute=2)


@pytest.fixture(scope="module")
def _server():
    with redis_server() as server:
        yield server


@pytest.fixture
def store(_server):
    with redis.Redis("127.0.0.1", _server.port) as client:
        client.config_set("maxmemory", 0)
        client.flushall()
        yield client


@pytest.fixture
def run(_server, store, monkeypatch):
    """Runs a coroutine function with two replicas. No slow machine passes for a hung store."""
    monkeypatch.setattr(counting, "ANSWER_SECONDS", 60)
    monkeypatch.setattr(counting, "RETRY_SECONDS", 0.01)

    async def with_replicas(scenario):
        replicas = [RateLimits(f"redis://127.0.0.1:{_server.port}") for _ in range(2)]
        try:
            async with asyncio.timeout(60):
                await scenario(*replicas)
        finally:
            for replica in replicas:
                await replica.counting.close()

    return lambda scenario: asyncio.run(with_replicas(scenario))


async def admit(replica, team=TEAM, tokens=1):
    """The charge, or None."""
    try:
        return await replica.admit(team, SimpleNamespace(given_tokens=tokens))
    except OverRateError:
        return None


async def back_with_the_store(replica):
    while replica.counting.has_lost_store:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("is_full", [False, True])
def test_requests_at_once_do_not_pass_the_limit_together(run, store, is_full):
    store.config_set("maxmemory", int(is_full))

    async def scenario(*replicas):
        charges = await asyncio.gather(*(admit(replicas[i % 2]) for i in range(600)))
        assert sum(map(bool, charges)) == 2
        assert not any(replica.counting.has_lost_store for replica in replicas)

    run(scenario)


def test_redis_follows_the_rules_of_a_replica_alone(run, monkeypatch):
    """A minute is made to last for years, so that the test's own time changes nothing."""

    async def scenario(shared, _):
        rng, alone, running = random.Random(3), RateLimits("memory"), []
        monkeypatch.setattr("gateway.serving.rates.allowance.MINUTE", 6e9)
        store = shared.counting._store
        slow = store._script.script.replace("MINUTE = 60000", "MINUTE = 6e12")
        store._script = store._redis.register_script(slow)
        decisions = set()
        for _ in range(300):
            if running and rng.random() < 0.45:
                output = rng.choice([None, "refused", "refused", rng.randrange(30)])
                for charge in running.pop(rng.randrange(len(running))):
                    charge.give_back() if output == "refused" else charge.settle(output)
                continue
            if not decisions or rng.random() < 0.2:
                team = replace(
                    TEAM,
                    requests_per_minute=rng.choice([None, 8, 16]),
                    tokens_per_minute=rng.choice([None, 256, 512, 1024]),
                )
            tokens = rng.randint(1, 200)
            charges = [await admit(replica, team, tokens) for replica in (shared, alone)]
            told, expected = (
                c and {k: v for k, v in c.headers.items() if "reset" not in k} for c in charges
            )
            assert told == expected
            decisions.add(all(charges))
            running += [charges] * all(charges)
        assert decisions == {True, False}

    run(scenario)


def test_output_and_refunds_reach_the_other_replica(run):
    team = Team(name="red", owner="red", tokens_per_minute=1)

    async def scenario(one, other):
        charge = await admit(one, team)
        charge.settle(None)
        await charge.settled()
        charge = await admit(other, team)
        charge.settle(DAY_OF_TOKENS)
        await charge.settled()
        with pytest.raises(OverRateError) as caught:
            await one.admit(team, SimpleNamespace(given_tokens=1))
        assert int(caught.value.headers["retry-after"]) == pytest.approx(86_460, abs=61)

    run(scenario)


def test_a_client_that_leaves_while_the_store_is_asked_pays_nothing(run):
    async def scenario(one, _):
        leaving = asyncio.create_task(admit(one))
        await asyncio.sleep(0)
        leaving.cancel()
        assert await admit(one) and await admit(one)

    run(scenario)


def test_a_store_that_lost_its_keys_learns_what_was_used(run, store):
    async def scenario(one, other):
        assert await admit(one) and await admit(one)
        store.flushall()
        store.script_flush()
        assert not await admit(one) and not await admit(other)

    run(scenario)


@pytest.mark.parametrize("fault", ["hung", "gone"])
def test_each_replica_enforces_alone_until_the_store_returns(run, _server, monkeypatch, fault):
    async def scenario(one, other):
        assert await admit(one)
        with monkeypatch.context() as patch:
            patch.setattr(counting, "ANSWER_SECONDS", 0.05)
            _server.signal_all(signal.SIGSTOP) if fault == "hung" else _server.kill()
            try:
                assert await admit(one)
                with pytest.raises(StopIteration) as ended:  # It never waits.
                    admit(one).send(None)
                assert ended.value.value is None
            finally:
                _server.signal_all(signal.SIGCONT) if fault == "hung" else _server.start()
        await back_with_the_store(one)
        assert not await admit(other)

    run(scenario)


def test_a_slow_first_connection_is_no_outage(run, monkeypatch):
    async def scenario(one, _):
        store, apply = one.counting._store, one.counting._store.apply

        async def connect_slowly(entries):
            store.apply = apply
            await asyncio.sleep(0.02)
            monkeypatch.setattr(counting, "ANSWER_SECONDS", 60)
            return await apply(entries)

        store.apply = connect_slowly
        monkeypatch.setattr(counting, "ANSWER_SECONDS", 0.001)
        assert await admit(one) and not one.counting.has_lost_store

    run(scenario)


def test_a_store_that_is_down_at_first_is_used_once_it_is_up(run, _server):
    async def scenario(one, other):
        _server.kill()
        try:
            assert [bool(await admit(one)) for _ in range(3)] == [True, True, False]
        finally:
            _server.start()
        await back_with_the_store(one)
        assert not await admit(other)

    run(scenario)
