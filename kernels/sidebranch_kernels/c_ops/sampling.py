"""Python binding for `sampling.c`."""

import torch
from torch import Tensor

from sidebranch_kernels.c_ops.library import call
from sidebranch_kernels.interface import SAMPLING_BLOCK, SamplingRule
from sidebranch_kernels.torch_ops.sample import penalise


def sample(logits: Tensor, rule: SamplingRule, keys: Tensor, seen: Tensor | None, batch_indices: Tensor) -> Tensor:
    logits = penalise(logits, rule, seen, batch_indices).contiguous()
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    temperature = float(rule.temperature)
    top_p = float(rule.top_p)
    call("sample", tokens, logits, keys.int().contiguous(), *logits.shape, SAMPLING_BLOCK, temperature, top_p)
    return tokens
