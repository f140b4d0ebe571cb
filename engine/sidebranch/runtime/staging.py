"""Copies a step's inputs to the device in one transfer, and its results back.

A step's inputs are nested tuples, most of them named, whose leaves are arrays or None. The named tuples are generic
in their leaf, so one class describes the host's arrays, the device's tensors and a CUDA graph's buffers.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from sidebranch.planning.request import Ints

Leaf = TypeVar("Leaf", covariant=True)
Inputs = tuple[Any, ...]

_ALIGNMENT = 4  # In int32s, so 16 bytes. Triton recompiles a kernel for a pointer that is not 16-byte aligned.


class Table(NamedTuple, Generic[Leaf]):
    """A table and its length. Kernels read the length from the device, so one CUDA graph serves every length."""

    entries: Leaf  # [at least length, columns]
    length: Leaf  # [1]


def counted(entries: Ints) -> Table[Ints]:
    return Table(entries, np.array([len(entries)], np.int32))


def leaves(inputs: Inputs) -> list[Any]:
    """Lists the arrays of nested tuples, depth first."""
    found = []
    for item in inputs:
        if isinstance(item, tuple):
            found += leaves(item)
        elif item is not None:
            found.append(item)
    return found


def with_leaves(inputs: Inputs, new_leaves: Iterable[object]) -> Any:
    """Returns the same nested tuples with other arrays, which are given in the order of `leaves`."""
    return _rebuild(inputs, iter(new_leaves))


def _rebuild(inputs: Inputs, new_leaves: Iterator[object]) -> Inputs:
    items = list(inputs)
    for index, item in enumerate(inputs):
        if isinstance(item, tuple):
            items[index] = _rebuild(item, new_leaves)
        elif item is not None:
            items[index] = next(new_leaves)
    return tuple.__new__(type(inputs), items)  # Unlike the constructors, this call suits plain and named tuples alike.


def upload(inputs: Inputs, device: torch.device) -> Any:
    """Returns `inputs` with an int32 tensor on the device in place of each array."""
    arrays: list[Ints] = leaves(inputs)
    *starts, total = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    # torch's pinned allocator does not reuse a buffer until the copy from it has ended.
    host = torch.empty(total, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    view = host.numpy()
    for start, array in zip(starts, arrays, strict=True):
        view[start : start + array.size] = array.ravel()
    packed = host.to(device, non_blocking=True)
    tensors = []
    for start, array in zip(starts, arrays, strict=True):
        flat = packed[start : start + array.size]
        tensors.append(flat if array.ndim == 1 else flat.view(array.shape))
    return with_leaves(inputs, tensors)


def download(values: Tensor) -> Tensor:
    """Starts a copy to the host. The returned tensor is valid once the step has finished on the device."""
    if values.device.type != "cuda":
        return values
    return torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
