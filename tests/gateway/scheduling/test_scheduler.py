"""Single decisions, on engines whose reports a test writes."""

import pytest

from gateway.engines.base import CacheReport
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.timing import Timing
from tests.support.scheduling import StatedEngine, ids, ticket_of

CAPACITY = 100_000


class Pool:
    """A scheduler whose engines have just lost histories, unless they really kept them."""

    def __init__(self, engines=1, max_hold=480, kept=False, weights=None):
        self.scheduler, self.now, self._kept = Scheduler(max_hold, weights=weights), 0, kept
        self.engines = [StatedEngine(f"engine-{index}") for index in range(engines)]
        for engine in self.engines:
            engine.report = CacheReport(CAPACITY, 0, 0, 0)
        self.scheduler.observe(self.engines, 0)
        for index, engine in enumerate(self.engines):
            for turn in range(12):  # Six runs of a fifth of the cache each, twice.
                ticket = ticket_of(ids(900 + 10 * index + turn % 6, 20_000))
                self.scheduler.place(ticket, [engine], self.now, may_wait=False)
                self._prefill(ticket, ticket.length if kept and turn > 5 else 0)
                self.now += 1
                self.scheduler.end(ticket, self.now, 0, None)
        self.now += 100  # Those have ended.
        self.scheduler.observe(self.engines, self.now)

    def _prefill(self, ticket, cached):
        self.scheduler.begin(ticket, self.now)
        old = ticket.engine.report
        counts = old.prompt_tokens + ticket.length, old.cached_tokens + cached
        ticket.engine.report = CacheReport(CAPACITY, *counts, 1)
        self.scheduler.observe(self.engines, self.now)

    def send(self, name, length, may_wait=True, **fields):
        ticket = ticket_of(ids(name, length), **fields)
        self.scheduler.place(ticket, self.engines, self.now, may_wait=may_wait)
        return ticket

    def fill(self, **fields):
        """Requests that leave room for 5,000 tokens on each engine, and are still prefilling."""
        return [self.send(100 + i, 20_000, **fields) for i in range(4 * len(self.engines))]

    def end(self, ticket):
        self.scheduler.end(ticket, self.now, 0, None)

    def released(self, after=0, **options):
        self.now += after
        return list(iter(lambda: self.scheduler.release(self.engines, self.now, **options), None))


def test_a_prompt_that_would_evict_waits_until_a_history_has_ended():
    pool = Pool()
    first, *_ = pool.fill()
    held = pool.send(1, 20_000)
    assert held.engine is None
    pool.end(first)
    assert pool.released(after=1) == []  # Its next turn may be on its way.
    assert pool.released(after=20) == [held]


def test_a_cached_turn_goes_past_the_queue_however_much_it_adds():
    pool = Pool()
    first, *_ = pool.fill()
    assert pool.send(1, 20_000).engine is None
    pool.end(first)
    assert pool.send(100, 50_000).engine is not None


@pytest.mark.parametrize("options", [{"kept": True}, {"max_hold": 0}])
def test_nothing_is_held_if_the_engine_keeps_more_than_it_states_or_holding_is_off(options):
    pool = Pool(**options)
    pool.fill()
    assert pool.send(1, 20_000).engine is not None


def test_a_request_that_may_not_wait_never_does():
    pool = Pool()
    pool.fill()
    assert pool.send(1, 20_000, may_wait=False).engine is not None


def test_an_engine_with_nothing_to_do_takes_a_request_whatever_that_evicts():
    pool = Pool()
    running = pool.fill()
    first, _ = pool.send(1, 20_000), pool.send(2, 20_000)
    for ticket in running:
        pool.end(ticket)
    assert pool.released() == [first]


def test_an_engine_whose_report_is_lost_holds_nothing():
    pool = Pool()
    pool.fill()
    held = pool.send(1, 20_000)
    pool.engines[0].report = None
    pool.scheduler.observe(pool.engines, pool.now)
    assert pool.released() == [held]


def test_nothing_waits_beyond_the_longest_hold():
    pool = Pool()
    pool.fill()
    held = pool.send(1, 20_000, priority=9)
    assert pool.scheduler.next_deadline == pool.now + 480
    pool.now += 1
    pool.send(2, 20_000)
    assert pool.released(after=478.9) == []
    assert pool.released(after=0.2) == [held]


def test_the_order_is_by_priority_and_then_by_arrival():
    pool = Pool()
    running = pool.fill()
    held = [pool.send(i + 1, 20_000, priority=priority) for i, priority in enumerate([0, 0, -1])]
    for ticket, expected in zip(running, [held[2], held[0], held[1]], strict=False):
        pool.end(ticket)
        assert pool.released(after=20) == [expected]


