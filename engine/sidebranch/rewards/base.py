"""What every reward offers. A kind of reward lists its recipe's keys, and implements `evaluate_chunk`."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from sidebranch.config.keys import Keys
from sidebranch.config.recipe import Recipe
from sidebranch.data.ranking import ranking
from sidebranch.errors import InputError, ResponseError, renumbering
from sidebranch.planning.request import Floats
from sidebranch.rewards.call import Call, CallNotice, Evaluation, Explanation, join_evaluations, make_call, with_gaps
from sidebranch.rewards.chunks import split_into_chunks
from sidebranch.rewards.columns import Columns
from sidebranch.rewards.given import TRL_KEYWORDS
from sidebranch.rewards.traits import RewardInfo, Traits
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Progress, Stats
from sidebranch.text.chats import Turns, is_one
from sidebranch.text.truncation import Truncation

if TYPE_CHECKING:  # A server's client has no torch.
    from sidebranch.rewards.setup import Setup


class TruncationWarning(UserWarning):
    """Some texts were cut to fit `max_length`. `indices` says which responses of the call."""

    def __init__(self, message: str, indices: Sequence[int]) -> None:
        super().__init__(message, indices)
        self.indices = indices

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Ranked:
    index: int  # in the responses that were given
    score: float


@dataclass(frozen=True)
class Origin:
    """Where a reward came from."""

    fingerprint: Callable[[], str]  # It changes with anything that could change a score.
    load_again: Callable[[], "Reward"]


class Reward(ABC):
    """Scores responses. `sidebranch.load` makes one, and it may be called from several threads.

    The public interface is `score`, `rank`, `explain`, the call that TRL makes, `columns`, `stats`, `clear_cache` and
    `release`. The commands and the server also use `evaluate`, `describe`, `traits`, `paths` and `engine`, which may
    change.
    """

    keys: ClassVar[Keys] = {}  # These are the keys that a recipe of this kind may have.
    takes_label: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False
    traits = Traits()
    origin: Origin

    def __init__(self, recipe: Recipe, setup: "Setup", columns: Iterable[str] = ()) -> None:
        self.__name__ = recipe.name  # Trainers label their logs with it.
        self.columns = tuple(dict.fromkeys(columns))  # These are the columns that it needs.
        self.engine: Engine = setup.engine

    @abstractmethod
    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        """Renders a chunk's responses, submits them to `job`, and reduces the results. Chunks run side by side."""

    @classmethod
    def named_files(cls, recipe: Recipe) -> dict[str, Path]:
        """Returns the files that a recipe of this kind names, apart from its models, by what a message calls them."""
        return {key: value for key, value in recipe.settings.items() if isinstance(value, Path)}

    @classmethod
    def merge_settings(cls, recipe: Recipe, stored: Recipe) -> dict[str, Any]:
        """Lays a recipe's settings over those of the trained folder that it names as its model."""
        return stored.settings | recipe.settings

    @classmethod
    def part_options(cls, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
        """Returns the rewards that this one is made of, each with the options that override its recipe's."""
        return []

    def score(
        self,
        prompts: Turns | Iterable[Turns],
        responses: Iterable[Turns],
        *,
        columns: Columns | None = None,
        progress: Progress | None = None,
    ) -> Floats:
        """Returns one score for each response, in order. `prompts` is one prompt for all of them, or one for each."""
        return self.evaluate_and_warn(self._make_call(prompts, responses, columns), progress).scores

    def rank(self, prompt: Turns, responses: Iterable[Turns], *, columns: Columns | None = None) -> list[Ranked]:
        """Returns the responses' indices and scores, best first. Ties keep their order."""
        if not is_one(prompt):
            raise InputError("rank takes one prompt: a string or a list of role/content messages")
        scores = self.evaluate_and_warn(self._make_call(prompt, responses, columns)).scores.tolist()
        return [Ranked(index, scores[index]) for index in ranking(scores)]

    def explain(
        self,
        prompts: Turns | Iterable[Turns],
        responses: Iterable[Turns],
        *,
        columns: Columns | None = None,
        progress: Progress | None = None,
    ) -> list[Explanation]:
        """Scores as `score` does, and adds each score's parts, its generated texts, and the tokens behind it."""
        result = self.evaluate_and_warn(self._make_call(prompts, responses, columns, explain=True), progress)
        return [result.explanation(index) for index in range(len(result.scores))]

    def __call__(self, prompts: Iterable[Turns], completions: Iterable[Turns], **others: Any) -> list[float | None]:
        """Scores as TRL asks a reward function to. The other keywords hold the dataset's columns.

        A row that has no value in a column that the reward needs gets None, which TRL skips.
        """
        log: Any = others.get("log_metric")
        columns = {name: value for name, value in others.items() if self.traits.takes_given or name not in TRL_KEYWORDS}
        call = make_call(self.columns, prompts, completions, columns, traits=self.traits, allow_gaps=True)
        result = self.evaluate_and_warn(call)
        for name, values in result.parts.items() if log else ():
            if len(known := values[~np.isnan(values)]):
                log(f"rewards/{self.__name__}/{name}", float(known.mean()))
        return [None if score != score else score for score in result.scores.tolist()]

    def __reduce__(self) -> tuple[Callable[[], "Reward"], tuple[()]]:
        """A pickle holds the settings, and loads the models anew."""
        return self.origin.load_again, ()

    @property
    def stats(self) -> Stats:
        """A snapshot of the totals so far."""
        return self.engine.stats

    @property
    def paths(self) -> list[str]:
        """Says how each of its models runs, and why."""
        return [runner.path for runner in self.engine.runners]

    def clear_cache(self) -> None:
        """Forgets the cached prefixes and embeddings."""
        self.engine.reset(free_memory=False)

    def release(self, *, weights: bool = False) -> None:
        """Clears the cache, and frees the KV pool and the CUDA graphs until the next call.

        With `weights`, a GPU's weights wait on the host until then too.
        """
        self.clear_cache()
        self.engine.reset(free_memory=True, move_weights=weights)

    def describe(self) -> RewardInfo:
        return RewardInfo(
            **vars(self.traits), name=self.__name__, columns=self.columns, fingerprint=self.origin.fingerprint()
        )

    def evaluate(self, call: Call, job: Job) -> Evaluation:
        """Scores a call of any size. What was truncated is in the result, and nothing is warned of."""
        chunks = self.split(call) if self.engine.runners else []

        def evaluate_chunk(indices: list[int]) -> Evaluation:
            with renumbering(indices):
                return self.evaluate_complete_rows(call.select(indices), job)

        if len(chunks) < 2:
            result = self.evaluate_complete_rows(call, job)
        else:
            result = join_evaluations(chunks, job.map(evaluate_chunk, chunks))
        return replace(result, notices=[*call.notices, *result.notices])

    def split(self, call: Call) -> list[list[int]]:
        return split_into_chunks(call, self.traits.reads_prompt)

    def evaluate_complete_rows(self, chunk: Call, job: Job) -> Evaluation:
        """Evaluates the rows that have the columns for a score, so that no kind of reward meets a gap."""
        if not chunk.has_gaps:
            return self.evaluate_chunk(chunk, job)
        complete = [index for index in range(len(chunk.exchanges)) if self.can_score(chunk, index)]
        for index in () if chunk.allows_gaps else sorted(set(range(len(chunk.exchanges))).difference(complete)):
            name = next(name for name in self.columns if not self.has_value(name, chunk.columns[name][index]))
            raise ResponseError(index, f"has no value in the column {name!r}")
        with renumbering(complete):
            return with_gaps(self.evaluate_chunk(chunk.select(complete), job), complete, len(chunk.exchanges))

    def can_score(self, call: Call, index: int) -> bool:
        return all(self.has_value(name, call.columns[name][index]) for name in self.columns)

    def has_value(self, column: str, cell: object) -> bool:
        return cell not in (None, ())

    def evaluate_and_warn(self, call: Call, progress: Progress | None = None) -> Evaluation:
        """Scores a call for a user's program. This is the public edge, where notes in the result become warnings."""
        with Job(self.engine, progress) as job:
            result = self.evaluate(call, job)
        for truncation in result.truncations:
            warn_of_truncation(truncation, len(result.scores))
        for notice in result.notices:
            if isinstance(notice, CallNotice):
                warnings.warn_explicit(notice, UserWarning, filename="sidebranch", lineno=0)
            elif notice not in self._warned:
                warnings.warn(notice, stacklevel=3)
                self._warned.add(notice)
        return result

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def _make_call(
        self,
        prompts: Turns | Iterable[Turns],
        responses: Iterable[Turns],
        columns: Columns | None,
        explain: bool = False,
    ) -> Call:
        return make_call(self.columns, prompts, responses, columns, explain, traits=self.traits)


def warn_of_truncation(truncation: Truncation, total: int) -> None:
    """Warns every time. `warnings.warn` would show the same count only once in a whole training run."""
    if truncation.indices:
        warning = TruncationWarning(truncation.describe(total), truncation.indices)
        warnings.warn_explicit(warning, TruncationWarning, filename="sidebranch", lineno=0)
