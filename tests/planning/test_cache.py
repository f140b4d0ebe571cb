import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidebranch.planning.cache import PrefixCache
from tests.planning.strategies import ints, sequences


def fill(cache, *sequences):
    for tokens in sequences:
        cache.begin_step()
        assert cache.reserve(ints(tokens)) is not None


@given(st.integers(1, 40), st.lists(st.lists(sequences, min_size=1, max_size=4), max_size=12))
def test_a_hit_returns_the_slots_of_that_prefix_and_no_slot_is_lost(capacity, steps):
    cache, holds = PrefixCache(range(5, 5 + capacity)), {}
    for step in steps:
        cache.begin_step()
        pinned = {}
        for tokens in step:
            prefixes = [tuple(tokens[: end + 1]) for end in range(len(tokens))]
            hit, slots = cache.match(ints(tokens)), cache.reserve(ints(tokens))
            assert cache.free_slots + cache.cached_tokens == capacity
            if slots is None:
                assert len({*pinned.values(), *prefixes}) > capacity
                break
            assert [holds[slot] for slot in slots[:hit]] == prefixes[:hit]
            for slot, prefix in zip(slots, prefixes, strict=True):
                assert 5 <= slot < 5 + capacity
                assert pinned.setdefault(slot, prefix) == prefix
                holds[slot] = prefix


def test_the_least_recently_used_prefix_goes_first():
    cache = PrefixCache(range(6))
    fill(cache, [1, 1], [2, 2], [3, 3], [1, 1], [4, 4])
    assert [cache.match(ints([token] * 2)) for token in (1, 2, 3, 4)] == [2, 0, 2, 2]


def test_a_shared_prefix_outlives_its_stale_continuation():
    cache = PrefixCache(range(6))
    fill(cache, [1, 2, 3, 4], [1, 2, 5], [7, 8, 9])
    assert (cache.match(ints([1, 2, 3, 4])), cache.match(ints([1, 2, 5]))) == (2, 3)


def test_held_tokens_outlive_any_pressure_until_they_are_let_go():
    cache = PrefixCache(range(8))
    fill(cache, [1, 2, 3])
    slots = cache.hold(ints([1, 2, 3]), spare=2)
    fill(cache, [1, 2, 9], [4, 4, 4], [5, 5, 5])
    assert (cache.match(ints([1, 2, 3])), cache.match(ints([4]))) == (3, 0)
    assert cache.can_hold(ints([1, 2, 7]), spare=2)
    assert not cache.can_hold(ints([1, 2, 7]), spare=3)

    cache.release(ints([1, 2, 3, 6]), slots, held=3)
    assert cache.reserve(ints([1, 2, 3, 6])).tolist() == slots[:4].tolist()
    assert cache.free_slots + cache.cached_tokens == 8


def send_singly(cache, prompts, length=100, opening=()):
    """Sends each prompt in a call of its own, and returns the number of tokens that were not cached."""
    missed = 0
    for prompt in prompts:
        tokens = ints([*opening, *[prompt] * length])
        cache.begin_call()
        missed += len(tokens) - cache.match(tokens)
        fill(cache, tokens)
    return missed


@pytest.mark.parametrize("seed", range(5))
def test_a_pool_grows_for_shuffled_batches_and_then_stops(seed):
    cache, chance, missed, sizes = PrefixCache(range(1 << 20), retained=2400), random.Random(seed), 0, []
    for first in range(0, 640, 64):
        missed += send_singly(cache, chance.sample(list(range(first, first + 64)) * 8, 512))
        sizes.append(cache.most_used)
    assert missed <= 1.02 * 640 * 100
    assert sizes[4] == sizes[-1] <= 4 * 64 * 100


def test_rare_repeats_and_short_common_openings_do_not_grow_a_pool():
    cache, chance = PrefixCache(range(1 << 20), retained=2400), random.Random(0)
    for _ in range(3000):
        prompt = chance.randrange(5000)
        send_singly(cache, [prompt] * 2, opening=[1, 1, 1, prompt % 40])
    assert cache.most_used <= 3 * 2400
