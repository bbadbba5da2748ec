"""How long the export of a whole batch of spans stalls the event loop."""

import argparse
import asyncio
import os
import sys
import time
from itertools import pairwise
from unittest import mock

import uvloop

from gateway.engines.base import Sampling
from gateway.tracing.context import NO_TRACE
from gateway.tracing.startup import start_export
from harness.servers import MODEL
from tests.support.otlp import Collector

BATCH = 512
"""The SDK exports this many spans at once."""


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
        collector.status = 204  # Unread, as its thread shares our interpreter.
        sys.setswitchinterval(0.0005)  # As the gateway does.
        stalls = [uvloop.run(longest_stall(collector.url)) * 1000 for _ in range(rounds)]
    print("Longest stall in each export, in ms:", *(f"{stall:.1f}" for stall in sorted(stalls)))


if __name__ == "__main__":
    main()
