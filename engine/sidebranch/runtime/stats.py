"""The token counts and progress that the engine reports to its callers. This module does not import torch."""

from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass

from sidebranch.planning.request import JobState

Progress = Callable[[float], object]  # Called with the fraction of a call that is done, from 0 to 1.


@dataclass(frozen=True)
class Stats:
    """Counts of tokens, summed over a reward's models."""

    input_tokens: int = 0  # the tokens that scoring without sharing or padding would compute
    computed_tokens: int = 0
    generated_tokens: int = 0

    @classmethod
    def of(cls, job: JobState) -> "Stats":
        return cls(job.input_tokens, job.computed_tokens, job.generated_tokens)


def total(counts: Iterable[Stats]) -> Stats:
    return Stats(*map(sum, zip(*map(astuple, counts), strict=True)))


def since(before: Stats, now: Stats) -> Stats:
    return Stats(*(new - old for old, new in zip(astuple(before), astuple(now), strict=True)))
