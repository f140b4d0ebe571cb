"""Compiles a kernel at its first call, caches its machine code across processes, and runs it on torch's threads.

Numba's own threads would spin on the cores that torch's threads need, so kernels run in torch's OpenMP pool. Numba's
own cache would miss a change to a function in another file, and takes longer to load than a plain object file does.
"""

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import torch
from numba import types

from sidebranch_kernels.cache import cached_code, source_digest
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.vectors import TARGET, Code, Pointer, Value, inline, jit, primitive
from sidebranch_kernels.processor import find_openmp

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: v.BFLOAT16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
# A launch's frame is an array of 8-byte words: the number of threads, the arguments, and then the counters.
_COUNTERS = 40
_LINE = 8  # Each counter has its own cache line.
# OpenMP calls `void entry(frame)`. A function from Numba also takes the addresses for its result and its exception.
_ENTRY = """
define void @entry(ptr %frame) {{
  %unused = alloca ptr
  call i32 @"{name}"(ptr %unused, ptr %unused, ptr %frame, ptr %frame)
  ret void
}}"""
_SOURCE = source_digest()  # An upgrade may change the files while this process still runs the code that it imported.
_SETTINGS = "OPT", "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "DEBUGINFO_DEFAULT"  # These change Numba's output.

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_compiling = threading.Lock()
# A child that was forked during a compilation would inherit Numba's lock, and wait for it for ever.
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


class Team(NamedTuple):
    """The first argument of every kernel, which says what part of the work this call does."""

    thread: int
    threads: int
    counters: Pointer


@primitive(types.int64)
def _increment(code: Code, counter: Value) -> Value:
    return code.builder.atomic_rmw("add", counter, code.context.get_constant(types.int64, 1), "monotonic")


@inline
def share(team: Team, count: int) -> range:
    """Returns this thread's equal share of `range(count)`."""
    return range(count * team.thread // team.threads, count * (team.thread + 1) // team.threads)


@jit
def take_tasks(team: Team, count: int) -> Iterator[int]:
    """Yields this thread's share of `range(count)`, and then helps with the others', so a slow core delays nobody."""
    for offset in range(team.threads):
        owner = (team.thread + offset) % team.threads
        while True:
            task = count * owner // team.threads + _increment(team.counters + _LINE * (owner + 1))
            if task >= count * (owner + 1) // team.threads:
                break
            yield task


class Kernel:
    """Decorates a function that every thread runs. The function is compiled for each combination of argument types.

    A tensor arrives as a pointer to its dtype, and None as a null pointer. A NamedTuple may group arguments.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = jit(function)
        self._loaded: dict[Any, tuple[int, struct.Struct]] = {}

    def __call__(self, *arguments: Any, parallel: bool = True) -> None:
        threads = torch.get_num_threads() if parallel else 1
        words: list[float] = [threads]
        kinds = _flatten(arguments, words)
        if (loaded := self._loaded.get(kinds)) is None:
            with _compiling:
                layout = struct.Struct("".join("d" if isinstance(word, float) else "q" for word in words))
                loaded = self._loaded.setdefault(kinds, (self._load(kinds), layout))
        entry, layout = loaded
        frame = (ctypes.c_int64 * (_COUNTERS + _LINE * (threads + 1)))()
        layout.pack_into(frame, 0, *words)
        find_openmp()(entry, frame, threads, 0)

    def compile(self, kinds: tuple[Any, ...]) -> Any:
        """Returns the kernel as an LLVM module whose only public function is `entry`."""
        function = self._function

        def run(frame: Pointer, arguments: Pointer) -> None:
            # OpenMP may start fewer threads than it was asked for, so a thread runs shares until none is left.
            thread = _increment(frame + _COUNTERS)
            while thread < frame[0]:
                function(Team(thread, frame[0], frame + _COUNTERS), *arguments[0][1])
                thread = _increment(frame + _COUNTERS)

        signature = types.CPointer(types.int64), types.CPointer(types.Tuple([types.int64, _numba_type(kinds)]))
        compiled = numba.njit(signature, no_cpython_wrapper=True, **v.OPTIONS)(run)
        name = compiled.overloads[signature].fndesc.mangled_name
        module = llvm.parse_assembly(compiled.inspect_llvm(signature) + _ENTRY.format(name=name))
        for each in (*module.functions, *module.global_variables):
            if not each.is_declaration and each.name != "entry":
                each.linkage = "internal"
        return module

    def _load(self, kinds: tuple[Any, ...]) -> int:
        """Returns the address of the kernel's entry."""
        host = TARGET.features if numba.config.ENABLE_AVX else ""
        allowed = host if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
        if numba.config.DISABLE_JIT or (v.HAS_PAIRS and not set(TARGET.features.split(",")) <= set(allowed.split(","))):
            raise RuntimeError("NUMBA_DISABLE_JIT, NUMBA_ENABLE_AVX, NUMBA_CPU_NAME or NUMBA_CPU_FEATURES forbids them")
        triple = llvm.get_process_triple()
        settings = [getattr(numba.config, name) for name in _SETTINGS]
        versions = triple, llvm.get_host_cpu_name(), TARGET, numba.__version__, settings, _SOURCE
        subject = f"{self._function.__module__} {self._function.__name__} {kinds} {versions}"
        machine = llvm.Target.from_triple(triple).create_target_machine(TARGET.cpu, TARGET.features, opt=3, jit=True)
        code = cached_code(subject, lambda: machine.emit_object(self.compile(kinds)))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        entry: int = engine.get_function_address("entry")
        engine.detach()  # A daemon thread may still run the kernel while Python exits, so its memory is never freed.
        return entry


def _flatten(arguments: tuple[Any, ...], words: list[float]) -> tuple[Any, ...]:
    """Appends the arguments' words. Returns their kinds, as a tuple's class followed by the kind of each member."""
    kinds: list[Any] = [type(arguments)]
    for value in arguments:
        kind: Any = type(value)
        if kind is int or kind is float or kind is bool:
            words.append(value)
        elif isinstance(value, tuple):
            kind = _flatten(value, words)
        elif value is None:
            kind = torch.float32
            words.append(0)
        elif (kind := value.dtype) in _ELEMENTS and value.is_cpu and value.is_contiguous():
            words.append(value.data_ptr())
        else:
            raise TypeError(f"a CPU kernel got a {kind} tensor on {value.device} with strides {value.stride()}")
        kinds.append(kind)
    return tuple(kinds)


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types([_numba_type(each) for each in kind[1:]], kind[0])
    return types.CPointer(_ELEMENTS[kind]) if kind in _ELEMENTS else types.float64 if kind is float else types.int64
