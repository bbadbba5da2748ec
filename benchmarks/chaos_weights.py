"""Weight updates under many streams, with an engine killed during some and started again.

python -m benchmarks.chaos_weights [--engines python|rust|tokenwire|scripted] [--replicas 2]

Each id tells its position and the checkpoint that chose it, so the labels are checked against the
ids alone. Every second stream ends at a stop string, and so never gets vLLM's own spans. Two
replicas share a Redis, and take the streams and the updates in turn. The exit code is 1 if a stream
is lost or an id has a wrong version.
"""

import argparse
import asyncio
import contextlib
import itertools
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy
import uvloop
from safetensors.numpy import save_file

from benchmarks.load import Connection, percentile, table
from detok import Tokenizer
from harness.scripted import ScriptedVllm
from harness.servers import MODEL, eventually, redis_server, standin, tokenwire, vllm_serve

KEY = "chaos"
STOP = "Hello"
_FIRST_ID, _POSITIONS, _STAMPS = 20, 7, 32  # As in the stand-in's `stamp` mode.
_PROMPT_IDS = 4


def stamped(position, checkpoint):
    return _FIRST_ID + position % _POSITIONS * _STAMPS + checkpoint % _STAMPS


@dataclass
class Plan:
    updates: int = 20
    streams: int = 200
    kill_every: int = 5
    interval: float = 1.5
    """Seconds from one update's end to the start of the next."""
    load_ms: int = 500
    step_ms: int = 50
    mode: str = "keep"
    length: int = 100
    """Of the longest output."""


@dataclass
class Findings:
    streams: int = 0
    lost: list = field(default_factory=list)
    ids: int = 0
    wrong: int = 0
    unknown: int = 0
    mixed: int = 0
    """Streams with ids of more than one checkpoint."""
    pauses: dict = field(default_factory=lambda: {False: [], True: []})
    """By whether an engine was killed: each stream's longest wait during each update."""
    calls: list = field(default_factory=list)

    def check(self, body, reply):
        """Count one stream's ids, by what they say of themselves."""
        self.streams += 1
        events = reply.events if reply.status == 200 else []
        ids = [i for event in events for i in event.get("token_ids", ())]
        marker, stop_at = body["prompt"][:2]
        length = min(body["max_tokens"], stop_at + 1 - _PROMPT_IDS if stop_at else sys.maxsize)
        told = ids[:-1] if stop_at and ids[-1:] == [marker] else ids
        checkpoints = [(i - _FIRST_ID) % _STAMPS for i in told]
        in_order = [stamped(_PROMPT_IDS + at, each) for at, each in enumerate(checkpoints)]
        if len(ids) != length or told != in_order or "usage" not in events[-1]:
            self.lost.append(f"{reply.status}, {len(ids)} of {length} ids: {reply.body[-200:]}")
            return
        spans = events[-2]["weight_versions"]
        labels = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
        labels += ["uncovered"] * (len(told) - len(labels))
        self.ids += len(told)
        self.mixed += len(set(checkpoints)) > 1
        for label, checkpoint in zip(labels, checkpoints, strict=False):
            self.unknown += label is None
            self.wrong += label not in (None, str(checkpoint or "default"))

    def time(self, reply, windows):
        times = [reply.sent, *reply.arrivals]
        for start, end, has_kill in windows:
            if times[0] < end and times[-1] > start:
                pairs = itertools.pairwise(times)
                self.pauses[has_kill].append(max(b - a for a, b in pairs if a < end and b > start))


class Scripted(ScriptedVllm):
    """The quick kind of engine. It is killed and started as a `Process` is."""

    def __init__(self, folder, tokenizer, plan):
        self._plan = plan
        super().__init__(folder, tokenizer)

    def reset(self):
        super().reset()
        self.dev_mode, self.script = True, self._stamp
        self.reload_delay = self._plan.load_ms / 1000

    def _stamp(self, body):
        marker, stop_at = body["token_ids"][:2]
        for position in itertools.count(len(body["token_ids"])):
            checkpoint = 0 if self.checkpoint == self.root else int(Path(self.checkpoint).name)
            yield marker if position == stop_at else stamped(position, checkpoint)
            yield self._plan.step_ms / 1000

    def kill(self):
        self.stop()
        time.sleep(2 * self.reload_delay)  # A process would take the load that it began with it.
        self.reset()


def start_engine(kind, plan):
    if kind == "scripted":
        return Scripted(MODEL, Tokenizer.load(MODEL), plan)
    env = standin("stamp", plan.step_ms) | {"STANDIN_LOAD_MS": str(plan.load_ms)}
    options = ("--max-num-seqs", "256")
    if kind == "tokenwire":
        return tokenwire(MODEL, "--engine", "vllm", "--admin-key", KEY, "--", *options, env=env)
    return vllm_serve(*options, rust=kind == "rust", env=env | {"VLLM_SERVER_DEV_MODE": "1"})


def start_gateway(engines, *options):
    upstreams = ",".join(engine.url for engine in engines)
    keys = ("--admin-key", KEY, "--upstream-admin-key", KEY)
    return tokenwire("--upstream", upstreams, *keys, *options)


def wait_for_all(gateways, engines):
    for gateway in gateways:
        eventually(lambda g=gateway: g.metric("tokenwire_engine_up") == len(engines), 600, 0.2)


