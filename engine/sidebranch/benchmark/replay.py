"""Checks any reward: its requests run again on the unshared path, which is transformers with none of our kernels."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sidebranch.api.reward import Reward
from sidebranch.benchmark.peers.scoring import Scores
from sidebranch.benchmark.workloads import Workload
from sidebranch.planning.request import Generation, Readout, Request
from sidebranch.rows import all_good
from sidebranch.runtime.job import Job

_TEXTS = 4  # This many are generated again, which is slow with nothing shared.


@dataclass(frozen=True)
class Recording:
    """What a reward asked of its models for one job, and got. A head's value after a text counts as a request."""

    models: int
    reads: list[tuple[Request, np.ndarray]]
    texts: list[tuple[Generation, np.ndarray]]

    @property
    def values(self) -> Scores:
        return _flat([values for _, values in self.reads])

    def read_again(self, reward: Reward) -> Scores:
        """A generator and a scorer with equal weights may be one model in the recording, and two here."""
        shift = len(reward.engine.runners) - self.models
        with Job(reward.engine) as job:
            return _flat(
                all_good(job.run([[replace(request, model=request.model + shift) for request, _ in self.reads]]))[0]
            )

    def count_equal_texts(self, reward: Reward) -> int:
        with Job(reward.engine) as job:
            [again] = all_good(job.run([[request for request, _ in self.texts]]))
        return sum(np.array_equal(result.tokens, tokens) for result, (_, tokens) in zip(again, self.texts, strict=True))


def record(reward: Reward, job: Workload) -> Recording:
    engine, asked = reward.engine, list[tuple[Request | Generation, Future[Any]]]()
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
    reads, texts = [], []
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
