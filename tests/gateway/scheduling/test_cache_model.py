"""The model of a cache, beside one that keeps every id."""

import random
from collections import OrderedDict

import pytest

from gateway.scheduling import cache as cache_module
from gateway.scheduling.cache import CacheModel
from gateway.scheduling.sketch import common_bytes, tokens_in
from tests.support.scheduling import ids, ticket_of


def match(cache, prompt, **fields):
    return cache.match(ticket_of(prompt, **fields).sketch, len(prompt))


def enter(cache, prompt, owner="", output=0):
    return cache.enter(match(cache, prompt), ticket_of(prompt).sketch, len(prompt), output, owner)


def serve(cache, prompt, now=0, output=0):
    cache.leave(enter(cache, prompt), 0, output, now)


def sized(capacity):
    cache = CacheModel()
    cache.capacity = capacity
    return cache


@pytest.mark.parametrize("agreed", [0, 1, 63, 64, 128, 255, 256, 257, 1000, 65_535, 99_999])
def test_sketches_tell_a_common_prefix_to_two_percent(agreed):
    one = ids(1, 100_000)
    other = one[:agreed] + ids(2, 120_000 - agreed)
    told = tokens_in(common_bytes(ticket_of(one).sketch, ticket_of(other).sketch))
    assert agreed <= told <= agreed * 1.02


def test_a_shared_prefix_counts_once():
    cache = sized(100_000)
    for run in range(2, 7):
        serve(cache, ids(1, 8192) + ids(run, 1000))
    assert cache.working_set == 8192 + 5 * 1000


@pytest.mark.parametrize("other", [ids(1, 1024), ids(1, 2048)], ids=["same", "longer"])
def test_the_outputs_of_a_prompt_that_stays_in_use_do_not_add_up(other):
    cache = sized(100_000)
    enter(cache, ids(1, 1024))
    enter(cache, other)
    for now in range(100):
        cache.leave(enter(cache, ids(1, 1024), output=300), 300, 500, now)
    assert cache.working_set == len(other)


def test_another_salt_or_adapter_shares_nothing():
    cache = sized(100_000)
    serve(cache, ids(1, 1000))
    assert match(cache, ids(1, 1000)).cached == 1000
    assert match(cache, ids(1, 1000), cache_salt="a").known == 0
    assert match(cache, ids(1, 1000), adapter="a").known == 0


@pytest.mark.parametrize("rewritten", [0, 5, 1500])
def test_a_turn_extends_its_history_also_if_it_rewrites_the_end(rewritten):
    cache, first = sized(100_000), ids(1, 10_000)
    serve(cache, first, output=300)
    second = first[: 10_000 - rewritten] + ids(2, 3000)
    assert match(cache, second).is_next_turn
    serve(cache, second)
    assert cache.working_set == len(second)


def test_a_new_run_with_the_same_instructions_is_no_turn_of_the_last():
    cache = sized(100_000)
    serve(cache, ids(1, 8192) + ids(2, 4000))
    assert not match(cache, ids(1, 8192) + ids(3, 5000)).is_next_turn


def test_what_is_in_use_stays_and_an_evicted_history_is_still_known():
    cache = sized(2500)
    enter(cache, ids(1, 1000))
    serve(cache, ids(2, 1000))
    serve(cache, ids(3, 1500))
    assert match(cache, ids(1, 1000)).cached == 1000
    returning = match(cache, ids(2, 1200))
    assert (returning.known, returning.cached, returning.is_next_turn) == (1000, 0, True)


def test_a_history_that_is_given_up_on_is_cached_but_claims_no_room():
    cache = sized(10_000)
    serve(cache, ids(1, 1000), now=1)
    serve(cache, ids(2, 1000), now=3)
    cache.give_up_on(2)
    assert cache.working_set == 1000
    assert match(cache, ids(1, 1000))[3:6] == (1000, 1000, 0)


@pytest.mark.parametrize("seed", range(20))
def test_it_evicts_as_a_cache_of_single_ids_does(seed):
    """Below 128 ids a sketch is exact. Each prompt ends in an id of its own, or extends another."""
    chance, cache, naive = random.Random(seed), sized(200), OrderedDict()
    prompts = [[]]
    for now in range(200):
        base = chance.choice(prompts)
        if len(base) > 100 or chance.random() < 0.3:
            base = base[: len(base) // 2]
        prompt = base + ids(now + 1, chance.randint(1, 25))
        prompts = [*prompts[-15:], prompt]
        prefixes = [tuple(prompt[:end]) for end in range(len(prompt), 0, -1)]
        found = match(cache, prompt)
        assert found.cached == sum(prefix in naive for prefix in prefixes)
        if found.is_next_turn and found.agreed_bytes < found.last.start + len(found.last.samples):
            prompts.pop()  # The model drops an end that is rewritten, where a cache lets it age.
            continue
        serve(cache, prompt, now)
        for prefix in prefixes:
            naive[prefix] = naive.pop(prefix, None)
        while len(naive) > 200:
            naive.popitem(last=False)


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_requests_leaves_nothing_counted_and_bounded_memory(seed, monkeypatch):
    monkeypatch.setattr(cache_module, "MAX_BYTES", 20_000)
    chance, cache = random.Random(seed), sized([0, 3000][seed % 2])
    prompts, running = [[1]], []
    for now in range(600):
        if running and (len(running) > 5 or chance.random() < 0.5):
            segment, output = running.pop(chance.randrange(len(running)))
            cache.leave(segment, output, chance.randint(0, 99), now)
        else:
            base = chance.choice(prompts)
            kept = chance.choice([len(base), chance.randint(1, len(base))])
            prompts = [*prompts[-20:], base[:kept] + ids(now + 1, chance.choice([0, 3, 300]))]
            output = chance.randint(0, 99)
            running.append((enter(cache, prompts[-1], chance.choice("ab"), output), output))
        cache.give_up_on(now - chance.choice([5, 500]))
        assert cache.working_set == sum(cache.by_owner.values()) >= 0
    for segment, output in running:
        cache.leave(segment, output, 0, 600)
    cache.give_up_on(601)
    assert cache.working_set == 0 and not cache.by_owner

    def size(segment):
        return sum(500 + len(child.samples) + size(child) for child in segment.children.values())

    assert size(cache._root) <= 20_000


def test_a_cleared_cache_knows_only_what_is_in_use():
    cache = sized(10_000)
    for run in range(2, 9):
        serve(cache, ids(1, 1024) + ids(run, 2048))
    running = enter(cache, ids(1, 1024) + ids(9, 1024))
    cache.clear()
    assert [match(cache, ids(1, 1024) + ids(run, 2048)).known for run in (2, 8)] == [1024, 1024]
    assert cache.working_set == 2048
    cache.leave(running, 0, 0, 0)
    cache.clear()
    assert (cache.working_set, match(cache, ids(1, 1024)).known) == (0, 0)
