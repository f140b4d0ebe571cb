"""A generating model's settings, and the inputs that its runner gives to the sampler."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from sidebranch.planning.decode_step import DecodePlan
from sidebranch.planning.request import Ints, Stopping, split_keys
from sidebranch.runtime.staging import Leaf
from sidebranch_kernels import SamplingRule

# SamplingRule is re-exported because rewards may not import the kernels.
__all__ = ["Decoding", "NewPrompts", "SamplerInputs", "SamplingRule", "prepare_new_prompts", "prepare_sampler"]


@dataclass(frozen=True)
class Decoding:
    """How a model samples tokens, and when it stops."""

    rule: SamplingRule
    stopping: Stopping


class SamplerInputs(NamedTuple, Generic[Leaf]):
    """The arguments of `Sampler.sample` after the logits."""

    batch_indices: Leaf  # [rows]
    random_keys: Leaf  # [rows]
    may_stop: Leaf  # [rows]


class NewPrompts(NamedTuple, Generic[Leaf]):
    """The arguments of `Sampler.admit`: the tokens that new sequences start with, for the repetition penalty."""

    batch_indices: Leaf  # [new sequences]
    seen_by: Leaf  # [their tokens]; the batch index of each token's sequence
    tokens: Leaf  # [their tokens]


def prepare_sampler(plan: DecodePlan) -> SamplerInputs[Ints]:
    return SamplerInputs(plan.batch_indices, plan.random_keys, plan.may_stop)


def prepare_new_prompts(plan: DecodePlan) -> NewPrompts[Ints] | None:
    if (joined := plan.joined) is None:
        return None
    _, tokens = split_keys(joined.keys)
    return NewPrompts(joined.batch_indices, joined.batch_indices.repeat(joined.lengths), tokens)
