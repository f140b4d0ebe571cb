"""What the runtime needs of any model, be it a decoder or an encoder."""

import torch
from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.errors import NotFiniteError
from sidebranch_kernels import KernelSet


class Model:
    """A model whose weights are on their device."""

    path = "native, on our own layers"  # This says how it runs, and why.

    def __init__(
        self, name: str, embedding: Tensor, ops: KernelSet, head: Head | None, dtype: torch.dtype | None = None
    ) -> None:
        self.name, self.ops = name, ops
        self.device, self.weight_dtype = embedding.device, embedding.dtype
        self.dtype = dtype or embedding.dtype  # of its activations
        self.vocabulary, self.hidden = embedding.shape
        self.head = head.to(self.device) if head else None
        self.parts = head.parts if head else ()  # The head gives the score, and then one value for each of these.


def not_finite(name: str, dtype: torch.dtype) -> NotFiniteError:
    """Returns the error for a row on which a model gave NaN or infinity."""
    if dtype == torch.float16:
        return NotFiniteError(f"{name}: float16 overflowed; use --dtype bfloat16 or float32")
    return NotFiniteError(f"{name}: gave a value that is not finite; its weights may hold NaN or infinity")
