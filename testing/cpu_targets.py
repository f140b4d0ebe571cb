"""The CPU kernels for instruction sets other than this processor's best, including AMX in software.

`python -m testing.cpu_targets NAME` prints the assembly of the matmul and of attention for one of them.
"""

import importlib
import sys
from unittest.mock import patch

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from numba import types

import sidebranch_kernels
import sidebranch_kernels.numba_ops
from sidebranch_kernels import HeadShape, processor
from sidebranch_kernels.cases import Draw, tree_inputs

PACKAGE = "sidebranch_kernels.numba_ops"
NEON_ON_X86 = processor.NEON._replace(cpu=processor.AVX2.cpu, features=processor.AVX2.features)
EMULATED_AMX = processor.AMX._replace(features="+avx512bf16,+amx-bf16")


def import_for(target):
    """Returns a separate copy of `numba_ops`, whose constants are those of `target`."""
    with (
        patch.dict(sys.modules),
        patch.object(sidebranch_kernels, "numba_ops"),
        patch.object(processor, "find_target", lambda: target),
    ):
        for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
            del sys.modules[name]
        ops = importlib.import_module(PACKAGE)
    if target == EMULATED_AMX:
        _emulate(ops.amx, ops.vectors)
    return ops


def _emulate(amx, v):
    """Replaces the AMX instructions with their descriptions in Intel's manual. Only one thread may use them."""

    @v.primitive(types.CPointer(types.float32))
    def register(code, number):
        if (memory := code.builder.module.globals.get("registers")) is None:
            memory = ir.GlobalVariable(
                code.builder.module, ir.ArrayType(ir.ArrayType(ir.FloatType(), 256), 8), "registers"
            )
            memory.linkage, memory.initializer = "linkonce_odr", memory.value_type(None)
        return code.builder.gep(memory, [number.type(0), number, number.type(0)])

    @v.jit
    def zero(number):
        for i in range(256):
            register(number)[i] = 0

    @v.jit
    def load(number, pointer, stride):
        for row in range(16):
            v.copy(register(number) + 16 * row, v.as_floats(pointer + row * stride), 16)

    @v.jit
    def store(number, pointer, stride):
        for row in range(16):
            v.copy(v.as_floats(pointer + row * stride), register(number) + 16 * row, 16)

    @v.jit
    def add_product(c, a, b):
        left, right = v.allocate(512), v.allocate(512)
        v.copy(left, v.as_bfloat16(register(a)), 512)
        v.copy(right, v.as_bfloat16(register(b)), 512)
        for m in range(16):
            for n in range(16):
                even = odd = types.float32(0)
                for k in range(16):
                    even += left[32 * m + 2 * k] * right[32 * k + 2 * n]
                    odd += left[32 * m + 2 * k + 1] * right[32 * k + 2 * n + 1]
                register(c)[16 * m + n] += even + odd

    amx.start = amx.release = v.jit(lambda: None)
    amx._zero, amx._load, amx._stream, amx._store, amx._add_product = zero, load, load, store, add_product


def print_assembly(target):
    ops = import_for(target)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = "aarch64-linux-gnu" if target == processor.NEON else "x86_64-linux-gnu"
    machine = llvm.Target.from_triple(triple).create_target_machine(target.cpu, target.features, opt=3)

    def compile_only(kernel, *arguments):
        module = kernel.compile(ops.launching._flatten(arguments, []))
        module.triple, module.data_layout = triple, str(machine.target_data)
        print(machine.emit_assembly(module), end="\f")

    ops.launching.Kernel.__call__ = compile_only
    draw = Draw(torch.device("cpu"), torch.bfloat16, torch.bfloat16, torch.Generator())
    ops.linear(draw.normal(8, 64).float(), ops.pack_weight(draw.normal(64, 64), torch.bfloat16))
    q, kv, layout = tree_inputs(ops, HeadShape(2, 1, 64), draw)
    ops.tree_attention(q.float(), kv, layout)


if __name__ == "__main__":
    print_assembly(getattr(processor, sys.argv[1]))
