"""The GPU's capabilities, and the kernels' launch options."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton

from sidebranch_kernels.tuning import Choice, Key, chosen

# A100, H100 and B200 give a program at least 163 KB of shared memory; consumer GPUs give 99 KB.
_DATA_CENTRE_CHIPS = (80, 90, 100, 103)
# A thread has 255 registers. A tiling whose float32 accumulator alone takes over half of them spills to memory.
_ACCUMULATOR_REGISTERS = 128
_FUSE = {"enable_fp_fusion": True}  # Ask for fused multiply-adds, which Triton is ceasing to enable by default.


@dataclass(frozen=True)
class Tiling:
    """The tile size and launch options of a kernel that multiplies matrices."""

    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, **_FUSE}

    @property
    def sizes(self) -> Choice:
        return self.rows, self.columns, self.warps, self.stages

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns}, {self.warps} warps, {self.stages} stages"


def row_options(elements: int) -> dict[str, int]:
    """Returns the launch options for a program that holds `elements` values, at about two 16-byte loads a thread."""
    return {"num_warps": min(max(int(triton.next_power_of_2(elements)) // 512, 1), 16), **_FUSE}


def dot_block(size: int) -> int:
    """Returns the smallest block size that is at least `size` and that `tl.dot` accepts."""
    return max(16, int(triton.next_power_of_2(size)))


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def chip() -> int:
    """Returns the current GPU's compute capability, such as 90, or 0 in the interpreter."""
    return 0 if is_interpreted() else int(triton.runtime.driver.active.get_current_target().arch)


def has_large_shared_memory() -> bool:
    return chip() in _DATA_CENTRE_CHIPS


def tuned(key: Key, tilings: Callable[[Any, torch.dtype], list[Tiling]]) -> Tiling | None:
    """Returns the tiling that tuning chose for this GPU, if it is one of the kernel's candidates, `tilings`."""
    if choice := chosen(key):
        return next((tiling for tiling in tilings(key.shape, key.dtype) if tiling.sizes == choice), None)
    return None


def attention_tilings(default: Tiling, others: Iterable[Choice], group: int, head_dim: int) -> list[Tiling]:
    """Returns `default`, and then the other tilings that hold a whole GQA group and whose accumulator fits."""
    usable = [
        Tiling(rows, columns, warps, stages)
        for rows, columns, warps, stages in others
        if rows >= group and rows * head_dim <= 32 * warps * _ACCUMULATOR_REGISTERS
    ]
    return list(dict.fromkeys([default, *usable]))


def missing_build_tool() -> str | None:
    """Names the tool that Triton lacks, if it cannot build the C module through which it launches kernels.

    The build is tried first, since a cached module or the compiler's own include path can make a tool unnecessary.
    """
    try:
        chip()
    except Exception:
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return f"a C compiler, and found no {' or '.join(compilers)}; install gcc, or name a compiler in CC"
        headers = Path(sysconfig.get_paths("posix_prefix")["include"])
        if not (headers / "Python.h").exists():
            return f"Python.h, which is not in {headers}; install Python's headers (python3-dev on Debian and Ubuntu)"
    return None
