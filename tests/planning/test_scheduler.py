"""Plans are run on a stand-in model whose KV for a token is the whole prefix that ends in it."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidebranch.planning.budget import Budget
from sidebranch.planning.request import JobState, Readout, Request, next_token_request
from sidebranch.planning.scheduler import RecurrentScheduler, Scheduler, UnsharedScheduler
from sidebranch.planning.step import pack_into_tiles
from testing.reference import distinct_tokens
from tests.planning.strategies import LONGEST, assert_no_state_is_lost, ints, jobs, objects, run_states, states_of

plain_budgets = st.builds(Budget, step_tokens=st.integers(1, 30), cache_tokens=st.integers(LONGEST, 60))
recurrent_budgets = st.builds(Budget, st.integers(1, 30), st.integers(LONGEST, 60), states=st.integers(2, 8))
budgets = plain_budgets | recurrent_budgets


class Machine:
    def __init__(self, budget, scheduler_type=Scheduler):
        self.scheduler = (RecurrentScheduler if budget.states else scheduler_type)(budget)
        self.budget, self.kv, self.states, self.most_states = budget, {}, {0: ()}, 0
        self.cache, self.plans, self.finished = self.scheduler.cache, [], []

    def run(self, requests):
        self.plans, states = [], self.add(requests)
        self.drain()
        return [state.result.tolist() for state in states]

    def add(self, requests, job=None):
        self.scheduler.add(states := states_of(requests, job))
        return states

    def drain(self):
        for _ in range(10_000):
            if not self.scheduler.has_work:
                assert self.cache.free_slots + self.cache.cached_tokens == self.budget.cache_tokens
                assert_no_state_is_lost(self.cache, self.budget)
                return
            self.step()
        raise AssertionError("it hangs")

    @property
    def computed(self):
        return sum(len(plan.tokens) for plan in self.plans)

    def step(self):
        if plan := self.scheduler.schedule():
            self.plans.append(plan)
            self.scheduler.finish(plan, self.forward(plan))
        self.finished += self.scheduler.pop_finished()

    def forward(self, plan):
        assert 0 < len(plan.tokens) == len(set(plan.write_slots)) <= self.budget.step_tokens
        assert len(plan.paths) <= self.budget.path_entries
        self.kv = {slot: prefix for slot, prefix in self.kv.items() if slot in self.budget.cache_slots}
        paths = self.paths(plan, plan.runs)
        for path, token, position, slot in zip(paths, plan.tokens, plan.positions, plan.write_slots, strict=True):
            self.kv[slot] = (*(self.kv[path[-2]] if position else ()), token)
            assert (len(path) - 1, self.kv[path[-1]]) == (position, self.kv[slot])
        # Attention runs after all of the step's writes, and must still find every ancestor.
        for path in paths:
            assert [self.kv[slot] for slot in path] == [self.kv[path[-1]][: end + 1] for end in range(len(path))]
        if self.budget.states:
            assert run_states(plan, plan.tokens, self.states) == [self.kv[path[-1]] for path in paths]
            self.most_states = max(self.most_states, self.cache.states.cached_states)
        read_paths = self.paths(plan, plan.read_runs)
        assert read_paths == [paths[row] for row in plan.read_rows]
        prefixes = [self.kv[path[-1]] for path in read_paths]
        return {
            readout: objects((readout, prefixes[row], at) for row, at in zip(reads.rows, reads.targets, strict=True))
            for readout, reads in plan.reads.items()
        }

    @staticmethod
    def paths(plan, runs):
        with patch("sidebranch.planning.step._LEAST_SHARED_KEYS", 1):
            pieces, tiles = pack_into_tiles(runs, plan.paths, 3)
        assert sorted(at for first, stop, _ in tiles for at in range(first, stop)) == list(range(len(pieces)))
        for first, stop, shared in tiles:
            assert pieces[first:stop, 1].sum() <= 3
            assert shared <= pieces[first:stop, 2].min() + 1
            assert len({plan.paths[start : start + shared].tobytes() for start in pieces[first:stop, 3]}) == 1
        by_row = sorted(
            (row + offset, plan.paths[start : start + position + offset + 1].tolist())
            for row, length, position, start in pieces
            for offset in range(length)
        )
        assert [row for row, _ in by_row] == list(range(len(by_row)))
        return [path for _, path in by_row]


def expected(job):
    return [
        [
            (
                request.readout,
                tuple(request.tokens[: position + 1]),
                0 if request.targets is None else request.targets[at],
            )
            for at, position in enumerate(request.positions)
        ]
        for request in job
    ]


def read_last(tokens, prompt_length=0):
    return Request(ints(tokens), Readout.HEAD, range(len(tokens) - 1, len(tokens)), prompt_length)


@given(jobs, plain_budgets | st.builds(Budget, st.integers(1, 30), st.integers(LONGEST, 60), states=st.just(7)))
def test_a_cold_job_computes_each_distinct_token_once_under_any_budget(job, budget):
    machine = Machine(budget)
    assert machine.run(job) == expected(job)
    assert machine.computed == distinct_tokens(request.tokens.tolist() for request in job)


@given(st.lists(jobs, min_size=2, max_size=5), budgets)
def test_earlier_jobs_change_no_result(history, budget):
    machine = Machine(budget)
    for job in [*history, history[-1]]:
        assert machine.run(job) == expected(job)
        assert budget.states or machine.computed <= distinct_tokens(request.tokens.tolist() for request in job)


@given(st.lists(st.tuples(jobs, st.integers(0, 3), st.booleans()), min_size=2, max_size=5), budgets)
def test_jobs_that_join_and_leave_between_steps_change_no_other_jobs_results(arrivals, budget):
    machine, kept, every_job = Machine(budget), [], []
    for requests, steps, is_aborted in arrivals:
        every_job.append(job := JobState())
        states = machine.add(requests, job)
        for _ in range(steps):
            machine.step()
        machine.scheduler.abort(job) if is_aborted else kept.extend(states)
    machine.drain()
    assert [state.result.tolist() for state in kept] == expected(state.request for state in kept)
    assert all(machine.finished.count(state) == 1 for state in kept)
    assert sum(job.computed_tokens for job in every_job) == machine.computed


@given(jobs, st.integers(LONGEST, 40))
def test_an_unshared_scheduler_packs_each_distinct_sequence_whole(job, step_tokens):
    machine = Machine(Budget(step_tokens, step_tokens), UnsharedScheduler)
    assert machine.run(job) == expected(job)
    assert machine.computed == sum(map(len, {tuple(request.tokens) for request in job}))


def test_a_short_job_joins_the_steps_of_a_long_one_and_ends_first():
    machine = Machine(Budget(32, 100))
    machine.add([read_last([token] * 10) for token in range(100)])
    machine.step()
    [short] = machine.add([read_last([500] * 5)])
    machine.step()
    assert short in machine.finished
    assert len(machine.plans[-1].tokens) == 32


def test_long_jobs_that_evict_each_other_recompute_little():
    machine = Machine(Budget(8, 50))
    for job in range(3):
        machine.add([read_last([job] * 40 + [100 + response] * 5, prompt_length=40) for response in range(60)])
    machine.drain()
    assert 3 * 340 < machine.computed <= 1.25 * 3 * 340


def test_sorted_chunks_of_one_job_recompute_nothing_in_a_cache_of_one_sequence():
    # Token order is the reverse of text order here, so sorting by tokens would evict each prefix before its last use.
    prompts = [[900 - system] * 8 + [question] * 3 for system in range(4) for question in range(3)]
    machine, job = Machine(Budget(16, 12)), JobState()
    for first in range(0, len(prompts), 4):
        machine.add([read_last([*prompt, 7], len(prompt)) for prompt in prompts[first : first + 4]], job)
    machine.drain()
    assert machine.computed == distinct_tokens([*prompt, 7] for prompt in prompts)


@pytest.mark.parametrize("states", [0, 2])
def test_a_sibling_in_a_later_call_reuses_the_prompt(states):
    machine = Machine(Budget(100, 100, states=states))
    machine.run([read_last([*range(20), 50, 51], prompt_length=20)])
    machine.run([read_last([*range(20), 60, 61, 62], prompt_length=20)])
    assert machine.computed == 3


def test_a_recurrent_model_keeps_the_state_before_a_prompts_last_token_if_that_is_read():
    machine = Machine(Budget(100, 100, states=4))
    for token in (50, 60):
        machine.run([next_token_request(ints([*range(20), token, token]), 20, prompt_length=20)])
    assert machine.plans[0].positions.tolist() == [19, 20, 21]


def test_a_system_prompt_that_two_calls_share_gains_a_state():
    machine, computed = Machine(Budget(100, 200, states=4)), []
    for question in range(100, 106):
        machine.run([read_last([*range(20), question, question, 7], prompt_length=22)])
        computed.append(machine.computed)
    assert computed == [23, 23, 3, 3, 3, 3]


@pytest.mark.parametrize("count", [16, 256])
def test_forks_at_every_token_need_few_states(count):
    job = [read_last([0] * (5 + fork) + [1], prompt_length=5) for fork in reversed(range(count))]
    machine = Machine(Budget(4, 300, states=100))
    assert machine.run(job) == expected(job)
    assert machine.computed == distinct_tokens(request.tokens.tolist() for request in job)
    assert machine.most_states == 5, "the prompt's, and those of one step"


def test_a_cache_hit_stops_before_the_first_position_read():
    machine = Machine(Budget(100, 100))
    machine.run([read_last(range(20), prompt_length=20)])
    machine.run([next_token_request(ints(range(20)), 15)])
    assert machine.plans[0].positions.tolist() == list(range(14, 20))
    assert not set(machine.plans[0].write_slots) & set(machine.budget.cache_slots), "cached KV is never written again"


def test_tokens_that_nothing_extends_take_no_cache_slot():
    machine = Machine(Budget(100, 100))
    machine.run([read_last([1, 2, 3, *[token] * 10], prompt_length=2) for token in (4, 5)])
    assert machine.cache.cached_tokens == 3


def test_steps_are_filled_to_the_budget():
    machine = Machine(Budget(16, 100))
    machine.run([read_last([token] * 10) for token in range(5)])
    assert [len(plan.tokens) for plan in machine.plans] == [16, 16, 16, 2]


def test_many_short_branches_under_a_long_prompt_keep_the_path_table_bounded():
    budget, prompt = Budget(8, 1100), np.zeros(1000, np.int32)
    job = [read_last([*prompt, token]) for token in range(1, 20)]
    (scheduler := Scheduler(budget)).add(states_of(job))
    plans = list(iter(scheduler.schedule, None))
    assert max(len(plan.paths) for plan in plans) <= budget.path_entries < 8 * 1000
    assert sum(len(plan.tokens) for plan in plans) == 1019


def test_a_sequence_that_cannot_fit_the_cache_is_an_error_and_not_a_hang():
    with pytest.raises(ValueError, match="cannot fit"):
        Machine(Budget(4, 6)).run([read_last(range(20))])


def test_a_pool_that_is_never_idle_still_evicts_old_prompts():
    machine = Machine(Budget(step_tokens=4, cache_tokens=1000, retained_tokens=16))
    for prompt in range(100):
        machine.add([Request(ints([prompt] * 4), Readout.HEAD, [3], prompt_length=4)], JobState(submitted=1))
        if prompt > 2:
            machine.step()
            assert machine.scheduler.has_work
    assert len(machine.finished) == 97
    assert machine.cache.most_used <= 40
