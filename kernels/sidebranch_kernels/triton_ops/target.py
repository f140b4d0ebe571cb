"""The GPU's capabilities, and the kernels' launch options."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import triton

TILINGS = Path(__file__).with_name("tilings.json")  # written by `tools/gpu-check tune`

# A100, H100 and B200 give a program at least 163 KB of shared memory; consumer GPUs give 99 KB.
_DATA_CENTRE_CHIPS = (80, 90, 100, 103)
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


def tuned(key: str) -> Tiling | None:
    """Returns the fastest measured tiling for 16-bit inputs on this GPU architecture, or None if none was measured."""
    return read_tilings(TILINGS).get(f"sm_{chip()}, {key}")


@cache
def read_tilings(file: Path) -> dict[str, Tiling]:
    return {key: Tiling(**sizes) for key, sizes in json.loads(file.read_bytes()).items()}
