"""Integration with TRL's trainers: logged metrics, the table of completions, and synchronisation between ranks."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sidebranch.errors import InputError, ModelError, one_line
from sidebranch.planning.request import Floats
from sidebranch.rewards.call import Ranks
from sidebranch.rewards.results import Evaluation, means_of
from sidebranch.rewards.traits import Traits

_TRL_METRICS = ("mean", "std")  # TRL logs these under a reward's name itself.


def metrics_of(evaluation: Evaluation, traits: Traits, ranks: Ranks | None) -> dict[str, float]:
    """Returns the metrics to log, with the same keys on every rank. Older versions of TRL hang if the keys differ."""
    means = means_of(_logged_parts(evaluation, traits))
    for others in ranks.gather(means) if ranks else ():
        means = others | means
    return means | evaluation.shares(traits.counts)


def columns_of(evaluation: Evaluation, traits: Traits) -> dict[str, list[float | None]]:
    """Returns each part's scores for TRL's completions table, which needs the same columns in every step and rank."""
    return {name: or_none(values) for name, values in _logged_parts(evaluation, traits).items()}


def or_none(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def fills_table(reward: object, keywords: Mapping[str, Any]) -> bool:
    """Returns whether the reward may add columns to TRL's table of completions.

    A user's function that wraps the reward may pass it only some rows, and a short column would crash the run.
    """
    functions = _reward_functions(keywords.get("log_extra"))
    return callable(keywords.get("log_extra")) and (not functions or functions.count(reward) == 1)


def _logged_parts(evaluation: Evaluation, traits: Traits) -> dict[str, Floats]:
    taken = (*traits.counts, *_TRL_METRICS)
    parts = {f"part/{name}" if name in taken else name: values for name, values in evaluation.parts.items()}
    return parts | evaluation.inner_parts(traits.inner_parts)


def _reward_functions(log: object) -> list[object]:
    """Returns the trainer's reward functions, found through a logging callback, which is the trainer's method."""
    return list(getattr(getattr(log, "__self__", None), "reward_funcs", ()))


@dataclass(frozen=True)
class _Failure:
    kind: type[Exception]
    message: str


class _Ranks:
    """Gathers values from all ranks. A rank that fails sends its error instead, so all raise and none hangs."""

    def __init__(self, distributed: Any) -> None:
        self._distributed = distributed
        self.rank = int(distributed.get_rank())
        self.has_failed = False

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self._distributed.get_world_size()
        self._distributed.all_gather_object(values, value)
        for rank, found in enumerate(values):
            if isinstance(found, _Failure) and not isinstance(value, _Failure):
                self.has_failed = True
                raise found.kind(f"on rank {rank}: {found.message}")
        return values


@contextmanager
def joining_ranks(reward: object, traits: Traits, keywords: Mapping[str, Any]) -> Iterator[_Ranks | None]:
    """Yields an object that gathers across ranks if a distributed trainer makes this call on every rank, or None.

    Only a synchronous trainer passes `trainer_state`. A user's function that wraps the reward may call it on only some
    ranks, so unless groups need gathering, the ranks synchronise only if the trainer holds the reward directly.
    """
    distributed: Any = sys.modules.get("torch.distributed")
    is_distributed = distributed and distributed.is_available() and distributed.is_initialized()
    is_direct = reward in _reward_functions(keywords.get("log_metric"))
    if not (is_distributed and "trainer_state" in keywords and (is_direct or traits.spans_ranks)):
        yield None
        return
    ranks = _Ranks(distributed)
    try:
        yield ranks
    except Exception as error:
        if not ranks.has_failed:
            kind = next((each for each in (ModelError, InputError) if isinstance(error, each)), RuntimeError)
            ranks.gather(_Failure(kind, one_line(error)))
        raise
    ranks.gather(None)
