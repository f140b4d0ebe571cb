"""A baseline for any reward: its requests run again on the unshared path, which uses none of our kernels."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from sidebranch.api.reward import Reward
from sidebranch.benchmark.baselines.scoring import (
    Scores,
    Strategies,
)
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.workloads import Workload
from sidebranch.planning.request import Generation, Readout, Request
from sidebranch.rewards.results import Explanation
from sidebranch.rows import all_good
from sidebranch.runtime.job import Job

_TEXTS = 4  # Only this many texts are generated again, since generating without shared prefixes is slow.


@dataclass(frozen=True)
class Recording:
    """A reward's requests for one job, with their results. The head's value after a generation counts as a read."""

    models: int  # the number of models on the recorded engine
    reads: list[tuple[Request, np.ndarray]]
    texts: list[tuple[Generation, np.ndarray]]

    @property
    def values(self) -> Scores:
        return _flat([values for _, values in self.reads])


@dataclass(frozen=True)
class ReplayBaseline:
    reward: Reward  # loaded with `backend="transformers"`
    recording: Recording | None  # None to score the whole job again

    @classmethod
    def load(
        cls,
        rebuild: Callable[[dict[str, Any]], Reward],
        recording: Recording | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Self:
        options = {"backend": "transformers", "device": str(device), "dtype": str(dtype).removeprefix("torch.")}
        with warnings.catch_warnings(action="ignore"):
            return cls(rebuild(options | {"tensor_parallel": 1}), recording)

    def score(self, job: Workload, explained: Sequence[Explanation]) -> Scores:
        """Returns the values that the recorded requests read, or with no recording, the job's scores."""
        if self.recording is None:
            return np.asarray(score_cold(self.reward, job), np.float64)
        # A generator and a scorer with equal weights may be one model in the recording, and two here.
        shift = len(self.reward.engine.runners) - self.recording.models
        return _flat(self._run([replace(request, model=request.model + shift) for request, _ in self.recording.reads]))

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        return {"unshared": partial(self.score, job, explained)}

    def count_equal_texts(self) -> tuple[int, int]:
        """Generates the recorded texts again. Returns how many came out equal, and how many there are."""
        if not (texts := self.recording.texts if self.recording else []):
            return 0, 0
        again = self._run([request for request, _ in texts])
        equal = sum(np.array_equal(result.tokens, tokens) for result, (_, tokens) in zip(again, texts, strict=True))
        return equal, len(texts)

    def _run(self, requests: Sequence[Request | Generation]) -> Sequence[Any]:
        with Job(self.reward.engine) as job:
            [results] = all_good(job.run([requests]))
        return results


def record(reward: Reward, job: Workload) -> Recording:
    """Scores the job, and records what the reward submits to its engine."""
    engine = reward.engine
    asked: list[tuple[Request | Generation, Future[Any]]] = []
    submit = engine.submit

    def recording(requests: Sequence[Request | Generation], *arguments: Any) -> list[Future[Any]]:
        asked.extend(zip(requests, futures := submit(requests, *arguments), strict=True))
        return futures

    vars(engine)["submit"] = recording
    try:
        reward.clear_cache()
        reward.score(job.prompts, job.responses, columns=job.columns)
    finally:
        del vars(engine)["submit"]
    reads = []
    texts = []
    for request, result in ((request, future.result()) for request, future in asked):
        if isinstance(request, Request):
            reads.append((request, result))
            continue
        texts.append((request, result.tokens))
        if result.head_value is not None:
            reads.append((Request(result.tokens, Readout.HEAD, [len(result.tokens) - 1]), np.array(result.head_value)))
    return Recording(len(engine.runners), reads, texts[:: max(len(texts) // _TEXTS, 1)][:_TEXTS])


def _flat(results: Sequence[np.ndarray]) -> Scores:
    return np.concatenate([np.ravel(each) for each in results]).astype(np.float64)
