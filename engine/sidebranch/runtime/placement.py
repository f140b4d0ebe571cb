"""Chooses the device, the dtype and the kernels."""

import importlib.util
import os
import warnings
from dataclasses import dataclass, field
from functools import cache
from typing import get_args

import torch
from torch.torch_version import TorchVersion

from sidebranch.config.options import BackendName, DtypeName
from sidebranch.errors import InputError, check_choice, one_line
from sidebranch_kernels import KernelSet, processor, torch_ops
from sidebranch_kernels.cases import cpu_kernels_agree


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    backend: str
    is_default_dtype: bool = field(default=False, compare=False)  # Whether dtype was "auto".
    is_float8: bool = False  # Whether a decoder's layers multiply in FP8. `dtype` is then that of everything else.

    @property
    def dtype_name(self) -> str:
        """The name that reports show. Unlike `dtype`, it tells float8 from bfloat16."""
        return "float8" if self.is_float8 else str(self.dtype).removeprefix("torch.")

    @property
    def ops(self) -> KernelSet:
        if self.backend != "triton":
            return _cpu_kernels(self.dtype) if processor.suits(self.device, self.dtype) else torch_ops
        from sidebranch_kernels import triton_ops

        return triton_ops

    @property
    def widens(self) -> bool:
        """Whether the kernels keep activations in float32, whatever the dtype."""
        return self.backend != "triton" and self.ops is not torch_ops

    @property
    def hosted_ops(self) -> KernelSet:
        """The kernels for transformers' layers, whose 16-bit activations the float32-only CPU kernels cannot take."""
        return torch_ops if self.widens and self.dtype != torch.float32 else self.ops

    @property
    def is_compiled(self) -> bool:
        """Whether Triton's kernels run on a GPU."""
        return self.backend == "triton" and self.device.type == "cuda" and not _is_interpreted()


def gains_from_bfloat16(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether a model that runs on our own layers, on this device and dtype, would be faster in bfloat16."""
    may_gain = dtype == torch.float32 and processor.suits(device, dtype) and processor.has_bfloat16_instructions()
    return may_gain and _cpu_kernels(dtype) is not torch_ops


def choose_placement(device: str | torch.device, dtype: str | torch.dtype, backend: str) -> Placement:
    chosen = _choose_device(str(device))
    on_gpu = chosen.type == "cuda"
    dtype = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype, list(get_args(DtypeName)))
    check_choice("backend", backend, list(get_args(BackendName)))
    if is_default_dtype := dtype == "auto":
        dtype = "bfloat16" if on_gpu else "float32"
    if backend == "auto":
        backend = "triton" if on_gpu else "torch"
    if backend == "triton":
        _check_triton(chosen, dtype)
    if dtype == "float8":
        if on_gpu:
            _check_float8(chosen)
        return Placement(chosen, torch.bfloat16, backend, is_float8=True)
    return Placement(chosen, getattr(torch, dtype), backend, is_default_dtype)


@cache
def _cpu_kernels(dtype: torch.dtype) -> KernelSet:
    """Returns the Numba kernels if they compile and agree with their references here, or else the references."""
    try:
        from sidebranch_kernels import numba_ops

        if cpu_kernels_agree(numba_ops, dtype):
            return numba_ops
        cause = "they differ from their PyTorch references on this processor"
    except Exception as error:
        cause = one_line(error)[:300]
    warnings.warn(f"scoring will be slower, since the CPU kernels cannot be used: {cause}", stacklevel=1)
    return torch_ops


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = _default_gpu() if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (name == "cuda" or index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if not torch.cuda.is_available():
        raise InputError(f"device {name!r} was asked for, but this process sees no GPU: {_why_no_gpu()}")
    if index and int(index) >= torch.cuda.device_count():
        raise InputError(f"device {name!r} was asked for, but this process sees {torch.cuda.device_count()} GPU(s)")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def _default_gpu() -> str:
    """Returns the local rank's GPU under a launcher, even if the trainer has not yet selected that device."""
    rank = os.environ.get("LOCAL_RANK", "")
    is_visible = rank.isdecimal() and int(rank) < torch.cuda.device_count()
    return f"cuda:{rank}" if is_visible and torch.cuda.current_device() == 0 else "cuda"


def _why_no_gpu() -> str:
    causes = [] if torch.version.cuda else [f"torch {torch.__version__} is built without CUDA"]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        causes.append(f"CUDA_VISIBLE_DEVICES is {visible!r} (Ray empties it in a worker that reserved no GPU)")
    return ", and ".join(causes) or "the NVIDIA driver reports none; try nvidia-smi"


def _check_triton(device: torch.device, dtype: str) -> None:
    if importlib.util.find_spec("triton") is None:
        raise InputError("the triton backend needs Triton, which exists for Linux only; use --backend torch")
    if _is_interpreted():
        if dtype in ("bfloat16", "float8"):
            raise InputError(f"Triton's interpreter computes {dtype} wrongly; use float32 or float16")
    elif device.type == "cpu":
        raise InputError("the triton backend needs a GPU, or TRITON_INTERPRET=1; on a CPU use --backend torch")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        raise InputError("the Triton kernels need an Ampere or later GPU; use --backend torch --dtype float16")
    else:
        _check_triton_can_launch()


@cache
def _check_triton_can_launch() -> None:
    from sidebranch_kernels.triton_ops.target import missing_build_tool

    if tool := missing_build_tool():
        raise InputError(f"Triton needs {tool}, or use --backend torch")


def _check_float8(device: torch.device) -> None:
    major, minor = capability = torch.cuda.get_device_capability(device)
    if capability < (8, 9):
        raise InputError(
            "float8 needs a GPU of compute capability 8.9 or above, such as an H100, L40S or RTX 4090, and this "
            f"one has {major}.{minor}; use --dtype bfloat16"
        )
    # On Ada GPUs, an older torch's FP8 matmul can hang on any stream but the default one (pytorch/pytorch#177651).
    if capability == (8, 9) and TorchVersion(torch.__version__) < "2.12":
        raise InputError(
            f"float8 needs torch 2.12 or later on a GPU of compute capability 8.9, and this is {torch.__version__}; "
            "upgrade it, or use --dtype bfloat16"
        )


def _is_interpreted() -> bool:
    from sidebranch_kernels.triton_ops.target import is_interpreted

    return is_interpreted()
