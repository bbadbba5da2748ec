"""Writes a fixture of the responses and threads that one commit stores.

    python -m tests.gateway.conversations.stored_chains COMMIT

As with `stored_runs`, that commit's own code runs over a real Redis, and no fixture may change.
"""

import base64
import json
import sys

import redis

from tests.gateway.conversations.responder import long_history
from tests.gateway.conversations.stored_runs import (
    CALL,
    FOLDER,
    TOOLS,
    annotate,
    repeatable,
    running,
)

CHAINS = FOLDER / "chains"
FUNCTION = TOOLS[0]["function"]
HEADERS = {"authorization": "Bearer ann"}


def dump(client):
    """Every key in plain JSON, which another version of Redis can be given."""
    keys = {}
    for key in sorted(client.scan_iter()):
        kind = client.type(key).decode()
        if kind == "hash":
            value = {
                k.decode(): base64.b64encode(v).decode() for k, v in client.hgetall(key).items()
            }
        elif kind == "zset":
            value = {k.decode(): score for k, score in client.zrange(key, 0, -1, withscores=True)}
        else:
            value = client.get(key).decode()
        keys[key.decode()] = [kind, value]
    return keys


def restore(client, keys):
    for key, (kind, value) in keys.items():
        if kind == "hash":
            client.hset(key, mapping={name: base64.b64decode(data) for name, data in value.items()})
        elif kind == "zset":
            client.zadd(key, value)
        else:
            client.set(key, value)


def read(gateway, path):
    reply = gateway.http.get(path, headers=HEADERS)
    return [reply.status_code, reply.json() if reply.is_success else None]


def play(gateway, engine, step):
    """Sends one request. Returns the reply, and what its turn was, as its export tells."""
    engine.script = engine.tokenizer.encode(step["says"] + "<|im_end|>", add_special_tokens=False)
    reply = gateway.http.post(step["path"], json=step["body"], headers=HEADERS)
    assert reply.status_code == 200, reply.text
    export = read(gateway, f"/conversations/{reply.json()['id']}")
    return reply.json(), [reply.headers["x-conversation-turn"], export]


def runs(say, delete):
    """Stores some chains. Returns their ids, and requests that go on from them."""

    def responding(given, previous=None, says="up", **more):
        body = {"input": given, "previous_response_id": previous and previous["id"], **more}
        return {"path": "/v1/responses", "says": says, "body": body}

    def threading(content, previous=None, says="up", **more):
        thread = {"type": "create"}
        if previous:
            thread = {"type": "continue", "previous_message_id": previous["id"]}
        body = {"model": "toy", "max_tokens": 200, "thread": thread, **more}
        body["messages"] = [{"role": "user", "content": content}]
        return {"path": "/v1/messages", "says": says, "body": body}

    thinking = f"<think>hm</think>So{CALL}"
    setup = {"instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    first = say(responding("twö 철", says=thinking, reasoning={"effort": "low"}, **setup))
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"]}
    second, fork = (say(responding([result | {"output": text}], first, **setup)) for text in "ab")
    last = say(responding("more", second, **setup))
    delete(second)
    large = say(responding(long_history(9000), truncation="auto"))
    items = [*large["output"], *first["output"]]
    referred = [{"type": "item_reference", "id": item["id"]} for item in items]

    tools = [{"name": "find", "input_schema": FUNCTION["parameters"]}]
    start = say(threading("a", says=thinking, system="Be brief.", tools=tools))
    answer = {"type": "tool_result", "tool_use_id": start["content"][-1]["id"], "content": "sun"}
    end = say(threading([answer], start))
    return [each["id"] for each in (first, second, fork, last, start, end)], [
        responding("again", last, **setup),
        responding([result | {"output": "c"}], first, **setup),
        responding(
            [{"role": "user", "content": "a"}, *referred, result | {"output": "d"}], **setup
        ),
        threading("again", end),
    ]


def write(commit):
    with running(commit) as (store, engine, gateway):
        ids, steps = runs(
            lambda step: play(gateway, engine, step)[0],
            lambda response: gateway.http.delete(
                f"/v1/responses/{response['id']}", headers=HEADERS
            ),
        )
        annotate(gateway, ids[3], ids[0])
        with redis.Redis("127.0.0.1", store.port) as client:
            keys = dump(client)
        places = ("/conversations/{}", "/v1/responses/{}", "/v1/responses/{}/input_items")
        paths = [place.format(each) for each in ids for place in places]
        reads = {path: read(gateway, path) for path in paths}
        for step in steps:
            outcome, (status, export) = play(gateway, engine, step)[1]
            step["turn"] = [outcome, [status, repeatable(export)]]
    fixture = json.dumps({"keys": keys, "reads": reads, "steps": steps}, separators=(",", ":"))
    CHAINS.mkdir(exist_ok=True)
    (CHAINS / f"{commit}.json").write_text(fixture + "\n")


if __name__ == "__main__":
    write(sys.argv[1])
