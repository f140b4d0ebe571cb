"""Plans are run on a stand-in model whose KV for a token is the whole prefix that ends in it, adapters included.

Its three streams run their steps in any order that the hazards allow.
"""

from collections import Counter, deque
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidebranch.planning import decode_step, generation
from sidebranch.planning.budget import Budget
from sidebranch.planning.decode_step import ON_DEVICE, cut_into_segments, find_spans, random_keys
from sidebranch.planning.request import TOKEN_BITS, Generation, JobState, Readout, Stopping
from sidebranch.planning.scheduler import RecurrentScheduler, Scheduler
from sidebranch.planning.step import Phase
from sidebranch.runtime.streams import conflict
from testing.reference import distinct_tokens
from tests.planning.strategies import (
    LONGEST,
    assert_no_state_is_lost,
    ints,
    jobs,
    objects,
    run_states,
    sequences,
    states_of,
)

SCORE, PREFILL, DECODE = Phase
MOST_NEW, STOP, CLOSING = 7, 4, 9


@st.composite
def generations(draw):
    tokens, adapter = draw(sequences), draw(st.integers(0, 2))
    return Generation(ints(tokens), draw(st.integers(0, 3)), adapter, draw(st.integers(0, len(tokens) - 1)))


stoppings = st.builds(
    Stopping, st.integers(1, MOST_NEW), st.integers(0, 3), st.just(frozenset([STOP])), st.sampled_from([None, CLOSING])
)
sizes = st.integers(1, 30), st.integers(LONGEST + MOST_NEW + 1, 80), st.integers(1, 5)
budgets = st.builds(Budget, *sizes, st.just(0) | st.integers(3, 12))


def next_token(prefix, key, may_stop):
    return hash((prefix, int(key))) % (STOP + bool(may_stop))


def head(prefix):
    return float(hash(prefix) % 1000)


def keyed(request, tokens):
    return tuple((int(token), request.adapter * (at >= request.adapter_start)) for at, token in enumerate(tokens))


def alone(request, stopping):
    """Returns a sequence's tokens, where its text ends, and its head's value."""
    tokens = request.tokens.tolist()
    for count in range(stopping.max_new_tokens):
        [key] = random_keys([request.seed], ints([len(tokens) - 1]))
        tokens.append(next_token(keyed(request, tokens), key, count >= stopping.min_new_tokens))
        if tokens[-1] == STOP:
            break
    text_end = len(tokens) - (tokens[-1] == STOP)
    if stopping.closing_token is None:
        return tokens, text_end, None
    return [*tokens[:text_end], CLOSING], text_end, head(keyed(request, [*tokens[:text_end], CLOSING]))


