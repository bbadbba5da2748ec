"""What one conversation, one key and one reader may take, in either store."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.chat.messages import Message
from gateway.chat.rendering.base import Prompt
from gateway.conversations.conversations import Conversations
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.recorder import SampledReply
from gateway.conversations.stores import MAX_RECORDS, Seen, StoreLimits
from gateway.conversations.turns import make_withdrawal
from gateway.errors import ApiError, disconnected
from harness.servers import eventually, redis_server
from tests.gateway.conversations.client import END, Client
from tests.support.sse import refusal

KEYS = ("--api-key", "ann", "--api-key", "bo")


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.tools)])
def store(request, stack):
    """Makes a store, and gives its option."""

    def make(*arguments):
        if request.param == "memory":
            return ()
        return "--store", f"redis://127.0.0.1:{stack.enter_context(redis_server(*arguments)).port}"

    return make


@pytest.fixture
def engine(new_engine, ids):
    engine = new_engine()
    engine.script = [*ids("up"), END]
    return engine


def fill(gateway, key, letters):
    """Starts conversations until the store refuses one, and then grows them as far as it lets."""
    clients = []
    while (client := Client(gateway, key=key)).post("x" * letters).status_code == 200:
        clients.append(client)
        assert len(clients) < 500, "New conversations met no limit"
    assert refusal(client.post("a"), 503).code == "store_full"
    for client in clients:
        while (response := client.post("y" * letters)).status_code == 200:
            pass
        if response.status_code == 503:
            return clients
    raise AssertionError("Live conversations met no limit")


def test_choices_store_their_prompt_once(engine, new_gateway, store):
    client = Client(new_gateway([engine], *store(), "--conversation-bytes", 16 * 100_000))
    client.say("x" * 3000, n=128)  # 12 kB of prompt
    sample = engine.last["token_ids"] + engine.script
    assert [b["token_ids"] for b in client.request("GET").json()["branches"]] == [sample] * 128
    for text in "bc":
        assert client.say("x" * 3000, "up", text) == "extended"
        assert engine.last["token_ids"][: len(sample)] == sample


def test_overlapping_turns_keep_to_the_size_limit(engine, new_gateway, store):
    where = store()
    arguments = [*where, "--conversation-bytes", 16 * 10_000]
    gateways = [new_gateway([engine], *arguments) for _ in range(2 if where else 1)]
    clients = [Client(gateway, "one") for gateway in gateways]
    engine.core_frozen = True
    with ThreadPoolExecutor(8) as pool:
        turns = [pool.submit(clients[i % len(clients)].post, "x" * 1000) for i in range(8)]
        eventually(lambda: engine.running == 8)
        engine.core_frozen = False
    assert sorted(turn.result().status_code for turn in turns) == [200] * 2 + [413] * 6
    assert clients[0].shape() == [1, 1]
    assert refusal(clients[0].post("x" * 1000), 413).code == "conversation_too_large"
    assert len(engine.requests) == 8


def test_a_conversation_has_a_limit_on_replies(store):
    async def run(conversations):
        name = ":model:id"
        turn = OpenTurn(prompt=Prompt([1], ""), asked=b"", prefill=None, branched_because=None)
        choice = SampledReply(Message("assistant", ()), [2], [0.0], "stop")
        records = turn.records([choice] * MAX_RECORDS)
        for start in range(0, MAX_RECORDS, 1024):
            batch = records[start : start + 1024]
            await conversations.store.append(name, batch, Seen.of(records[:start]), extends=False)
        with pytest.raises(ApiError, match="65536 replies"):
            await conversations.store.append(name, [make_withdrawal("a")], Seen(), extends=False)
        async with conversations.reading(name, lambda size: None) as (tree, _):
            await conversations.close()
            return len(tree.leaves())

    address = "".join(store()[1:]) or "memory"
    assert asyncio.run(run(Conversations(address, StoreLimits(1 << 30, 3600)))) == MAX_RECORDS


def test_building_a_tree_stops_when_its_client_leaves():
    checks = []

    def hold(size):
        checks.append(size)
        if len(checks) == 10:
            raise disconnected()

    async def run(conversations):
        records = [make_withdrawal("a")] * 1000
        await conversations.store.append(":model:id", records, Seen(), extends=False)
        async with conversations.reading(":model:id", hold):
            pass

    with pytest.raises(ApiError, match="left"):
        asyncio.run(run(Conversations("memory", StoreLimits(1 << 30, 3600))))


def test_one_key_cannot_fill_the_store(engine, new_gateway, store):
    gateway = new_gateway([engine], *store(), *KEYS, "--conversation-bytes", 400_000)
    live = Client(gateway, key="bo")
    live.say("a")
    hoard = fill(gateway, "ann", 2000)
    assert live.say("a", "up", "b" * 2000) == "extended"
    assert Client(gateway, key="bo").say("a" * 2000) == "started"
    for client in hoard:
        assert client.request("DELETE").status_code == 204
    assert len(fill(gateway, "ann", 2000)) == len(hoard)


@pytest.mark.tools
def test_one_key_cannot_fill_a_redis(engine, new_gateway):
    with redis_server("--maxmemory", "4mb") as redis:
        gateway = new_gateway([engine], "--store", f"redis://127.0.0.1:{redis.port}", *KEYS)
        live = Client(gateway, key="bo")
        live.say("a")
        fill(gateway, "ann", 3900)
        assert live.say("a", "up", "b" * 2000) == "extended"
        assert Client(gateway, key="bo").say("a" * 2000) == "started"


def test_what_expires_leaves_a_keys_share_and_fails_its_turn(engine, new_gateway, store):
    options = ("--conversation-bytes", 200_000, "--conversation-timeout", 2)
    gateway = new_gateway([engine], *store(), *KEYS, *options)
    kept, lost = Client(gateway, key="ann"), Client(gateway, key="bo")
    kept.say("a")
    lost.say("a")
    script = engine.script
    slow = [[3.0, *script]]
    engine.script = lambda _: slow.pop() if slow else script
    with ThreadPoolExecutor() as pool:
        turn = pool.submit(lost.post, "a", "up", "b")
        eventually(lambda: not slow)
        while Client(gateway, key="ann").post("x" * 2500).status_code == 200:
            assert kept.shape() == [1]
        eventually(lambda: kept.shape() and Client(gateway, key="ann").post("a").is_success, 30)
        assert refusal(turn.result(), 409).code == "conversation_gone"


def test_readers_count_in_the_budget_until_they_leave(engine, new_gateway, store):
    engine.context = 100_000
    gateway = new_gateway([engine], *store(), "--max-buffered-bytes", 32 << 20)
    client = Client(gateway)
    samples = []
    for letter in "vwxyz":  # Over a megabyte, which Redis gives in pages.
        client.say(letter * 80_000, n=4)
        samples += [engine.last["token_ids"] + engine.script] * 4
    branches = client.request("GET").json()["branches"]
    assert [branch["token_ids"] for branch in branches] == samples
    readers, statuses = [], []
    for _ in range(16):
        readers.append(reader := socket.socket())
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        reader.connect(("127.0.0.1", gateway.port))
        reader.sendall(f"GET {client.path} HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n".encode())
        statuses.append(reader.recv(12)[-3:])
    assert statuses[0] == b"200" and statuses[-1] == b"503"
    assert Client(gateway).say("a") == "started"
    for reader in readers:
        reader.close()
    eventually(lambda: gateway.log.count('"outcome":"disconnected"') == statuses.count(b"200"))
    assert client.say("z" * 80_000, "up", "b") == "extended"
