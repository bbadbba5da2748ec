"""The rules of a store of replies, which the one in memory and the one in Redis both keep."""

import asyncio
import contextlib
import signal
import time

import pytest
import redis

from gateway.conversations import memory_replies
from gateway.conversations.conversations import Conversations
from gateway.conversations.stores import Seen, StoreLimits
from gateway.errors import ApiError
from harness.servers import eventually, redis_server

CAPACITY = 2_000_000
SIZE = 49_000
"""With what a store adds, replies have room for 19 of these."""
LIFETIME = 3600


def unlimited(size):
    return


class Rig:
    """Calls a gateway's stored replies from a test that has no event loop."""

    def __init__(self, runner, address, client=None):
        self.run, self.redis = runner.run, client
        self.conversations = Conversations(address, StoreLimits(CAPACITY, LIFETIME))
        self.replies, self.store = self.conversations.replies, self.conversations.store

    def keep(self, reply_id, parent="", owner="ann", size=SIZE):
        fields = {"messages": b"[]", "document:own": b"1", "document:text": b"x" * size}
        return self.run(self.replies.keep(owner, reply_id, parent, fields))

    def keep_all(self, reply_ids, **options):
        assert all(self.keep(reply_id, **options) for reply_id in reply_ids)

    def keep_chain(self, reply_ids, **options):
        for parent, reply_id in zip(["", *reply_ids], reply_ids, strict=False):
            assert self.keep(reply_id, parent, **options)

    def stored(self, reply_ids, owner="ann", name="text"):
        """Those of which any bytes are left. This renews none."""
        fields = self.run(
            self.store.replies.read(owner, reply_ids, [f"document:{name}"], unlimited)
        )
        return [reply_id for reply_id, found in zip(reply_ids, fields, strict=True) if found]

    def served(self, reply_ids, owner="ann"):
        wanted = [(reply_id, "text") for reply_id in reply_ids]
        return [found for found, _ in self.run(self.replies.documents(owner, wanted, unlimited))]

    def history(self, reply_id, owner="ann"):
        earlier = self.run(self.replies.earlier(owner, reply_id, unlimited))
        return earlier and len(earlier.replies)

    def delete(self, reply_id, owner="ann"):
        return self.run(self.replies.delete(owner, reply_id, ["own"]))

    def fill_with_conversations(self):
        """How many could start, and how many records they then took."""
        started, records = 0, 0
        with contextlib.suppress(ApiError):
            while True:
                self.run(self.store.check_room(f"bo:m:{started}"))
                self.run(self.store.append(f"bo:m:{started}", [bytes(SIZE)], Seen(), extends=False))
                started += 1
        with contextlib.suppress(ApiError):
            while True:
                name = f"bo:m:more{records}"
                self.run(self.store.append(name, [bytes(SIZE)], Seen(), extends=False))
                records += 1
        return started, records


@pytest.fixture(scope="module")
def server():
    with redis_server() as server:
        yield server


@pytest.fixture(params=["memory", pytest.param("redis", marks=pytest.mark.tools)])
def new_rig(request, stack):
    runner = stack.enter_context(asyncio.Runner())

    def new_rig():
        if request.param == "memory":
            return Rig(runner, "memory")
        port = request.getfixturevalue("server").port
        client = stack.enter_context(redis.Redis("127.0.0.1", port))
        client.config_set("maxmemory", 0)
        client.flushall()
        rig = Rig(runner, f"redis://127.0.0.1:{port}", client)
        stack.callback(lambda: runner.run(rig.conversations.close()))
        return rig

    return new_rig


@pytest.fixture
def rig(new_rig):
    return new_rig()


def named(letter, count):
    return [f"{letter}{number}" for number in range(count)]


def test_a_reply_belongs_to_its_owner(rig):
    rig.keep("a")
    assert (rig.served(["a"], "bo"), rig.history("a", "bo")) == ([], None)
    assert not rig.delete("a", "bo")
    assert not rig.keep("b", "a", owner="bo")
    assert rig.served(["a", "b", "no such id", ""]) == ["a"]


def test_the_least_recently_used_go_first(rig):
    old, new = named("a", 19), named("b", 3)
    rig.keep_all(old)
    rig.served(["a0"])
    rig.keep_all(new)
    assert rig.stored(old + new) == ["a0", *old[4:], *new]
    assert rig.replies.outcomes == {"stored": 22, "evicted": 3, "refused": 0, "failed": 0}


def test_a_chain_in_use_keeps_its_root_and_an_idle_one_goes_from_its_end(rig):
    live, idle = named("a", 4), named("b", 4)
    rig.keep_chain(live)
    rig.keep_chain(idle)
    rig.served(["a1", "a3", "a2"])
    rig.keep_all(named("c", 13))
    assert rig.stored(live + idle) == live + idle[:2]
    rig.keep_all(named("d", 3))
    assert rig.stored(live + idle) == live[:3]
    assert [rig.history("a2"), rig.history("a3")] == [3, None]