class Machine:
    def __init__(self, budget, stopping, chance=None):
        self.scheduler = (RecurrentScheduler if budget.states else Scheduler)(budget, stopping)
        self.budget, self.chance, self.states = budget, chance, {0: ()}
        self.streams = [deque(), deque(), deque()]
        self.kv, self.last, self.plans, self.finished = {}, {}, [], []

    def add(self, requests, job=None):
        self.scheduler.add(states := states_of(requests, job))
        return states

    def run(self, requests=()):
        states, cache = self.add(requests), self.scheduler.cache
        for _ in range(20_000):
            if not (self.scheduler.has_work or any(self.streams)):
                assert cache.free_slots + cache.cached_tokens == self.budget.cache_tokens
                assert cache.can_hold(ints([]), self.budget.cache_tokens)
                assert_no_state_is_lost(cache, self.budget)
                return states
            self.step()
        raise AssertionError("it hangs")

    def step(self):
        """With no `chance`, each step runs as soon as it is planned."""
        if not self.chance:
            if plan := self.launch(Phase):
                self.finish(plan.phase)
        elif self.chance.random() < 0.4:
            self.finish(self.chance.randrange(3))
        else:
            self.launch([Phase(self.chance.randrange(3))])
        self.finished += self.scheduler.pop_finished()

    def launch(self, phases):
        if plan := self.scheduler.schedule(phases):
            self.plans.append(plan)
            after = [max((at for at, old, _ in steps if conflict(old, plan)), default=0) for steps in self.streams]
            self.streams[plan.phase].append((len(self.plans), plan, after))
        return plan

    def finish(self, phase):
        if not self.streams[phase]:
            return
        _, plan, after = self.streams[phase][0]
        for other, last in enumerate(after):
            while other != phase and self.streams[other] and self.streams[other][0][0] <= last:
                self.finish(other)
        self.streams[phase].popleft()
        self.scheduler.finish(plan, self.decode(plan) if phase == DECODE else self.read(plan))

    def forward(self, plan, tokens, paths):
        for path, token, adapter, slot in zip(paths, tokens, plan.adapters, plan.write_slots, strict=True):
            self.kv[slot] = (*(self.kv[path[-2]] if len(path) > 1 else ()), (int(token), int(adapter)))
            assert self.kv[path[-1]] == self.kv[slot]
        for path, position in zip(paths, plan.positions, strict=True):
            assert [self.kv[slot] for slot in path] == [self.kv[path[-1]][: end + 1] for end in range(position + 1)]
        prefixes = [self.kv[path[-1]] for path in paths]
        assert not self.budget.states or run_states(plan, [each[-1] for each in prefixes], self.states) == prefixes
        return prefixes

    def read(self, plan):
        paths = [plan.paths[start : start + at + row + 1] for _, rows, at, start in plan.runs for row in range(rows)]
        prefixes = self.forward(plan, plan.tokens, paths)
        return {
            name: objects(prefixes[plan.read_rows[row]] for row in reads.rows) for name, reads in plan.reads.items()
        }

    def decode(self, plan):
        indices = plan.batch_indices.tolist()
        assert len(plan.tokens) == len(set(indices)) <= self.budget.decode_rows
        assert max(indices) < self.budget.batch_indices
        assert len(plan.paths) <= self.budget.path_entries
        tokens = [
            self.last[at] if token == ON_DEVICE else token for token, at in zip(plan.tokens, indices, strict=True)
        ]
        prefixes = self.forward(plan, tokens, paths_of(cut_into_segments(plan.spans, 2, 3, 16), plan.paths))
        for index, history in (plan.joined.by_batch_index() if plan.joined else {}).items():
            assert history.tolist() == [
                token | adapter << TOKEN_BITS for token, adapter in prefixes[indices.index(index)]
            ]
        sampled = list(map(next_token, prefixes, plan.random_keys, plan.may_stop))
        self.last |= dict(zip(indices, sampled, strict=True))
        heads = np.array([[head(prefixes[row])] for row in plan.head_rows])
        return {Readout.NEXT_TOKEN: ints(sampled), Readout.HEAD: heads}

    def rows(self, phase):
        return [len(plan.tokens) for plan in self.plans if plan.phase == phase]


def result_of(state):
    return state.result.tokens.tolist(), state.result.text_end, state.result.head_value


def paths_of(segments, paths):
    """Returns each row's slots, from segments that must cover its positions once, in distinct parts."""
    parts = {}
    for first, rows, start, stop, path, part in segments.tolist():
        for row in range(first, first + rows):
            assert 0 <= part < 16
            assert part not in parts.setdefault(row, {})
            parts[row][part] = paths[path + start : path + stop].tolist()
    return [[slot for part in sorted(parts[row]) for slot in parts[row][part]] for row in range(len(parts))]


@given(
    st.lists(generations(), min_size=1, max_size=10),
    jobs,
    stoppings,
    budgets,
    st.integers(1, 9),
    st.randoms(use_true_random=True),
)
def test_any_budget_and_any_order_give_each_sequence_its_result(requests, job, stopping, budget, reservation, chance):
    machine = Machine(budget, stopping, chance)
    with patch.object(generation, "_RESERVATION", reservation), patch.object(decode_step, "_SHORTEST_SHARED", 2):
        reads, states = machine.add(job), machine.run(requests)
    assert list(map(result_of, states)) == [alone(request, stopping) for request in requests]
    for state in reads:
        tokens, positions = state.request.tokens, state.request.positions
        assert state.result.tolist() == [tuple((int(token), 0) for token in tokens[: at + 1]) for at in positions]
    assert Counter(machine.finished) == Counter([*reads, *states])
    assert states[0].job.finished == pytest.approx(len(requests))
    assert states[0].job.computed_tokens == sum(machine.rows(PREFILL) + machine.rows(DECODE))


