"""Compiles the model's real launches for several GPUs, without one, and checks what the compiler made.

Each step runs on meta tensors, where reading a value back raises. A pass therefore also shows that no step syncs with
the device, which CUDA graphs require.
"""

import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from gpu.memory_plan import plan_memory
from gpu.meta_steps import EXPERTS, HOSTED, HYBRID, WIDE_HEADS, Batch, Variant, has_encoder, run_steps
from sidebranch.errors import InputError
from sidebranch.planning.budget import Budget

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # each chip's shared memory for one program
MATMUL_KERNELS = {
    "_tree_attention",
    "_tile_logits",
    "_attend_to_segments",
    "_lora_down",
    "_lora_up",
    "_packed_attention",
}
ALL_KERNELS = MATMUL_KERNELS | {
    "_add_rms_norm",
    "_rope_kv_write",
    "_gated_activation",
    "_reward_head",
    "_target_log_prob",
    "_add_slab",
    "_write_top",
    "_merge_parts",
    "_sample",
    "_mlp_head",
    "_add_layer_norm",
    "_pool_embedding",
}
ENCODER_KERNELS = {"_packed_attention", "_add_layer_norm"}
FLOAT8_KERNELS = {"_quantise", "_gated_activation_float8"}
HOSTED_KERNELS = {"_tree_attention", "_attend_to_segments", "_merge_parts", "_tile_logits", "_packed_attention"}
EXPECTED_KERNELS = {
    HOSTED: HOSTED_KERNELS,
    WIDE_HEADS: HOSTED_KERNELS,
    EXPERTS: HOSTED_KERNELS | {"_place_pairs", "_copy_to_places", "_gated_activation", "_combine_experts"},
    HYBRID: HOSTED_KERNELS | {"_tree_convolution", "_solve_chunks", "_walk_chains", "_step_states"},
}
EVERY_LAYER = {"_add_rms_norm", "_rope_kv_write", "_tree_attention", "_gated_activation", "_packed_attention"}
EVERY_HYBRID_LAYER = {"_add_rms_norm", "_tree_convolution", "_solve_chunks", "_walk_chains"}  # Few layers attend.
H100_PROCESSORS = 132
H100_BUDGET = Budget(8192, 1 << 18, 256)
LARGE_BATCH, SMALL_BATCH = Batch(H100_BUDGET, 2000, 16, 200), Batch(H100_BUDGET, 256, 8, 32)
# By default Triton recompiles for an integer argument that is 1 or a multiple of 16. The odd batches have both cases.
ODD_BATCHES = [
    Batch(Budget(1, 9, 1), 1, 1, 1),
    Batch(Budget(37, 101, 3), 17, 3, 15),
    Batch(Budget(64, 128, 16), 16, 16, 1),
]
BUILDS = [
    *((chip, Variant("Llama-3.1-8B")) for chip in (80, 86, 90, 100, 120)),
    *((chip, Variant("Qwen3-0.6B")) for chip in (86, 90)),
    (90, Variant("Llama-3-70B", ranks=4)),
    (90, Variant("Llama-3-70B", "float8", ranks=2)),
    (120, Variant("Llama-3.1-8B", "float8")),
    (86, Variant("Gemma-2-9B")),
    (90, Variant(HOSTED)),
    (90, Variant(EXPERTS)),
    *((chip, Variant(HYBRID)) for chip in (80, 90, 100)),
    *((chip, Variant(WIDE_HEADS)) for chip in (89, 90, 120)),
    (90, Variant("ragged", "float16")),
    (86, Variant("Qwen3-0.6B", "float32")),
]


@dataclass(frozen=True)
class CompileOnlyDriver:
    chip: int

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.chip, 32)

    def get_current_device(self) -> int:
        return self.chip  # Triton caches compiled kernels by device.

    def get_current_stream(self, device: int) -> int:
        return 0


def compile_build(chip: int, variant: Variant) -> tuple[list[Any], Counter[str], list[str]]:
    """Returns the compiled kernels, the most programs that each launches for a small batch, and any faults found."""
    triton.runtime.driver.set_active(CompileOnlyDriver(chip))
    kernels: dict[str, Any] = {}
    launch = JITFunction.run
    programs = Counter[str]()

    def compile_only(function: Any, *arguments: Any, **options: Any) -> None:
        kernel = launch(function, *arguments, **{**options, "warmup": True})
        kernels[kernel.hash] = kernel
        programs[kernel.hash] = max(programs[kernel.hash], math.prod(options["grid"]))

    with patch.object(JITFunction, "run", compile_only):
        run_steps(variant, [LARGE_BATCH])
        first = set(kernels)
        run_steps(variant, ODD_BATCHES)
        programs.clear()
        run_steps(variant, [SMALL_BATCH])
        faults = [f"new lengths compiled {kernels[key].name} again" for key in kernels.keys() - first]
        expected = EXPECTED_KERNELS.get(variant.shape, ALL_KERNELS) | (FLOAT8_KERNELS if variant.is_float8 else set())
        expected -= set() if has_encoder(variant) else ENCODER_KERNELS
        faults += [f"{name} was never launched" for name in expected - {kernel.name for kernel in kernels.values()}]
    return list(kernels.values()), programs, faults


