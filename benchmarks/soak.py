"""Many streams at once, a reader that stalls, and a long run with random disconnects.

python -m benchmarks.soak [--stack tokenwire|tokenwire+rust|tokenwire+tokenwire] [--requests 200000]
"""

import argparse
import asyncio
import random
import resource

import psutil
import uvloop

from benchmarks import stacks
from benchmarks.load import Connection, percentile, run_all, table
from benchmarks.texts import text

STREAMS = 5000


def state(stack):
    """What must come back to where it was, once nothing is in flight."""
    process = psutil.Process(stack.front.process.pid)
    names = ("tokenwire_tasks", "tokenwire_streams", "tokenwire_engine_streams")
    engine = stack.servers[0]
    stack.front.http.post(
        "/v1/generate", json={"prompt": [5], "max_tokens": 1}
    )  # For fresh figures.
    running = engine.metric("tokenwire_engine_running") + engine.metric("vllm:num_requests_running")
    counts = [*map(stack.front.metric, names), running]
    return [process.memory_info().rss >> 20, process.num_fds(), *map(round, counts)]


async def many_streams(stack):
    process = psutil.Process(stack.front.process.pid)
    before = process.memory_info().rss
    bodies = [{"prompt": [500 + i], "max_tokens": 400, "ignore_eos": True} for i in range(STREAMS)]
    run = asyncio.create_task(run_all(stack.front.port, "/v1/generate", bodies, STREAMS, 2))
    async with asyncio.timeout(60):
        while await asyncio.to_thread(stack.front.metric, "tokenwire_streams") < STREAMS:
            assert not run.done(), run.exception()
            await asyncio.sleep(0.1)
    each = (process.memory_info().rss - before) / STREAMS / 1024
    whole = sum(reply.events[-1]["usage"]["completion_tokens"] == 400 for reply in await run)
    table(
        ["Streams open at once", "Finished whole", "KB for each"], [[STREAMS, whole, f"{each:.0f}"]]
    )


async def stalled_reader(stack):
    async def gap():
        bodies = [{"prompt": text(20), "max_tokens": 1000, "ignore_eos": True}] * 16
        replies = await run_all(stack.front.port, "/v1/generate", bodies, 16)
        return f"{percentile([gap for reply in replies for gap in reply.gaps], 0.99) * 1000:.1f}"

    async def beside_flood(reads):
        flood = await Connection.open(stack.front.port)
        body = {
            "prompt": text(20),
            "max_tokens": 4000,
            "ignore_eos": True,
            "n": 16,
            "top_logprobs": 20,
        }
        flood.send("/v1/generate", body).add_done_callback(asyncio.Future.exception)
        if not reads:
            flood.transport.pause_reading()
        try:
            return await gap()
        finally:
            flood.close()

    gaps = [await beside_flood(True), await beside_flood(False)]
    table(["p99 gap of 16 streams, ms: beside a 16 MB stream that is read", "that is not"], [gaps])


async def churn(port, count):
    chance = random.Random(count)
    routes = {
        "/v1/generate": {"prompt": "Hello 철수"},
        "/v1/completions": {"prompt": [500, 501], "n": 2, "stop": "zz", "logprobs": 1},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    }
    left = iter(range(count))

    async def client():
        connection = await Connection.open(port)
        for _ in left:
            path = chance.choice(list(routes))
            leaves = chance.random() < 0.3
            options = {"max_tokens": 2000 if leaves else 3, "stream": chance.random() < 0.7}
            body = routes[path] | options | {"ignore_eos": True}
            if leaves:
                connection.send(path, body).cancel()
                await asyncio.sleep(chance.random() * 0.1)
                connection.close()
                connection = await Connection.open(port)
            else:
                await connection.post(path, body)
        connection.close()

    await asyncio.gather(*(client() for _ in range(200)))
    await asyncio.sleep(6)  # For idle connections to engines to expire.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", default="tokenwire")
    parser.add_argument("--requests", type=int, default=200_000)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    engine = ("--max-num-seqs", str(STREAMS), "--max-num-batched-tokens", "8192")
    with stacks.start(options.stack, step_ms=10, engine=engine) as stack:
        uvloop.run(churn(stack.front.port, 1000))
        uvloop.run(many_streams(stack))
        uvloop.run(stalled_reader(stack))
        rows, quarter = [], options.requests // 4
        for number in range(1, 5):
            uvloop.run(churn(stack.front.port, quarter))
            rows.append([number * quarter, *state(stack)])
        table(
            [
                "After requests",
                "MB",
                "Open files",
                "Tasks",
                "Streams",
                "On engines",
                "Running in vLLM",
            ],
            rows,
        )
        if "Traceback" in stack.front.log:
            raise SystemExit(stack.front.log[stack.front.log.index("Traceback") - 300 :][:3000])


if __name__ == "__main__":
    main()
