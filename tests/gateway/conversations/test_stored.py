"""What released commits stored still opens, exports the same, and extends.

A failure here means that users would lose conversations on upgrade. Never rewrite a fixture.
"""

import base64
import json

import pytest
import redis

from harness.servers import redis_server
from tests.gateway.conversations import stored_chains
from tests.gateway.conversations.stored_runs import FOLDER, as_in, export, make_engine, play, start
from tests.support.teams import write_teams


@pytest.mark.parametrize("store", ["memory", pytest.param("redis", marks=pytest.mark.tools)])
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_stored_conversations_open_and_extend(stack, path, store):
    fixture = json.loads(path.read_text())
    engine = stack.enter_context(make_engine())
    if store == "redis":
        server = stack.enter_context(redis_server())
        with redis.Redis("127.0.0.1", server.port) as client:
            for key, records in fixture["lists"].items():
                client.rpush(key, *map(base64.b64decode, records))
        command = ["gateway", "serve", "--store", f"redis://127.0.0.1:{server.port}"]
    else:
        command = ["tests.gateway.conversations.preloaded", path, "serve"]
    gateway = stack.enter_context(start(command, engine)).ready()

    assert len(fixture["steps"]) == len(fixture["lists"])
    for step in fixture["steps"]:
        assert as_in(step["before"], export(gateway, step)) == step["before"], step["id"]
        assert play(gateway, engine, step).headers["x-conversation-turn"] == "extended", step["id"]
        assert as_in(step["after"], export(gateway, step)) == step["after"], step["id"]


@pytest.mark.tools
@pytest.mark.parametrize("path", sorted(stored_chains.CHAINS.glob("*.json")), ids=lambda p: p.stem)
def test_stored_responses_and_threads_open_and_extend(stack, path):
    fixture = json.loads(path.read_text())
    engine, server = stack.enter_context(make_engine()), stack.enter_context(redis_server())
    with redis.Redis("127.0.0.1", server.port) as client:
        stored_chains.restore(client, fixture["keys"])
    command = ["gateway", "serve", "--store", f"redis://127.0.0.1:{server.port}"]
    gateway = stack.enter_context(start(command, engine)).ready()

    for path, expected in fixture["reads"].items():
        found = stored_chains.read(gateway, path)
        assert (as_in(expected, found) if "/conversations/" in path else found) == expected, path
    for step in fixture["steps"]:
        found = stored_chains.play(gateway, engine, step)[1]
        assert as_in(step["turn"], found) == step["turn"], step["body"]


@pytest.mark.tools
def test_what_keys_stored_in_earlier_releases_opens_for_their_teams(stack, tmp_path):
    runs = json.loads((FOLDER / "3ef64c6.json").read_text())
    chains = json.loads((stored_chains.CHAINS / "f6fc40e.json").read_text())
    engine, server = stack.enter_context(make_engine()), stack.enter_context(redis_server())
    with redis.Redis("127.0.0.1", server.port) as client:
        stored_chains.restore(client, chains["keys"])
        for key, records in runs["lists"].items():
            client.rpush(key, *map(base64.b64decode, records))
    teams = write_teams(tmp_path / "teams.toml", a=["ann", "new-ann"], b=["bo", "new-bo"])
    command = ["gateway", "serve", "--store", f"redis://127.0.0.1:{server.port}", "--teams", teams]
    gateway = stack.enter_context(start(command, engine)).ready()

    for step in runs["steps"]:
        step["key"] = f"new-{step['key']}"
        assert as_in(step["before"], export(gateway, step)) == step["before"], step["id"]
        assert play(gateway, engine, step).headers["x-conversation-turn"] == "extended", step["id"]
    for step in chains["steps"]:
        assert stored_chains.play(gateway, engine, step)[1][0] == step["turn"][0], step["body"]