class Trial:
    """One run over servers that are up."""

    def __init__(self, plan, gateways, engines, folder):
        self._plan, self._gateways, self._engines = plan, gateways, engines
        self._folder = Path(folder)
        self._findings = Findings()
        self._windows = []
        self._replies = []
        self._is_over = False
        body = {"prompt": STOP, "add_special_tokens": False}
        (self._marker,) = gateways[0].http.post("/tokenize", json=body).json()["tokens"]

    async def run(self):
        await asyncio.to_thread(wait_for_all, self._gateways, self._engines)
        clients = [asyncio.create_task(self._client(i)) for i in range(self._plan.streams)]
        try:
            for number in range(1, self._plan.updates + 1):
                await asyncio.sleep(self._plan.interval)
                await self._update(number)
                print(f"Update {number} is done.", file=sys.stderr)
            await asyncio.sleep(self._plan.interval)
        finally:
            self._is_over = True
            await asyncio.gather(*clients)
        for body, reply in self._replies:
            self._findings.check(body, reply)
            self._findings.time(reply, self._windows)
        return self._findings

    async def _client(self, number):
        plan = self._plan
        await asyncio.sleep(plan.interval * number / plan.streams)
        port = self._gateways[number // 2 % len(self._gateways)].port
        for serial in itertools.count():
            if self._is_over:
                return
            length = plan.length - (number + 7 * serial) % (plan.length // 2)
            stop_at = number % 2 * (_PROMPT_IDS + length // 2)
            body = {
                "prompt": [
                    self._marker,
                    stop_at,
                    _FIRST_ID + number % 200,
                    _FIRST_ID + serial % 200,
                ],
                "max_tokens": length,
                "ignore_eos": True,
                "return_weight_versions": True,
            } | ({"stop": STOP} if stop_at else {})
            self._replies.append((body, await _post(port, "/v1/generate", body)))

    async def _update(self, number):
        plan, checkpoint = self._plan, self._folder / str(number)
        checkpoint.mkdir()
        save_file({"model.stamp": numpy.array([number])}, checkpoint / "model.safetensors")
        body = {"path": str(checkpoint), "version": str(number), "mode": plan.mode}
        port, started = self._gateways[number % len(self._gateways)].port, time.perf_counter()
        call = asyncio.create_task(_post(port, "/weights", body, KEY))
        turn, rest = divmod(number, plan.kill_every)
        if not rest:  # In turn: as it pauses, as it loads, and as it resumes.
            await asyncio.sleep(turn % 3 * 0.55 * plan.load_ms / 1000)
            victim = self._engines[turn % len(self._engines)]
            await asyncio.to_thread(victim.kill)
        reply = await call
        self._windows.append((started, max(reply.arrivals, default=started), not rest))
        if rest:
            assert reply.status == 200, reply.body
            self._findings.calls.append(reply.arrivals[-1] - started)
        else:
            await asyncio.sleep(1.5)  # Until its health check has failed.
            await asyncio.to_thread(victim.start)
            await asyncio.to_thread(wait_for_all, self._gateways, self._engines)


async def _post(port, path, body, key=None):
    """A reply that never ends is given as far as it came."""
    connection = await Connection.open(port)
    with contextlib.closing(connection), contextlib.suppress(ConnectionError, TimeoutError):
        await asyncio.wait_for(connection.send(path, body, key), 300)
    return connection.reply


def report(findings, plan):
    counts = {
        "Streams": findings.streams,
        "Lost": len(findings.lost),
        "Across an update": findings.mixed,
        "Ids": findings.ids,
        "Wrong version": findings.wrong,
        "No version": findings.unknown,
    }
    table(counts, [counts.values()])
    times = {
        "The engines' own load": [plan.load_ms / 1000],
        "POST /weights": findings.calls,
        "Clients' pause": findings.pauses[False],
        "Clients' pause, with an engine killed": findings.pauses[True],
    }
    rows = [
        [name, *(f"{percentile(values, share) * 1000:.0f}" for share in (0.5, 0.99, 1))]
        for name, values in times.items()
        if values
    ]
    table(["", "Median, ms", "p99, ms", "Longest, ms"], rows)
    print(*findings.lost[:5], sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["python", "rust", "tokenwire", "scripted"]
    parser.add_argument("--engines", default="rust", choices=kinds)
    parser.add_argument("--replicas", type=int, default=1, choices=[1, 2])
    for name, default in vars(Plan()).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    options = vars(parser.parse_args())
    kind, replicas = options.pop("engines"), options.pop("replicas")
    plan = Plan(**options)
    if plan.updates >= _STAMPS or not 4 <= plan.length <= 400:
        parser.error(f"Ids can tell {_STAMPS - 1} updates apart, in outputs of 4 to 400 ids.")
    with contextlib.ExitStack() as running:
        engines = [running.enter_context(start_engine(kind, plan)) for _ in range(2)]
        store = []
        if replicas > 1:
            store = ["--store", f"redis://127.0.0.1:{running.enter_context(redis_server()).port}"]
        gateways = [running.enter_context(start_gateway(engines, *store)) for _ in range(replicas)]
        for gateway in gateways:
            gateway.ready(timeout=600)
        folder = running.enter_context(tempfile.TemporaryDirectory())
        findings = uvloop.run(Trial(plan, gateways, engines, folder).run())
    report(findings, plan)
    return bool(findings.lost or findings.wrong)


if __name__ == "__main__":
    sys.exit(main())
