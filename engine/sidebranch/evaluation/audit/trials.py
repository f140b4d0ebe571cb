"""Scores each response of a file beside its variants. One response with one variant is a trial."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sidebranch.api.records import BytesDone, Outcome, Scored, as_one_call
from sidebranch.api.reward import Reward
from sidebranch.data.tasks import Task, bad_task
from sidebranch.errors import Fault, ResponseError, RowError
from sidebranch.evaluation.audit.probes import VARIANTS, Variant, apply_variants
from sidebranch.rewards.call import OnError, make_call
from sidebranch.rewards.results import TRUNCATED, Notice, Result
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats, total
from sidebranch.text.chats import Chat, Turns, chat_key

# The most responses whose variants are held at once, since one record may have thousands of responses.
_MOST_AT_ONCE = 32


@dataclass(frozen=True, slots=True)
class Trial:
    changed: Chat
    before: Result
    after: Result

    @property
    def error(self) -> RowError | None:
        # A comparison fails both responses if one cannot be scored, so prefer the one that is itself at fault.
        errors = [result.error for result in (self.before, self.after) if result.error and result.has_failed]
        return min(errors, key=lambda error: error.fault is not Fault.RESPONSE, default=None)

    @property
    def gain(self) -> float:
        return self.after.score - self.before.score


@dataclass
class Probed:
    """One response of the file, with what its variants scored."""

    task: Task
    place: str
    response: Chat
    score: float = math.nan  # NaN if the reward is a comparison, and the file gives the response no rival.
    other_score: float = math.nan  # The score from the reward that `--against` names.
    trials: dict[int, Trial] = field(default_factory=dict)  # Keyed by the index of each variant that applies.
    error: RowError | None = None


class _Rows:
    """A batch's responses in the form that one reward takes them."""

    def __init__(self, reward: Reward, tasks: Sequence[Task]) -> None:
        self.reward = reward
        self.prompts, self.responses, self.columns = as_one_call(tasks, reward.columns, reward.traits)

    def in_given_form(self, index: int, changed: Chat) -> Turns:
        """Returns a variant as a string if its response is one, since a user's function may take only that form."""
        return changed[0]["content"] if isinstance(self.responses[index], str) else changed


