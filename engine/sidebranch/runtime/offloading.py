"""Moves a model's weights from a GPU to the host, and back."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


class Weights:
    """Offloads a model by resizing its tensors' storage, so its objects, views and tied weights stay valid."""

    def __init__(self, model: object) -> None:
        self.models = [model]  # There are several if they share tensors.
        self.are_away = False
        self._copies: list[tuple[Tensor, Tensor]] = []  # Each storage's bytes: (device, pinned host copy).

    def move_to_host(self) -> None:
        """Frees the device memory. Only the first call copies, since weights never change. No step may be running."""
        if not self._copies:
            storages = {
                each.untyped_storage().data_ptr(): each for each in tensors_of(self.models, set()) if each.is_cuda
            }
            wholes = [
                each.new_empty(0, dtype=torch.uint8).set_(each.untyped_storage())
                for each in storages.values()
                if each.untyped_storage().resizable()
            ]
            pinned = partial(torch.empty, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._copies = [(whole, pinned(len(whole)).copy_(whole)) for whole in wholes]
        self.are_away = True
        for whole, _ in self._copies:
            whole.untyped_storage().resize_(0)

    def bring_back(self) -> None:
        """Restores the weights to the device, with asynchronous copies on the current stream."""
        for whole, copy in self._copies if self.are_away else ():
            whole.untyped_storage().resize_(len(copy))
            whole.copy_(copy, non_blocking=True)
        self.are_away = False


def tensors_of(value: object, seen: set[int]) -> Iterator[Tensor]:
    """Yields the tensors reachable through modules, containers and our own objects. No other tensor is offloaded."""
    if id(value) in seen:
        return
    seen.add(id(value))
    children: Iterable[object] = ()
    if isinstance(value, Tensor) and not is_traceable_wrapper_subclass(value):
        yield value
    elif isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple | partial):
        children = value.args if isinstance(value, partial) else value
    elif isinstance(value, Tensor | torch.nn.Module) or type(value).__module__.startswith("sidebranch"):
        children = getattr(value, "__dict__", {}).values()
    for child in children:
        yield from tensors_of(child, seen)
