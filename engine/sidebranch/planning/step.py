"""The plan of one forward pass, and its builder.

A step packs the tokens of many sequences into one flat batch, with one row per token. Row r writes its KV to a cache
slot if anything later may need it, and otherwise to scratch slot r, which every layer overwrites. Cache slots are
therefore numbered after the scratch slots of the largest step.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from sidebranch.planning.recurrent import NONE, RunStates, StatePlan
from sidebranch.planning.request import AnyReadout, Ints, common_prefix, split_keys
from sidebranch.planning.tree import Read

# A run is a range of a step's rows that holds consecutive tokens of one sequence. The columns of a table of runs are
# the first row, the number of rows, the first token's position, and the offset of the sequence's KV slots in `paths`.
ROW, LENGTH, POSITION, PATH = range(4)

# Short runs may share one attention tile, which loads their common keys once and then each run's own keys in turn.
# These limits keep a shared tile cheap.
_MOST_RUNS_IN_A_TILE = 8
_LEAST_SHARED_KEYS = 16
_MOST_KEYS_READ_AGAIN = 128

# For each kind of read-out, the step's values: one for each entry of `Reads.rows`.
Outputs = Mapping[AnyReadout, np.ndarray]


class Phase(IntEnum):
    """The kinds of step. Each has its own stream on a GPU."""

    SCORE = 0
    PREFILL = 1
    DECODE = 2


@dataclass(frozen=True, eq=False)
class Reads:
    """The rows at which a step computes one kind of output. Each distinct pair of row and target token appears once."""

    rows: Ints  # [values]; indexes the plan's read_rows
    targets: Ints  # [values]; 0 for a read-out that takes no target


@dataclass(frozen=True, eq=False)
class StepPlan:
    """A scoring or prefill step. A plan holds only arrays and enums, so it can be pickled for another process."""

    phase: Phase
    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    write_slots: Ints  # [rows]
    adapters: Ints  # [rows]
    runs: Ints  # [runs, 4]
    paths: Ints  # [entries]; position p of a run's sequence has its KV in slot paths[run[PATH] + p]

    # The read rows are those whose output a request asks for. Only they go through the last layer's attention and MLP.
    read_rows: Ints  # [read rows], ascending
    read_runs: Ints  # [read runs, 4]; ROW indexes read_rows
    reads: Mapping[AnyReadout, Reads]
    states: StatePlan | None = None  # only for a model with recurrent layers


@dataclass(frozen=True, eq=False)
class Recipients:
    """The requests that wait for one read-out's values. The scheduler keeps them while the plan runs."""

    reads: list[Read]
    value_indices: NDArray[np.int64]  # [positions of all the reads]; indexes the step's values


