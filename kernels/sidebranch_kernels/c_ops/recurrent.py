"""Python bindings for `recurrent.c`: the convolution and the gated delta rule."""

import torch
from torch import Tensor

from sidebranch_kernels.c_ops.library import call
from sidebranch_kernels.interface import StateLayout


def tree_convolution(x: Tensor, weight: Tensor, pool: Tensor, layout: StateLayout, silu: bool = False) -> Tensor:
    out = torch.empty_like(x)
    call("tree_convolution", out, x, weight, pool, layout.previous, layout.targets, *x.shape, len(weight), silu)
    return out


def gated_delta_rule(qkv: Tensor, log_decay: Tensor, beta: Tensor, pool: Tensor, layout: StateLayout) -> Tensor:
    _, heads, key_dim, value_dim = pool.shape
    chunks = layout.chunks
    out = qkv.new_empty(len(qkv), heads, value_dim)
    key_heads = (qkv.shape[1] - heads * value_dim) // (2 * key_dim)
    tensors = out, qkv, log_decay, beta, pool, layout.previous, layout.targets
    sizes = key_heads, heads, key_dim, value_dim
    if chunks is None:
        call("gated_delta_rule", *tensors, None, None, len(qkv), *sizes)
        return out
    chains = chunks.chains[: int(chunks.chain_count)]
    for level in chains.split(chains[:, 2].bincount().tolist()):
        call("gated_delta_rule", *tensors, chunks.table, level[:, :2].contiguous(), len(level), *sizes)
    return out
