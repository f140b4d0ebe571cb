"""Finds the instruction set that `numba_ops` would run on, without importing Numba."""

import ctypes
import platform
from functools import cache
from typing import Any, NamedTuple

import torch


class Target(NamedTuple):
    """An instruction set, in LLVM's names."""

    cpu: str
    features: str
    lanes: int  # the float32 values in a vector register
    registers: int


NEON = Target("generic", "+neon", lanes=4, registers=32)
AVX2 = Target("x86-64-v3", "+avx2,+fma", lanes=8, registers=16)
AVX512 = Target("x86-64-v4", "+avx512f", lanes=16, registers=32)
AVX512_BF16 = AVX512._replace(features="+avx512bf16")
AMX = AVX512._replace(features="+avx512bf16,+amx-tile,+amx-bf16")


def find_target() -> Target | None:
    """Returns the best instruction set of this processor, or None if the kernels cannot run here."""
    capability = torch.backends.cpu.get_cpu_capability()
    if find_openmp() is None:
        return None
    if platform.machine() in ("aarch64", "arm64"):
        return NEON
    if capability == "AVX512" and torch.cpu._is_avx512_bf16_supported():
        return AMX if torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() else AVX512_BF16
    return {"AVX2": AVX2, "AVX512": AVX512}.get(capability)


@cache
def find_openmp() -> Any:
    """Returns `GOMP_parallel(function, argument, threads, flags)` from torch's OpenMP runtime, or None."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return parallel


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype in (torch.float32, torch.bfloat16) and find_target() is not None


def has_bfloat16_instructions() -> bool:
    return find_target() in (AVX512_BF16, AMX)
