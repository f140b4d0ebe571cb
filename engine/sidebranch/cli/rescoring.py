"""Checks that a resumed job still has the same reward, by scoring some of its finished records again.

The reward's fingerprint, a hash of its files and settings, is not enough, because it misses changes to code.
"""

import math
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from sidebranch.api.records import Scored, Scorer
from sidebranch.benchmark.tolerances import FLOAT32_TOLERANCE, SIXTEEN_BIT_TOLERANCE
from sidebranch.cli.output import Output
from sidebranch.cli.resume import SavedWork
from sidebranch.config.recipe import SERVER, Recipe, is_url
from sidebranch.data.tasks import Task
from sidebranch.rewards.kinds import read_recipe

_SAMPLE_RECORDS = 16
_FUNCTION_SECONDS = 30
# If the stored fingerprint is in an older format and cannot be compared, this many times as much is scored again.
_UNVERIFIED_FACTOR = 16
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Precision:
    """How much two runs of one reward may differ through rounding."""

    has_models: bool
    tolerance: float  # relative to the largest magnitude of any score or part of a score, or to 1 if that is larger

    @classmethod
    def of(cls, options: Mapping[str, Any], is_local: bool) -> "Precision":
        """Chooses the tolerance for the reward that `options`, the arguments of `load`, describe.

        A server or a Ray worker may have a GPU, so it is assumed to run in 16 bits if its dtype is not known.
        """
        given = {name: value for name, value in options.items() if value is not None}
        if is_url(options["model"]) or _has_server(recipe := read_recipe(options["model"])):
            return cls(True, SIXTEEN_BIT_TOLERANCE)
        is_exact = _runs_in_float32(recipe, {}, given, is_local)
        return cls(recipe.has_models, FLOAT32_TOLERANCE if is_exact else SIXTEEN_BIT_TOLERANCE)


def _has_server(recipe: Recipe) -> bool:
    return recipe.kind == SERVER or any(map(_has_server, recipe.parts))


def _runs_in_float32(recipe: Recipe, inherited: dict[str, Any], given: dict[str, Any], is_local: bool) -> bool:
    options = inherited | recipe.options | given
    if not recipe.model:
        return all(_runs_in_float32(part, options, given, is_local) for part in recipe.parts)
    dtype = options.get("dtype", "auto")
    device = options.get("device", "auto")
    if dtype == device == "auto" and is_local:
        from sidebranch.runtime.placement import choose_placement  # The module imports torch.

        device = choose_placement(device, dtype, "auto").device.type
    return bool(dtype == "float32" or (dtype == "auto" and device == "cpu"))


