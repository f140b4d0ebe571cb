"""Plans one rank's memory for a whole model on meta tensors, and checks that the plan fits its card."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from gpu.meta_steps import STOPPING, Batch, Variant, meta_decoder, run_batch
from sidebranch.errors import InputError
from sidebranch.planning.budget import Budget
from sidebranch.runtime.memory import Allowance, Pools, choose_decoder_budget

CARD_BYTES = 80 * 10**9
_DRIVER_BYTES = 2 * 10**9  # An allowance for the CUDA context, NCCL's buffers and cuBLAS's workspaces.
_LONGEST = 8192  # Llama 3's context, in tokens.
_FULL_STEP, _FULL_DECODE_ROWS = 8192, 256  # A plan with less would run, but more slowly.
# A rank runs its steps on one stream. The CUDA graphs of scoring, prefill and decoding each keep their own memory too.
_COPIES_OF_ACTIVATIONS = 2


@dataclass(frozen=True)
class MemoryPlan:
    """One rank's bytes for a model that both generates and scores, which is the kind that needs the most."""

    weights: int
    pool: int  # at its peak, while it grows to its full size
    activations: int
    budget: Budget

    @property
    def total(self) -> int:
        return _DRIVER_BYTES + self.weights + self.pool + self.activations

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {getattr(self, name) / 1e9:.1f}" for name in ("weights", "pool", "activations"))
        return f"{self.total / 1e9:.1f} GB a rank ({sizes}), for a cache of {self.budget.cache_tokens:,} tokens"

    def faults(self) -> Iterator[str]:
        if self.total > CARD_BYTES:
            yield f"needs {self.total / 1e9:.1f} GB"
        if self.budget.step_tokens < _FULL_STEP or self.budget.decode_rows < _FULL_DECODE_ROWS:
            yield f"its steps have only {self.budget.step_tokens} tokens and {self.budget.decode_rows} decode rows"


class _Allocations(TorchDispatchMode):
    """Counts the bytes of the meta tensors that are created within it, and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.untyped_storage() not in self._seen:
                self._seen.add(storage := tensor.untyped_storage())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _skip_launch(*arguments: object, **options: object) -> None:
    return


@contextmanager
def _counting() -> Iterator[_Allocations]:
    # A mock in place of the launch would record its arguments, and so keep every activation alive.
    with _Allocations() as memory, patch.object(KernelInterface, "__getitem__", lambda *_: _skip_launch):
        yield memory


def peak_bytes(work: Callable[[], object], *inputs: torch.Tensor) -> int:
    """Returns the most bytes of meta tensors that `work` holds at once, apart from its inputs."""
    with _counting() as memory:
        for tensor in inputs:
            tensor.view(-1)  # A view would count as its storage's allocation, so each input is counted beforehand.
        before = memory.live
        work()
    return memory.peak - before


def plan_memory(variant: Variant) -> MemoryPlan:
    """Asks the engine's planner for a budget, and then counts what that budget really allocates.

    Raises `InputError` if the planner finds no room. Triton must have a driver, for the kernels to choose their tiles.
    """
    with _counting() as memory:
        model = meta_decoder(variant, is_critic=True, layers=None)
        weights = memory.live
        if (free := CARD_BYTES - _DRIVER_BYTES - weights) <= 0:
            raise InputError(f"its weights alone take {weights / 1e9:.1f} GB")
        budget = choose_decoder_budget(model, Allowance(), free, _LONGEST, graphs=True, stopping=STOPPING)

        memory.peak = 0
        pools = Pools(model)
        for tokens in (budget.cache_tokens // 2, budget.cache_tokens):
            pools.grow(budget, tokens, states=0)
        pool = memory.peak - weights
        pools.free()

        # Every layer reuses the same memory for its activations, so two layers have the peak of the whole model.
        small = meta_decoder(variant, is_critic=True)
        activations = 0
        batch = Batch(budget, 32, budget.decode_rows, budget.step_tokens // budget.decode_rows)
        memory.peak = 0
        for _ in run_batch(small, small, batch, is_padded=False):
            activations = max(activations, memory.peak - memory.live)  # The runner's own pool is still alive here.
            memory.peak = 0
    return MemoryPlan(weights, pool, _COPIES_OF_ACTIVATIONS * activations, budget)
