"""A causal depthwise convolution along each row's path in the tree, with an optional SiLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import StateLayout


def tree_convolution(x: Tensor, weight: Tensor, pool: Tensor, layout: StateLayout, silu: bool = False) -> Tensor:
    at = layout.previous.long()
    age = torch.zeros_like(at)
    inputs = [x]  # The newest input comes first.
    for _ in range(len(weight) - 1):
        in_step = at >= 0
        row = at.clamp(min=0)
        inputs.append(torch.where(in_step[:, None], x[row], pool[(-1 - at).clamp(min=0), age]))
        at, age = torch.where(in_step, layout.previous[row], at), age + ~in_step
    window = torch.stack(inputs, 1)  # [rows, width, channels]
    is_saved = layout.targets >= 0
    pool[layout.targets[is_saved]] = window[is_saved, :-1]
    y = (window.float() * weight).sum(1)
    return (F.silu(y) if silu else y).to(x.dtype)
