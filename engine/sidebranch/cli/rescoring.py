"""Checks for `--resume` that the reward is unchanged, by scoring some finished records again.

A hash of the reward's files and settings is checked too, but that cannot detect changes to code.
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
from sidebranch.cli.resume import SavedProgress
from sidebranch.config.recipe import SERVER, Recipe, is_url
from sidebranch.data.tasks import Task, ranking
from sidebranch.rewards.kinds import read_recipe

_SAMPLE_RECORDS = 16
_FUNCTION_SECONDS = 30
# An older release hashed the reward's files and settings differently, so its hash cannot be compared. To make up for
# that, resuming such a job scores this many times as many records again.
_UNVERIFIED_FACTOR = 16
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Precision:
    """How far a score may differ between two runs of the same reward, through floating-point rounding."""

    has_models: bool
    # The allowed difference, as a fraction of the largest absolute score or score component, or of 1 if that is larger.
    tolerance: float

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
        from sidebranch.runtime.placement import choose_placement  # This import is deferred because it loads torch.

        device = choose_placement(device, dtype, "auto").device.type
    return bool(dtype == "float32" or (dtype == "auto" and device == "cpu"))


class ResumeCheck:
    """Skips the records that an interrupted job finished, and raises if a sample of them now scores differently.

    The records are batched just as in the first run, so a reward that compares responses sees the same groups.
    """

    def __init__(self, saved: SavedProgress, scorer: Scorer, precision: Precision, explain: bool) -> None:
        self._saved = saved
        self._scorer = scorer
        self._precision = precision
        self._is_grouped = scorer.info.needs_groups(explain)
        self._rescore_factor = _UNVERIFIED_FACTOR if saved.is_reward_unverified else 1
        # The saved scores to compare with, one entry for each record sent for rescoring. The entry is empty for a
        # record that was not finished, and was sent only to complete its group.
        self._expected = deque[Sequence[float]]()
        # The records still to be scored from the batch in which the first run was interrupted.
        self._interrupted_batch: list[Task] = []
        # How many already finished records lead the first remaining batch. They are scored again only so that the
        # reward sees their whole group, and are not written twice.
        self.overlap = 0
        self.finished_bytes = 0

    def remaining(self, batches: Iterator[list[Task]], output: Output | None) -> Iterator[list[Task]]:
        """Checks the records that the interrupted run finished, and returns the batches that are still to be scored.

        If `output` is given, the finished records' saved results are written to it.
        """
        if self._saved.records:
            self._compare(self._to_rescore(self._finished(batches, output)))
        if self._saved.is_reward_unverified:
            cause = "an earlier release began this job, so its reward was compared by scores alone; they agree"
            warnings.warn(cause, stacklevel=1)
        return chain(filter(None, [self._interrupted_batch]), batches)

    def _finished(
        self, batches: Iterator[list[Task]], output: Output | None
    ) -> Iterator[tuple[list[Task], list[Scored]]]:
        left = self._saved.records
        while left:
            if (batch := next(batches, None)) is None:
                raise self._saved.refusal("the input has changed")
            results = list(map(self._saved.stored_result, batch[:left]))
            if len(batch) > left:
                self.overlap = left * self._is_grouped
                self._interrupted_batch = [result.task for result in results[: self.overlap]] + batch[left:]
            left -= len(results)
            self.finished_bytes += sum(result.task.record.size for result in results)
            if output:
                output.write(results)
            yield batch, results

    def _to_rescore(self, finished: Iterable[tuple[list[Task], list[Scored]]]) -> Iterator[list[Task]]:
        chosen = finished
        if self._precision.has_models and self._is_grouped:
            last = list(deque(finished, maxlen=self._rescore_factor + 1))
            # The reward needs whole groups, so rescore whole batches: the last few complete ones, and the interrupted
            # one if there is one.
            chosen = last if self._interrupted_batch else last[-self._rescore_factor :]
        elif self._precision.has_models:
            results = chain.from_iterable(results for _, results in finished)
            stride = math.ceil(self._saved.records / (_SAMPLE_RECORDS * self._rescore_factor))
            scored = (result for result in results if not result.task.error)
            sample = [result for index, result in enumerate(scored) if index % stride == 0]
            chosen = [([result.task for result in sample], sample)] if sample else []
        elif self._scorer.info.takes_given:
            chosen = _until_deadline(finished, _FUNCTION_SECONDS * self._rescore_factor)
        for batch, stored in chosen:
            tasks = batch if self._is_grouped else batch[: len(stored)]
            self._expected.extend([result.scores for result in stored] + [()] * (len(tasks) - len(stored)))
            yield tasks

    def _compare(self, batches: Iterable[list[Task]]) -> None:
        # Ask for explanations, which give each score's components. A DPO reward is a small difference of two large
        # log-probabilities, so its rounding tolerance must scale with those and not with the score.
        explain = self._precision.has_models
        with closing(self._scorer.score(batches, explain, True, lambda _: None)) as outcomes:
            for outcome in outcomes:
                if outcome.error:
                    raise outcome.error
                pairs = [(result, stored) for result in outcome.results if (stored := self._expected.popleft())]
                changes = self._changes(pairs)
                # Rounding can flip a sampled token, so for a reward that generates text, allow up to half of the
                # records to differ. The `sidebranch check` command allows the same.
                if len(changes) > (len(pairs) // 2 if outcome.stats.generated_tokens else 0):
                    raise self._saved.refusal(f"the reward has changed: {changes[0]}")

    def _changes(self, pairs: Sequence[tuple[Scored, Sequence[float]]]) -> list[str]:
        """Returns a message for each record whose new and saved scores differ by more than the tolerance."""
        sizes = [_largest_magnitude(result) for result, _ in pairs]
        # A model's rounding error does not shrink when a score is near 0, so scale every tolerance by the batch's
        # largest score.
        if self._precision.has_models:
            sizes = [max(sizes, default=1)] * len(pairs)
        changes = []
        for (result, stored), size in zip(pairs, sizes, strict=True):
            if result.task.error:
                changes.append(f"a finished record now fails: {result.task.error}")
                continue
            labels = result.task.labels
            compared = list(zip(labels, stored, result.scores, strict=True))
            if result.task.top:  # Rounding may swap two close responses, so the scores are compared place by place.
                places = zip(ranking(stored), ranking(result.scores), strict=False)
                compared = [(labels[old], stored[old], result.scores[new]) for old, new in places]
            differing = [
                f"{result.task.record.place}, {label} had {old:.6g}, and now gets {new:.6g}"
                for label, old, new in compared
                if not abs(new - old) <= self._precision.tolerance * size
            ]
            changes += differing[:1]
        return changes


def _until_deadline(batches: Iterable[_Item], seconds: float) -> Iterator[_Item]:
    """Yields batches until `seconds` have passed, and then only the last batch.

    This limits rescoring with a user's reward function, which may be slow or call a paid API.
    """
    end = time.monotonic() + seconds
    left_out = deque[_Item](maxlen=1)
    for batch in batches:
        if time.monotonic() < end:
            yield batch
        else:
            left_out.append(batch)
    yield from left_out


def _largest_magnitude(result: Scored) -> float:
    parts = (value for explanation in result.explanations for value in explanation["parts"].values())
    return max(abs(value) for value in (1, *result.scores, *parts) if value is not None and math.isfinite(value))
