"""Scores a batch of records, in this process or on a worker, and names the record that caused a failure."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Protocol

import numpy as np

from sidebranch.api.reward import Reward
from sidebranch.data.tasks import Task, Vote, as_given, bad_task, column_values, other_fields
from sidebranch.errors import Fault, InputError, ModelError, RowError, blaming, located
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import OnError, make_call
from sidebranch.rewards.results import TRUNCATED, Explanation
from sidebranch.rewards.traits import RewardInfo, Traits
from sidebranch.rewards.turns import by_turn
from sidebranch.rows import Rows, each, good
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats
from sidebranch.text.chats import Turns

BytesDone = Callable[[float], object]  # A progress callback, given the bytes of this batch scored so far.


@dataclass(frozen=True)
class Scored:
    task: Task
    scores: Sequence[float]  # With --top, NaN marks a response that is not among the best.
    explanations: Sequence[dict[str, Any]]  # empty without --explain
    rank: int | None = None  # the record's rank by score within its group, with --group-by
    # A [chosen, rejected] matrix: for each pairwise comparison, the probability that the chosen response wins.
    meetings: Sequence[Sequence[float]] = ()
    vote: Vote | None = None  # with --vote
    turn_scores: Sequence[Sequence[float]] = ()  # [responses, assistant turns], with --turns


@dataclass(frozen=True)
class Outcome:
    """The results of some consecutive records."""

    results: list[Scored]
    stats: Stats = field(default_factory=Stats)
    warnings: Sequence[str] = ()  # Each says how many of these responses were truncated or left unchecked.
    notices: Sequence[str] = ()  # general warnings, each shown only once in a run
    truncated: int = 0
    error: InputError | ModelError | None = None  # The command writes the results, and then stops with this error.


class Scorer(Protocol):
    info: RewardInfo
    gains_from_bfloat16: bool

    def score(
        self, batches: Iterable[list[Task]], explain: bool, skip_bad: bool, progress: BytesDone, turns: bool = False
    ) -> Generator[Outcome]: ...


def as_one_call(
    tasks: Sequence[Task], names: Sequence[str], traits: Traits = Evaluator.traits
) -> tuple[list[Turns], list[Turns], dict[str, list[Any]]]:
    """Flattens records into prompts, responses and columns. A record's fields repeat for each of its responses."""
    prompts = list[Turns]()
    responses = list[Turns]()
    rows = list[dict[str, Any]]()
    for task in (task for task in tasks if not task.error):
        with blaming(len(prompts)):
            row = _column_values(task, names, traits)
        row |= {name: value for name, value in task.variables.items() if name not in map(str.lower, names)}
        # A user's function gets a table's cells as written, but the answer rules need a cell's list of answers decoded.
        if traits.takes_given:
            as_text = traits.text_columns(names) if task.record.is_table else ()
            row = other_fields(task) | row | task.record.find(*(name for name in names if name not in as_text))
        prompt, given = as_given(task) if traits.takes_given else (task.prompt or "", task.responses)
        prompts += [prompt] * len(given)
        responses += given
        rows += [row] * len(given)
    every_name = dict.fromkeys([*names, *(name for row in rows for name in row)])
    return prompts, responses, {name: [row.get(name) for row in rows] for name in every_name}


