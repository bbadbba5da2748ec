"""What traces cost the gateway: CPU for a request and for a token, and stalls of its event loop.

Two gateways, one with traces and one without, take turns over the same scripted engine.
"""

import argparse
import asyncio
import os
import statistics
import sys
import time
from itertools import pairwise
from unittest import mock

import psutil
import uvloop

from benchmarks.load import run_all, table
from detok import Tokenizer
from gateway.engines.base import Sampling
from gateway.tracing.context import NO_TRACE
from gateway.tracing.startup import start_export
from harness.scripted import ScriptedVllm
from harness.servers import MODEL, PATIENT, eventually, tokenwire
from tests.support.otlp import Collector

SHORT_REQUESTS = 1024
STREAMS, TOKENS = 32, 1000
BATCH = 512
"""The SDK exports this many spans at once."""


def cpu_for(gateway, collector, count, tokens):
    """Seconds, with the export of the spans if the gateway has a `collector`."""
    process, body = psutil.Process(gateway.process.pid), {"prompt": [5], "max_tokens": tokens}
    before = sum(process.cpu_times()[:2])
    uvloop.run(run_all(gateway.port, "/v1/generate", [body] * count, STREAMS))
    if collector:
        eventually(lambda: len(collector.spans) >= count)
        collector.spans.clear()
    return sum(process.cpu_times()[:2]) - before


def cpu_rows(collector, rounds):
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "1000"}
    with (
        ScriptedVllm(MODEL, Tokenizer.load(MODEL)) as engine,
        tokenwire("--upstream", engine.url, *PATIENT) as off,
        tokenwire("--upstream", engine.url, *PATIENT, env=env) as on,
    ):
        ways = {"off": (off.ready(), None), "on": (on.ready(), collector)}
        figures = {name: [] for name in ways}
        for _ in range(rounds + 1):
            for name, way in ways.items():
                request = cpu_for(*way, SHORT_REQUESTS, 1) / SHORT_REQUESTS
                token = (cpu_for(*way, STREAMS, TOKENS) / STREAMS - request) / TOKENS
                figures[name].append((request, token))
    return [
        [
            name,
            *(f"{statistics.median(column) * 1e6:.1f}" for column in zip(*rows[1:], strict=True)),
        ]
        for name, rows in figures.items()
    ]


async def longest_stall(url):
    """While a whole batch is exported: the most CPU that the process spent between two passes."""
    with mock.patch.dict(os.environ, OTEL_EXPORTER_OTLP_ENDPOINT=url):
        export = start_export()
    for _ in range(BATCH):
        span = export.tracer.start(NO_TRACE)
        span.note_sampling(Sampling(max_tokens=1), 1)
        span.note_usage({"prompt_tokens": 1, "completion_tokens": 1})
        span.note_http("POST", "/v1/generate", 200)
        span.first_token("engine")
        span.name_generation("text_completion", MODEL, None)
        span.end("ok", is_failure=False)
    passes, closing = [time.process_time()], asyncio.create_task(asyncio.to_thread(export.close))
    while not closing.done():
        await asyncio.sleep(0)
        passes.append(time.process_time())
    return max(later - earlier for earlier, later in pairwise(passes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with Collector() as collector:
        table(["Traces", "µs a short request", "µs a token"], cpu_rows(collector, rounds))
        collector.status = 204  # Unread, as its thread shares our interpreter.
        sys.setswitchinterval(0.0005)  # As the gateway does.
        stalls = [uvloop.run(longest_stall(collector.url)) * 1000 for _ in range(rounds)]
    print("Longest stall in each export, in ms:", *(f"{stall:.1f}" for stall in sorted(stalls)))


if __name__ == "__main__":
    main()
