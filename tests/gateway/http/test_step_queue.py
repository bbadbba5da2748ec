import asyncio
from functools import partial
from unittest.mock import Mock

from gateway.http import step_queue
from gateway.http.client_socket import ClientSocket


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


def test_refused_bodies_are_thrown_away_a_few_reads_in_each_pass():
    reading, reads = set(), []

    def refused_socket():
        transport = Mock(is_closing=lambda: False)
        socket = ClientSocket(transport, Mock(), Mock())
        transport.is_reading = lambda: socket in reading
        transport.pause_reading = partial(reading.discard, socket)
        transport.resume_reading = partial(reading.add, socket)
        socket.discard_input()
        return socket

    async def watch():
        unread = {refused_socket(): 3 for _ in range(100)}
        while any(unread.values()):
            assert len(reads) < 1000, "A socket was never read again"
            ready = [socket for socket in reading if unread[socket]]
            for socket in ready:
                unread[socket] -= 1
                socket.data_received(b"a")
            reads.append(len(ready))
            await asyncio.sleep(0)
        while step_queue._steps:
            await asyncio.sleep(0)

    asyncio.run(watch())
    assert max(reads) <= 16
