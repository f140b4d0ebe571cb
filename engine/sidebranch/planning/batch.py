"""The batch of decoding sequences. Per-step state is kept in arrays, so a step needs no Python loop over rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from sidebranch.planning.decode_step import FAILED_DRAW, ON_DEVICE, DecodePlan, Joined, Spans, find_spans, random_keys
from sidebranch.planning.request import Generation, Ints, JobState, RequestState, Stopping, common_prefix, with_adapter


class Continuation:
    """A sequence that is being generated. Identical requests share one."""

    def __init__(self, states: list[RequestState[Generation]], stopping: Stopping) -> None:
        self.states = states
        self.request = states[0].request
        self.job = states[0].job
        self.given = len(self.request.tokens)  # The prompt's length; generated text starts here.
        self.known = self.given  # The host has tokens[:known]. Later tokens may still be on the device.
        self.text_end = self.given + stopping.max_new_tokens  # Lowered when a stop token is sampled.
        self.tokens = np.full(self.text_end + 1, ON_DEVICE, np.int32)
        self.tokens[: self.given] = self.request.tokens
        self.end = stopping.slots_for(self.given)  # The sequence is finished once `end` positions are computed.
        if stopping.closing_token is not None:
            self.tokens[self.text_end] = stopping.closing_token

        # These fields are valid only from the sequence's admission until its KV slots are released.
        # The KV slot of each position, including the slots reserved for tokens that are not sampled yet.
        self.slots = np.empty(0, np.int32)
        self.sort_key = b""  # Sorting by this key puts sequences that share slots next to each other.
        self.held = 0  # The length of the prefix that is held in the prefix cache.
        self.batch_index = -1
        # The KV slots of the sequence before this one in the batch. The two share their first `fork` slots.
        self.follows: Ints | None = None
        self.fork = 0

        # Only for a model with recurrent layers.
        self.later_forks: Sequence[int] = ()  # The positions at which other sequences fork from this one.
        self.source = self.target = 0  # The recurrent state slots that the next decode step reads and writes.

    def keys(self, length: int) -> Ints:
        return with_adapter(self.tokens[:length], self.request.adapter, self.request.adapter_start)


@dataclass(frozen=True)
class Rows:
    """The layout of a decode step, with one row per sequence. It is reused until the set of sequences changes."""

    members: bytes  # The sorted batch indices, as a key that shows quickly whether the set has changed.
    sequences: list[Continuation]  # in depth-first order
    indices: NDArray[np.intp]  # [rows]; each row's batch index
    spans: Spans
    jobs: list[JobState]
    job_numbers: NDArray[np.intp]  # [rows]; indexes `jobs`


class DecodeBatch:
    """The running sequences. Each keeps one batch index, which is its entry in all the arrays here."""

    def __init__(self, size: int, stopping: Stopping) -> None:
        self.running: dict[int, Continuation] = {}
        self.path_entries = 0
        self._stopping = stopping
        self._free = list(range(size))[::-1]
        self._ending_tokens = np.array([*stopping.stop_tokens, FAILED_DRAW], np.int32)
        self._position = np.zeros(size, np.int32)  # the position that the sequence's next step computes
        self._limit = np.zeros(size, np.int32)  # The sequence stops being scheduled at this position.
        self._text_end = np.zeros(size, np.int32)
        self._first_position = np.zeros(size, np.int32)  # the first position decoded since joining the batch
        self._first_token = np.zeros(size, np.int32)
        self._adapter = np.zeros(size, np.int32)
        self._given = np.zeros(size, np.int32)
        self._seed = np.zeros(size, np.uint64)
        self._requests = np.zeros(size)  # how many identical requests share the sequence
        # Incremented when a sequence is rewound or leaves, so that the results of its steps in flight are ignored.
        self._version = np.zeros(size, np.int64)
        self._last_run = np.zeros(size, np.int64)  # Lower values run first; a new sequence's is negative.
        self._clock = 0
        self._drawn = np.empty((size, stopping.max_new_tokens + 2), np.int32)  # the tokens sampled since joining
        self._rows: Rows | None = None

    def join(self, sequence: Continuation) -> None:
        index = sequence.batch_index = self._free.pop()
        self.running[index] = sequence
        self._rows = None
        self.path_entries += len(sequence.slots)
        self._first_position[index] = sequence.known - 1
        self._first_token[index] = sequence.tokens[sequence.known - 1]
        self._adapter[index] = sequence.request.adapter
        self._given[index] = sequence.given
        self._seed[index] = sequence.request.seed
        self._requests[index] = len(sequence.states)
        self._clock += 1
        self._last_run[index] = -self._clock
        self.go_to(sequence, sequence.known - 1)

    def go_to(self, sequence: Continuation, position: int) -> None:
        """Sets the next position that a sequence computes, and discards its results from steps still in flight."""
        index = sequence.batch_index
        self._position[index] = position
        self._limit[index] = min(sequence.end, len(sequence.slots))
        self._text_end[index] = sequence.text_end
        self._version[index] += 1

    def leave(self, sequence: Continuation) -> None:
        index = sequence.batch_index
        sequence.batch_index = -1
        del self.running[index]
        self.path_entries -= len(sequence.slots)
        self._free.append(index)
        self._limit[index] = 0
        self._version[index] += 1

    def next_rows(self, most: int) -> Rows | None:
        """Chooses the sequences of the next step. If more than `most` are ready, those that waited longest run."""
        members = np.flatnonzero(self._position < self._limit)
        if len(members) > most:
            members = members[self._last_run[members].argsort()[:most]]
            self._last_run[members] = self._clock + np.arange(most)
            self._clock += most
            members.sort()
        if not len(members):
            return None
        if self._rows is None or self._rows.members != members.tobytes():
            self._rows = self._arrange(members)
        return self._rows

    def plan(self, rows: Rows, joined: Sequence[Continuation]) -> tuple[DecodePlan, NDArray[np.int64]]:
        """Plans one more token for each sequence. Also returns their versions, by which `take` spots stale results."""
        indices = rows.indices
        positions = self._position[indices]
        self._position[indices] = positions + 1
        for job, count in zip(rows.jobs, np.bincount(rows.job_numbers).tolist(), strict=True):
            job.count(computed_tokens=count)
        tokens = np.where(positions == self._first_position[indices], self._first_token[indices], np.int32(ON_DEVICE))
        head_rows = np.flatnonzero(positions == self._text_end[indices]).astype(np.int32)
        # The reward head is read only at a closing token, so `head_rows` is empty if there is no such token.
        tokens[head_rows] = self._stopping.closing_token or 0
        plan = DecodePlan(
            tokens=tokens,
            positions=positions,
            write_slots=rows.spans.slots_at(positions),
            adapters=self._adapter[indices],
            batch_indices=indices.astype(np.int32),
            random_keys=random_keys(self._seed[indices], positions),
            may_stop=(positions + 1 - self._given[indices] >= self._stopping.min_new_tokens).astype(np.int32),
            spans=rows.spans.up_to(positions),
            paths=rows.spans.paths,
            head_rows=head_rows,
            joined=_describe_joined(joined) if joined else None,
        )
        return plan, self._version[indices]

    def take(self, rows: Rows, versions: NDArray[np.int64], positions: Ints, tokens: Ints) -> list[int]:
        """Records a step's sampled tokens, and returns the rows that the caller must finish or queue again.

        A row is returned if its text has ended or its reserved KV slots are used up. Its sequence's `tokens` are then
        filled in, up to and including this step's input token.
        """
        indices = rows.indices
        is_current = self._version[indices] == versions
        self._drawn[indices[is_current], (positions - self._first_position[indices])[is_current]] = tokens[is_current]
        ends = positions + 1 >= np.minimum(self._limit, self._text_end)[indices]
        ends |= (tokens[:, None] == self._ending_tokens).any(1)
        goes_on = is_current & ~ends
        written = np.bincount(rows.job_numbers, goes_on).tolist()
        shares = np.bincount(rows.job_numbers, goes_on * self._requests[indices]).tolist()
        for job, count, share in zip(rows.jobs, written, shares, strict=True):
            job.count(generated_tokens=int(count))
            job.finished += share / self._stopping.max_new_tokens
        ending = np.flatnonzero(is_current & ends).tolist()
        for row in ending:
            sequence = rows.sequences[row]
            first = self._first_position[indices[row]] + 1
            sequence.known = int(positions[row]) + 1
            text = sequence.tokens[first : min(sequence.known, sequence.text_end)]
            text[:] = self._drawn[indices[row], : len(text)]
        return ending

    def _arrange(self, members: NDArray[np.intp]) -> Rows:
        sequences = sorted(map(self.running.__getitem__, members.tolist()), key=attrgetter("sort_key"))
        slots = [sequence.slots for sequence in sequences]
        for before, sequence in zip(slots, sequences[1:], strict=False):
            if sequence.follows is not before:
                sequence.follows = before
                sequence.fork = common_prefix(before, sequence.slots)
        spans = find_spans(slots, [0, *map(attrgetter("fork"), sequences[1:])])
        indices = np.array([sequence.batch_index for sequence in sequences], np.intp)
        jobs: dict[JobState, int] = {}
        numbers = np.array([jobs.setdefault(sequence.job, len(jobs)) for sequence in sequences], np.intp)
        return Rows(members.tobytes(), sequences, indices, spans, list(jobs), numbers)


def _describe_joined(sequences: Sequence[Continuation]) -> Joined:
    return Joined(
        batch_indices=np.array([sequence.batch_index for sequence in sequences], np.int32),
        lengths=np.array([sequence.known for sequence in sequences], np.int32),
        keys=np.concatenate([sequence.keys(sequence.known) for sequence in sequences]),
    )
