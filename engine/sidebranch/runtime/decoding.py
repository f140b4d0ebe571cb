"""What a runner that generates gives to its sampler."""

from dataclasses import dataclass

import numpy as np

from sidebranch.planning.decode_step import DecodePlan
from sidebranch.planning.request import Ints, Stopping, split_keys
from sidebranch_kernels import SamplingRule

__all__ = ["SAMPLER_INPUTS", "Decoding", "SamplingRule", "prepare_admissions"]  # Rewards may not import the kernels.

SAMPLER_INPUTS = ("batch_indices", "random_keys", "may_stop")


@dataclass(frozen=True)
class Decoding:
    """How a model generates."""

    rule: SamplingRule
    stopping: Stopping


def prepare_admissions(plan: DecodePlan) -> dict[str, Ints]:
    """Lists the arguments of `Sampler.admit`, if any sequence is new in the batch."""
    if not plan.joined:
        return {}
    joined, histories = np.array(list(plan.joined), np.int32), list(plan.joined.values())
    seen_by = joined.repeat([len(history) for history in histories])
    return {"joined": joined, "seen_by": seen_by, "seen_tokens": split_keys(np.concatenate(histories))[1]}
