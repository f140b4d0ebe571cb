"""Kernels for a GPU (`triton_ops`) and for a CPU (`numba_ops`), and their PyTorch references (`torch_ops`).

Each package implements `KernelSet`. They are separate so that the references can be imported without Triton or Numba.
"""

import torch

from sidebranch_kernels.interface import (
    DECODE_PARTS,
    DELTA_CHUNK,
    DELTA_LEVELS,
    MAX_TOP_K,
    Chunks,
    DecodeLayout,
    Float8,
    HeadShape,
    KernelSet,
    LayerKV,
    Lora,
    PackedLayout,
    RowAdapters,
    SamplingRule,
    StateLayout,
    TreeLayout,
)

__all__ = [
    "DECODE_PARTS",
    "DELTA_CHUNK",
    "DELTA_LEVELS",
    "MAX_TOP_K",
    "Chunks",
    "DecodeLayout",
    "Float8",
    "HeadShape",
    "KernelSet",
    "LayerKV",
    "Lora",
    "PackedLayout",
    "RowAdapters",
    "SamplingRule",
    "StateLayout",
    "TreeLayout",
]

# MKL detects the CPU type on its first call of cos, exp or a similar function. A second thread that calls during the
# detection can get a kernel that is accurate to only four digits (pytorch/pytorch#188792). So the first call is made
# here, on one thread.
torch.ones(1, dtype=torch.float32, device="cpu").cos()