class StepBuilder:
    """Collects the runs of one scoring or prefill step."""

    def __init__(self, phase: Phase) -> None:
        self.rows = 0
        self.path_entries = 0
        self._phase = phase
        self._runs: list[tuple[int, int, int, int]] = []
        self._keys: list[Ints] = []
        self._paths: list[Ints] = []
        self._repeated_rows: list[int] = []  # rows whose KV is cached, but whose output a request needs
        self._sources: list[int] = []  # the state slot that each run starts from
        self._targets: dict[int, int] = {}  # maps a row to the slot that the state after it is saved in
        # Each read is paired with the offset that turns a position in its sequence into a row of the step.
        self._reads: dict[AnyReadout, list[tuple[Read, int]]] = defaultdict(list)

    def add(
        self,
        keys: Ints,
        start: int,
        stop: int,
        cache_slots: Ints,
        reads: Iterable[Read] = (),
        cached: int = 0,
        states: RunStates | None = None,
    ) -> None:
        """Adds positions [start, stop) of a sequence to the step. `cache_slots` are the KV slots of its first tokens.

        A position below `cached` has its KV already, and is computed again only because its output is needed.
        """
        offset = self.rows - start
        self._runs.append((self.rows, stop - start, start, self.path_entries))
        self._keys.append(keys[start:stop])
        self._paths += [cache_slots, np.arange(offset + len(cache_slots), offset + stop, dtype=np.int32)]
        self._repeated_rows += range(self.rows, offset + min(cached, len(cache_slots)))
        for read in reads:
            self._reads[read.state.request.readout].append((read, offset))
        if states:
            self._sources.append(states.source)
            self._targets |= {offset + position - 1: slot for position, slot in states.saves.items()}
        self.rows += stop - start
        self.path_entries += stop

    def build(self) -> tuple[StepPlan, dict[AnyReadout, Recipients]]:
        """Returns the plan, and the requests that wait for each read-out's values."""
        runs = np.array(self._runs, np.int32)
        paths = np.concatenate(self._paths)
        positions = ranges(runs[:, POSITION], runs[:, LENGTH])
        path_of_row = np.repeat(runs[:, PATH], runs[:, LENGTH])
        write_slots = paths[path_of_row + positions]
        # Recomputed rows write their KV to scratch slots, since other rows may be reading the cached copy.
        write_slots[self._repeated_rows] = self._repeated_rows

        wanted = {
            readout: np.concatenate([np.add(read.positions, offset) for read, offset in reads])
            for readout, reads in self._reads.items()
        }
        read_rows = np.unique(np.concatenate([np.empty(0, np.int64), *wanted.values()]))
        reads: dict[AnyReadout, Reads] = {}
        recipients: dict[AnyReadout, Recipients] = {}
        for readout, rows in wanted.items():
            reads[readout], recipients[readout] = self._deduplicate(readout, read_rows.searchsorted(rows))

        adapters, tokens = split_keys(np.concatenate(self._keys))
        plan = StepPlan(
            phase=self._phase,
            tokens=tokens,
            positions=positions.astype(np.int32),
            write_slots=write_slots,
            adapters=adapters,
            runs=runs,
            paths=paths,
            read_rows=read_rows.astype(np.int32),
            read_runs=_find_runs(positions[read_rows], path_of_row[read_rows]),
            reads=reads,
            states=self._plan_states(runs[:, ROW]) if self._sources else None,
        )
        return plan, recipients

    def _plan_states(self, first_rows: Ints) -> StatePlan:
        sources, targets = np.full((2, self.rows), NONE, np.int32)
        sources[first_rows] = self._sources
        targets[list(self._targets)] = list(self._targets.values())
        return StatePlan(sources, targets)

    def _deduplicate(self, readout: AnyReadout, rows: NDArray[np.int64]) -> tuple[Reads, Recipients]:
        """Keeps each distinct pair of target and row once, so that equal requests get equal values."""
        reads = [read for read, _ in self._reads[readout]]
        targets = np.concatenate([read.targets for read in reads]).astype(np.int64)
        pairs, value_indices = np.unique(targets * self.rows + rows, return_inverse=True)
        distinct = Reads((pairs % self.rows).astype(np.int32), (pairs // self.rows).astype(np.int32))
        return distinct, Recipients(reads, value_indices)


def cut_into_tiles(runs: Ints, tile_rows: int) -> Ints:
    """Cuts runs into attention tiles of at most `tile_rows` rows, with the longest contexts first to balance a GPU."""
    counts = -(-runs[:, LENGTH] // tile_rows)
    skipped = (ranges(np.zeros_like(counts), counts) * tile_rows).astype(np.int32)
    tiles = np.repeat(runs, counts, axis=0)
    tiles[:, ROW] += skipped
    tiles[:, POSITION] += skipped
    tiles[:, LENGTH] = np.minimum(tiles[:, LENGTH] - skipped, tile_rows)
    return tiles[np.argsort(-tiles[:, POSITION], kind="stable")]


def pack_into_tiles(runs: Ints, paths: Ints, tile_rows: int) -> tuple[Ints, Ints]:
    """Packs runs of tokens into attention tiles of at most `tile_rows` rows, and returns both for a `TreeLayout`.

    A run fills the rest of the previous tile if the two attend to mostly the same keys. The tiles with the most keys
    come first, which balances a GPU's load.
    """
    pieces: list[tuple[int, int, int, int]] = []
    tiles: list[tuple[int, int, int]] = []
    room = 0
    for row, length, position, path in runs.tolist():
        taken = 0
        # A run can join a tile only if its rows come right after the tile's, and `runs` may skip some of the step's
        # rows.
        is_next = room > 0 and row == pieces[-1][ROW] + pieces[-1][LENGTH]
        if is_next and len(pieces) - tiles[-1][0] < _MOST_RUNS_IN_A_TILE:
            first, stop, shared = tiles[-1]
            last_path = pieces[-1][PATH]
            fork = common_prefix(paths[last_path : last_path + shared], paths[path : path + position])
            if fork >= _LEAST_SHARED_KEYS and max(position, shared) - fork <= _MOST_KEYS_READ_AGAIN:
                taken = min(room, length)
                pieces.append((row, taken, position, path))
                tiles[-1] = (first, stop + 1, fork)
                room -= taken
        for start in range(taken, length, tile_rows):
            tiles.append((len(pieces), len(pieces) + 1, position + start + 1))
            pieces.append((row + start, min(length - start, tile_rows), position + start, path))
            room = tile_rows - pieces[-1][LENGTH]
    tiles.sort(key=lambda tile: -tile[2])
    return np.array(pieces, np.int32), np.array(tiles, np.int32)


def ranges(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """Concatenates range(start, start + length) for each pair."""
    before = np.cumsum(lengths, dtype=np.int64) - lengths
    joined: NDArray[np.int64] = np.repeat(starts - before, lengths) + np.arange(lengths.sum(), dtype=np.int64)
    return joined


def _find_runs(positions: NDArray[np.int64], paths: Ints) -> Ints:
    starts = np.flatnonzero((np.diff(positions, prepend=-2) != 1) | (np.diff(paths, prepend=-1) != 0))
    lengths = np.diff(starts, append=len(positions))
    return np.stack([starts, lengths, positions[starts], paths[starts]], axis=1).astype(np.int32)
