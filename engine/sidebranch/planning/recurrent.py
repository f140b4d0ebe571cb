"""The cache of recurrent states, for models whose layers carry a state from token to token in place of KV.

A state slot holds, for all such layers, the state that follows one token. A state can be as large as the KV of a
thousand tokens, so one is kept only where something continues: at a fork, at the end of a prompt or of a step, and
for a decoding sequence. A state is looked up by its token's KV slot, and so is evicted with that token.
"""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Ints

INITIAL = 0  # The slot of the state before a sequence's first token, which is all zeros.
NONE = -1


@dataclass(frozen=True, slots=True)
class RunStates:
    """The slot of the recurrent state that a run of tokens starts from, and the slots of the states that it saves."""

    source: int
    saves: Mapping[int, int]  # maps a number of tokens to the slot that the state after them is saved in


@dataclass(frozen=True, eq=False)
class StatePlan:
    """The recurrent state slots that a step reads and writes.

    A step writes each slot at most once, and before any row reads it. The exception is a decode row, which updates its
    own slot in place.
    """

    sources: Ints  # [rows]; NONE where a row continues from the row before it
    targets: Ints  # [rows]; NONE where the state after a row is not saved

    def previous_rows(self) -> Ints:
        """Returns where each row's input state comes from: an earlier row's index, or -1 - slot for a saved state."""
        rows = np.arange(len(self.sources), dtype=np.int32)
        starts = np.flatnonzero(self.sources != NONE)
        writer = np.full(max(self.sources.max(), self.targets.max()) + 2, len(rows), np.int32)
        writer[self.targets] = rows
        writers = writer[self.sources[starts]]
        previous = rows - 1
        previous[starts] = np.where(writers < starts, writers, -1 - self.sources[starts])
        return previous

    def cut_into_chunks(self, most_rows: int, levels: int) -> tuple[Ints, Ints]:
        """Splits the rows into chunks for the delta rule kernel, and groups the chunks into chains; see `Chunks`.

        A chunk has at most `most_rows` consecutive rows, and a chain has a level below `levels`.
        """
        rows = np.arange(len(self.sources), dtype=np.int32)
        is_cut = (self.sources != NONE) | np.append(True, self.targets[:-1] != NONE)
        starts = np.flatnonzero((rows - np.maximum.accumulate(rows * is_cut)) % most_rows == 0)
        stops = np.append(starts[1:], len(rows))
        # A chunk's parent is the chunk that holds its previous token, or -1 if an earlier step computed that token.
        parents = np.searchsorted(starts, self.previous_rows()[starts], "right") - 1
        heads, depths = _form_chains(parents.tolist(), (stops - starts).tolist(), levels)

        sources, targets = self.sources[starts], self.targets[stops - 1]
        is_head = heads == np.arange(len(starts))
        # A chain's first chunk has no state in registers, so it loads the one that its parent saved at the fork.
        sources = np.where(is_head & (sources == NONE), targets[parents], sources)
        order = np.lexsort((heads, depths))
        firsts = np.flatnonzero(is_head[order])
        chunks = np.stack([starts, stops - starts, sources, targets], 1)[order]
        chains = np.stack([firsts, np.append(firsts[1:], len(order)), depths[order][firsts]], 1)
        return chunks.astype(np.int32), chains.astype(np.int32)


def _form_chains(parents: list[int], lengths: list[int], levels: int) -> tuple[Ints, Ints]:
    """Splits a forest of chunks into chains. Returns, for each chunk, its chain's first chunk and its chain's level.

    At a fork, a branch that has most of the rows below the fork continues its parent's chain, and every other branch
    starts a chain on the next level. So equal siblings run in parallel, and a long trunk with many short side branches
    needs only two levels. On the last level, a chain takes all of its branches in turn.
    """
    rows_below = [0] * len(parents)
    for chunk in reversed(range(len(parents))):
        if parents[chunk] >= 0:
            rows_below[parents[chunk]] += lengths[chunk] + rows_below[chunk]
    heads = list(range(len(parents)))
    depths = [0] * len(parents)
    for chunk, parent in enumerate(parents):
        if parent < 0:
            continue
        depths[chunk] = depths[parent]
        if depths[parent] == levels - 1 or 2 * (lengths[chunk] + rows_below[chunk]) > rows_below[parent]:
            heads[chunk] = heads[parent]
        else:
            depths[chunk] += 1
    return np.array(heads, np.int32), np.array(depths, np.int32)


@dataclass(slots=True)
class _State:
    kv_slot: int
    # If True, the state is kept for later calls. Otherwise it is freed once no queued sequence needs it.
    is_lasting: bool
    holders: int = 0


