"""A real Redis that pauses, restarts, fails over or refuses us."""

import contextlib
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from harness.scripted import ScriptedVllm
from harness.servers import eventually, free_port, redis_server, tokenwire
from tests.gateway.conversations.client import END, Client, user
from tests.support.sse import refusal

pytestmark = pytest.mark.tools


class Relay:
    """One address in front of a Redis. It can turn to another, and can lose a commit's answer."""

    def __init__(self, target):
        self.target = target
        self.at_commit = None
        """Called once, between Redis's answer to a commit and its delivery. False drops the link."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        hooks = []

        def ask(far):
            with contextlib.suppress(OSError):
                while data := near.recv(1 << 16):
                    if b"finish_reason" in data and self.at_commit:
                        hooks.append(self.at_commit)
                        self.at_commit = None
                    far.sendall(data)
                far.shutdown(socket.SHUT_WR)

        with contextlib.suppress(OSError), near:
            with socket.create_connection(("127.0.0.1", self.target)) as far:
                threading.Thread(target=ask, args=[far], daemon=True).start()
                while (data := far.recv(1 << 16)) and (not hooks or hooks.pop()()):
                    near.sendall(data)
                near.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def replicas(toy_folder, toy):
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(contextlib.closing(Relay(None)))
        engine = stack.enter_context(ScriptedVllm(toy_folder, toy))
        arguments = ["--upstream", engine.url, "--store", f"redis://127.0.0.1:{relay.port}"]
        gateways = [stack.enter_context(tokenwire(*arguments)) for _ in range(2)]
        yield relay, engine, [gateway.ready() for gateway in gateways]
        assert not any("Traceback" in gateway.log for gateway in gateways)


class Rig:
    """Two replicas with one conversation, behind a relay."""

    def __init__(self, stack, relay, engine, gateways):
        self.relay, self.engine, self._stack = relay, engine, stack
        self.one, self.two = (Client(gateway, "shared") for gateway in gateways)

    def new_redis(self, *arguments):
        self.server = self._stack.enter_context(redis_server(*arguments))
        self.redis = self._stack.enter_context(redis.Redis("127.0.0.1", self.server.port))
        self.relay.target = self.server.port

    def count_records(self):
        return sum(map(self.redis.llen, self.redis.scan_iter(_type="list")))

    def second_turn(self, meanwhile, **options):
        """Its response, when `meanwhile` is called as the engine works on it."""
        with ThreadPoolExecutor() as pool:
            self.engine.core_frozen = True
            turn = pool.submit(self.one.post, "a", "up", "b", **options)
            eventually(lambda: self.engine.running)
            meanwhile()
            self.engine.core_frozen = False
            return turn.result()


@pytest.fixture
def rig(stack, replicas, ids):
    rig = Rig(stack, *replicas)
    rig.engine.reset()
    rig.engine.script = [*ids("up"), END]
    return rig


@pytest.fixture
def begun(rig):
    rig.new_redis()
    assert rig.one.say("a") == "started"
    return rig


@pytest.mark.parametrize("stream", [False, True])
def test_a_commit_that_a_pause_delays_never_lands(begun, stream):
    response = begun.second_turn(lambda: begun.server.signal_all(signal.SIGSTOP), stream=stream)
    assert "store_down" in response.text and '"finish_reason":"' not in response.text
    begun.one.gateway.signal_all(signal.SIGSTOP)  # So that it can take nothing back.
    try:
        begun.server.signal_all(signal.SIGCONT)
        assert begun.two.shape() == begun.two.shape() == [1]
    finally:
        begun.one.gateway.signal_all(signal.SIGCONT)
    assert begun.two.say("a", "up", "b") == "extended"
    assert begun.one.shape() == [2]


def test_a_delete_that_a_pause_delays_never_lands(begun):
    begun.server.signal_all(signal.SIGSTOP)
    refusal(begun.one.request("DELETE"), 503)
    begun.server.signal_all(signal.SIGCONT)
    assert begun.two.shape() == begun.two.shape() == [1]


def test_a_commit_whose_answer_comes_too_late_is_withdrawn(begun):
    told = threading.Event()
    begun.relay.at_commit = lambda: told.wait(30)
    assert refusal(begun.one.post("a", "up", "b", n=2), 503).code == "store_down"
    told.set()
    assert begun.one.shape() == [1]
    eventually(lambda: begun.two.shape() == [1])
    assert begun.two.say("a", "up", "b") == "extended"


def test_a_gateway_that_exits_still_sends_its_withdrawals(begun, new_gateway):
    gateway = new_gateway([begun.engine], "--store", f"redis://127.0.0.1:{begun.relay.port}")
    told = threading.Event()

    def refuse_connections():
        begun.relay.target = free_port()
        return told.wait(30)

    begun.relay.at_commit = refuse_connections
    refusal(Client(gateway, "shared").post("a", "up", "b"), 503)
    told.set()
    assert Client(gateway, "shared").request("GET").status_code == 503
    gateway.signal_all(signal.SIGTERM)
    eventually(lambda: "withdrawals" in gateway.log, 30)
    begun.relay.target = begun.server.port
    assert (gateway.exit_code(), begun.two.shape()) == (0, [1])


def test_a_commit_whose_connection_breaks_is_stored_once(begun):
    begun.relay.at_commit = lambda: False
    assert begun.one.say("a", "up", "b") == "extended"
    assert (begun.two.shape(), begun.count_records()) == ([2], 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_turn_whose_client_leaves_during_the_commit_is_withdrawn(begun, stream):
    messages = [user("a"), {"role": "assistant", "content": "up"}, user("b")]
    body = json.dumps({"messages": messages, "stream": stream})
    head = f"POST {begun.one.path}/v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\n"
    raw = socket.create_connection(("127.0.0.1", begun.one.gateway.port))
    left = threading.Event()

    def leave():
        raw.close()
        begun.redis.config_set("maxmemory", 1)  # A withdrawal needs no room.
        for _ in range(2):  # The gateway has then seen the close.
            begun.one.gateway.status()
        left.set()
        return True

    begun.relay.at_commit = leave
    raw.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    assert left.wait(30)
    eventually(lambda: begun.two.shape() == [1])


def test_a_turn_fails_if_redis_restarts_empty(begun):
    def restart():
        begun.server.kill()
        begun.new_redis()

    assert refusal(begun.second_turn(restart), 409).code == "conversation_gone"
    assert begun.count_records() == 0
    assert begun.one.say("a", "up", "b") == "started"


def test_a_turn_fails_if_its_conversation_is_deleted_and_made_anew(begun):
    def replace():
        (key,) = begun.redis.scan_iter(_type="list")
        record = begun.redis.lpop(key)
        begun.redis.rpush(key, record[:20] + b"zzzz" + record[24:])

    assert refusal(begun.second_turn(replace), 409).code == "conversation_gone"
    assert begun.two.shape() == [1]


def test_a_failover_behind_one_address_fails_no_call(begun):
    old = begun.redis
    old.config_set("repl-diskless-sync-delay", 0)
    begun.new_redis("--replicaof", "127.0.0.1", begun.server.port, "--repl-diskless-load", "swapdb")
    eventually(lambda: begun.count_records() == 1, 30)
    begun.redis.replicaof("no", "one")
    begun.redis.config_set("repl-diskless-sync-delay", 60)  # So that nothing writes a dump.
    old.replicaof("127.0.0.1", begun.server.port)
    assert begun.one.say("a", "up", "b") == "extended"
    assert (begun.one.shape(), begun.count_records()) == ([2], 2)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--user", "default", "on", "nopass", "~tokenwire:conversation:*", "+@all", "-@dangerous"],
        ["--rename-command", "INFO", "hidden"],
    ],
    ids=["denied", "removed"],
)
def test_info_is_not_needed(rig, arguments):
    rig.new_redis(*arguments)
    assert [rig.one.say("a"), rig.two.say("a", "up", "b")] == ["started", "extended"]


@pytest.mark.parametrize("has_slots", [False, True])
def test_cluster_mode_is_refused(rig, tmp_path, has_slots):
    bus = ["--cluster-port", free_port()]
    rig.new_redis("--cluster-enabled", "yes", "--dir", tmp_path, *bus)
    if has_slots:
        rig.redis.execute_command("CLUSTER ADDSLOTSRANGE", 0, 16383)
        eventually(lambda: rig.redis.cluster("info")["cluster_state"] == "ok", 30)
    for response in (rig.one.post("a"), rig.one.request("GET"), rig.one.request("DELETE")):
        assert "cluster mode" in refusal(response, 503).message
