"""Isolates the engine from the torch settings of a trainer in the same process."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def engine_modes(device: torch.device) -> Iterator[None]:
    """Disables autocast, TF32, gradients and inference mode. Inference tensors could not be updated in place later."""
    with exact_float32, torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class _ExactFloat32:
    """Stops float32 matmuls from rounding to TF32 or bfloat16.

    torch has one setting for the whole process. So the first thread to enter changes it, and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            if all(backend.fp32_precision in ("none", "ieee") for backend in backends):
                return
            for backend in backends:
                self._undo.callback(_restore, backend, backend.fp32_precision)
            # torch also has a legacy precision setting, whose getter raises if it disagrees with the backends'.
            with suppress(RuntimeError):
                self._undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            for backend in backends:
                backend.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


def _restore(backend: Any, precision: str) -> None:
    """Restores a backend's precision. One that inherited the global setting goes on inheriting it."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


exact_float32 = _ExactFloat32()
