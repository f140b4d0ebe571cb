"""Python bindings for `rowwise.c`: norms, RoPE, activations and pooling."""

import torch
from torch import Tensor

from sidebranch_kernels.c_ops.library import call, pool
from sidebranch_kernels.interface import LayerKV


def add_rms_norm(
    x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None
) -> Tensor:
    out = torch.empty_like(residual, dtype=dtype)
    call("add_rms_norm", out, x, residual, weight, *residual.shape, float(eps))
    return out


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out = torch.empty_like(x)
    call("add_layer_norm", out, x, residual, weight, bias, *x.shape, float(eps))
    return out, out


def gated_activation(gate_up: Tensor, gelu: bool = False) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    call("gated_activation", out, gate_up, *out.shape, gelu)
    return out


def rope_kv_write(
    qkv: Tensor, cos: Tensor, sin: Tensor, norms: Tensor | None, eps: float, kv: LayerKV, slots: Tensor
) -> Tensor:
    _, kv_heads, head_dim = kv.keys.shape
    rows = len(qkv)
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    q = qkv.new_empty(rows, heads, head_dim)
    call("rope_kv_write", q, *pool(kv), qkv, cos, sin, norms, slots, rows, heads, kv_heads, head_dim, float(eps))
    return q


def pool_embedding(hidden: Tensor, spans: Tensor) -> Tensor:
    out = hidden.new_empty(len(spans), hidden.shape[1])
    call("pool_embedding", out, hidden, spans, *out.shape)
    return out
