"""Isolates the engine from the torch settings of a trainer in the same process."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

# These let cuBLAS keep a 16-bit matmul's partial sums in 16 bits. The first two are on by default.
_NARROW_SUMS = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


@contextmanager
def engine_modes(device: torch.device) -> Iterator[None]:
    """Makes matmuls exact, and disables autocast, gradients and inference mode.

    A tensor that was made in inference mode could not be updated in place later.
    """
    with exact_float32, torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class _ExactFloat32:
    """Makes every matmul sum in float32, and stops float32 matmuls from rounding their inputs to TF32 or bfloat16.

    torch's settings apply to the whole process. So the first thread to enter changes them, and the last to leave
    restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._undo = ExitStack()
        self._holders = 0

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            for name in _NARROW_SUMS:
                if getattr(torch.backends.cuda.matmul, name):
                    self._undo.callback(setattr, torch.backends.cuda.matmul, name, True)
                    setattr(torch.backends.cuda.matmul, name, False)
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
