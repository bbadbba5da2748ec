import asyncio
import random
import threading

import pytest

from gateway import threads
from gateway.errors import BadRequestError
from gateway.threads import current_owner, run_sized


def spin():
    while True:
        pass


def test_huge_texts_leave_a_thread_for_long_ones():
    async def run():
        done = threading.Event()
        huge = asyncio.gather(*(run_sized(10**7, lambda: done.wait(30)) for _ in range(8)))
        await asyncio.sleep(0.05)
        await run_sized(10**5, done.set)
        return await huge

    assert all(asyncio.run(run()))


def test_keys_take_turns(monkeypatch):
    monkeypatch.setattr(threads, "_PATIENCE_SECONDS", 60)  # Or a pause would start work again.
    order = []

    async def work_for(owner):
        current_owner.set(owner)
        await run_sized(5000, lambda: order.append(owner))

    async def run():
        await asyncio.gather(*map(work_for, "aaaaaab"))

    asyncio.run(run())
    assert order.index("b") == 1


def test_work_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(threads, "MAX_SECONDS", 0.1)
    with pytest.raises(BadRequestError, match="seconds to prepare"):
        asyncio.run(run_sized(5000, spin))


def test_stopping_work_just_as_it_ends_loses_no_thread():
    chance = random.Random(0)

    async def run():
        for _ in range(400):
            count = chance.randrange(20_000)
            task = asyncio.create_task(run_sized(5000, lambda n=count: sum(i for i in range(n))))
            await asyncio.sleep(chance.random() / 1000)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        everyone = threading.Barrier(5, timeout=30)
        await asyncio.gather(*(threads.run_in_thread(everyone.wait) for _ in range(5)))

    asyncio.run(run())
