"""Prefix-cache hits and balance on four real vLLM servers, for chats with one system prompt.

python -m benchmarks.routing
"""

import asyncio
import contextlib
import random
from functools import cache

import uvloop

from benchmarks.load import Connection, table
from benchmarks.stacks import engine_env, smg_cache_aware
from benchmarks.texts import text
from harness.servers import MODEL, eventually, tokenwire, vllm_serve

CHATS, AT_ONCE, TURNS = 96, 32, 8
COUNTERS = (
    "vllm:prefix_cache_hits_total",
    "vllm:prefix_cache_queries_total",
    "vllm:request_success_total",
)


@cache
def script():
    """The system prompt, and each chat's turns. Every router gets the same ones."""
    chance = random.Random(0)

    def turn():
        tokens = chance.randint(8, 40)
        return text(chance.randint(50, 400)), tokens, text(tokens), chance.randrange(2)

    return text(1000), [[turn() for _ in range(TURNS)] for _ in range(CHATS)]


async def run_chats(fronts):
    instructions, chats = script()
    salt = "".join(random.choices("0123456789", k=16))  # So that no earlier run is in the cache.
    room = asyncio.Semaphore(AT_ONCE)

    async def chat(turns):
        async with room:
            connections = [await Connection.open(front.port) for front in fronts]
            messages = [{"role": "system", "content": salt + instructions}]
            for question, tokens, answer, replica in turns:
                messages.append({"role": "user", "content": question})
                body = {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": True}
                await connections[replica % len(fronts)].post("/v1/chat/completions", body)
                messages.append({"role": "assistant", "content": answer})
            for connection in connections:
                connection.close()

    await asyncio.gather(*map(chat, chats))


def main():
    rows = []
    with contextlib.ExitStack() as running:
        engines = [running.enter_context(vllm_serve(rust=True, env=engine_env())) for _ in range(4)]
        urls = [engine.ready().url for engine in engines]

        def ours(*options):
            gateway = tokenwire("--upstream", ",".join(urls), *options).ready()
            eventually(lambda: gateway.metric("tokenwire_engine_up") == 4)
            return gateway

        def theirs():
            return smg_cache_aware(urls)

        routers = {
            "tokenwire": [ours],
            "tokenwire, two replicas": [ours, ours],
            "round robin": [lambda: ours("--routing", "round-robin")],
            "SMG cache_aware": [theirs],
            "SMG cache_aware, two replicas": [theirs, theirs],
        }
        for name, starters in routers.items():
            with contextlib.ExitStack() as fronts:
                servers = [fronts.enter_context(start()) for start in starters]
                before = [[engine.metric(counter) for engine in engines] for counter in COUNTERS]
                uvloop.run(run_chats(servers))
            hits, queries, requests = (
                [engine.metric(counter) - was for engine, was in zip(engines, earlier, strict=True)]
                for counter, earlier in zip(COUNTERS, before, strict=True)
            )
            balance = max(requests) * len(requests) / sum(requests)
            rows.append([name, f"{sum(hits) / sum(queries):.1%}", f"{balance:.2f}"])
    table(
        ["Router", "Prompt tokens found in the cache", "Busiest engine's requests over the mean"],
        rows,
    )


if __name__ == "__main__":
    main()
