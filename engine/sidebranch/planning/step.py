"""The frozen plan of one forward pass, and its builder.

A step packs tokens into rows. Row r writes its KV to a cache slot if anything later may need it, and otherwise to
scratch slot r, which holds one layer at a time. Cache slots are therefore numbered above the largest step.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidebranch.planning.request import Ints, split_keys
from sidebranch.planning.tree import Branch

# The columns of a run: consecutive rows that are consecutive tokens of one sequence.
ROW, LENGTH, POSITION, PATH = range(4)
_HEAD = -1  # stands for the target token of a head's read-out


@dataclass(frozen=True, eq=False)
class StepPlan:
    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    write_slots: Ints  # [rows]
    adapters: Ints  # [rows]
    runs: Ints  # [runs, 4]
    paths: Ints  # position p of a run's sequence has its KV in slot paths[run[PATH] + p]

    # Only these rows go through the last layer's attention and MLP.
    read_rows: Ints  # [reads], ascending
    read_runs: Ints  # [read runs, 4]; ROW indexes read_rows

    # The step's values are the head at head_rows, then the log-probability of each target at its row.
    head_rows: Ints  # indexes read_rows
    target_rows: Ints  # indexes read_rows
    targets: Ints

    # job_output[outputs] = values[sources]
    outputs: NDArray[np.int64]
    sources: NDArray[np.int64]

    tree_tokens: int  # how much of the tree this step settles, cache hits included


class StepBuilder:
    def __init__(self) -> None:
        self.rows = 0
        self.path_entries = 0
        self.tree_tokens = 0
        self._runs: list[tuple[int, int, int, int]] = []
        self._tokens: list[Ints] = []
        self._paths: list[Ints] = []
        self._reads: list[tuple[int, int, int]] = []  # first row, length, first output
        self._targets: list[Ints] = []

    def add(self, branch: Branch, start: int, stop: int, cache_slots: Ints) -> None:
        """Computes positions [start, stop) of a branch, whose first len(cache_slots) tokens are in the cache."""
        row_of_position_0 = self.rows - start
        scratch = np.arange(row_of_position_0 + len(cache_slots), row_of_position_0 + stop, dtype=np.int32)
        self._runs.append((self.rows, stop - start, start, self.path_entries))
        self._tokens.append(branch.tokens[start:stop])
        self._paths += [cache_slots, scratch]
        self.rows += stop - start
        self.path_entries += stop

        for read in branch.reads:
            first, last = max(read.start, start), min(read.stop, stop)
            if first < last:
                skipped = first - read.start
                self._reads.append((row_of_position_0 + first, last - first, read.output + skipped))
                if read.targets is None:
                    self._targets.append(np.full(last - first, _HEAD, np.int32))
                else:
                    self._targets.append(read.targets[skipped : last - read.start])

    def build(self) -> StepPlan:
        runs = np.array(self._runs, np.int32)
        paths = np.concatenate(self._paths)
        positions = ranges(runs[:, POSITION], runs[:, LENGTH])
        path_of_row = np.repeat(runs[:, PATH], runs[:, LENGTH])

        # Each distinct (target, row) is computed once, so equal requests get equal values. Head reads sort first.
        first_rows, lengths, first_outputs = np.array(self._reads, np.int64).reshape(-1, 3).T
        wanted_targets = np.concatenate([np.empty(0, np.int64), *self._targets])
        keys, sources = np.unique(wanted_targets * self.rows + ranges(first_rows, lengths), return_inverse=True)
        targets, rows = np.divmod(keys, self.rows)
        read_rows, value_rows = np.unique(rows, return_inverse=True)
        heads = np.count_nonzero(targets == _HEAD)

        adapters, tokens = split_keys(np.concatenate(self._tokens))
        return StepPlan(
            tokens=tokens,
            adapters=adapters,
            positions=positions.astype(np.int32),
            write_slots=paths[path_of_row + positions],
            runs=runs,
            paths=paths,
            read_rows=read_rows.astype(np.int32),
            read_runs=_find_runs(positions[read_rows], path_of_row[read_rows]),
            head_rows=value_rows[:heads].astype(np.int32),
            target_rows=value_rows[heads:].astype(np.int32),
            targets=targets[heads:].astype(np.int32),
            outputs=ranges(first_outputs, lengths),
            sources=sources,
            tree_tokens=self.tree_tokens,
        )


def cut_into_tiles(runs: Ints, tile_rows: int) -> Ints:
    """Runs of at most `tile_rows` rows. Those with most keys come first, which balances a GPU's load."""
    counts = -(-runs[:, LENGTH] // tile_rows)
    skipped = (ranges(np.zeros_like(counts), counts) * tile_rows).astype(np.int32)
    tiles = np.repeat(runs, counts, axis=0)
    tiles[:, ROW] += skipped
    tiles[:, POSITION] += skipped
    tiles[:, LENGTH] = np.minimum(tiles[:, LENGTH] - skipped, tile_rows)
    return tiles[np.argsort(-tiles[:, POSITION], kind="stable")]


def ranges(starts: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.int64]:
    """range(start, start + length) for each pair, concatenated."""
    before = np.cumsum(lengths, dtype=np.int64) - lengths
    joined: NDArray[np.int64] = np.repeat(starts - before, lengths) + np.arange(lengths.sum(), dtype=np.int64)
    return joined


def _find_runs(positions: NDArray[np.int64], paths: Ints) -> Ints:
    starts = np.flatnonzero((np.diff(positions, prepend=-2) != 1) | (np.diff(paths, prepend=-1) != 0))
    lengths = np.diff(starts, append=len(positions))
    return np.stack([starts, lengths, positions[starts], paths[starts]], axis=1).astype(np.int32)
