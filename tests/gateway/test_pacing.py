import asyncio

from gateway.pacing import take_turn


def test_all_requests_together_get_one_slice_of_each_pass():
    async def run():
        passes, pieces_by_pass = 0, {}

        async def request():
            for _ in range(5):
                await take_turn(0.004)
                pieces_by_pass[passes] = pieces_by_pass.get(passes, 0) + 1

        requests = asyncio.gather(*(request() for _ in range(50)))
        while not requests.done():
            passes += 1
            await asyncio.sleep(0)
        return pieces_by_pass.values()

    counts = asyncio.run(run())
    assert sum(counts) == 250 and max(counts) <= 8