class LocalScorer:
    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self.info = reward.describe()
        self.gains_from_bfloat16 = any(runner.gains_from_bfloat16 for runner in reward.engine.runners)

    def score(
        self, batches: Iterable[list[Task]], explain: bool, skip_bad: bool, progress: BytesDone, turns: bool = False
    ) -> Generator[Outcome]:
        for batch in batches:
            try:
                yield self._score(batch, explain, skip_bad, progress, turns)
            except (InputError, ModelError) as error:
                yield Outcome([], error=error)

    def _score(self, tasks: list[Task], explain: bool, skip_bad: bool, progress: BytesDone, turns: bool) -> Outcome:
        """Scores one batch. Without `skip_bad`, the results stop before the first record that cannot be scored."""
        readable = each(self._check_columns, tasks)
        usable = good(readable)
        size = sum(task.record.size for task in tasks)
        indices, scopes, spans = _arrange(usable)
        records = [number for number, span in enumerate(spans) for _ in span]
        prompts, responses, columns = as_one_call(usable, self.info.columns, self.info)
        columns = {name: [values[index] for index in indices] for name, values in columns.items()}
        texts = [prompts[index] for index in indices], [responses[index] for index in indices]
        call = make_call(self.info.columns, *texts, columns, explain, traits=self.info, on_error=OnError.REPORT)
        call = replace(call, records=records, scopes=scopes, top=next((task.top for task in usable), None))
        with Job(self._reward.engine, lambda share: progress(share * size)) as job:
            evaluation = self._reward.evaluate(by_turn(call, self.info, with_whole=True) if turns else call, job)
        scores = evaluation.scores.tolist()
        results = evaluation.results
        next_span = iter(spans)
        turn_scores = [values.tolist() for values in evaluation.turn_scores] if turns else []

        def name_of(row: int) -> str:
            task = usable[records[row]]
            span = spans[records[row]]
            return f"{task.record.place}, {task.labels[indices[row] - indices[span[0]]]}"

        def read(task: Task) -> Scored | RowError:
            span = next(next_span)
            if failed := [(error, row) for row in span if row in evaluation.failed and (error := results[row].error)]:
                # A pairwise judge also fails a response if all those that it is compared with failed, so prefer the
                # error of the response that is itself at fault.
                error, row = min(failed, key=lambda pair: pair[0].fault is not Fault.RESPONSE)
                return RowError(f"{name_of(row)}: {error}", error.fault)
            if task.is_scored_in_pairs:
                return _from_comparisons(task, scores[span.start : span.stop])
            explanations = [_as_fields(evaluation.explanation(row)) for row in span] if explain else []
            own = slice(span.start, span.stop)
            return Scored(task, scores[own], explanations, turn_scores=turn_scores[own])

        scored, failure = _skip_or_stop(tasks, each(read, readable), skip_bad)
        found = evaluation.warnings
        warnings = [evaluation.with_first_turn(text, name_of) for text in found if found[text].has_count]
        notices = [text for text in found if not found[text].has_count]
        truncated = len({indices[row] for row in evaluation.counted(TRUNCATED)})
        return Outcome(scored, job.stats, warnings, notices, truncated, failure)

    def _check_columns(self, task: Task) -> Task:
        if not task.error:
            with located(f"{task.record.place}, {task.labels[0]}"):
                _column_values(task, self.info.columns, self.info)
        return task


def _column_values(task: Task, names: Sequence[str], traits: Traits) -> dict[str, Any]:
    present = task.record.find(*traits.optional_columns) if traits.optional_columns else {}
    return column_values(
        task.record, [name for name in names if name in present or name not in traits.optional_columns]
    )


def _skip_or_stop(tasks: Sequence[Task], rows: Rows[Scored], skip_bad: bool) -> tuple[list[Scored], InputError | None]:
    results = []
    for task, row in zip(tasks, rows, strict=True):
        if not isinstance(row, RowError):
            results.append(row)
        elif skip_bad:
            results.append(Scored(bad_task(task.record, row.cause, skip_bad), [], []))
        else:
            while results and task.group is not None and results[-1].task.group == task.group:
                results.pop()  # The whole group is scored again once the record is fixed.
            return results, InputError(row.cause)
    return results, None


def _arrange(tasks: Sequence[Task]) -> tuple[list[int], list[int], list[range]]:
    """Lays out the tasks' responses as the rows of one call. A response has a row for each comparison it is in.

    Returns each row's index among all the responses, each row's scope, and each task's range of rows. A scope is an id
    that limits which rows may be compared with each other.
    """
    indices = list[int]()
    scopes = list[int]()
    spans = list[range]()
    start = 0
    for task in tasks:
        first = len(indices)
        count = len(task.responses)
        for members in _comparisons(task) or [range(count)]:
            # Rows are compared only within a scope: positive for a pair, negative for a --group-by group, or else 0.
            scope = len(indices) + 1 if task.is_scored_in_pairs else 0 if task.group is None else -1 - task.group
            indices += [start + member for member in members]
            scopes += [scope] * len(members)
        spans.append(range(first, len(indices)))
        start += count
    return indices, scopes, spans


def _comparisons(task: Task) -> list[Sequence[int]]:
    """Returns the indices of every pairwise comparison of a chosen response with a rejected one."""
    if not task.is_scored_in_pairs:
        return []
    chosen = len(task.response_fields[0].responses)
    return list(product(range(chosen), range(chosen, len(task.responses))))


def _from_comparisons(task: Task, scores: Sequence[float]) -> Scored:
    """Turns each pair's score difference into a win probability, and averages each response's scores over its pairs."""
    chosen, rejected = np.reshape(scores, (len(task.response_fields[0].responses), -1, 2)).transpose(2, 0, 1)
    means = [*chosen.mean(1).tolist(), *rejected.mean(0).tolist()]
    return Scored(task, means, [], meetings=((1 + chosen - rejected) / 2).tolist())


def _as_fields(explanation: Explanation) -> dict[str, Any]:
    """Converts an explanation to a dict, without the fields `relative` and `weakest` if they are empty.

    If there are relative contributions, `weakest` is kept even when None, which then means that no branch is below its
    mean.
    """
    unused = () if explanation.relative else ("relative",) if explanation.weakest else ("relative", "weakest")
    return {key: value for key, value in vars(explanation).items() if key not in unused}
