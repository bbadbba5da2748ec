"""How soon a gateway with no engine of its own is ready, and its memory.

python -m benchmarks.startup --tokenizer FOLDER [--python PATH]

`--python` names another install, such as one like the gateway image's.
"""

import argparse
import statistics
import sys
import time

import uvloop

from benchmarks.load import run_all, table
from benchmarks.texts import text
from detok import Tokenizer
from harness.scripted import ScriptedVllm
from harness.servers import tokenwire


def measure(engine, python):
    started = time.monotonic()
    with tokenwire("--upstream", engine.url, python=python) as gateway:
        seconds = gateway.ready() and time.monotonic() - started
        time.sleep(4)  # The fast encoder is built in this time.
        (process,) = gateway.family()
        idle = process.memory_info().rss >> 20
        used = []
        for at_once in (1, 16):
            bodies = [{"prompt": text(30_000), "count_only": True} for _ in range(200)]
            uvloop.run(run_all(gateway.port, "/tokenize", bodies, at_once))
            used.append(process.memory_info().rss >> 20)
        with open(f"/proc/{process.pid}/status") as status:
            peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10
        return seconds, idle, *used, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--python", default=sys.executable)
    options = parser.parse_args()
    with ScriptedVllm(options.tokenizer, Tokenizer.load(options.tokenizer)) as engine:
        runs = [measure(engine, options.python) for _ in range(3)]
    seconds, *sizes = map(statistics.median, zip(*runs, strict=True))
    header = ["Ready after, s", "Idle, MB", "After 200 long prompts", "And 200 more, 16 at once"]
    table([*header, "Peak while loading"], [[f"{seconds:.1f}", *sizes]])


if __name__ == "__main__":
    main()
