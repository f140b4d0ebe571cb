"""A reward shares its GPU with a trainer: what it takes, what it gives back, and what it does when there is none."""

import gc
import warnings

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch.benchmark.workloads import Pattern
from sidebranch.runtime import graphs, memory, streams
from testing import reference
from tests.cuda.models import JOB, ONE_LAYER, SMALL


def count_notices(caught):
    return sum(each.category is UserWarning for each in caught)


@pytest.fixture
def scalar(checkpoint, card):
    """Loads the reward, and gives it with a function that scores a job and compares that with transformers."""

    def load(sizes=ONE_LAYER, **options):
        with card.outside():
            folder = checkpoint(**sizes)
        reward = sidebranch.load(folder, dtype="float32", **options)

        def check(prompts=JOB[0], responses=JOB[1]):
            with card.outside():
                expected = reference.scalar_scores(folder, prompts, responses)
            np.testing.assert_allclose(reward.score(prompts, responses), expected, atol=1e-4)

        return reward, check

    return load


def test_the_pool_has_the_size_of_its_job(with_8b_kv, planned_only, card):
    reward, weights = sidebranch.load(with_8b_kv), card.used
    reward.score(" a" * 500, [f" {number}{' a' * 498}" for number in range(64)])
    assert 32_000 < reward.stats.computed_tokens < 34_000
    assert 500 << 17 < reward.engine.runners[0].pools.nbytes < card.peak - weights < 2 << 30


def test_old_prompts_do_not_make_the_pool_grow_for_ever(checkpoint, planned_only, card, monkeypatch):
    monkeypatch.setattr(memory, "_GPU_RETAINED_BYTES", 1)
    reward, sizes = sidebranch.load(checkpoint(**ONE_LAYER)), []
    job = Pattern("scalar", (60, 60), 2, (5, 5), (0, 0)).make(100)
    for first in range(0, 200, 10):
        reward.score(job.prompts[first : first + 10], job.responses[first : first + 10])
        sizes.append(reward.engine.runners[0].pools.nbytes)
    assert sizes[0] < sizes[4] == sizes[-1]


def test_the_parts_of_a_sum_divide_one_budget(with_8b_kv, planned_only, card):
    def limits(count):
        """The parts differ in `streams`, or they would share one pool."""
        parts = {f"part{each}": {"kind": "scalar", "model": with_8b_kv, "streams": not each} for each in range(count)}
        (reward := sidebranch.load({"kind": "sum", "part": parts})).score("a", ["b"])
        assert len(reward.engine.runners) == count
        return sum(runner.budget.cache_tokens for runner in reward.engine.runners)

    assert limits(2) == pytest.approx(limits(1), rel=0.02)


def test_the_pool_and_its_limit_grow_and_the_cache_stays(scalar, card, monkeypatch):
    monkeypatch.setattr(memory, "_SMALLEST_POOL", 1)
    monkeypatch.setattr(memory, "_GPU_CACHE_TOKENS", 8)
    reward, check = scalar(SMALL)
    [runner], first = reward.engine.runners, (["the river runs under a stone"], ["yes"])
    check(*first)
    size, limit, cold = runner.pools.nbytes, runner.budget.cache_tokens, reward.stats.computed_tokens
    check([first[0][0] + " blue" * limit], ["no"])
    assert runner.pools.nbytes > size
    assert runner.budget.cache_tokens > limit
    assert reward.stats.computed_tokens < reward.stats.input_tokens - 6
    before = reward.stats.computed_tokens
    check(*first)
    assert reward.stats.computed_tokens - before < cold - 6


def test_no_graph_outlives_the_pool_that_it_wrote(scalar, card, monkeypatch):
    monkeypatch.setattr(memory, "_SMALLEST_POOL", 1)
    reward, check = scalar()
    [runner] = reward.engine.runners
    for _ in range(3):
        check(["yes"], ["no"])
    replays, size = card.replays, runner.pools.nbytes
    check(["blue " * 100], ["yes"])
    assert 0 < replays < card.replays
    assert runner.pools.nbytes > size


def test_memory_that_a_trainer_has_cached_counts_as_free(checkpoint, planned_only, card, monkeypatch):
    reward, free = sidebranch.load(checkpoint(**ONE_LAYER)), [1 << 20]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free[-1], card.capacity))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free.append(card.capacity))
    reward.score("a", ["b"])
    assert reward.engine.runners[0].budget.step_tokens == 8192