class CatchUp:
    """Skips a resumed job's finished records, and refuses to go on if a sample of them now scores differently.

    The batches are the ones that the first run made, so a score that depends on its group sees the same group.
    """

    def __init__(self, work: SavedWork, scorer: Scorer, precision: Precision, explain: bool) -> None:
        self._work = work
        self._scorer = scorer
        self._precision = precision
        self._is_grouped = scorer.info.needs_groups(explain)
        self._effort = _UNVERIFIED_FACTOR if work.is_reward_unverified else 1
        # The stored scores of each record that is being scored again. An unfinished record has an empty entry.
        self._expected = deque[Sequence[float]]()
        self._begun: list[Task] = []  # the records still to score from the batch in which the first run stopped
        # The number of finished records at the start of `_begun`. They are scored again only so that the reward sees
        # their whole group, and are not written twice.
        self.overlap = 0
        self.finished_bytes = 0

    def remaining(self, batches: Iterator[list[Task]], output: Output | None) -> Iterator[list[Task]]:
        """Verifies the finished records, writes their stored results to `output`, and returns the batches to score."""
        if self._work.records:
            self._compare(self._to_rescore(self._finished(batches, output)))
        if self._work.is_reward_unverified:
            cause = "an earlier release began this job, so its reward was compared by scores alone; they agree"
            warnings.warn(cause, stacklevel=1)
        return chain(filter(None, [self._begun]), batches)

    def _finished(
        self, batches: Iterator[list[Task]], output: Output | None
    ) -> Iterator[tuple[list[Task], list[Scored]]]:
        left = self._work.records
        while left:
            if (batch := next(batches, None)) is None:
                raise self._work.refusal("the input has changed")
            results = list(map(self._work.stored_result, batch[:left]))
            if len(batch) > left:
                self.overlap = left * self._is_grouped
                self._begun = [result.task for result in results[: self.overlap]] + batch[left:]
            left -= len(results)
            self.finished_bytes += sum(result.task.record.size for result in results)
            if output:
                output.write(results)
            yield batch, results

    def _to_rescore(self, finished: Iterable[tuple[list[Task], list[Scored]]]) -> Iterator[list[Task]]:
        chosen = finished
        if self._precision.has_models and self._is_grouped:
            last = list(deque(finished, maxlen=self._effort + 1))
            # Score the last `_effort` complete batches again, and also the final batch if it is partly finished.
            chosen = last if self._begun else last[-self._effort :]
        elif self._precision.has_models:
            results = chain.from_iterable(results for _, results in finished)
            stride = math.ceil(self._work.records / (_SAMPLE_RECORDS * self._effort))
            scored = (result for result in results if not result.task.error)
            sample = [result for index, result in enumerate(scored) if index % stride == 0]
            chosen = [([result.task for result in sample], sample)] if sample else []
        elif self._scorer.info.takes_given:
            chosen = _for_a_while(finished, _FUNCTION_SECONDS * self._effort)
        for batch, stored in chosen:
            tasks = batch if self._is_grouped else batch[: len(stored)]
            self._expected.extend([result.scores for result in stored] + [()] * (len(tasks) - len(stored)))
            yield tasks

    def _compare(self, batches: Iterable[list[Task]]) -> None:
        # A DPO reward is a small difference of two large log-probabilities. The tolerance must scale with those, and
        # only an explanation reports them.
        explain = self._precision.has_models
        with closing(self._scorer.score(batches, explain, True, lambda _: None)) as outcomes:
            for outcome in outcomes:
                if outcome.error:
                    raise outcome.error
                pairs = [(result, stored) for result in outcome.results if (stored := self._expected.popleft())]
                changes = self._changes(pairs)
                # Rounding can change generated text, so if the reward generates any, up to half of the records may
                # differ. `sidebranch check` allows the same.
                if len(changes) > (len(pairs) // 2 if outcome.stats.generated_tokens else 0):
                    raise self._work.refusal(f"the reward has changed: {changes[0]}")

    def _changes(self, pairs: Sequence[tuple[Scored, Sequence[float]]]) -> list[str]:
        """Describes each record whose scores differ from the stored ones."""
        sizes = [_size(result) for result, _ in pairs]
        if self._precision.has_models:  # A model's rounding error does not shrink when its score is near 0.
            sizes = [max(sizes, default=1)] * len(pairs)
        changes = []
        for (result, stored), size in zip(pairs, sizes, strict=True):
            if result.task.error:
                changes.append(f"a finished record now fails: {result.task.error}")
                continue
            differing = [
                f"{result.task.record.place}, {label} had {old:.6g}, and now gets {new:.6g}"
                for label, old, new in zip(result.task.labels, stored, result.scores, strict=True)
                if not abs(new - old) <= self._precision.tolerance * size
            ]
            changes += differing[:1]
        return changes


def _for_a_while(batches: Iterable[_Item], seconds: float) -> Iterator[_Item]:
    """Yields batches for `seconds`, and then skips to the last, since a user's function may be slow or cost money."""
    end = time.monotonic() + seconds
    left_out = deque[_Item](maxlen=1)
    for batch in batches:
        if time.monotonic() < end:
            yield batch
        else:
            left_out.append(batch)
    yield from left_out


def _size(result: Scored) -> float:
    parts = (value for explanation in result.explanations for value in explanation["parts"].values())
    return max(abs(value) for value in (1, *result.scores, *parts) if value is not None and math.isfinite(value))
