"""Writes a fixture of what one commit stores, for the tests that every later one can read it.

    python -m tests.gateway.conversations.stored_runs COMMIT

It runs that commit's own code over a real Redis. The tokenizer and template are files beside the
fixtures. Neither they nor a fixture may ever change: add a fixture when the records do.
"""

import base64
import contextlib
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import redis

from detok import Tokenizer
from harness.scripted import ScriptedVllm
from harness.servers import ROOT, Process, free_port, redis_server
from tests.support.experts import encoded, routing

FOLDER = Path(__file__).parent / "stored"
MODEL = FOLDER / "model"
KEYS = ["ann", "bo"]
ARGUMENTS = ["--tokenizer", MODEL, *(word for key in KEYS for word in ("--api-key", key))]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "Trouver un café",
            "parameters": {"type": "object", "properties": {"days": {"maximum": 7.0}}},
        },
    }
]
CALL = '<tool_call>{"name":"find","arguments":{"z":1.0,  "city":"철","a":[2.5,null]}}</tool_call>'
OTHER_CALL = '<tool_call>{"name":"find","arguments":{}}</tool_call>'


def make_engine():
    engine = ScriptedVllm("example/frozen", Tokenizer.load(MODEL))
    engine.adapters = ["tuned"]
    return engine


def start(command, engine, env=None):
    """With no option that the oldest fixture's commit lacks."""
    port = free_port()
    where = ["--host", "127.0.0.1", "--port", port, "--upstream", engine.url]
    env = {"HF_HUB_OFFLINE": "1"} | (env or {})
    return Process([sys.executable, "-m", *command, *where, *ARGUMENTS], port, env)


def routed(ids, body):
    """One chunk, with routed experts and sampling masks."""
    scores = [{"token_id": i, "logprob": -0.5, "top_logprobs": []} for i in ids]
    choice = {
        "index": 0,
        "token_ids": ids,
        "finish_reason": "stop",
        "logprobs": {"content": scores},
    }
    choice["sampling_mask"] = [[i, i + 1] for i in ids]
    choice["routed_experts"] = encoded(routing(body["token_ids"] + ids, layers=1))
    return [{"choices": [choice]}]


def play(gateway, engine, step):
    """Sends one request, and returns the response. `says` is what the model samples."""
    engine.script = engine.tokenizer.encode(step["says"] + "<|im_end|>", add_special_tokens=False)
    if step.get("routed"):
        engine.script = partial(routed, engine.script)
    path = f"/conversations/{step['id']}/v1/chat/completions"
    headers = {"authorization": f"Bearer {step['key']}"}
    response = gateway.http.post(path, json=step["body"], headers=headers)
    assert response.status_code == 200, response.text
    return response


def export(gateway, place):
    headers = {"authorization": f"Bearer {place['key']}"}
    response = gateway.http.get(f"/conversations/{place['id']}", headers=headers)
    assert response.status_code == 200, response.text
    return response.json()


def as_in(old, new):
    """`new` with only the fields of `old`, as exports gain fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_in(value, new.get(key)) for key, value in old.items()}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_in, old, new))
    return new


def repeatable(export):
    """Without a new turn's own ids, and without what the gateway learns of its engine."""
    if export:
        del export["id"]
        for branch in export["branches"]:
            del branch["logprobs_mode"], branch["weight_versions"]
            for turn in branch["turns"]:
                del turn["id"], turn["parent"], turn["response_id"], turn["logprobs_mode"]
    return export


def annotate(gateway, name, response_id):
    for turn in (None, response_id):
        body = {"metadata": {"reward": 0.5 if turn else 1, "é": [None]}, "turn": turn}
        headers = {"authorization": "Bearer ann"}
        path = f"/conversations/{name}/metadata"
        gateway.http.post(path, json=body, headers=headers).raise_for_status()


def user(text, **more):
    return {"role": "user", "content": text, **more}


def results(reply):
    calls = enumerate(reply["tool_calls"])
    return [{"role": "tool", "tool_call_id": c["id"], "content": f"sun {i}"} for i, c in calls]


