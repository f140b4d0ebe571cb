"""out · tanh(dense · RMSNorm(x + residual)[rows] + bias), in float32; or with ReLU."""

from torch import Tensor

from sidebranch_kernels.torch_ops.matmul import linear
from sidebranch_kernels.torch_ops.norm import rms_norm


def mlp_head(
    x: Tensor,
    residual: Tensor,
    rows: Tensor,
    norm: Tensor,
    eps: float,
    dense: Tensor,
    bias: Tensor,
    out: Tensor,
    relu: bool = False,
) -> Tensor:
    hidden = rms_norm(x[rows].float() + residual[rows], norm, eps)  # [len(rows), hidden]
    inner = linear(hidden, dense, bias)
    return ((inner.relu_() if relu else inner.tanh_())[:, None] * out).sum(-1)
