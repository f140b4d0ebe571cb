"""The gated delta rule, in float32: chunk by chunk in a prefill, and for all rows at once in a decode step."""

import torch
from torch import Tensor

from sidebranch_kernels.interface import StateLayout


def gated_delta_rule(qkv: Tensor, log_decay: Tensor, beta: Tensor, pool: Tensor, layout: StateLayout) -> Tensor:
    _, heads, key_dim, value_dim = pool.shape
    qk, v = qkv.float().tensor_split([qkv.shape[1] - heads * value_dim], 1)
    qk, v = qk.view(len(qkv), 2, -1, key_dim), v.view(len(qkv), heads, value_dim)
    q, k = (qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(heads // qk.shape[2], 2).unbind(1)
    q = q * key_dim**-0.5
    out = torch.zeros_like(v)
    if layout.chunks is None:
        state = pool[-1 - layout.previous] * log_decay.exp()[:, :, None, None]
        state += k[:, :, :, None] * (beta[:, :, None, None] * (v[:, :, None] - k[:, :, None] @ state))
        pool[layout.targets[layout.targets >= 0]] = state[layout.targets >= 0]
        return out.copy_((q[:, :, None] @ state)[:, :, 0]).to(qkv.dtype)
    for row, length, source, target in layout.chunks.table[: int(layout.chunks.count)].tolist():
        rows = slice(row, row + length)
        state = state if source < 0 else pool[source]
        result, state = _run_chunk(state, *(x[rows].transpose(0, 1) for x in (q, k, v, log_decay, beta)))
        out[rows] = result.transpose(0, 1)
        if target >= 0:
            pool[target] = state
    return out.to(qkv.dtype)


def _run_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the last state. The inputs are [heads, tokens, ...]."""
    since_start = log_decay.cumsum(1).exp()[:, :, None]
    length = q.shape[1]
    # The decay from token j to token i. Summing only the log-decays between them avoids the cancellation error of
    # subtracting two cumulative sums.
    between = log_decay[:, :, None].expand(-1, -1, length).tril(-1).cumsum(1).exp().tril()
    system = beta[:, :, None] * between * (k @ k.mT)
    wanted = beta[:, :, None] * (v - since_start * (k @ state))
    updates = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ updates
    return out, since_start[:, -1:] * state + (k * between[:, -1, :, None]).mT @ updates