@pytest.mark.parametrize("is_short", [False, True])
def test_a_capture_empties_torchs_cache_only_if_memory_is_short(card, monkeypatch, is_short):
    """A trainer's cached blocks can fill the card, and the allocator cannot free them during a capture."""
    emptied, total = [], torch.zeros(1, device="cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20 if is_short else 10 << 30, card.capacity))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(card.capture))
    stream = streams.open_stream(total.device)
    replay = stream.submit(lambda: graphs.cuda_capture()(lambda: total.add_(1))).result
    stream.submit(replay).wait()
    assert (total.item(), emptied) == (1, [None] if is_short else [])


def test_a_capture_that_runs_out_of_memory_ends(scalar, card, monkeypatch):
    def make_room(size):
        if card.capture:
            raise torch.OutOfMemoryError("CUDA out of memory")

    _, check = scalar()
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(card, "_make_room", make_room)
        with pytest.raises(sidebranch.ModelError, match="out of memory"):
            check()
    check(["a"], ["b"])
    assert torch.rand(2, device="cuda").is_cuda


def test_a_new_stream_waits_for_the_weights_to_load(card):
    weight = torch.ones(4, device="cuda").mul_(2)
    (launch := streams.open_stream(weight.device).submit(weight.sum)).wait()
    assert launch.result.item() == 8


def test_a_call_after_release_allocates_once_and_captures_nothing_for_a_short_job(scalar, card, monkeypatch):
    monkeypatch.setattr(memory, "_SMALLEST_POOL", 1)
    monkeypatch.setattr(graphs, "_EAGER_USES", 2)
    monkeypatch.setattr(memory, "_GPU_STEP", 48)
    (reward, check), weights, grown = scalar(), card.used, []
    monkeypatch.setattr(memory.Pools, "grow", lambda *sizes, grow=memory.Pools.grow: grown.append(grow(*sizes)))
    check()
    assert len(grown) > 1
    reward.release()
    assert card.used == weights
    grown.clear()
    check()
    assert (len(grown), card.captures) == (1, 0)


def test_out_of_memory_halves_the_step_and_then_fails_clearly(scalar, card, monkeypatch):
    monkeypatch.setattr(memory, "_GPU_STEP", 256)
    (reward, check), weights = scalar(graphs=False), card.used
    check()
    reward.release()
    # A trainer takes memory once the budget has been chosen.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (1 << 30, 1 << 30))
    card.capacity = weights + (card.peak - weights) // 2
    with pytest.warns(UserWarning, match="ran out of memory, and goes on in smaller steps") as caught:
        check()
    assert count_notices(caught) == 1
    assert reward.engine.runners[0].budget.step_tokens < 64
    reward.release()
    card.capacity = weights + 1000
    with pytest.raises(sidebranch.ModelError, match="even in the smallest"), warnings.catch_warnings(action="ignore"):
        check()
    card.capacity = 1 << 30
    check(["a"], ["b"])
    assert reward.engine.runners[0].budget.step_tokens == 256


def test_weights_that_cannot_come_back_fail_clearly_and_are_not_lost(scalar, card):
    reward, check = scalar()
    card.capacity, capacity = card.used // 2, card.capacity
    reward.release(weights=True)
    with pytest.raises(sidebranch.ModelError, match="out of memory"):
        check()
    card.capacity = capacity
    check(["a"], ["b"])


def test_a_failed_capture_falls_back_with_one_warning_and_leaves_the_process_sound(scalar, card, monkeypatch):
    (reward, check), bind = scalar(), graphs._run_on_buffers
    monkeypatch.setattr(graphs, "_run_on_buffers", lambda *work: bind(*work) or work[1].rows.tokens.tolist())
    with pytest.warns(UserWarning, match="without CUDA graphs .* a synchronisation") as caught:
        check()
    check()
    assert (count_notices(caught), card.replays, card.unowned_pools) == (1, 0, set())
    assert torch.rand(2, device="cuda").is_cuda
    reward.release()


def test_a_collection_cannot_destroy_a_graph_in_mid_capture(scalar, card, monkeypatch):
    (_, check), bind, states = scalar(), graphs._run_on_buffers, []
    monkeypatch.setattr(graphs, "_run_on_buffers", lambda *work: states.append(gc.isenabled()) or bind(*work))
    check()
    assert (set(states), gc.isenabled()) == ({False}, True)


def test_an_interrupt_in_mid_capture_reaches_the_caller_and_harms_no_later_call(scalar, card, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    _, check = scalar()
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "_run_on_buffers", interrupt)
        with pytest.raises(KeyboardInterrupt):
            check()
    check()
    assert card.replays
