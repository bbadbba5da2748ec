"""What token-exact conversations change: prefix breaks, cache hits, and the CPU of a late turn.

python -m benchmarks.conversations
"""

import asyncio
import json
import secrets
import statistics

import openai
import uvloop

from benchmarks import stacks
from benchmarks.interfaces import CHAT, servers_named, user
from benchmarks.load import run_all, table
from benchmarks.texts import text
from harness.servers import MODEL, tokenwire, vllm_serve

RUNS, TURNS = 64, 16


async def agent_run(base_url):
    """How many of its turns did not start with the ids of the turn before."""
    messages, history, breaks = [], [], 0
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as sdk:
        for _ in range(TURNS):
            messages.append(user(text(30)))
            reply = await sdk.chat.completions.create(
                model=MODEL,
                messages=messages,
                max_tokens=100,
                extra_body={"return_token_ids": True},
            )
            breaks += reply.prompt_token_ids[: len(history)] != history
            history = reply.prompt_token_ids + reply.choices[0].token_ids
            messages.append(reply.choices[0].message)
    return breaks


def agent_runs():
    async def run(url_of):
        return sum(await asyncio.gather(*(agent_run(url_of()) for _ in range(RUNS))))

    rows = []
    with (
        vllm_serve(rust=True, env=stacks.engine_env("chain", 5)) as engine,
        tokenwire("--upstream", engine.url) as gateway,
    ):
        gateway.ready()
        counters = ("vllm:prefix_cache_hits_total", "vllm:prefix_cache_queries_total")
        for name, url_of in {
            "/v1": lambda: f"{gateway.url}/v1",
            "/conversations/{id}/v1": lambda: (
                f"{gateway.url}/conversations/{secrets.token_hex()}/v1"
            ),
        }.items():
            before = list(map(engine.metric, counters))
            breaks = uvloop.run(run(url_of))
            hits, queries = (
                engine.metric(c) - was for c, was in zip(counters, before, strict=True)
            )
            rows.append([f"`{name}`", f"{breaks} of {RUNS * (TURNS - 1)}", f"{hits / queries:.1%}"])
    table(["Base URL", "Turns that broke the prefix", "Prompt tokens found in the cache"], rows)


def late_turn(stack, path):
    """Median CPU of turns 96 to 100, and the length of the last prompt."""
    messages, costs = [], []
    for _ in range(100):
        messages.append(user(text(980)))
        body = {"model": MODEL, "messages": messages, "max_tokens": 8}
        before = stack.cpu_of()
        (reply,) = uvloop.run(run_all(stack.front.port, path, [body], 1))
        costs.append(stack.cpu_of() - before)
        answer = json.loads(reply.body)
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        )
    return [answer["usage"]["prompt_tokens"], f"{statistics.median(costs[-5:]) * 1000:.1f}"]


def main():
    agent_runs()
    with servers_named("tokenwire", "rust", "python") as servers:
        rows = [
            ["tokenwire, conversation", *late_turn(servers["tokenwire"], f"/conversations/a{CHAT}")]
        ]
        rows += [
            [f"{name}, plain chat", *late_turn(stack, CHAT)] for name, stack in servers.items()
        ]
    table(["Turn 100", "Prompt tokens", "CPU ms"], rows)


if __name__ == "__main__":
    main()