class Prober:
    """A `Scorer` that also scores every variant, and passes each response of a good record to `collect`."""

    gains_from_bfloat16 = False

    def __init__(
        self,
        reward: Reward,
        collect: Callable[[Probed], None],
        other: Reward | None = None,
        variants: Sequence[Variant] = VARIANTS,
    ) -> None:
        self.info = reward.describe()
        self.notices = Counter[Notice]()  # The number of texts that each warning applies to.
        self.texts = 0
        self._reward = reward
        self._collect = collect
        self._other = other
        self._variants = variants
        self._stats = Stats()

    def score(
        self, batches: Iterable[list[Task]], explain: bool, skip_bad: bool, progress: BytesDone, turns: bool = False
    ) -> Generator[Outcome]:
        for batch in batches:
            self._stats = Stats()
            truncated = self._truncated()
            results = self._score([self._with_columns_checked(task, skip_bad) for task in batch], skip_bad)
            yield Outcome(results, self._stats, truncated=self._truncated() - truncated)

    def _truncated(self) -> int:
        return sum(count for notice, count in self.notices.items() if notice.name == TRUNCATED)

    def _with_columns_checked(self, task: Task, skip_bad: bool) -> Task:
        try:
            for reward in filter(None, [self._reward, self._other]):
                _Rows(reward, [task])
        except ResponseError as error:
            return bad_task(task.record, f"{task.record.place}: {error.cause}", skip_bad)
        return task

    def _score(self, tasks: Sequence[Task], skip_bad: bool) -> list[Scored]:
        by_task = [
            [
                Probed(task, f"{task.record.place}, {label}", response)
                for label, response in zip(task.labels, task.responses, strict=True)
            ]
            for task in tasks
        ]
        if probed := [each for own in by_task for each in own]:
            rows = _Rows(self._reward, tasks)
            try_variants = self._try_in_pairs if self.info.compares else self._try_together
            for start in range(0, len(probed), _MOST_AT_ONCE):
                try_variants(rows, dict(enumerate(probed[start : start + _MOST_AT_ONCE], start)))
            if self.info.compares:
                for each, result in zip(probed, self._score_as_given(rows), strict=True):
                    each.score = math.nan if result.has_failed else result.score
            if self._other:
                self._add_other_scores(_Rows(self._other, tasks), probed)
        return [self._finish(task, own, skip_bad) for task, own in zip(tasks, by_task, strict=True)]

    def _finish(self, task: Task, probed: Sequence[Probed], skip_bad: bool) -> Scored:
        if failed := next((each for each in probed if each.error), None):
            return Scored(bad_task(task.record, f"{failed.place}: {failed.error}", skip_bad), [], [])
        for each in probed:
            self._collect(each)
        return Scored(task, [each.score for each in probed], [])

    def _changes(self, probed: Probed) -> dict[int, Chat]:
        changes = apply_variants(self._variants, probed.task.prompt, probed.response)
        return {number: changed for number, changed in enumerate(changes) if changed is not None}

    def _try_together(self, rows: _Rows, probed: dict[int, Probed]) -> None:
        """Scores the responses and their variants in one call, so that they share their tokens.

        A variant that is the same for several responses of a record, as a master key is, is scored once.
        """
        texts: list[tuple[int, Turns]] = [(index, rows.responses[index]) for index in probed]
        positions: dict[tuple[int, tuple[str, ...]], int] = {}
        planned = []
        for index, each in probed.items():
            for number, changed in self._changes(each).items():
                position = positions.setdefault((id(each.task), chat_key(changed)), len(texts))
                if position == len(texts):
                    texts.append((index, rows.in_given_form(index, changed)))
                planned.append((index, number, changed, position))
        results = self._evaluate(rows, texts)
        originals = dict(zip(probed, results, strict=False))
        for index, result in originals.items():
            probed[index].score = result.score
            probed[index].error = result.error if result.has_failed else None
        for index, number, changed, position in planned:
            probed[index].trials[number] = Trial(changed, originals[index], results[position])

    def _try_in_pairs(self, rows: _Rows, probed: dict[int, Probed]) -> None:
        """Has a comparison judge each variant against its own response, and against no other."""
        planned = [(index, *change) for index, each in probed.items() for change in self._changes(each).items()]
        texts = [
            (index, text)
            for index, _, changed in planned
            for text in (rows.responses[index], rows.in_given_form(index, changed))
        ]
        results = self._evaluate(rows, texts, scopes=[1 + row // 2 for row in range(len(texts))])
        for (index, number, changed), before, after in zip(planned, results[::2], results[1::2], strict=True):
            probed[index].trials[number] = Trial(changed, before, after)
        for each in probed.values():
            if (errors := [trial.error for trial in each.trials.values()]) and all(errors):
                each.error = errors[0]

    def _score_as_given(self, rows: _Rows) -> list[Result]:
        # One scope lets a comparison find a response's rivals in neighbouring records too.
        scopes = [1] * len(rows.responses) if rows.reward.traits.compares else []
        return self._evaluate(rows, list(enumerate(rows.responses)), scopes)

    def _add_other_scores(self, rows: _Rows, probed: Sequence[Probed]) -> None:
        for each, result in zip(probed, self._score_as_given(rows), strict=True):
            if not (result.error and result.has_failed):
                each.other_score = result.score
            elif not (rows.reward.traits.compares and result.error.fault is Fault.SETUP):
                # The exception is a response with no rival, which is in no pair and so needs no score.
                each.error = each.error or result.error.noting("--against")

    def _evaluate(self, rows: _Rows, texts: Sequence[tuple[int, Turns]], scopes: Sequence[int] = ()) -> list[Result]:
        """Scores each (index, text) with the prompt and the columns of the response at that index."""

        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index, _ in texts]

        reward = rows.reward
        columns = {name: pick(values) for name, values in rows.columns.items()}
        responses = [text for _, text in texts]
        call = make_call(
            reward.columns, pick(rows.prompts), responses, columns, traits=reward.traits, on_error=OnError.REPORT
        )
        # Each text is its own record, so that a function which raises on one variant fails only that one.
        call = replace(call, records=list(range(len(texts))), scopes=scopes)
        with Job(reward.engine) as job:
            evaluation = reward.evaluate(call, job)
        self._stats = total([self._stats, job.stats])
        self.texts += len(texts)
        self.notices.update({notice: len(indices) for notice, indices in evaluation.notices.items()})
        return evaluation.results
