"""Triton kernels for a GPU (`triton_ops`), C kernels for a CPU (`c_ops`), and their PyTorch references (`torch_ops`).

Each package implements `KernelSet`. They are separate so that the references can be imported without Triton.
"""

import torch

from sidebranch_kernels.interface import (
    DECODE_PARTS,
    DELTA_CHUNK,
    Chunks,
    DecodeLayout,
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
    "Chunks",
    "DecodeLayout",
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

# MKL detects the processor at its first cos, exp or the like. A second thread that arrives meanwhile can be given a
# kernel with only four right digits (pytorch/pytorch#188792). So the first call is made here, on one thread.
torch.ones(1, dtype=torch.float32, device="cpu").cos()
