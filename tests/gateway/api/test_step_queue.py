import asyncio
from functools import partial

from gateway.api import step_queue


def test_any_number_of_steps_leaves_the_loop_free(monkeypatch):
    done, seen = [], []
    monkeypatch.setattr(step_queue, "monotonic", lambda: len(done) / 1000)  # A step takes 1 ms.

    async def watch():
        for number in range(1000):
            step_queue.run_step(partial(done.append, number))
        while not seen or seen[-1] < 1000:
            seen.append(len(done))
            await asyncio.sleep(0)

    asyncio.run(watch())
    assert done == list(range(1000))
    assert max(after - before for before, after in zip([0, *seen], seen, strict=False)) <= 5
