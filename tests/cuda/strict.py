"""Makes Triton's interpreter strict, so that it refuses what a GPU would get wrong.

It computes bfloat16 properly, keeps each load and store inside an argument, poisons what a mask leaves undefined, and
finds the addresses that two programs both use, where one of them writes.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


class KernelFault(AssertionError):
    pass


@dataclass(frozen=True)
class Use:
    """The elements that one launch used of one argument, by their offsets in bytes from its storage's start."""

    tensor: torch.Tensor
    read: np.ndarray
    written: np.ndarray
    clashes: np.ndarray  # Several programs wrote these.


def span(tensor):
    """Returns the first byte of a tensor in its storage, and the one after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset() * tensor.element_size()
    return start, start + (last + 1) * tensor.element_size() * bool(tensor.numel())


class _Launch:
    current = None

    def __init__(self, name, arguments):
        self.name, self.program, self.logs, self.bounds = name, 0, defaultdict(lambda: ([], [])), []
        for tensor in (value for value in arguments.values() if isinstance(value, torch.Tensor)):
            base, (start, stop) = tensor.untyped_storage().data_ptr(), span(tensor)
            self.bounds.append((base + start, base + stop, base, tensor))

    def note(self, pointers, mask, writes):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        for start, stop, base, _ in self.bounds:
            if start <= low <= high < stop:
                self.logs[base][writes].append((self.program, (addresses - np.uint64(base)).astype(np.int64)))
                return
        raise KernelFault(f"{self.name} {'writes' if writes else 'reads'} outside its tensors")

    def uses(self):
        tensors = {base: tensor for *_, base, tensor in self.bounds}
        for base, logs in self.logs.items():
            (readers, read), (writers, written) = map(_join, logs)
            distinct, places = np.unique(written, return_inverse=True)
            (owner := np.full(len(distinct) + 1, -1))[places] = writers
            if len(written):
                found = distinct.searchsorted(read)
                if ((np.append(distinct, -1)[found] == read) & (owner[found] != readers)).any():
                    raise KernelFault(f"in {self.name}, one program reads what another writes")
            yield Use(tensors[base], read, distinct, written[owner[places] != writers])


def _join(log):
    programs = np.repeat([program for program, _ in log], [len(offsets) for _, offsets in log])
    return programs, np.concatenate([np.empty(0, np.int64), *(offsets for _, offsets in log)])


def _run(executor, arguments):
    """Runs every program of a launch, and returns the memory that they used."""
    builder, grid = interpreter.interpreter_builder, (*executor.grid, 1, 1)[:3]
    if max(grid[1:]) > 65535:
        raise KernelFault(f"{executor.fn.__name__} has a grid of {grid}, which CUDA refuses")
    interpreter._patch_lang(executor.fn)
    values = {
        name: value if name in executor.constexprs else interpreter._implicit_cvt(value)
        for name, value in arguments.items()
    }
    launch = _Launch.current = _Launch(executor.fn.__name__, arguments)
    builder.set_grid_dim(*grid)
    with np.errstate(all="ignore"):
        for launch.program, index in enumerate(product(*map(range, grid))):
            builder.set_grid_idx(*index)
            executor.fn(**values)
    _Launch.current = None
    return list(launch.uses())


def launch(run, arguments):
    """Launches a kernel at once. The simulated card puts its own function here."""
    if any(len(use.clashes) for use in run(arguments)):
        raise KernelFault("two programs write one address")


def _widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round(values):
    bits = (values := np.ascontiguousarray(values, np.float32)).view(np.uint32)
    nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, nearest_even).astype(np.uint16), tl.bfloat16)


def _poison(pointers):
    kind = pointers.get_element_ty()
    dtype = interpreter._get_np_dtype(kind)
    value = 0x7FC0 if kind == tl.bfloat16 else np.nan if kind.is_floating() else np.iinfo(dtype).max // 2
    return TensorHandle(np.full(pointers.data.shape, value, dtype), kind)


def install():
    builder, plain = interpreter.interpreter_builder, interpreter.InterpreterBuilder()

    def load(pointers, mask, other, *options, **keywords):
        _Launch.current.note(pointers, mask, writes=False)
        other = _poison(pointers) if other is None else other
        return plain.create_masked_load(pointers, mask, other, *options, **keywords)

    def store(pointers, value, mask, *options):
        _Launch.current.note(pointers, mask, writes=True)
        return plain.create_masked_store(pointers, value, mask, *options)

    def cast(source, target, *_):
        return _round(_widen(source).data) if target.scalar == tl.bfloat16 else plain.cast_impl(_widen(source), target)

    def binary(left, right, operation):
        result = plain.binary_op(_widen(left), _widen(right), operation)
        return _round(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def reduce(self, values, apply=interpreter.ReduceScanOpInterface.apply):
        if getattr(values, "dtype", None) == tl.bfloat16:
            raise KernelFault("a sum or a maximum must be taken in float32")
        return apply(self, values)

    builder.create_masked_load, builder.create_masked_store = load, store
    builder.cast_impl, builder.create_fp_to_fp, builder.binary_op = cast, cast, binary
    builder.create_dot = lambda a, b, *rest: plain.create_dot(_widen(a), _widen(b), *rest)
    builder.get_bf16 = lambda value: _round([value])
    interpreter.ReduceScanOpInterface.apply = reduce

    # These take most of the interpreter's time: a check for overflow that reports nothing, a table of types that is
    # built at each use, and the patching of the language for every call of a function.
    types, look_up = {}, interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda kind: (
        types.get(kind.scalar.name) or types.setdefault(kind.scalar.name, look_up(kind))
    )
    builder.options = replace(builder.options, sanitize_overflow=False)
    patched, patch = set(), interpreter._patch_lang
    interpreter._patch_lang = lambda function: function in patched or (patched.add(function), patch(function))

    def call(executor, *values, **keywords):
        named = {name: value for name, value in keywords.items() if name in executor.arg_names}
        launch(partial(_run, executor), dict(zip(executor.arg_names, values, strict=False)) | named)

    interpreter.GridExecutor.__call__ = call
