"""Scores a batch of records, in this process or on a worker, and blames a failure on its record."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise, product
from typing import Any, Protocol

import numpy as np

from sidebranch.data.tasks import Task, Vote, as_given, bad_task, column_values, other_fields
from sidebranch.errors import InputError, ModelError, ResponseError, blaming, renumbering
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import CallNotice, Explanation, make_call
from sidebranch.rewards.traits import RewardInfo, Traits
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats
from sidebranch.text.chats import Turns

BytesDone = Callable[[float], object]  # It is told how many bytes of the current batch's records are scored.


@dataclass(frozen=True)
class Scored:
    task: Task
    scores: Sequence[float]
    explanations: Sequence[dict[str, Any]]  # This is empty without --explain.
    rank: int | None = None  # among the rows of its group, with --group-by
    meetings: Sequence[Sequence[float]] = ()  # [chosen, rejected]: the probability that the chosen response wins
    vote: Vote | None = None  # with --vote


@dataclass(frozen=True)
class Outcome:
    """The results of some consecutive records."""

    results: list[Scored]
    stats: Stats = field(default_factory=Stats)
    warnings: Sequence[str] = ()  # of what was truncated or left unchecked in these records
    notices: Sequence[str] = ()  # These are the other warnings, each of which a job gives only once.
    truncated: int = 0
    error: InputError | ModelError | None = None  # It ends the command, after the results are written.


class Scorer(Protocol):
    info: RewardInfo
    gains_from_bfloat16: bool

    def score(
        self, batches: Iterable[list[Task]], explain: bool, skip_bad: bool, progress: BytesDone
    ) -> Generator[Outcome]: ...


def as_one_call(
    tasks: Sequence[Task], names: Sequence[str], traits: Traits = Reward.traits
) -> tuple[list[Turns], list[Turns], dict[str, list[Any]]]:
    """Returns prompts, responses and columns. A record's field is the column's value for each of its responses."""
    prompts, responses, rows = list[Turns](), list[Turns](), list[dict[str, Any]]()
    for task in (task for task in tasks if not task.error):
        with blaming(len(prompts)):
            row = column_values(task.record, names)
        row |= {name: value for name, value in task.variables.items() if name not in map(str.lower, names)}
        if traits.takes_given:  # A table's cell may list several answers, which a rule needs apart.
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
        self._reward, self.info = reward, reward.describe()
        self.gains_from_bfloat16 = any(runner.gains_from_bfloat16 for runner in reward.engine.runners)

    def score(
        self, batches: Iterable[list[Task]], explain: bool, skip_bad: bool, progress: BytesDone
    ) -> Generator[Outcome]:
        for batch in batches:
            try:
                yield self._score(list(batch), explain, skip_bad, progress)
            except (InputError, ModelError) as error:
                yield Outcome([], error=error)

    def _score(self, tasks: list[Task], explain: bool, skip_bad: bool, progress: BytesDone) -> Outcome:
        """Tries again without the bad records. Without `skip_bad`, only those before the first bad one are scored."""
        failure = None
        while True:
            starts = [0, *accumulate(len(task.responses) for task in tasks)]
            try:
                return replace(self._evaluate(tasks, starts, explain, progress), error=failure)
            except ResponseError as error:
                faults = sorted(error.faults, key=lambda fault: fault.index)
            for fault in faults:
                at = bisect_right(starts, fault.index) - 1
                if (task := tasks[at]).error:
                    continue
                message = f"{task.record.place}, {task.labels[fault.index - starts[at]]}: {fault.cause}"
                if not skip_bad:
                    while at and task.group is not None and tasks[at - 1].group == task.group:
                        at -= 1  # A piece of a group would get other scores than the whole.
                    tasks, failure = tasks[:at], InputError(message)
                    break
                tasks[at] = bad_task(task.record, message, skip_bad)

    def _evaluate(self, tasks: Sequence[Task], starts: list[int], explain: bool, progress: BytesDone) -> Outcome:
        reward, size = self._reward, sum(task.record.size for task in tasks)
        arguments = as_one_call(tasks, reward.columns, self.info)
        call = make_call(reward.columns, *arguments, explain=explain, traits=self.info)
        indices, groups = _arrange(tasks, starts)
        with Job(reward.engine, lambda share: progress(share * size)) as job, renumbering(indices):
            evaluation = reward.evaluate(replace(call.select(indices), records=groups), job)
        scores = evaluation.scores.tolist()
        explanations = [_as_fields(evaluation.explanation(index)) for index in range(len(scores) if explain else 0)]
        ends = [0, *accumulate(2 * len(_meetings(task)) or len(task.responses) for task in tasks)]
        results = [
            _from_meetings(task, scores[a:b])
            if task.is_scored_in_pairs
            else Scored(task, scores[a:b], explanations[a:b])
            for task, (a, b) in zip(tasks, pairwise(ends), strict=True)
        ]
        notices = [notice for notice in evaluation.notices if not isinstance(notice, CallNotice)]
        warnings = [warning for warning in evaluation.warnings if warning not in notices]
        return Outcome(results, job.stats, warnings, notices, len({indices[at] for at in evaluation.truncated}))


def _arrange(tasks: Sequence[Task], starts: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns the responses to score, and a number for each that is equal where they may be one another's rivals."""
    indices, groups, number = list[int](), list[int](), 0
    for task, start in zip(tasks, starts, strict=False):
        for members in _meetings(task) or [range(len(task.responses))]:
            number += 1
            indices += [start + member for member in members]
            groups += [number if task.group is None else -task.group] * len(members)
    return indices, groups


def _meetings(task: Task) -> list[Sequence[int]]:
    """Returns every (chosen, rejected) pair of indices, for a reward that compares responses. Each is a meeting."""
    if not task.is_scored_in_pairs:
        return []
    chosen = len(task.response_fields[0].responses)
    return list(product(range(chosen), range(chosen, len(task.responses))))


def _from_meetings(task: Task, scores: Sequence[float]) -> Scored:
    """A meeting's two scores add up to 1, unless a sum has other parts. In either case, their gap decides it."""
    chosen, rejected = np.reshape(scores, (len(task.response_fields[0].responses), -1, 2)).transpose(2, 0, 1)
    means = [*chosen.mean(1).tolist(), *rejected.mean(0).tolist()]
    return Scored(task, means, [], meetings=((1 + chosen - rejected) / 2).tolist())


def _as_fields(explanation: Explanation) -> dict[str, Any]:
    """Leaves out the fields that this reward does not use. Beside `relative`, a `weakest` of None has a meaning."""
    unused = () if explanation.relative else ("relative",) if explanation.weakest else ("relative", "weakest")
    return {key: value for key, value in vars(explanation).items() if key not in unused}
