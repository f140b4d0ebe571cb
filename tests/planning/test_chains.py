"""How a step's rows are grouped into the chains that the delta rule runs in parallel."""

import numpy as np
import pytest

from sidebranch.planning.recurrent import INITIAL, NONE, StatePlan


def plan_of(parents):
    """Returns the states of a step whose row r follows row parents[r], or starts a sequence if that is -1."""
    sources, targets = np.full((2, len(parents)), NONE, np.int32)
    for row, parent in enumerate(parents):
        if parent < 0:
            sources[row] = INITIAL
        elif parent != row - 1:
            sources[row] = targets[parent] = parent + 1
    return StatePlan(sources, targets)


def branch(parents, parent, length):
    """Appends a branch, and returns its last row."""
    parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return len(parents) - 1


def serial_rows(parents):
    """Returns the rows of each level's longest chain, summed: the work that no GPU can do in parallel."""
    chunks, chains = plan_of(parents).cut_into_chunks(32, levels=4)
    return sum(
        max(chunks[first:stop, 1].sum() for first, stop, _ in chains[chains[:, 2] == level])
        for level in set(chains[:, 2])
    )


def test_the_candidates_of_a_prompt_run_side_by_side():
    prompt = branch(parents := [], -1, 100)
    for _ in range(16):
        branch(parents, prompt, 200)
    assert serial_rows(parents) == 100 + 200


def test_questions_at_every_turn_of_a_long_rollout_run_side_by_side():
    turn = branch(parents := [], -1, 100)
    for _ in range(12):
        for _ in range(3):
            branch(parents, turn, 10)
        turn = branch(parents, turn, 48)
    assert serial_rows(parents) == 100 + 12 * 48 + 10


@pytest.mark.parametrize("levels", [1, 2, 4])
@pytest.mark.parametrize("seed", range(20))
def test_a_chain_needs_only_its_own_states_and_those_of_lower_levels(seed, levels):
    generator, parents = np.random.default_rng(seed), []
    for _ in range(30):
        branch(parents, int(generator.integers(-1, len(parents))), int(generator.integers(1, 9)))
    chunks, chains = plan_of(parents).cut_into_chunks(3, levels)
    assert list(chains[:, 2]) == sorted(chains[:, 2])
    assert chains[:, 2].max() < levels
    pool, found = {INITIAL: -1}, {}  # A state is the last row that it has seen.
    for level in range(levels):
        before = dict(pool)
        for first, stop, _ in chains[chains[:, 2] == level]:
            visible, state = dict(before), None
            for row, length, source, target in chunks[first:stop]:
                state = state if source == NONE else visible[source]
                for at in range(row, row + length):
                    assert at not in found
                    found[at], state = state, at
                if target != NONE:
                    pool[target] = visible[target] = state
    assert [found[row] for row in range(len(parents))] == parents
