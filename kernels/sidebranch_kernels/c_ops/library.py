"""Compiles the C files at first use, as Triton does its kernels, and calls them."""

import ctypes
import hashlib
import platform
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from sidebranch_kernels.cache import cache_folder, is_private
from sidebranch_kernels.interface import LayerKV

# Compiler flags by torch's CPU capability. -march=native is avoided, since different machines may share a cache.
_INSTRUCTIONS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mprefer-vector-width=512",
}
_FLAGS = "-O2 -ffp-contract=off -fno-strict-aliasing -fno-trapping-math -fno-math-errno -fopenmp -shared -fPIC"
_DIGEST_BYTES = hashlib.sha256().digest_size


class BuildError(Exception):
    pass


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the C kernels can run on this machine, for this device and dtype."""
    is_supported = platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability() in _INSTRUCTIONS
    return is_supported and device.type == "cpu" and dtype in (torch.float32, torch.bfloat16)


def has_bfloat16_instructions() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu._is_avx512_bf16_supported())


def has_amx() -> bool:
    return has_bfloat16_instructions() and bool(torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())


@cache
def load() -> ctypes.CDLL:
    """Returns the compiled library. torch's OpenMP runtime is loaded first, so both share one thread pool."""
    sources = sorted(Path(__file__).parent.glob("*.[ch]"))
    flags = f"{_INSTRUCTIONS[torch.backends.cpu.get_cpu_capability()]} {_FLAGS}".split()
    flags += ["-DUSE_BF16"] * has_bfloat16_instructions() + ["-DUSE_AMX"] * has_amx()
    digest = hashlib.sha256(f"{flags} {platform.libc_ver()} {[file.read_bytes() for file in sources]}".encode())
    command = ["gcc", *flags, *(str(file) for file in sources if file.suffix == ".c")]
    name = digest.hexdigest()[:32]
    try:
        with suppress(OSError, RuntimeError):  # With no cache that is writable and private, each process compiles.
            return _open(cache_folder() / f"kernels-{name}.so", command)
        with tempfile.TemporaryDirectory() as folder:
            return _open(Path(folder, f"kernels-{name}.so"), command)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(getattr(error, "stderr", None) or str(error)) from error


def _open(path: Path, command: list[str]) -> ctypes.CDLL:
    if not (is_private(path) and _is_whole(path)):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            subprocess.run(
                [*command, "-o", built := Path(folder, path.name)], check=True, capture_output=True, text=True
            )
            content = built.read_bytes()
            # Append a checksum for `_is_whole`. The dynamic loader ignores trailing bytes.
            built.write_bytes(content + hashlib.sha256(content).digest())
            built.chmod(0o700)
            built.replace(path)
    return ctypes.CDLL(str(path))


def _is_whole(path: Path) -> bool:
    """Verifies the checksum appended to a library. Loading a truncated library would kill the process with SIGBUS."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_DIGEST_BYTES]).digest() == content[-_DIGEST_BYTES:]


def address(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16)) -> ctypes.c_void_p:
    """Returns a pointer to a tensor's data, after checking its device, layout and dtype.

    `call` rejects bfloat16 tensors unless they are passed as such pointers, so a float32 kernel never gets one by
    accident.
    """
    if not (tensor.is_cpu and tensor.is_contiguous() and tensor.dtype in dtypes):
        raise TypeError(f"a C kernel got a {tensor.dtype} tensor on {tensor.device} with strides {tensor.stride()}")
    return ctypes.c_void_p(tensor.data_ptr())


def pool(kv: LayerKV) -> tuple[ctypes.c_void_p | int, ...]:
    """Returns one layer's KV pool as the C arguments that the `POOL` macro in `common.h` declares."""
    return address(kv.keys), address(kv.values), kv.keys.dtype == torch.bfloat16, kv.scratch_slots, kv.layer_offset


def call(name: str, *arguments: Tensor | ctypes.c_void_p | float | None) -> None:
    """Calls a C function. An int goes as an int64_t, a float as a double, and a tensor as its address."""
    getattr(load(), name)(*map(_to_c, (torch.get_num_threads(), *arguments)))


def _to_c(value: Tensor | ctypes.c_void_p | float | None) -> object:
    if value is None or isinstance(value, int):
        return ctypes.c_int64(value or 0)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return value if isinstance(value, ctypes.c_void_p) else address(value, (torch.float32, torch.int32))
