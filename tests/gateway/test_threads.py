import asyncio
import threading

from gateway.threads import run_sized


def test_huge_texts_leave_a_thread_for_long_ones():
    async def run():
        done = threading.Event()
        huge = asyncio.gather(*(run_sized(10**7, lambda: done.wait(5)) for _ in range(8)))
        await asyncio.sleep(0.05)
        await run_sized(10**5, done.set)
        return await huge

    assert all(asyncio.run(run()))
