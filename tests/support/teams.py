"""A file of teams, and the means to have a memory gateway read it again."""

import json
import time
from hashlib import sha256


def key(text):
    return {"authorization": f"Bearer {text}"}


def digest(text):
    return sha256(text.encode()).hexdigest()


def write_teams(path, **teams):
    """A team is a list of keys, or a dict of its fields."""
    lines = ["# teams"]
    for name, team in teams.items():
        fields = team if isinstance(team, dict) else {"keys": team}
        lines += [f"[{name}]", *(f"{field} = {json.dumps(v)}" for field, v in fields.items())]
    path.write_text("\n".join(lines) + "\n")
    return path


def finish(gateway, work):
    """Run a coroutine on a memory gateway's loop, though it waits for a thread or a socket."""
    task = gateway.loop.create_task(work)
    while not task.done():
        gateway.settle()
        time.sleep(0.001)
    return task.result()


def change_teams(gateway, **teams):
    keyring = gateway.parts.keyring
    write_teams(keyring.files["teams"].path, **teams)
    for _ in range(2):
        finish(gateway, keyring.refresh())
