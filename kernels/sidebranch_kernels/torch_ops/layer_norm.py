"""LayerNorm(x + residual) * weight + bias."""

import torch.nn.functional as F
from torch import Tensor


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normed = F.layer_norm(x.float() + residual, weight.shape, weight.float(), bias.float(), eps)
    return normed, normed.to(x.dtype)