def runs(say):
    """Has each conversation, and yields it with a request that goes on from it."""

    def step(name, messages, says="up", key="ann", **options):
        return {"id": name, "key": key, "says": says, "body": {"messages": messages, **options}}

    def grow(name, messages, says="up", **options):
        return [*messages, say(step(name, messages, says, **options))[0]]

    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "twö 철"}]
    top = [{"role": "system", "content": " Be brief. "}, {"role": "developer", "content": "d"}]
    history = grow("names", [*top, user(parts, name="O'Neil é")], " Hello 철\n")
    history = grow("names", [*history, user("more", name="Bo")])
    yield step("names", [*history, user("again")])

    history = grow("tools", [user("a")], f"<think>hm</think>So{CALL}{OTHER_CALL}", tools=TOOLS)
    history = grow("tools", [*history, *results(history[-1])[::-1]], tools=TOOLS)
    yield step("tools", [*history, user("b")], tools=TOOLS)

    spellings = (CALL, CALL.replace("  ", ""))
    first, _ = (grow("call ids", [user("a")], call, tools=TOOLS) for call in spellings)
    yield step("call ids", [*first, *results(first[-1])], tools=TOOLS)

    first, _ = (grow("reasoning", [user("a")], f"<think> {t}\n</think>up") for t in ("é", "x"))
    yield step("reasoning", [*first, user("b")])

    given = [user("a"), {"role": "assistant", "content": "b", "reasoning": "why"}, user("c")]
    yield step("given", [*grow("given", given), user("d")])

    for name, options in {
        "kwargs": {"chat_template_kwargs": {"z": [1.0, "é"], "enable_thinking": False}},
        "effort": {"reasoning_effort": "low"},
        "adapter": {"model": "tuned"},
    }.items():
        yield step(name, [*grow(name, [user("a")], **options), user("b")], **options)

    history = grow("branches", [user("a")])
    left, _ = (grow("branches", [*history, user(text)], text) for text in ("left", "right"))
    grow("branches", [user("other")])
    yield step("branches", [*left, user("c")])

    history = grow("choices", [user("a")], tools=TOOLS)
    _, middle, _ = say(step("choices", [*history, user("b")], CALL, n=3, tools=TOOLS))
    yield step("choices", [*history, user("b"), middle, *results(middle)], tools=TOOLS)

    for name, says in {"cut": "Hello world", "cut thought": "<think>Hello world"}.items():
        yield step(name, grow(name, [user("a")], says, max_tokens=4), continue_final_message=True)

    history = grow("after a cut", [user("a")], "Hello world", max_tokens=4)
    yield step("after a cut", [*history, user("b")])

    question, reply = grow("stop", [user("a")], "one END two", stop=["END"])
    yield step("stop", [question, reply | {"content": "one END three"}, user("b")])

    options = {"n": 2, "seed": 3, "temperature": 0.7, "metadata": {"task": "철"}}
    reply, _ = say(step("samples", [user("a")], **options) | {"routed": True})
    yield step("samples", [user("a"), reply, user("b")]) | {"routed": True}

    for key in KEYS:
        history = grow("one:id é", [user("a")], key, key=key)
        yield step("one:id é", [*history, user("b")], key=key)


@contextlib.contextmanager
def running(commit):
    """A Redis, an engine, and a gateway with that commit's code."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    with tempfile.TemporaryDirectory() as code, redis_server() as store, make_engine() as engine:
        subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
        command = ["gateway", "serve", "--store", f"redis://127.0.0.1:{store.port}"]
        with start(command, engine, {"PYTHONPATH": code, "PYTHONSAFEPATH": "1"}) as gateway:
            yield store, engine, gateway.ready()


def write(commit):
    with running(commit) as (store, engine, gateway):

        def say(step):
            return [c["message"] for c in play(gateway, engine, step).json()["choices"]]

        steps = list(runs(say))
        (branch, _) = export(gateway, {"id": "samples", "key": "ann"})["branches"]
        annotate(gateway, "samples", branch["turns"][0]["id"])
        client = redis.Redis("127.0.0.1", store.port)
        lists = {
            name.decode(): [base64.b64encode(r).decode() for r in client.lrange(name, 0, -1)]
            for name in sorted(client.scan_iter(_type="list"))
        }
        for step in steps:
            step["before"] = export(gateway, step)
            assert play(gateway, engine, step).headers["x-conversation-turn"] == "extended"
            step["after"] = repeatable(export(gateway, step))
    lines = ",\n".join(json.dumps(step, separators=(",", ":")) for step in steps)
    text = f'{{"lists": {json.dumps(lists, indent=1)},\n"steps": [\n{lines}\n]}}\n'
    (FOLDER / f"{commit}.json").write_text(text)


if __name__ == "__main__":
    write(sys.argv[1])
