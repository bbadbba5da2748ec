"""What the keys of a team share, and what a change to the file does to a running gateway."""

import msgspec
import pytest

from gateway.engines.base import EngineRequest, Sampling
from gateway.engines.link_messages import PATH, VERSION, decode_step
from harness.scripted import HANG, ScriptedVllm
from harness.servers import eventually, tokenwire
from tests.support.memory_gateway import MemoryGateway
from tests.support.sse import refusal
from tests.support.teams import change_teams, key, write_teams


@pytest.fixture(scope="module")
def _teams_gateway(toy, tmp_path_factory):
    path = write_teams(tmp_path_factory.mktemp("teams") / "teams.toml")
    with MemoryGateway(toy, teams=path, host="0.0.0.0", max_streams=8) as gateway:
        yield gateway


@pytest.fixture
def gateway(_teams_gateway):
    change_teams(_teams_gateway, a=["a1", "a2"])
    _teams_gateway.engines[0].script = [1]
    yield _teams_gateway
    assert _teams_gateway.parts.admission.streams == 0


def ask(gateway, name, n=1):
    return gateway.http.post("/v1/generate", json={"prompt": [5], "n": n}, headers=key(name))


def hold(gateway, name, n=1):
    """A request that stays open. Later ones end at once."""
    gateway.engines[0].script = [HANG]
    reply = gateway.start("/v1/generate", {"prompt": [5], "n": n}, key(name))
    gateway.engines[0].script = [1]
    assert not reply.is_done
    return reply


def over_link(link, request_id):
    """Why the request failed, or None."""
    link.messages.clear()
    request = EngineRequest(id=request_id, prompt=[5], sampling=Sampling(max_tokens=1))
    link.send(msgspec.msgpack.encode([request]))
    deltas = [delta for message in link.messages for delta in decode_step(message).deltas]
    return next((delta.failure.message for delta in deltas if delta.failure), None)


def test_removing_every_key_closes_the_gateway_but_ends_no_stream(gateway):
    running = hold(gateway, "a1")
    change_teams(gateway)
    refusal(ask(gateway, "a1"), 401)
    refusal(gateway.http.get("/v1/models"), 401)
    assert refusal(gateway.http.get("/metrics"), 404).code == "metrics_off"
    assert not running.is_done
    running.disconnect()


def test_the_salt_is_the_teams_even_while_there_is_one_team(gateway):
    def salt_of(name):
        assert ask(gateway, name).status_code == 200
        return gateway.engines[0].last.cache_salt

    first = salt_of("a1")
    change_teams(gateway, a=["a3"], b=["a1"])
    assert salt_of("a3") == first
    assert len({None, first, salt_of("a1")}) == 3


def test_max_streams_counts_all_keys_of_a_team_across_a_change(gateway):
    held = hold(gateway, "a1", 2)
    change_teams(gateway, a={"keys": ["a2"], "max_streams": 3}, b=["b"])
    assert refusal(ask(gateway, "a2", 2), 429).code == "too_many_streams"
    assert refusal(ask(gateway, "a2", 4), 400).param == "n"
    assert [ask(gateway, "a2").status_code, ask(gateway, "b", 4).status_code] == [200, 200]
    held.disconnect()
    assert ask(gateway, "a2", 3).status_code == 200


def test_a_second_team_is_sure_of_some_streams_from_when_it_comes(gateway):
    assert ask(gateway, "a1", 8).status_code == 200
    change_teams(gateway, a=["a1", "a2"], b=["b"])
    held = hold(gateway, "a1", 7)
    refusal(ask(gateway, "a2"), 429)
    assert ask(gateway, "b").status_code == 200
    held.disconnect()


def test_an_open_link_follows_its_keys_team_and_ends_with_its_key(gateway):
    link = gateway.open_websocket(PATH, f"version={VERSION}", key("a1"))
    gateway.engines[0].script = [HANG]
    assert over_link(link, "first") is None
    change_teams(gateway, a={"keys": ["a1"], "max_streams": 1})
    assert "may have 1 streams" in over_link(link, "second")
    change_teams(gateway, a=["a2"], b={"keys": ["a1"], "max_streams": 1})
    assert over_link(link, "third") is None

    change_teams(gateway, b={"keys": ["b"], "max_streams": 1})
    assert "revoked" in over_link(link, "fourth")
    gateway.pass_time(1)
    assert gateway.parts.admission.streams == 2
    link.send(msgspec.msgpack.encode(["first", "third"]))
    gateway.engines[0].script = [1]
    assert ask(gateway, "b").status_code == 200
    link.writer.is_closed = True  # As after the other end's answer to a close.
    gateway.pass_time(1)
    assert link.is_done


def test_a_running_process_follows_both_files(toy_folder, toy, tmp_path):
    teams, keys = write_teams(tmp_path / "teams.toml", a=["old"]), tmp_path / "keys"
    keys.write_text("lone-old\n")
    with ScriptedVllm(toy_folder, toy) as engine:
        options = ("--upstream", engine.url, "--teams", str(teams), "--api-key-file", str(keys))
        with tokenwire(*options) as server:
            server.ready()

            def accepted():
                names = ("old", "lone-old", "new", "lone-new")
                return [name for name in names if ask(server, name).status_code != 401]

            assert accepted() == ["old", "lone-old"]
            write_teams(teams, a=["new"])
            keys.write_text("lone-new\n")
            eventually(lambda: accepted() == ["new", "lone-new"])