def test_a_small_prompt_passes_a_large_one_that_does_not_fit():
    pool = Pool()
    first, *_ = pool.fill()
    large, small = pool.send(1, 60_000), pool.send(2, 15_000)
    assert pool.send(3, 4000).engine is not None
    pool.end(first)
    assert pool.released(after=20) == [small] and large.engine is None


def test_another_key_gets_its_share_at_once_and_no_more():
    pool = Pool()
    pool.fill(owner="rollouts")
    assert all(pool.send(i + 1, 20_000, owner="rollouts").engine is None for i in range(50))
    chats = [pool.send(60 + i, 20_000, owner="chat") for i in range(3)]
    assert [ticket.engine is not None for ticket in chats] == [True, True, False]


def test_room_goes_to_teams_by_their_weights_as_they_are_now():
    weights = {}
    pool = Pool(weights=weights)
    running = pool.fill(owner="light")
    running += [pool.send(200 + i, 20_000, may_wait=False, owner="heavy") for i in range(4)]
    held = [pool.send(300 + i, 2_000, owner=("light", "heavy")[i % 2]) for i in range(100)]
    assert all(ticket.engine is None for ticket in held)
    weights["heavy"] = 3
    for ticket in running:
        pool.end(ticket)
    owners = [ticket.owner for ticket in pool.released(after=20)]
    assert owners.count("heavy") / owners.count("light") == pytest.approx(3, abs=0.2)


def test_a_retry_keeps_its_place_and_its_deadline_once():
    pool = Pool()
    first, *_ = pool.fill()
    attempt, due = pool.send(1, 20_000), pool.now + 480
    pool.now += 60
    later = pool.send(2, 20_000)
    pool.end(attempt)
    retry = pool.send(1, 20_000)
    assert pool.scheduler.next_deadline == due
    pool.end(first)
    assert pool.released(after=20) == [retry] and later.engine is None


def test_the_choices_of_one_prompt_go_together():
    pool = Pool()
    first, *_ = pool.fill()
    choices = [pool.send(1, 20_000) for _ in range(4)]
    pool.end(first)
    assert pool.released(after=20) == choices


@pytest.mark.parametrize("index", range(3))
def test_a_held_request_goes_to_whichever_engine_first_has_room(index):
    pool = Pool(engines=3)
    running = pool.fill()
    held = pool.send(1, 20_000)
    assert held.engine is None
    pool.end(next(ticket for ticket in running if ticket.engine is pool.engines[index]))
    assert pool.released(after=20) == [held] and held.engine is pool.engines[index]


def test_an_engine_that_joins_takes_the_queue():
    pool = Pool()
    pool.fill()
    held = [pool.send(i + 1, 20_000) for i in range(2)]
    pool.engines.append(StatedEngine("new"))
    assert pool.released() == held and {ticket.engine.name for ticket in held} == {"new"}


def test_an_idle_engine_takes_a_request_from_behind_one_whose_adapter_it_lacks():
    pool = Pool(engines=2)
    busy, idle = pool.engines
    busy.adapters = ["tuned"]
    running = pool.fill()
    for name in range(2, 100):
        tuned = ticket_of(ids(name, 6000), adapter="tuned")
        pool.scheduler.place(tuned, [busy], pool.now, may_wait=True)
    plain = pool.send(200, 20_000)
    for ticket in running:
        if ticket.engine is idle:
            pool.end(ticket)
    assert pool.released() == [plain] and plain.engine is idle


def test_a_request_comes_back_with_no_engine_once_its_adapter_is_gone():
    pool = Pool()
    pool.engines[0].adapters = ["tuned"]
    pool.fill()
    held = pool.send(1, 20_000, adapter="tuned")
    assert pool.released() == []
    pool.engines[0].adapters = []
    assert pool.released() == [held] and held.engine is None


def test_the_working_set_counts_what_runs_and_what_is_held():
    pool = Pool()
    pool.fill()
    for _ in range(3):
        pool.send(1, 50_000)
    assert pool.scheduler.figures() == (3, 130_000, CAPACITY)


def test_a_prefill_that_a_pause_interrupted_is_not_timed():
    timing = Timing()
    for is_interrupted, started in ((False, 0), (True, 8)):
        timing.advance(started, 10)
        timing.start(is_cold=True)
        timing.note_pause(is_interrupted)
        timing.advance(started + (800 if is_interrupted else 8), 10)
        timing.note_pause(False)
        timing.end_prefill(started, is_cold=True, is_done=True)
    assert timing.cold_seconds == 1
