"""The public `Reward`, which turns a user's arguments into a call, and its results into arrays, warnings and errors."""

import asyncio
import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakSet

from sidebranch.api.trl import columns_of, fills_table, joining_ranks, metrics_of, or_none
from sidebranch.data.tasks import ranking
from sidebranch.errors import InputError, ModelError
from sidebranch.planning.request import Floats
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call, OnError, evaluation_of, make_call, with_top
from sidebranch.rewards.columns import Columns
from sidebranch.rewards.given import TRL_KEYWORDS
from sidebranch.rewards.log_probs import LogProbs, TokenIds, make_log_prob_call
from sidebranch.rewards.results import TRUNCATED, Evaluation, Explanation, Notice, WarningFilter
from sidebranch.rewards.traits import RewardInfo, Traits
from sidebranch.rewards.turns import by_turn, naming_turns, regroup
from sidebranch.runtime.background import Background
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Progress, Stats
from sidebranch.text.chats import Turns, is_one

_NAMED = WeakSet["Reward"]()  # the rewards that have been assigned a name
_NAMING = threading.RLock()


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


class Reward:
    """Scores responses. `sidebranch.load` makes one, and it may be called from several threads.

    The public interface is `score`, `ascore`, `score_turns`, `rank`, `best`, `explain`, `log_probs`, TRL's call,
    `columns`, `stats`, `clear_cache` and `release`. The commands and the server also use `evaluate`, `describe`,
    `traits`, `paths` and `engine`, which may change.
    """

    def __init__(
        self, build: partial[Evaluator], files_digest: str, columns: tuple[str, ...], name: str | None = None
    ) -> None:
        """A pickle holds only these arguments, so an unpickled reward calls `build` to load its models on first use."""
        self.columns = columns
        self._build = build
        self._files_digest = files_digest
        self._name = name
        self._evaluator: Evaluator | None = None
        self._loading = threading.Lock()
        self._warnings = WarningFilter()
        self._backgrounds: dict[int, Background] = {}  # One for each process, since threads do not survive a fork.

    @classmethod
    def of(cls, build: partial[Evaluator]) -> "Reward":
        reward = cls(build, (evaluator := build()).files_digest, evaluator.columns)
        reward._evaluator = evaluator
        if evaluator.given_name:
            reward.__name__ = evaluator.given_name
        return reward

    def __reduce__(self) -> tuple[Callable[..., "Reward"], tuple[Any, ...]]:
        return Reward, (self._build, self._files_digest, self.columns, self.__name__)

    def score(
        self,
        prompts: Turns | Iterable[Turns],
        responses: Iterable[Turns],
        *,
        columns: Columns | None = None,
        progress: Progress | None = None,
    ) -> Floats:
        """Returns one score for each response, in order. `prompts` is one prompt for all of them, or one for each."""
        call = make_call(self.columns, prompts, responses, columns, traits=self.traits)
        return self.evaluate_and_warn(call, progress).scores

    async def ascore(
        self,
        prompts: Turns | Iterable[Turns],
        responses: Iterable[Turns],
        *,
        columns: Columns | None = None,
        progress: Progress | None = None,
    ) -> Floats:
        """Returns what `score` does, off the event loop. Concurrent calls share a batch, and one may be cancelled."""
        evaluation = await self.evaluate_async(
            lambda: make_call(self.columns, prompts, responses, columns, traits=self.traits), progress
        )
        return evaluation.scores

    def score_turns(
        self, prompts: Turns | Iterable[Turns], responses: Iterable[Turns], *, columns: Columns | None = None
    ) -> list[Floats]:
        """Returns an array for each response, with the score of the conversation up to each of its assistant turns."""
        call = make_call(self.columns, prompts, responses, columns, traits=self.traits)
        return self.evaluate_and_warn(by_turn(call, self.traits)).turn_scores

    def rank(self, prompt: Turns, responses: Iterable[Turns], *, columns: Columns | None = None) -> list[Ranked]:
        """Returns the responses' indices and scores, best first. Ties keep their order."""
        return self._ranked(self._call_for_one_prompt("rank", prompt, responses, columns))

    def best(
        self, prompt: Turns, responses: Iterable[Turns], *, k: int = 1, columns: Columns | None = None
    ) -> list[Ranked]:
        """Returns `rank(...)[:k]`, and computes only what decides that. For k = 1, a comparison runs a knockout."""
        return self._ranked(with_top(self._call_for_one_prompt("best", prompt, responses, columns), k))[:k]

    def _call_for_one_prompt(
        self, method: str, prompt: Turns, responses: Iterable[Turns], columns: Columns | None
    ) -> Call:
        if not is_one(prompt):
            raise InputError(f"{method} takes one prompt: a string or a list of role/content messages")
        return make_call(self.columns, prompt, responses, columns, traits=self.traits)

    def _ranked(self, call: Call) -> list[Ranked]:
        scores = self.evaluate_and_warn(call).scores.tolist()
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
        call = make_call(self.columns, prompts, responses, columns, explain=True, traits=self.traits)
        return list(map(self.evaluate_and_warn(call, progress).explanation, range(len(call))))

    def log_probs(
        self,
        prompt_ids: TokenIds | Iterable[TokenIds],
        response_ids: Iterable[TokenIds],
        *,
        top_k: int = 0,
        temperature: float = 1.0,
    ) -> list[LogProbs]:
        """Returns an implicit reward's log-probability of each token of each response, and the `top_k` in its place.

        `prompt_ids` is one list of ids for all the responses, or one for each. No template is applied.
        """
        call = make_log_prob_call(prompt_ids, response_ids, top_k, temperature)
        with Job(self.engine) as job:
            return self.evaluator.log_probs(call, job)

    def __call__(self, prompts: Iterable[Turns], completions: Iterable[Turns], **others: Any) -> list[float | None]:
        """Scores as TRL asks a reward function to. The other keywords hold the dataset's columns.

        A completion that cannot be scored does not raise. If its prompt or columns are at fault it gets None, which TRL
        skips. Otherwise it gets the floor, a low fallback score.
        """
        traits = self.traits
        columns = {name: value for name, value in others.items() if traits.takes_given or name not in TRL_KEYWORDS}
        with joining_ranks(self, traits, others) as ranks:
            call = make_call(self.columns, prompts, completions, columns, traits=traits, on_error=OnError.FLOOR_OR_NONE)
            evaluation = self.evaluate_and_warn(replace(call, ranks=ranks))
            metrics = metrics_of(evaluation, traits, ranks)
        if log := others.get("log_metric"):
            for name, value in metrics.items():
                log(f"rewards/{self.__name__}/{name}", value)
        if fills_table(self, others):
            for name, values in columns_of(evaluation, traits).items():
                others["log_extra"](f"{self.__name__}/{name}", values)
        return or_none(evaluation.scores)

    @property
    def stats(self) -> Stats:
        """A snapshot of the totals so far."""
        return self._evaluator.engine.stats if self._evaluator else Stats()

    def clear_cache(self) -> None:
        """Forgets the cached prefixes and embeddings."""
        if self._evaluator:
            self._evaluator.clear_cache()

    def release(self, *, weights: bool = False) -> None:
        """Clears the cache, and frees the KV pool and the CUDA graphs until the next call.

        With `weights`, the weights are also offloaded from the GPU to the host until then.
        """
        if self._evaluator:
            self._evaluator.release(weights=weights)

    @property
    def __name__(self) -> str:
        """The name in trainers' logs. If a different reward already has that name, a number is appended."""
        with _NAMING:
            if self._name is None:
                base = self.evaluator.name
                if self._is_taken(base):
                    gc.collect()  # Collect unreferenced rewards now, so that every rank chooses the same names.
                names = (f"{base}-{number}" if number > 1 else base for number in count(1))
                self.__name__ = next(name for name in names if not self._is_taken(name))
            return str(self._name)

    @__name__.setter
    def __name__(self, name: str) -> None:
        with _NAMING:
            self._name = name
            _NAMED.add(self)

    def _is_taken(self, name: str) -> bool:
        source = self._files_digest, repr(self._build.args)
        namesakes = (other for other in _NAMED if other._name == name)
        return any((other._files_digest, repr(other._build.args)) != source for other in namesakes)

    @property
    def evaluator(self) -> Evaluator:
        if self._evaluator is None:
            with self._loading:
                self._evaluator = self._evaluator or self._build_again()
        return self._evaluator

    def _build_again(self) -> Evaluator:
        if (evaluator := self._build()).files_digest != self._files_digest:
            cause = "is no longer the reward that was pickled, since its files have changed or its server runs another"
            raise ModelError(f"{evaluator.source}: {cause}; load it again if you want the new one")
        return evaluator

    def loaded(self) -> "Reward":
        """Loads the models of an unpickled reward now, and not at its first call."""
        _ = self.evaluator
        return self

    @property
    def traits(self) -> Traits:
        return self.evaluator.traits

    @property
    def engine(self) -> Engine:
        return self.evaluator.engine

    @property
    def paths(self) -> list[str]:
        return self.evaluator.paths

    def describe(self) -> RewardInfo:
        evaluator = self.evaluator
        name = evaluator.given_name or evaluator.name
        return RewardInfo(**vars(self.traits), name=name, columns=self.columns, fingerprint=evaluator.fingerprint())

    def evaluate(self, call: Call, job: Job) -> Evaluation:
        """Scores a call of any size, and returns its warnings in the `Evaluation` instead of emitting them.

        If the call scores each turn, the turns' results are regrouped into one row per rollout.
        """
        with naming_turns(call):
            evaluation = evaluation_of(call, self.evaluator.evaluate(call, job), self.traits)
        return regroup(call, evaluation, self.traits) if call.cuts else evaluation

    def evaluate_and_warn(self, call: Call, progress: Progress | None = None) -> Evaluation:
        """Scores a call for a user's program, and emits its notices as Python warnings."""
        with Job(self.engine, progress) as job:
            evaluation = self.evaluate(call, job)
        self._warn(evaluation, call.on_error)
        return evaluation

    async def evaluate_async(self, make: Callable[[], Call], progress: Progress | None = None) -> Evaluation:
        """The async form of `evaluate_and_warn`. `make` builds the call on a thread, once the reward is loaded."""
        process = os.getpid()
        background = self._backgrounds.get(process) or self._backgrounds.setdefault(process, Background())
        if self._evaluator is None:
            await asyncio.wrap_future(background.load(self.loaded))

        def work(job: Job) -> tuple[Evaluation, OnError]:
            call = make()
            return self.evaluate(call, job), call.on_error

        evaluation, on_error = await background.run(self.engine, work, progress)
        self._warn(evaluation, on_error)
        return evaluation

    def _warn(self, evaluation: Evaluation, on_error: OnError) -> None:
        for text in self._warnings.new(evaluation, on_error.is_training):
            notice = evaluation.warnings.get(text)
            message = evaluation.with_first_turn(text)
            if notice and notice.name == TRUNCATED:
                _warn_every_time(TruncationWarning(message, evaluation.notices[notice]))
            else:
                _warn_every_time(UserWarning(message))


def warn_of_truncation(notice: Notice, indices: Sequence[int], total: int) -> None:
    if indices:
        _warn_every_time(TruncationWarning(notice.describe(len(indices), total), indices))


def _warn_every_time(warning: UserWarning) -> None:
    """Bypasses the filter of `warnings.warn`, which would show a repeated message only once in a training run."""
    warnings.warn_explicit(warning, type(warning), filename="sidebranch", lineno=0)