class StateCache:
    """Allocates state slots, and evicts the least recently used states.

    In its methods, the state at position n follows the first n tokens, and `path` is the KV slots of a cached prefix.
    """

    def __init__(self, budget: Budget) -> None:
        self._free = list(range(budget.states, INITIAL, -1))
        # Maps a KV slot to the slot of the state after its token.
        self._after = np.zeros(budget.cache_slots.stop, np.int32)
        self._by_age: OrderedDict[int, _State] = OrderedDict()
        self._pinned: set[int] = set()  # used by the current step
        self._held: set[int] = set()  # used by admitted sequences that have yet to decode
        self._spent: set[int] = set()  # to be freed after the current step
        self.most_used = 0  # the highest slot that has ever been handed out

    @property
    def free_slots(self) -> int:
        return len(self._free)

    @property
    def cached_states(self) -> int:
        return len(self._by_age)

    @property
    def has_spare_room(self) -> bool:
        """Whether this step has pinned at most a quarter of the slots."""
        return 4 * len(self._pinned - {INITIAL}) <= len(self._free) + len(self._by_age)

    def count_forks(self, path: Ints, positions: Collection[int]) -> int:
        """Returns how many states the step would pin with those at `positions`, except those kept for later calls."""
        slots = [self._slot_at(path, position) for position in positions]
        pinned = sum(not self._by_age[slot].is_lasting for slot in self._pinned if slot != INITIAL)
        return pinned + sum(slot == INITIAL or slot not in self._pinned for slot in slots)

    def extend(self, kv_slots: int) -> None:
        self._after = np.pad(self._after, (0, kv_slots - len(self._after)))

    def begin_step(self) -> None:
        for slot in self._spent - self._held:
            self._evict(slot)
        self._pinned.clear()

    def forget(self, kv_slots: Ints) -> None:
        """Frees the states that follow these evicted tokens."""
        for slot in (states := self._after[kv_slots])[states != INITIAL].tolist():
            self._evict(slot)

    def deepest(self, path: Ints) -> int:
        """Returns the last position on `path` that has a state, or 0."""
        found = np.flatnonzero(self._after[path])
        return int(found[-1]) + 1 if len(found) else 0

    def fit(
        self, path: Ints, needed: Collection[int], wanted: Collection[int], may_drop: bool, lent: int = 0
    ) -> set[int] | None:
        """Returns the positions whose states fit in this step with `lent` slots left over, or None on failure.

        All of `needed` must fit. So must all of `wanted`, unless `may_drop` allows its earliest positions to be
        dropped.
        """
        busy = self._pinned | self._held
        room = len(self._free) + len(self._by_age) - len(busy) - lent
        chosen = set[int]()
        for position in (*needed, *sorted(wanted, reverse=True)):
            if position and position not in chosen:
                cost = self._slot_at(path, position) not in busy
                if cost > room and (position in needed or not may_drop):
                    return None
                if cost <= room:
                    room -= cost
                    chosen.add(position)
        return chosen if room >= 0 else None

    def reserve(self, path: Ints, start: int, positions: Collection[int], lasting: Collection[int]) -> RunStates:
        """Pins a state slot for each of the `positions` that `fit` chose, for a run of tokens that begins at `start`.

        The run must compute and save the states that were not already cached.
        """
        slots = {position: self._slot_at(path, position) for position in sorted(positions)}
        self._pinned.update(slot for slot in slots.values() if slot != INITIAL)
        saves = {position: self.lend() for position, slot in slots.items() if slot == INITIAL and position > start}
        for position, slot in (slots | saves).items():
            if slot != INITIAL:
                state = self._by_age.setdefault(slot, _State(int(path[position - 1]), is_lasting=False))
                state.is_lasting |= position in lasting
                self._after[state.kv_slot] = slot
                self._by_age.move_to_end(slot)
                self._pinned.add(slot)
                self._spent.discard(slot)
        return RunStates(slots[start] if start else INITIAL, saves)

    def free_after_step(self, slot: int) -> None:
        """Frees a state after this step, unless it is kept for later calls. No queued sequence may still need it."""
        if slot != INITIAL and not self._by_age[slot].is_lasting:
            self._spent.add(slot)

    def hold(self, path: Ints) -> int:
        """Keeps the state at the end of `path` until `release`, and returns its slot."""
        if not len(path):
            return INITIAL
        self._held.add(slot := self._slot_at(path, len(path)))
        self._by_age[slot].holders += 1
        return slot

    def release(self, slot: int) -> None:
        if slot != INITIAL:
            self._by_age[slot].holders -= 1
            if not self._by_age[slot].holders:
                self._held.remove(slot)

    def lend(self) -> int:
        """Allocates a state slot that cannot be evicted until `give_back`. `fit` must have found room for it."""
        if not self._free:
            self._evict(next(slot for slot in self._by_age if slot not in self._pinned and slot not in self._held))
        self.most_used = max(self.most_used, self._free[-1])
        return self._free.pop()

    def give_back(self, slot: int, follows: int | None = None) -> None:
        """Frees a lent slot, or caches it as the state after the token in the KV slot `follows`."""
        if follows is None or self._after[follows] != INITIAL:
            self._free.append(slot)
        else:
            self._after[follows] = slot
            self._by_age[slot] = _State(follows, is_lasting=False)

    def _slot_at(self, path: Ints, position: int) -> int:
        """Returns the slot of the state at a position, or INITIAL if that is not cached."""
        return int(self._after[path[position - 1]]) if position <= len(path) else INITIAL

    def _evict(self, slot: int) -> None:
        self._after[self._by_age.pop(slot).kv_slot] = INITIAL
        self._spent.discard(slot)
        self._pinned.discard(slot)
        self._free.append(slot)
