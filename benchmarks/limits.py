"""Every route at its limits and at a tenth of them, beside a stream that must not notice.

python -m benchmarks.limits [--stack tokenwire+rust|tokenwire+tokenwire|tokenwire] [--only WORD]
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import resource
import time
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks import stacks
from benchmarks.limit_cases import CASES, CONTEXT, REPLY_ID
from benchmarks.load import Connection, table
from harness.servers import eventually

CASE_SECONDS = 120
PROBE = b"GET /health/live HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n"


async def watch(port, is_done):
    """The longest wait for the liveness route, and the longest gap of a stream, in seconds."""
    stream = await Connection.open(port)
    body = {"prompt": [500], "max_tokens": CONTEXT - 1, "ignore_eos": True}
    stream.send("/v1/generate", body).add_done_callback(asyncio.Future.exception)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    longest = 0
    while not is_done():
        sent = time.perf_counter()
        writer.write(PROBE)
        await reader.readuntil(b"}")
        longest = max(longest, time.perf_counter() - sent)
        await asyncio.sleep(0.005)
    assert b"event:" not in stream.reply.body, stream.reply.body[-300:]
    stream.reply.arrivals.append(time.perf_counter())
    stream.close()
    writer.close()
    return longest, max(stream.reply.gaps)


def run_watcher(port, pipe):
    """In a process of its own, so that the work of sending large requests does not count."""
    pipe.send(uvloop.run(watch(port, pipe.poll)))


async def send(port, request):
    """The reply's status, its first bytes and its size. The rest is read and dropped."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(request)
    head, tail, size = b"", b"", 0
    with contextlib.suppress(ConnectionError), contextlib.closing(writer):
        while data := await reader.read(1 << 20):
            head, tail, size = (head + data[:2000])[:2000], (tail + data)[-400:], size + len(data)
    status = head[9:12].decode() or "closed"
    return (
        status
        + (", then an error" if status == "200" and re.search(rb'"error":(?!null)', tail) else ""),
        head,
        size,
    )


async def run_case(port, case, share):
    request = case.request(share)
    if case.setup:
        status, head, _ = await send(port, case.setup(share))
        assert status == "200", head
        for gap, pattern in (
            (b"{location}", rb"location: (\S+)"),
            (REPLY_ID.encode(), rb"(resp_\w+)"),
        ):
            if found := re.search(pattern, head):
                request = request.replace(gap, found[1], 1)
    copies = max(round(case.copies * share), 1)
    async with asyncio.timeout(CASE_SECONDS):
        replies = await asyncio.gather(*(send(port, request) for _ in range(copies)))
    statuses = sorted(Counter(status for status, _, _ in replies).items())
    outcome = ", ".join(s if copies == 1 else f"{s} ({count})" for s, count in statuses)
    return outcome, len(request) * copies, sum(size for _, _, size in replies)


def megabytes(server, field):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) >> 10


def measure(server, case, share):
    idle = megabytes(server, "VmRSS")
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets the peak.
    ours, theirs = multiprocessing.Pipe()
    watcher = multiprocessing.Process(target=run_watcher, args=(server.port, theirs), daemon=True)
    watcher.start()
    eventually(lambda: server.metric("tokenwire_streams"))
    outcome, sent, received = uvloop.run(run_case(server.port, case, share))
    time.sleep(0.5)  # Freeing what a request leaves behind counts too.
    ours.send("done")
    assert ours.poll(30), "The stream beside the case failed"
    stall, gap = ours.recv()
    watcher.join()
    eventually(lambda: not server.metric("tokenwire_streams"), 60)
    assert "Traceback" not in server.log, server.log[-3000:]
    memory = megabytes(server, "VmHWM") - idle
    return outcome, sent / 2**20, received / 2**20, stall * 1000, gap * 1000, memory


def restart(server):
    """So that memory which an earlier case left mapped hides nothing."""
    server.kill()
    stacks.wait_until_serving(server.start())
    time.sleep(4)  # The fast encoder is built just after start-up, and memory is then settled.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", default="tokenwire+rust")
    parser.add_argument("--only", default="", help="Run the cases whose name matches this pattern.")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    rows = []
    with stacks.start(options.stack, engine=stacks.LONG_CONTEXT) as stack:
        for case in filter(lambda case: re.search(options.only, case.name), CASES):
            restart(stack.front)
            tenth, full = (measure(stack.front, case, share) for share in (0.1, 1))
            sizes = [f"{value:.1f}" for value in full[1:3]]
            pairs = [f"{a:.0f} / {b:.0f}" for a, b in zip(tenth[3:], full[3:], strict=True)]
            rows.append([case.name, full[0], *sizes, *pairs])
            print(json.dumps([*rows[-1], tenth[0]]), flush=True)
    header = ["Request", "Status", "MB in", "MB out", "Stall, ms", "Stream's gap, ms", "Memory, MB"]
    table(header, rows)


if __name__ == "__main__":
    main()
