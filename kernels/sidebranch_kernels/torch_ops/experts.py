"""Sorts a mixture of experts' tokens by expert, and sums the experts' weighted outputs for each token."""

import torch
from torch import Tensor


def group_by_expert(x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    sorted_choices, order = choices.flatten().sort(stable=True)
    places = order.argsort().view_as(choices).masked_fill(choices >= experts, -1)
    ends = torch.searchsorted(sorted_choices, torch.arange(experts, device=x.device), right=True)
    return x.index_select(0, order // choices.shape[1]), places.int(), ends.int()


def combine_experts(y: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    outputs = y.index_select(0, places.flatten().clamp(min=0)).view(*places.shape, y.shape[1])  # [rows, top_k, width]
    outputs.masked_fill_(places[:, :, None] < 0, 0)
    return (outputs * weights.float()[:, :, None]).sum(1).to(y.dtype)
