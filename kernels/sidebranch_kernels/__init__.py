"""Triton kernels for a GPU (`triton_ops`), C kernels for a CPU (`c_ops`), and their PyTorch references (`torch_ops`).

Each package implements `KernelSet`. They are apart so that the references import where Triton does not exist.
"""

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
