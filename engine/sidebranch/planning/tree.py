"""The token tree: sequences merged so that each distinct token appears once.

The sequences are put in depth-first order. Each then adds one branch: the tokens after its common prefix with the
sequence before it. So there are never more branches than sequences, however many tiny nodes a radix tree would have.

    a b c d e      branch 0 computes a b c d e
    . . . x y      branch 1 forks at 3 and computes x y
    . z            branch 2 forks at 1 and computes z
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from sidebranch.planning.request import Ints, Request, RequestState, common_prefix, with_adapter


@dataclass(frozen=True, slots=True, eq=False)
class Read:
    """A slice, `positions[first:last]`, of the positions at which one request asks for the model's output."""

    state: RequestState[Request]
    first: int
    last: int

    @property
    def positions(self) -> Sequence[int] | Ints:
        return self.state.request.positions[self.first : self.last]

    @property
    def targets(self) -> Ints:
        """The target token at each position, or zeros for a read-out that takes none."""
        targets = self.state.request.targets
        return np.zeros(self.last - self.first, np.int32) if targets is None else targets[self.first : self.last]

    def within(self, start: int, stop: int) -> "Read | None":
        """Returns the part of this read that lies at positions [start, stop), if any does."""
        positions = self.state.request.positions
        first, last = (bisect_left(positions, bound, self.first, self.last) for bound in (start, stop))
        return Read(self.state, first, last) if first < last else None


@dataclass(frozen=True, slots=True, eq=False)
class Branch:
    """The tokens that one sequence adds to the tree: keys[fork:]."""

    keys: Ints  # The whole sequence's tokens, each tagged with its adapter by `with_adapter`.
    fork: int  # Earlier branches compute keys[:fork].
    keep: int  # keys[:keep] are shared, or a later call may continue them, so their KV outlives the step.
    reads: list[Read] = field(default_factory=list)
    ends: list[RequestState[Request]] = field(default_factory=list)  # requests whose last token is on this branch

    # Only for a model with recurrent layers, which can continue only from a position whose state was saved.
    later_forks: Sequence[int] = ()  # the positions at which later branches fork from this path
    prompt_end: int = 0  # The end of the prompt, where a later call's response may fork.
    grows_from: int = 0  # A later call may extend the prefix of this length.

    @property
    def first_read(self) -> int:
        return min((int(read.positions[0]) for read in self.reads), default=len(self.keys))


def build_tree(states: Sequence[RequestState[Request]], is_recurrent: bool = False) -> list[Branch]:
    """Returns the prefix tree's branches, depth first. Each requested position goes to the branch that computes it.

    A recurrent model keeps a state for each fork until the fork's last child starts. For such a model the largest child
    goes last, so that n sequences never need more than log2(n) such states at once.
    """
    keys = [with_adapter(state.request.tokens, state.request.adapter, state.request.adapter_start) for state in states]
    order = _depth_first(keys, smallest_first=is_recurrent)
    forks = [0, *(common_prefix(keys[a], keys[b]) for a, b in pairwise(order)), 0]

    branches: list[Branch] = []
    path: list[Branch] = []  # the branches that compute the current sequence, from the root on
    for rank, index in enumerate(order):
        state = states[index]
        length = len(keys[index])
        fork = forks[rank]
        while path and path[-1].fork >= fork:
            path.pop()
        if fork < length:
            keep = max(fork, forks[rank + 1], state.request.prompt_length, state.request.grows_from)
            path.append(Branch(keys[index], fork, min(keep, length)))
            branches.append(path[-1])
        _hand_out_reads(state, path)
    if not is_recurrent:
        return branches
    later = find_later_forks([branch.fork for branch in branches])
    return [
        replace(branch, later_forks=forks, prompt_end=_prompt_end(request), grows_from=request.grows_from)
        for branch, forks in zip(branches, later, strict=True)
        for request in [branch.ends[0].request]
    ]


def find_later_forks(forks: Sequence[int]) -> list[tuple[int, ...]]:
    """Returns, for each sequence in depth-first order, the positions at which later sequences fork from it.

    `forks[i]` is the length of sequence i's common prefix with sequence i - 1.
    """
    later: list[tuple[int, ...]] = [()]
    for fork in reversed(forks[1:]):
        later.append((*later[-1][: bisect_left(later[-1], fork)], fork) if fork else ())
    return later[: len(forks)][::-1]


def build_unshared_tree(states: Sequence[RequestState[Request]]) -> list[Branch]:
    """Returns one branch for each distinct sequence, longest first.

    Prefixes are not shared, because in a model such as an encoder a token's output may depend on the tokens after it.
    """
    branches: dict[bytes, Branch] = {}
    for state in states:
        tokens = with_adapter(state.request.tokens, state.request.adapter, state.request.adapter_start)
        _hand_out_reads(state, [branches.setdefault(tokens.tobytes(), Branch(tokens, 0, 0))])
    return sorted(branches.values(), key=lambda branch: -len(branch.keys))


def _prompt_end(request: Request) -> int:
    """Returns the position from which another response to the same prompt would be computed.

    That is the prompt's end, or one token earlier if the request needs the output at the prompt's last token, as DPO
    does for the first response token's log-probability.
    """
    end = min(request.prompt_length, len(request.tokens))
    positions = request.positions
    at = bisect_left(positions, end - 1)
    return end - bool(end < len(request.tokens) and at < len(positions) and positions[at] == end - 1)


def _depth_first(keys: Sequence[Ints], smallest_first: bool) -> list[int]:
    """Orders the sequences depth first, with each node's children in the order in which they were given.

    If a caller submits sorted texts in several batches, one batch's last sequence then runs just before the next
    batch's first, while their common prefix is still cached.
    """
    by_bytes = sorted(range(len(keys)), key=lambda index: keys[index].tobytes())
    depths = [*(common_prefix(keys[a], keys[b]) for a, b in pairwise(by_bytes)), -1]
    subtree: list[int] = []
    open_nodes: list[tuple[int, list[list[int]]]] = []  # each node's depth and finished children
    for index, depth in zip(by_bytes, depths, strict=False):
        subtree = [index]
        while open_nodes and open_nodes[-1][0] > depth:
            children = sorted([*open_nodes.pop()[1], subtree])
            subtree = [
                member for child in (sorted(children, key=len) if smallest_first else children) for member in child
            ]
        if not open_nodes or open_nodes[-1][0] < depth:
            open_nodes.append((depth, []))
        open_nodes[-1][1].append(subtree)
    return subtree


def _hand_out_reads(state: RequestState[Request], path: list[Branch]) -> None:
    positions = state.request.positions
    state.unread = last = len(positions)
    path[-1].ends.append(state)
    for branch in reversed(path):
        if not last:
            return
        if (first := bisect_left(positions, branch.fork, hi=last)) < last:
            branch.reads.append(Read(state, first, last))
            last = first