def resources(kernel: Any) -> tuple[int, int]:
    """Returns the registers for each thread, and bytes spilled to its stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name])
    [(registers, stack)] = re.findall(rb"REG:(\d+) STACK:(\d+)", usage)
    return int(registers), int(stack)


def find_faults(kernel: Any, chip: int, dtype: torch.dtype, spilled: int, shape: str) -> Iterator[str]:
    ptx = kernel.asm["ptx"]
    if kernel.metadata.shared > SHARED_KB[chip] * 1024:
        yield f"needs more than {SHARED_KB[chip]} KB of shared memory"
    if re.search(r"\.tf32\b", ptx):
        yield "rounds to TF32"
    if dtype == torch.float32:
        return
    if spilled:
        yield "spills registers"
    if shape != "ragged" and not re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", ptx):
        yield "has no 16-byte loads"
    if kernel.name in MATMUL_KERNELS:
        # The newer instructions need 64 rows, and that many heads of 512 do not fit in the registers.
        is_narrow_tile = shape == WIDE_HEADS and kernel.name in ("_tree_attention", "_attend_to_segments")
        instruction = "mma.sync" if is_narrow_tile else {90: "wgmma", 100: "tcgen05.mma"}.get(chip, "mma.sync")
        if instruction not in ptx:
            yield f"has no {instruction}"
        if "cp.async" not in ptx:
            yield "has no pipelined loads"


def resident_programs(kernel: Any, registers: int) -> int:
    """Returns how many programs fit on one of an H100's multiprocessors. The driver takes 1 KB for each."""
    threads = 32 * kernel.metadata.num_warps
    return int(min(65536 // (threads * -(-registers // 8) * 8), 228 * 1024 // (kernel.metadata.shared + 1024)))


def check_memory_plan(variant: Variant) -> list[str]:
    """Prints one rank's memory plan, and returns its faults."""
    try:
        plan = plan_memory(variant)
    except InputError as error:
        return [str(error)]
    print(f"{'':<7}{variant}plans {plan}")
    return list(plan.faults())


def main() -> int:
    print(f"triton {triton.__version__}, torch {torch.__version__}")
    columns = "".join(f"{title:>10}" for title in ("registers", "spilled B", "shared KB", "programs"))
    print(f"{'chip':<7}{'shape / ranks':<17}{'dtype':<10}{'kernel':<25}{columns}")
    faults = []
    if not (builds := [build for build in BUILDS if str(build[0]) in sys.argv[1:] or not sys.argv[1:]]):
        sys.exit(f"usage: tools/compile-kernels [CHIP...], from {', '.join(map(str, SHARED_KB))}")
    for chip, variant in builds:
        build = f"sm_{chip:<4}{variant}"
        shape = variant.shape
        kernels, programs, build_faults = compile_build(chip, variant)
        faults += [build + fault for fault in build_faults]
        for kernel in kernels:
            registers, spilled = resources(kernel)
            shared = kernel.metadata.shared / 1024
            count = programs[kernel.hash]
            print(f"{build}{kernel.name:<25}{registers:>10}{spilled:>10}{shared:>10.1f}{count or '':>10}")
            found = find_faults(kernel, chip, variant.dtype, spilled, shape)
            faults += [f"{build}{kernel.name} {fault}" for fault in found]
            is_attention = kernel.name == "_tree_attention" and chip == 90 and shape in ("Llama-3.1-8B", "Qwen3-0.6B")
            if is_attention and resident_programs(kernel, registers) < 2:
                faults.append(f"{build}{kernel.name} has a multiprocessor to itself")
            in_every_layer = kernel.name in (EVERY_HYBRID_LAYER if shape == HYBRID else EVERY_LAYER)
            if chip == 90 and shape != "ragged" and in_every_layer and 0 < count < H100_PROCESSORS:
                faults.append(f"{build}{kernel.name} leaves multiprocessors idle at a small batch")
        if variant.ranks > 1:
            faults += [f"{build}does not fit an 80 GB card: {fault}" for fault in check_memory_plan(variant)]
    print("\n".join(f"FAULT {fault}" for fault in faults) or "no faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
