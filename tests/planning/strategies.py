import numpy as np
from hypothesis import strategies as st

from sidebranch.planning.request import JobState, Readout, Request, RequestState

LONGEST = 14
# Few distinct tokens make forks, prefixes and repeats common. 256 differs from 0 in its second byte only.
tokens = st.sampled_from([0, 1, 256])
sequences = st.lists(tokens, min_size=1, max_size=LONGEST)


def ints(values):
    return np.array(values, np.int32)


@st.composite
def requests(draw):
    """Draws a request that reads scattered positions, some of them several times."""
    ids, readout = draw(sequences), draw(st.sampled_from([Readout.HEAD, Readout.LOG_PROB, Readout.HIDDEN]))
    positions = sorted(draw(st.lists(st.integers(0, len(ids) - 1), max_size=6)))
    targets = ints([draw(tokens) for _ in positions]) if readout is Readout.LOG_PROB else None
    return Request(ints(ids), readout, positions, draw(st.integers(0, LONGEST)), targets)


jobs = st.lists(requests(), min_size=1, max_size=12)


def states_of(job_requests, job=None):
    job = job or JobState()
    return [RequestState(request, job) for request in job_requests]


def objects(values):
    """Makes a stand-in model's values, which may be tuples, into an array of one dimension."""
    return np.fromiter(values, object)


def run_states(plan, tokens, pool):
    """Runs a recurrent layer whose state is the whole prefix, and returns each row's. Siblings run in reverse."""
    (chunks, chains), before, found = plan.states.cut_into_chunks(3, levels=2), dict(pool), {}
    for first, stop, _ in sorted(chains, key=lambda chain: (chain[2], -chain[0])):
        state = None
        for row, length, source, target in chunks[first:stop]:
            state = state if source < 0 else pool[source]
            for at in range(row, row + length):
                found[at] = state = (*state, tokens[at])
            if target >= 0:
                pool[target] = state
    assert pool[0] == ()
    # The convolution reads the pool as earlier steps left it, with all rows at once.
    for row, previous in enumerate(plan.states.previous_rows()):
        assert (found[previous] if previous >= 0 else before[-1 - previous]) == found[row][:-1]
        assert previous >= 0 or -1 - previous not in np.delete(plan.states.targets, row)
    return [found[row] for row in range(len(tokens))]


def assert_no_state_is_lost(cache, budget):
    if states := cache.states:
        cache.begin_step()
        assert states.free_slots + states.cached_states == budget.states
        assert states.fit(ints([]), [], [], may_drop=False, lent=budget.states) is not None
