"""What runs in a rank's process: its place in the process group, and a runner for its shard of each model."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from sidebranch.models.model import TreeDecoder
from sidebranch.models.sampler import Sampler
from sidebranch.models.sharding import Shard
from sidebranch.planning.budget import Budget
from sidebranch.planning.scheduler import Plan
from sidebranch.planning.step import Outputs
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.graphs import cuda_capture
from sidebranch.runtime.memory import Allowance
from sidebranch.runtime.model_runner import Resources
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.streams import open_streams

LoadShard = Callable[[Placement, Shard], TreeDecoder]

# The attributes of a decoder that the planning process needs, to check requests and to choose a budget.
_OUTLINE = (
    *("name", "path", "device", "dtype", "vocabulary", "hidden", "parts", "reads_back", "is_float8"),
    *("kv_shapes", "kv_dtype", "head_shapes", "state_shapes", "row_width"),
)


class Rank:
    def __init__(self, ranks: int, first_device: torch.device, rank: int, folder: str) -> None:
        """Joins the other ranks. This process is ours alone, so they can use its default process group."""
        store = dist.FileStore(os.path.join(folder, "store"), ranks)  # type: ignore[attr-defined]
        if first_device.type == "cuda":
            self._device = torch.device("cuda", first_device.index + rank)
            torch.cuda.set_device(self._device)
            # With `device_id`, NCCL connects now, and takes its memory before any budget is chosen.
            dist.init_process_group("nccl", store=store, rank=rank, world_size=ranks, device_id=self._device)
        else:
            self._device = first_device
            dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        self._shard = Shard(rank, ranks, self._all_reduce)
        # Collectives on one communicator must run in the same order on every rank, so all models share one stream.
        [self._streams] = open_streams(self._device, models=1, overlap=False)
        self._runners: list[ShardRunner] = []
        self._reduced_sizes: list[int] = []

    def add_model(self, load: LoadShard, placement: Placement, decoding: Decoding | None) -> tuple[Any, list[str]]:
        """Loads this rank's shard of a model. Returns its sizes, and the warnings for the caller's process to show."""
        with warnings.catch_warnings(record=True) as caught:
            model = load(replace(placement, device=self._device), self._shard)
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # The weights were loaded on another stream than the one that runs the steps.
        resources = Resources(self._device, placement.dtype, self._streams, Allowance())
        self._runners.append(ShardRunner(model, resources, decoding))
        return _outline(model), [str(warning.message) for warning in caught]

    def call(self, model: int, method: Callable[..., object], *arguments: object) -> object:
        return method(self._runners[model], *arguments)

    def step(self, model: int, plan: Plan) -> tuple[Outputs, list[int]]:
        """Runs a step. Returns its values, which only rank 0 sends, and the sizes of the step's all-reduces."""
        self._reduced_sizes = []
        outputs = self._runners[model].run(plan)
        return outputs if self._shard.rank == 0 else {}, self._reduced_sizes

    def _all_reduce(self, tensor: Tensor) -> None:
        self._reduced_sizes.append(tensor.numel())
        dist.all_reduce(tensor)


class _SharedSampler(Sampler):
    """Makes every rank continue with rank 0's tokens, even if their logits differ in the last bit."""

    def sample(self, logits: Tensor, batch_indices: Tensor, keys: Tensor, may_stop: Tensor) -> Tensor:
        tokens = super().sample(logits, batch_indices, keys, may_stop)
        dist.broadcast(tokens, src=0)
        self._last_tokens.index_copy_(0, batch_indices.long(), tokens)
        return tokens


class ShardRunner(DecoderRunner):
    """Runs one rank's shard. A `ParallelRunner` makes every decision for it, and handles its errors."""

    sampler_type = _SharedSampler

    def read_tilings(self) -> None:
        """Uses torch's attention for long runs only if every rank's GPU was tuned to the same threshold.

        A step with a long run never replays a graph. Its all-reduces would not match the padded ones of another rank.
        """
        super().read_tilings()
        thresholds: list[int | None] = [None] * dist.get_world_size()
        dist.all_gather_object(thresholds, self._long_run_threshold)
        if len(set(thresholds)) > 1:
            self._long_run_threshold = None

    def measure_free_bytes(self) -> int | None:
        """Returns the device's free memory, once any offloaded weights are back on it."""
        self._run_now(self._weights.bring_back)
        return self.free_bytes()

    def begin(self, budget: Budget, uses_graphs: bool) -> None:
        self.resources = replace(self.resources, new_capture=cuda_capture if uses_graphs else None)
        self._run_now(partial(self.allocate, budget))

    def grow_pools(self, tokens: int, states: int) -> bool:
        """Makes room for this many KV slots and states. Returns whether the pools grew, which drops the CUDA graphs."""
        grows = not self.pools.fit(tokens, states)
        self.fit_pools(tokens, states)
        return grows

    def drop_graphs(self) -> None:
        self.resources.streams.drop_graphs()

    def run(self, plan: Plan) -> Outputs:
        """Runs a step, and waits for its values."""
        assert self.budget is not None
        step = self.submit(plan)
        step.launch.wait()
        return {readout: values.numpy() for readout, values in step.launch.result.items()}


class _Outline(SimpleNamespace):
    """A stand-in for a decoder, which has its sizes and none of its weights."""

    @property
    def ops(self) -> object:
        return import_module(self.ops_name)  # A set of kernels is a module, which cannot be pickled.


def _outline(model: Any) -> TreeDecoder:
    meta = torch.device("meta")
    sizes = {name: getattr(model, name) for name in _OUTLINE}
    lm_head = None if model.lm_head is None else model.lm_head.to(meta)
    head = model.head and model.head.to(meta)
    return cast(TreeDecoder, _Outline(**sizes, lm_head=lm_head, head=head, ops_name=model.ops.__name__))
