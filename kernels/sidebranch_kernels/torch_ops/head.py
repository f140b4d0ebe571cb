"""RMSNorm(x + residual)[rows] · headᵀ, in float32."""

from torch import Tensor

from sidebranch_kernels.torch_ops.norm import rms_norm


def reward_head(x: Tensor, residual: Tensor, rows: Tensor, norm: Tensor, eps: float, head: Tensor) -> Tensor:
    hidden = rms_norm(x[rows].float() + residual[rows], norm, eps)  # [reads, hidden]
    # Multiply and sum without a matmul, which a trainer in this process may have allowed to round to TF32.
    return (hidden[:, None] * head).sum(-1)