def test_a_key_cannot_push_another_below_an_equal_share(rig):
    anns, bos, cys = named("a", 19), named("b", 3), named("c", 40)
    rig.keep_all(anns)
    rig.keep_all(bos, owner="bo")
    rig.keep_all(cys, owner="cy")
    assert rig.stored(bos, "bo") == bos
    assert (rig.stored(anns), rig.stored(cys, "cy")) == (anns[-8:], cys[-8:])


def test_what_is_too_large_is_refused_and_evicts_nothing(rig):
    chain = named("a", 9)
    rig.keep_chain(chain)
    assert not rig.keep("long", "a8")
    assert not rig.keep("large", size=CAPACITY // 4)
    assert rig.stored([*chain, "long", "large"]) == chain


def test_a_reply_whose_parent_has_gone_is_refused(rig):
    rig.keep("a")
    rig.delete("a")
    assert not rig.keep("b", "a")


def test_a_replaced_reply_costs_only_its_last_size(rig):
    rig.keep("a")
    rig.keep_all(["b"] * 30, parent="a")
    assert rig.history("b") == 2
    assert rig.run(rig.store.replies.after("ann", "a", 9)) == ["b"]


def test_deleting_removes_all_that_no_later_reply_needs(rig):
    ids = ["a", "b", "c", "fork"]
    rig.keep_chain(ids[:3])
    rig.keep("fork", "a")
    assert [rig.delete("a"), rig.delete("b"), rig.delete("b")] == [True, True, False]
    assert rig.served(ids) == rig.stored(ids, name="own") == ["c", "fork"]
    assert [rig.history("b"), rig.history("c")] == [None, 3]
    rig.delete("c")
    assert rig.stored(ids) == ["a", "fork"]
    rig.delete("fork")
    assert rig.stored(ids) == []
    if rig.redis:
        assert {key.rpartition(b"-")[2] for key in rig.redis.scan_iter()} <= {b"clock", b"owners"}


def test_all_that_follow_a_reply_are_found_parents_first(rig):
    for reply_id, parent in {"a": "", "a1": "", "b": "a", "c": "a", "d": "b", "e": "a1"}.items():
        rig.keep(reply_id, parent)
    after = rig.store.replies.after
    assert [rig.run(after("ann", "a", most)) for most in (1, 9)] == [["b"], ["b", "c", "d"]]


def test_a_use_renews_the_lifetime_of_a_reply_and_those_before_it(rig, monkeypatch):
    ids, skipped = named("a", 3), []
    monkeypatch.setattr(memory_replies, "monotonic", lambda: time.monotonic() + sum(skipped))

    def skip(seconds):
        skipped.append(seconds)
        for key in rig.redis.keys() if rig.redis else ():
            assert rig.redis.ttl(key) > 0
            rig.redis.expire(key, rig.redis.ttl(key) - seconds)

    rig.keep_chain(ids)
    skip(LIFETIME * 2 // 3)
    rig.served(["a1"])
    skip(LIFETIME * 2 // 3)
    assert rig.served(ids) == ["a0", "a1"]
    rig.keep_all(named("b", 17))
    assert rig.replies.outcomes["evicted"] == 0
    skip(LIFETIME + 1)
    assert rig.served(ids) == rig.stored(ids) == []


def test_conversations_get_all_the_room_that_replies_held(new_rig):
    def fill(replies):
        rig = new_rig()
        if rig.redis:
            rig.redis.config_set("maxmemory", 6_000_000)
        rig.keep_all(replies)
        counts = rig.fill_with_conversations()
        assert rig.stored(replies) == []
        assert not rig.keep("late")
        assert rig.run(rig.store.read("bo:m:0", unlimited))
        return counts

    started, more = fill([])
    started_beside, more_beside = fill(named("a", 80))
    assert started > 20
    # Redis's own buffers vary by a record or two.
    assert started_beside >= started - 2
    assert started_beside + more_beside >= started + more - 2


def test_a_newer_format_is_refused(rig):
    rig.run(rig.store.replies.put("ann", "a", "", {"version": b"2", "document:text": b"1"}))
    with pytest.raises(ApiError, match="newer"):
        rig.served(["a"])


@pytest.mark.parametrize("new_rig", [pytest.param("redis", marks=pytest.mark.tools)], indirect=True)
def test_a_store_that_hangs_is_waited_for_only_once(rig, server):
    server.signal_all(signal.SIGSTOP)
    try:
        assert not rig.keep("first")
        with pytest.raises(StopIteration):  # It ends without ever waiting.
            rig.replies.keep("ann", "second", "", {}).send(None)
    finally:
        server.signal_all(signal.SIGCONT)
    eventually(lambda: rig.keep("third"))
    assert rig.replies.outcomes["failed"] >= 2
    assert rig.stored(["first", "second", "third"]) == ["third"]
