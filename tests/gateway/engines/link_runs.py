"""Runs both mixed pairs of this code and an earlier commit's, and records what that one sends.

python -m tests.gateway.engines.link_runs COMMIT

It needs the git history. `test_earlier_link.py` replays the recording, and needs none.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from websockets.sync.client import connect

from detok import Tokenizer
from gateway.engines.link_messages import decode_step
from harness.scripted import ScriptedVllm, chain, chained, held
from harness.servers import ROOT, eventually, tokenwire
from tests.gateway.weights.fleet import KEY, post, update
from tests.support.sse import generate
from tests.support.toy import make_toy_model

RECORDINGS = Path(__file__).with_name("earlier_links")
PROMPT = [5, 6]
_ENCODE_COMMANDS = f"""
import msgspec
from gateway.engines.base import EngineRequest, Sampling
request = EngineRequest(id="a", prompt={PROMPT}, sampling=Sampling(max_tokens=3, logprobs=1))
print(msgspec.msgpack.encode(["gone", request]).hex())
"""


def earlier_in_front(engine, back, front, threads):
    """Its streams outlast an update and a pause of which it is told nothing."""
    released = threading.Event()
    masked = {"choices": [{"token_ids": [7], "sampling_mask": [[7, 8]]}]}
    engine.script = lambda body: held([masked, 8, 1], 1, released)
    reply = threads.submit(generate, front, prompt=PROMPT)
    eventually(lambda: front.metric("tokenwire_completion_tokens_total"))
    update(back, "1")
    released.set()
    assert reply.result().ids == [7, 8, 1]

    engine.script = chained
    post(back, "/pause?mode=abort").raise_for_status()
    reply = threads.submit(generate, front, prompt=PROMPT, max_tokens=3, top_logprobs=1)
    eventually(lambda: back.metric("tokenwire_paused_requests"))
    post(back, "/resume").raise_for_status()
    assert reply.result().ids == chain(PROMPT, 3)
    assert front.metric("tokenwire_failovers_total") == 0


def earlier_behind(front):
    reply = generate(
        front, prompt=PROMPT, max_tokens=3, top_logprobs=1, return_weight_versions=True
    )
    assert reply.ids == chain(PROMPT, 3)
    assert reply.events[-1]["weight_versions"] == [{"version": "1", "start": 0, "end": 3}]


def record(back, commands):
    query = "version=1&packed_scores=1&states=1"
    with connect(f"ws://127.0.0.1:{back.port}/v1/link?{query}", proxy=None) as link:
        hello, steps = link.recv(), []
        link.send(bytes.fromhex(commands))
        while not (steps and decode_step(steps[-1]).deltas[-1].finish_reason):
            steps.append(link.recv())
    return {"commands": commands, "hello": hello.hex(), "steps": [step.hex() for step in steps]}


def main(commit):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        code, threads = enter(tempfile.TemporaryDirectory()), enter(ThreadPoolExecutor())
        subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
        earlier = {"PYTHONPATH": code, "PYTHONSAFEPATH": "1"}
        folder = make_toy_model(Path(enter(tempfile.TemporaryDirectory())))
        engine = enter(ScriptedVllm(folder, Tokenizer.load(folder)))
        engine.dev_mode = True

        def over(upstream, *options, env=None):
            return enter(tokenwire("--upstream", upstream.url, *options, env=env)).ready()

        back = over(engine, *KEY)
        earlier_in_front(engine, back, over(back, env=earlier), threads)
        back = over(engine, env=earlier)
        earlier_behind(over(back))
        command = [sys.executable, "-c", _ENCODE_COMMANDS]
        encoded = subprocess.run(command, env=earlier, capture_output=True, check=True, text=True)
        recording = record(back, encoded.stdout.strip())
    RECORDINGS.mkdir(exist_ok=True)
    (RECORDINGS / f"{commit}.json").write_text(json.dumps(recording, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
