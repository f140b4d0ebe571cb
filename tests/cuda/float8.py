"""Gives the strict interpreter FP8 as a GPU has it, and a `torch._scaled_mm` that refuses what CUDA refuses.

The rules follow torch's ScaledBlas.cpp and RowwiseScaledMM.cu, for a scale in each row and each output channel.
"""

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

_NAN = 0x7F
_CODES = np.arange(_NAN)
# The value of each non-negative code of E4M3. An exponent of 0 marks a subnormal.
_VALUES = np.where(_CODES < 8, _CODES * 2.0**-9, (8 + _CODES % 8) * 2.0 ** (_CODES // 8 - 10))
_MIDPOINTS = (_VALUES[1:] + _VALUES[:-1]) / 2


def to_codes(values):
    """Rounds as PTX's cvt.rn.satfinite does: to the nearest even code, with 448 for anything larger, even infinity."""
    below, above = (_MIDPOINTS.searchsorted(np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) | np.signbit(values) << 7
    return np.where(np.isnan(values), _NAN, codes).astype(np.uint8)


def install(patch):
    """Call this after `strict.install`."""
    builder, real_matmul = interpreter.interpreter_builder, torch._scaled_mm

    def cast(source, target, *options, others=builder.create_fp_to_fp):
        if target.scalar != tl.float8e4nv:
            return others(source, target, *options)
        return TensorHandle(to_codes(others(source, tl.float32).data), tl.float8e4nv)

    def scaled_mm(a, b, scale_a, scale_b, bias=None, out_dtype=None, use_fast_accum=False):
        _check(a, b, scale_a, scale_b, bias, out_dtype)
        with _disable_current_modes():  # torch's own meta function checks the layouts and the multiples of 16.
            shapes = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (a, b, scale_a, scale_b)
            ]
            real_matmul(*shapes, out_dtype=out_dtype)
        if use_fast_accum:
            raise AssertionError("fast accumulation does not sum in float32")
        product = (a.float() @ b.float()) * scale_a * scale_b
        return (product if bias is None else product + bias).to(out_dtype)

    patch.setattr(builder, "create_fp_to_fp", cast)
    patch.setattr(torch, "_scaled_mm", scaled_mm)


def _check(a, b, scale_a, scale_b, bias, out_dtype):
    rules = {
        "a compute capability of 8.9 or above": not a.is_cuda or torch.cuda.get_device_capability() >= (8, 9),
        "E4M3 operands": a.dtype == b.dtype == torch.float8_e4m3fn,
        "a scale for each row and each column": (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1])),
        "scales with a stride of 1": scale_a.stride(0) == scale_b.stride(1) == 1,
        "dense operands": a.is_contiguous() and b.T.is_contiguous(),  # The kernels ignore the leading stride.
        "a bfloat16 result": out_dtype == torch.bfloat16,  # Not every supported torch and chip has another.
        "a bfloat16 bias for each column": bias is None or (bias.dtype, bias.shape) == (torch.bfloat16, b.shape[1:]),
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"the row-wise scaled matmul needs {rule}")
