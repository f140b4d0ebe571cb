"""Splits input records into batches, scores them, and writes the results in input order."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import accumulate

from sidebranch.api.records import Scored, Scorer
from sidebranch.cli.groups import RewardGroups
from sidebranch.cli.output import Output
from sidebranch.data.tasks import ERROR_FIELD, Task, for_reward
from sidebranch.errors import InputError
from sidebranch.progress import print_warning, progress_bar
from sidebranch.rewards.traits import RewardInfo, Traits
from sidebranch.runtime.stats import Stats, total

_BATCH_BYTES = 2 << 20
# A batch may grow to this multiple of its size limit, so that records with the same prompt stay in one batch.
_MAX_BATCH_GROWTH = 4


def checked(task: Task, info: RewardInfo, skip_bad: bool) -> Task:
    """Validates a record against what the loaded reward needs, such as a prompt or a gold answer."""
    golds = [name for name in info.text_columns(info.columns) if name in info.gold_columns or name.lower() == "answer"]
    return for_reward(task, info.reads_prompt, info.columns, golds, skip_bad)


def in_batches(tasks: Iterable[Task], most_responses: int, traits: Traits) -> Iterator[list[Task]]:
    """Splits parsed records into batches, keeping consecutive records with the same prompt or group together.

    If reading a bad record raises an error, the records before it are yielded first, so that their scores are not lost.
    """
    batch: list[Task] = []
    responses = size = 0
    groups = RewardGroups(traits)
    try:
        for task in tasks:
            fullness = max(responses / most_responses, size / _BATCH_BYTES)
            is_due = fullness >= 1 and (fullness >= _MAX_BATCH_GROWTH or task.prompt != batch[-1].prompt)
            if is_due and (task.group is None or task.group != batch[-1].group) and not groups.joins(task):
                yield batch
                batch = []
                responses = 0
                size = 0
                groups.end_batch()
            groups.add(task)
            batch.append(task)
            responses = responses + (len(task.responses) or 1)
            size = size + task.record.size
    except InputError:
        if batch:
            yield batch
        raise
    if batch:
        yield batch


class ScoringPipeline:
    """Scores batches, writes their results, shows a progress bar, and keeps totals for the final summary."""

    def __init__(
        self,
        scorer: Scorer,
        output: Output,
        explain: bool,
        total_bytes: int | None,
        skip_bad: bool = False,
        turns: bool = False,
    ) -> None:
        self._scorer = scorer
        self._output = output
        self._explain = explain
        self._skip_bad = skip_bad
        self._turns = turns
        self._records = self._responses = self._skipped = self._draws = self.truncated = self._bytes = 0
        self.stats = Stats()
        self._started = time.perf_counter()
        self._noticed: set[str] = set()
        self._bar = progress_bar()
        self._bar_task = self._bar.add_task("scoring", total=total_bytes)
        self._shard_starts: list[int] = []
        self._shard = 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def count_shards(self, sizes: Sequence[int]) -> None:
        """Moves the bar by whole shards, of these sizes on disk, since a compressed record's size there is unknown."""
        self._shard_starts = list(accumulate(sizes, initial=0))
        self._bar.update(self._bar_task, total=sum(sizes))

    def run(self, batches: Iterable[list[Task]], overlap: int = 0) -> None:
        """Scores and writes every batch. Without `skip_bad`, it stops at the first record that cannot be scored.

        `overlap` is for `--resume`: that many leading records are already in the output, and are not written again.
        They are scored only because the reward needs to see their whole group.
        """
        outcomes = self._scorer.score(batches, self._explain, self._skip_bad, self._show_progress, self._turns)
        with closing(outcomes):
            while True:
                self._show_progress(0)
                # Show the progress bar only while scoring, since a table of results may be printed to the same terminal
                # between batches.
                with self._bar:
                    outcome = next(outcomes, None)
                if outcome is None:
                    return
                for message in (*outcome.warnings, *(text for text in outcome.notices if text not in self._noticed)):
                    print_warning(message)
                self._noticed.update(outcome.notices)
                self.stats = total([self.stats, outcome.stats])
                self.truncated = self.truncated + outcome.truncated
                if results := outcome.results[overlap:]:
                    self._write(results)
                overlap = max(overlap - len(outcome.results), 0)
                if outcome.error:
                    raise outcome.error

    def summary(self, marks_skipped: bool = True) -> str:
        seconds = self.seconds
        stats = self.stats
        truncated = f"; {self.truncated:,} truncated" if self.truncated else ""
        generated = f"; generated {stats.generated_tokens:,}" if stats.generated_tokens else ""
        scored = f"Scored {self._responses:,} responses of {self._records:,} records in {seconds:.1f} s"
        marked = f", marked with {ERROR_FIELD}" if marks_skipped else ""
        skipped = f"; skipped {self._skipped:,} bad{marked}" if self._skipped else ""
        draws = f"; {self._draws:,} records are draws" if self._draws else ""
        if not stats.input_tokens:  # A rule-based reward has no token counts to report.
            return scored + draws + skipped
        advice = "; --dtype bfloat16 is faster on this processor" if self._scorer.gains_from_bfloat16 else ""
        return (
            f"{scored} ({self._responses / seconds:,.1f} responses/s, {stats.input_tokens / seconds:,.0f} tokens/s); "
            f"computed {stats.computed_tokens:,} of {stats.input_tokens:,} tokens, "
            f"{1 - stats.computed_tokens / stats.input_tokens:.0%} saved{generated}{truncated}{draws}{skipped}{advice}"
        )

    def _show_progress(self, bytes_done: float) -> None:
        description = f"scoring from record {self._records + 1:,}"
        completed = self._shard_starts[self._shard] if self._shard_starts else self._bytes + bytes_done
        self._bar.update(self._bar_task, completed=completed, description=description)

    def _write(self, results: Sequence[Scored]) -> None:
        self._output.write(results)
        for result in results:
            self._records += not result.task.error
            self._responses += len(result.scores)
            self._skipped += bool(result.task.error)
            self._draws += result.task.is_draw
            self._bytes += result.task.record.size
            self._shard = result.task.record.shard
