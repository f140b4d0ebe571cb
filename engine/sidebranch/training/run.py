"""Defines `Run`, the state that all `train` commands share: the model, the preference pairs and the output."""

import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.api.loading import load
from sidebranch.api.reward import Reward, warn_of_truncation
from sidebranch.config.fingerprint import fingerprint
from sidebranch.config.options import Scope, options_in
from sidebranch.config.recipe import Recipe
from sidebranch.evaluation.bootstrap import intervals, ratio, resampled_sums, values
from sidebranch.rewards.results import Notice
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.stats import Progress
from sidebranch.text.chats import Exchange
from sidebranch.text.encoding import Encoded, find_notices
from sidebranch.training.pairs import Side, TrainingPairs, naming_records
from sidebranch.training.saving import can_be_base
from sidebranch.training.settings import Tuning
from sidebranch.training.work import WorkFolder, digest

# Intermediate results, such as generated texts, are saved in batches of this many responses, so that a run can resume.
_BATCH = 128


@dataclass(frozen=True)
class Result:
    # The trained model's folder. It is in a temporary location until `Run.finish` moves it to the output path.
    folder: Path
    findings: dict[str, Any]
    # An optional callback, run after saving. It gets a function that loads the trained reward, and adds statistics,
    # such as mean score components, to the model's folder.
    calibrate: Callable[[Callable[[], Reward]], None] | None = None


@dataclass(frozen=True)
class Run:
    recipe: Recipe
    setup: Setup
    tuning: Tuning
    pairs: TrainingPairs
    held_out: TrainingPairs
    work: WorkFolder
    standalone: bool | None
    _warned: set[str] = field(default_factory=set)

    @property
    def shared_options(self) -> dict[str, Any]:
        """The options, such as the device and dtype, that apply to every model that the run loads."""
        values = {name: getattr(self.setup.options, name) for name in options_in(Scope.PROCESS)}
        return {name: value for name, value in values.items() if value is not None}

    def fingerprint(self, setup: Setup | None = None) -> str:
        """Returns a hash of the model files and settings in `setup` (default `self.setup`), for use in cache keys."""
        setup = setup or self.setup
        return fingerprint((self.recipe.settings, setup.placement.dtype), setup.options, setup.sources)

    def is_standalone(self, has_score: bool) -> bool:
        """Returns whether the trained model is saved with all its weights, rather than as an adapter."""
        checkpoint = self.setup.checkpoint
        can_be_adapter = self.tuning.tune == "lora" and can_be_base(checkpoint, has_score)
        if self.standalone is False and self.tuning.tune == "lora" and not can_be_adapter:
            cause = "PEFT could not load it as this adapter's base, so the result has all the weights"
            warnings.warn(f"{checkpoint.name}: {cause}, in spite of --no-standalone", stacklevel=1)
        return not can_be_adapter or (checkpoint.is_local if self.standalone is None else self.standalone)

    def warn_of(self, encoded: Sequence[Encoded], max_length: int) -> None:
        """Warns if any chat was truncated, and warns once of each kind of content that the chat template dropped."""
        cut = [index for index, sequence in enumerate(encoded) if sequence.is_cut]
        warn_of_truncation(Notice.truncated(max_length), cut, len(encoded))
        for notice in find_notices(encoded):
            if notice not in self._warned:
                warnings.warn(notice, stacklevel=1)
                self._warned.add(notice)

    @contextmanager
    def without_repeated_warnings(self) -> Iterator[None]:
        """Silences warnings, such as truncation, that training has already shown and that scoring would repeat."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "|".join(["truncated", ".*never trained", *map(re.escape, self._warned)]))
            yield

    def for_each(
        self,
        task: str,
        depends_on: Any,
        sides: Sequence[Side],
        items: Sequence[Any],
        compute: Callable[[slice, Progress], Sequence[Any]],
        batch: int = _BATCH,
    ) -> list[Any]:
        """Runs `compute` on `items` in batches, and caches the results on disk so that an interrupted run can resume.

        `sides[i]` is the chosen or rejected response that `items[i]` came from. It lets an error name the input record.
        """

        def compute_part(part: slice, progress: Progress) -> Sequence[Any]:
            with naming_records(sides[part]):
                return compute(part, progress)

        return self.work.cached(task, depends_on, items, compute_part, batch)

    def loader(self, folder: Path) -> Callable[[], Reward]:
        """Returns a function that loads the reward in `folder` at its first call, and then reuses it."""
        return cache(lambda: load(folder, **self.shared_options, max_length=self.setup.options.max_length))

    def save(self, inputs: Any, write: Callable[[Path], None], findings: dict[str, Any]) -> Result:
        """Calls `write` to save the trained model, unless an earlier run already saved it from the same inputs."""
        folder = self.work.write_once(f"result-{digest(inputs, self.fingerprint(), self.standalone)}", write)
        return Result(folder, {"tuning": asdict(self.tuning), **findings})

    def finish(self, result: Result) -> dict[str, Any]:
        """Evaluates the saved model on the held-out pairs, moves it to the output folder, and returns the report."""
        reward = self.loader(result.folder)
        held_out = self.held_out

        def score(part: slice, progress: Progress) -> Sequence[float]:
            with self.without_repeated_warnings():
                return list(reward().score(**as_arguments(held_out.exchanges[part]), progress=progress))

        figures = None
        if held_out.sides:
            scores = self.for_each("held-out scores", result.folder.name, held_out.sides, held_out.exchanges, score)
            figures = measure_accuracy(held_out, scores)
        if result.calibrate:
            result.calibrate(reward)
        report = {"kind": self.recipe.kind, "pairs": len(self.pairs.indices), **result.findings, "held_out": figures}
        if self.work.is_main:
            (result.folder / "training.json").write_text(json.dumps(report, indent=1) + "\n")
        self.work.publish(result.folder)
        return report


def as_arguments(exchanges: Sequence[Exchange]) -> dict[str, Any]:
    """Converts (prompt, response, template variables) triples to the keyword arguments of `Reward.score`."""
    rows = [dict(exchange.variables) for exchange in exchanges]
    return {
        "prompts": [exchange.prompt for exchange in exchanges],
        "responses": [exchange.response for exchange in exchanges],
        "columns": {"tools": [row.pop("tools", []) for row in rows], "chat_template_kwargs": rows},
    }


def measure_accuracy(pairs: TrainingPairs, scores: Sequence[float]) -> dict[str, Any]:
    """Returns the pairwise accuracy of `scores`, and of a baseline that always picks the shorter response.

    Equal scores count as wrong, and for the baseline equal lengths count as half right. The confidence intervals come
    from a bootstrap over prompts.
    """
    chosen, rejected = np.array(pairs.indices).T
    rewards = np.array(scores)
    responses = [exchange.response for exchange in pairs.exchanges]
    lengths = np.array([sum(len(turn.get("content") or "") for turn in response) for response in responses])
    outcomes = [
        np.ones(len(chosen)),
        rewards[chosen] > rewards[rejected],
        (1 + np.sign(lengths[rejected] - lengths[chosen])) / 2,
    ]
    rows = np.stack([np.bincount(pairs.prompts, outcome) for outcome in outcomes], axis=1, dtype=np.float64)
    [(count, correct, shorter)] = resampled_sums(rows, np.zeros(len(rows), np.int64))
    figures = {
        "accuracy": ratio(correct, count),
        "shorter": ratio(shorter, count),
        "over_shorter": ratio(correct - shorter, count),
    }
    return {"pairs": len(chosen), "prompts": len(rows), **values(figures), "intervals": intervals(figures)}
