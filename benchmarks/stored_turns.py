"""What a turn costs in a wide conversation and in a long one, in memory and in Redis.

python -m benchmarks.stored_turns
"""

import statistics
import time

import redis

from benchmarks.interfaces import CHAT, user
from benchmarks.load import table
from benchmarks.stacks import Stack
from benchmarks.texts import text
from detok import Tokenizer
from harness.scripted import ScriptedVllm
from harness.servers import MODEL, redis_server, tokenwire

SHAPES = {"64 branches of 8 turns": (64, 8), "1 branch of 100 turns": (1, 100)}
PROMPT_WORDS, REPLY_IDS, MEASURED = 400, 500, 20


def take_turn(gateway, name, messages, words):
    messages.append(user(text(words)))
    body = {"messages": messages, "max_tokens": REPLY_IDS}
    reply = gateway.http.post(f"/conversations/{name}{CHAT}", json=body).raise_for_status()
    messages.append(reply.json()["choices"][0]["message"])


def totals(gateway, store):
    """The CPU seconds of the gateway and of Redis, and the bytes that Redis has sent."""
    info = store.info()
    return (
        Stack(gateway, [gateway]).cpu_of(),
        info["used_cpu_user"] + info["used_cpu_sys"],
        info["total_net_output_bytes"],
    )


def measure(gateway, engine, store, branches, turns):
    """Short turns on the last branch, so that what is measured is the reading."""
    name, reply = f"{branches}-{turns}", engine.tokenizer.encode(text(4 * REPLY_IDS))[:REPLY_IDS]
    engine.script = [reply]
    for _ in range(branches):
        messages = []
        for _ in range(turns):
            take_turn(gateway, name, messages, PROMPT_WORDS)
    engine.script = [[*reply[:4], engine.tokenizer.eos_id]]
    before, waits = totals(gateway, store), []
    for _ in range(MEASURED):
        started = time.perf_counter()
        take_turn(gateway, name, messages, 4)
        waits.append(time.perf_counter() - started)
    after = totals(gateway, store)
    cpu, redis_cpu, sent = ((b - a) / MEASURED for a, b in zip(before, after, strict=True))
    times = (statistics.median(waits), cpu, redis_cpu)
    return [*(f"{seconds * 1000:.1f}" for seconds in times), f"{sent / 1000:.0f}"]


def main():
    rows = []
    with (
        redis_server() as server,
        redis.Redis("127.0.0.1", server.port) as store,
        ScriptedVllm(MODEL, Tokenizer.load(MODEL)) as engine,
    ):
        engine.context = 1 << 18
        for kind, address in {
            "memory": "memory",
            "Redis": f"redis://127.0.0.1:{server.port}",
        }.items():
            with tokenwire("--upstream", engine.url, "--store", address) as gateway:
                gateway.ready()
                for shape, sizes in SHAPES.items():
                    rows.append([shape, kind, *measure(gateway, engine, store, *sizes)])
    table(["Conversation", "Store", "Median ms", "Gateway CPU ms", "Redis CPU ms", "kB read"], rows)


if __name__ == "__main__":
    main()
