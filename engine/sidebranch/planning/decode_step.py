"""The plan of one decode step, in which each row is the newest token of its own sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from sidebranch.planning.recurrent import StatePlan
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.planning.step import Phase, ranges

ON_DEVICE = -1  # A placeholder for a sequence's last sampled token, which the host has not seen yet.
FAILED_DRAW = -1  # The token that the sampling kernels return for non-finite logits.

# A span is a range of KV that a group of rows attends to, and these are the columns of a table of spans.
# Rows [ROW, ROW + ROWS) share positions [START, STOP), and position p has its KV in slot paths[SPAN_PATH + p].
# LEVEL numbers a row's spans from the start of its sequence. The row's last span is private to it.
ROW, ROWS, START, STOP, SPAN_PATH, LEVEL = range(6)
_SHARED_LEVELS = 4  # Enough for a system turn, a prompt, a response and retrieved passages.
# A shared prefix below this many tokens is cheaper to read once per row than to attend to separately and merge.
_SHORTEST_SHARED = 16
_KEY_TILE = 64


@dataclass(frozen=True, eq=False)
class Joined:
    """The sequences that enter the decode batch in one step."""

    batch_indices: Ints  # [sequences]
    lengths: Ints  # [sequences]
    keys: Ints  # [sum of lengths]; each sequence's tokens so far, with its adapter in the high bits

    def by_batch_index(self) -> dict[int, Ints]:
        return dict(zip(self.batch_indices.tolist(), np.split(self.keys, self.lengths.cumsum()[:-1]), strict=True))


@dataclass(frozen=True, eq=False)
class DecodePlan:
    """A decode step. Like a `StepPlan`, it holds only arrays."""

    phase: ClassVar[Phase] = Phase.DECODE
    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    write_slots: Ints  # [rows]
    adapters: Ints  # [rows]
    # Each sequence's index in the sampler's buffers of last tokens and of tokens seen so far.
    batch_indices: Ints  # [rows]
    random_keys: Ints  # [rows]; the random bits with which each row's token is sampled
    may_stop: Ints  # [rows]; 0 until a row has generated min_new_tokens
    spans: Ints  # [spans, 6]
    paths: Ints  # [entries]; the KV slots that the spans index
    # The rows whose input is the closing token that is appended to a finished text. The reward head is read there.
    head_rows: Ints
    joined: Joined | None
    states: StatePlan | None = None


@dataclass(frozen=True, eq=False)
class Spans:
    """The KV that a decode step's rows attend to: spans that several rows share, and one private span per row."""

    shared: Ints  # [spans, 6]
    private: Ints  # [rows, 6]
    paths: Ints  # [entries]

    def up_to(self, positions: Ints) -> Ints:
        spans = np.concatenate([self.private, self.shared])
        spans[: len(positions), STOP] = positions + 1
        return spans

    def slots_at(self, positions: Ints) -> Ints:
        return self.paths.take(self.private[:, SPAN_PATH] + positions)


def find_spans(slots: Sequence[Ints], forks: Sequence[int] | None = None) -> Spans:
    """Splits the rows' KV slots into shared and private spans. Rows with a common prefix must be adjacent.

    `forks` is the length of each row's common prefix with the previous row. It is computed if not given.
    """
    forks = [0, *(common_prefix(*pair) for pair in pairwise(slots))] if forks is None else forks
    fork_of = np.array(forks, np.int32)
    private = np.zeros((len(slots), 6), np.int32)
    private[:, ROW] = np.arange(len(slots))
    private[:, ROWS] = 1
    private[:, STOP] = list(map(len, slots))
    levels = []
    for _ in range(_SHARED_LEVELS):
        follows = fork_of >= private[:, START] + _SHORTEST_SHARED
        if not follows.any():
            break
        firsts = np.flatnonzero(~follows)
        groups = private[firsts]
        groups[:, ROWS] = np.append(firsts[1:], len(slots)) - firsts
        groups[:, STOP] = np.minimum.reduceat(np.where(follows, fork_of, private[:, STOP]), firsts)
        levels.append(groups[groups[:, ROWS] > 1])
        in_group = np.repeat(groups[:, ROWS] > 1, groups[:, ROWS])
        private[in_group, START] = np.repeat(levels[-1][:, STOP], levels[-1][:, ROWS])
        private[:, LEVEL] += in_group
    spans = np.concatenate([private, *levels])
    spans[:, SPAN_PATH] = np.cumsum(spans[:, STOP] - spans[:, START]) - spans[:, STOP]
    pieces = [slots[row][start:stop] for row, start, stop in zip(*spans.T[[ROW, START, STOP]].tolist(), strict=True)]
    return Spans(spans[len(slots) :], spans[: len(slots)], np.concatenate(pieces))


def cut_into_segments(spans: Ints, most_rows: int, keys: int, parts: int) -> Ints:
    """Cuts spans into segments, the attention kernel's units of work: at most `most_rows` rows by about `keys` keys.

    Each segment writes one of a row's `parts` partial attention results, and its LEVEL column says which.
    """
    keys = max(keys, -(-int(spans[:, STOP].max()) // ((parts - _SHARED_LEVELS) * _KEY_TILE)) * _KEY_TILE)
    first = spans[:, START] // keys
    counts = (spans[:, STOP] - 1) // keys + 1 - first
    chunks = ranges(first, counts)
    cut = np.repeat(spans, counts, axis=0)
    cut[:, START] = np.maximum(cut[:, START], chunks * keys)
    cut[:, STOP] = np.minimum(cut[:, STOP], (chunks + 1) * keys)
    cut[:, LEVEL] += chunks

    counts = -(-cut[:, ROWS] // most_rows)
    skipped = ranges(np.zeros_like(counts), counts) * most_rows
    segments = np.repeat(cut, counts, axis=0)
    segments[:, ROW] += skipped
    segments[:, ROWS] = np.minimum(segments[:, ROWS] - skipped, most_rows)
    return segments


def random_keys(seeds: Sequence[int] | NDArray[np.uint64], positions: Ints) -> Ints:
    """Hashes each row's seed and position with SplitMix64, so sampling depends on neither the batch nor restarts."""
    state = np.array(seeds, np.uint64) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    keys: Ints = (state ^ (state >> np.uint64(31))).astype(np.int32)
    return keys