@given(
    st.lists(st.lists(generations(), min_size=1, max_size=6), min_size=2, max_size=2),
    stoppings,
    budgets,
    st.integers(0, 30),
    st.randoms(use_true_random=True),
)
def test_aborting_a_job_at_any_time_frees_its_slots_and_changes_no_other(two_jobs, stopping, budget, steps, chance):
    machine, aborted = Machine(budget, stopping, chance), JobState()
    machine.add(two_jobs[0], aborted)
    states = machine.add(two_jobs[1])
    with patch.object(generation, "_RESERVATION", 3):
        for _ in range(steps):
            machine.step()
        machine.scheduler.abort(aborted)
        computed = aborted.computed_tokens
        machine.run()
    assert list(map(result_of, states)) == [alone(request, stopping) for request in two_jobs[1]]
    assert aborted.computed_tokens == computed


def test_a_short_job_is_admitted_before_a_long_ones_queue_is_empty():
    machine = Machine(Budget(1000, 1000, 4), Stopping(3))
    machine.add([Generation(ints([1, token])) for token in range(200)])
    [short] = machine.run([Generation(ints([2, 2]))])
    assert machine.finished.index(short) < 16 + 4, "it waits for one round of admissions, and ends with its batch"


@given(st.lists(generations(), min_size=1, max_size=10))
def test_a_prefill_shares_exactly_the_tokens_that_the_same_weights_compute(requests):
    machine = Machine(Budget(1000, 1000, 10), Stopping(2))
    machine.run(requests)
    assert sum(machine.rows(PREFILL)) == distinct_tokens(keyed(request, request.tokens[:-1]) for request in requests)


def test_all_instructions_of_all_responses_are_prefilled_in_one_step_and_decode_in_one_batch():
    prompt, machine = [1] * 30, Machine(Budget(1000, 1000, 32), Stopping(5))
    machine.run(
        [
            Generation(ints(prompt + [response] * 20 + [10 + branch] * 8))
            for response in (2, 3, 4)
            for branch in range(5)
        ]
    )
    assert machine.rows(PREFILL) == [30 + 3 * 20 + 15 * 7]
    assert machine.rows(DECODE) == [15] * 5
    spans = machine.plans[1].spans
    assert sorted((rows, stop - start) for _, rows, start, stop, *_ in spans.tolist()) == [(1, 8)] * 15 + [
        (5, 20)
    ] * 3 + [(15, 30)]


def test_a_finished_row_is_replaced_at_once():
    machine = Machine(Budget(1000, 1000, 4), Stopping(20, 0, frozenset([STOP])))
    machine.run([Generation(ints([1, 2, token]), seed=token) for token in range(30)])
    rows = machine.rows(DECODE)
    assert rows == sorted(rows, reverse=True)
    assert rows.count(4) > 20


@pytest.mark.parametrize("count", [17, 20, 31, 40])
def test_the_last_sequences_take_turns_in_full_steps_and_do_not_run_alone(count):
    machine = Machine(Budget(1000, 4000, 16), Stopping(32))
    machine.run([Generation(ints([1, token])) for token in range(count)])
    assert len(machine.rows(DECODE)) <= count * 32 / 16 + 1


def test_a_sequence_that_cannot_fit_the_cache_is_an_error_and_not_a_hang():
    with pytest.raises(ValueError, match="cannot fit"):
        Machine(Budget(4, 6, 1), Stopping(4)).run([Generation(ints(range(4)))])


@pytest.mark.parametrize("length", [300, 5000, 70_000])
def test_a_long_and_deep_row_stays_within_its_parts(length):
    slots = [
        np.where(np.arange(length) < length * row // 9, 0, length * row) + np.arange(length) for row in range(1, 9)
    ]
    spans = find_spans([row.astype(np.int32) for row in slots])
    segments = cut_into_segments(spans.up_to(ints([length - 1] * 8)), 3, 256, 16)
    assert paths_of(segments, spans.paths) == [row.tolist() for row in slots]
    assert segments[:, 1].max() == 3


def test_equal_requests_are_generated_once():
    machine = Machine(Budget(10, 100, 4), Stopping(2))
    first, other, same = machine.run([Generation(ints([1])), Generation(ints([1]), seed=1), Generation(ints([1]))])
    assert machine.rows(DECODE) == [2, 2]
    assert result_of(first) == result_of(same) == alone(first.request, Stopping(2))
    assert result_of(other) == alone(other.request, Stopping(2))
