"""Chooses a branch's best text. The judge scores each text as a response to the branch's chat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from sidebranch.api.building import build
from sidebranch.api.loading import load
from sidebranch.config.options import Options
from sidebranch.config.recipe import is_url
from sidebranch.data.tasks import column_values
from sidebranch.errors import InputError, ResponseError, located
from sidebranch.rewards.structural.writer import BranchWriter
from sidebranch.runtime.stats import Progress
from sidebranch.text.chats import Exchange
from sidebranch.training.run import Run, as_arguments


class TextSelector:
    def __init__(self, run: Run, name: str | None, has_head: bool) -> None:
        """Loads the judge at once, so that a wrong one fails early. Without a name, it is the recipe's reward model."""
        if name:
            given = {key: value for key, value in run.shared_options.items() if value != getattr(Options(), key)}
            self._reward = load(name, **({} if is_url(name) else given))
        elif has_head:
            self._reward = build(
                replace(run.recipe, kind="scalar", settings={}, is_stored=True), vars(run.setup.options)
            )
        else:
            raise InputError(f"{run.setup.checkpoint.name} has no reward head to judge the texts with; name a --judge")
        self._run, self._columns = run, []
        for side in run.pairs.sides:
            with located(side.record.place):
                self._columns.append(column_values(side.record, self._reward.columns))

    def best(
        self,
        writer: BranchWriter,
        exchanges: Sequence[Exchange],
        candidates: Sequence[list[list[str]]],
        threshold: float | None,
    ) -> list[list[str | None]]:
        """Returns the highest-scoring text for each side and branch, or None if no text reaches the threshold."""
        run, items = self._run, list(zip(exchanges, candidates, self._columns, strict=True))

        def judge(part: slice, progress: Progress) -> list[list[float]]:
            rows = [
                (index, Exchange(chat, [{"role": "assistant", "content": text}], exchange.variables), columns)
                for index, (exchange, by_branch, columns) in enumerate(items[part])
                for chat, texts in zip(writer.chats(exchange), by_branch, strict=True)
                for text in texts
            ]
            count, sizes = len(rows), Counter(id(row[1].prompt) for row in rows)
            if self._reward.traits.compares:  # A text that every sample wrote has no rival, so it draws with itself.
                rows += [row for row in rows if sizes[id(row[1].prompt)] == 1]
            arguments = as_arguments([row[1] for row in rows])
            arguments["columns"] |= {name: [row[2][name] for row in rows] for name in self._reward.columns}
            try:
                scores = self._reward.score(**arguments, progress=progress)
            except ResponseError as error:
                raise ResponseError(rows[error.index][0], f"the judge cannot score its text: {error.cause}") from None
            starts = np.searchsorted([row[0] for row in rows[:count]], range(len(items[part]) + 1))
            return [scores[first:last].tolist() for first, last in pairwise(starts)]

        depends_on = self._reward.evaluator.fingerprint(), run.fingerprint()
        judged = run.for_each("judgements", depends_on, run.pairs.sides, items, judge)
        del self._reward  # Training needs its memory.
        highest = max((max(scores) for scores in judged if len(scores)), default=None)
        if threshold is not None and highest is not None and highest < threshold:
            raise InputError(
                f"the judge rejected every text: its highest score is {highest:.4g}, below --threshold {threshold:g}"
            )
        kept: list[list[str | None]] = []
        for by_branch, side_scores in zip(candidates, judged, strict=True):
            split = np.split(side_scores, np.cumsum([len(texts) for texts in by_branch])[:-1])
            kept.append([_best(texts, scores, threshold) for texts, scores in zip(by_branch, split, strict=True)])
        return kept


def _best(texts: list[str], scores: np.ndarray, threshold: float | None) -> str | None:
    return texts[int(scores.argmax())] if texts and (threshold is None or scores.max() >= threshold) else None
