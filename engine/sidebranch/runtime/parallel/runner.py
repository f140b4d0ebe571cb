"""The engine's side of a split model: a runner that sends each plan to the ranks, and the group of those ranks."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, cast

import torch

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.config.fingerprint import weights_stamp
from sidebranch.errors import ModelError, Retry
from sidebranch.models.model import TreeDecoder
from sidebranch.planning.budget import Budget
from sidebranch.planning.scheduler import Plan
from sidebranch.planning.step import Outputs
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.model_runner import ModelRunner, Resources, Step
from sidebranch.runtime.parallel.processes import Ranks, StoppedError
from sidebranch.runtime.parallel.rank import LoadShard, Rank, ShardRunner
from sidebranch.runtime.placement import Placement

# A launcher's variables describe a trainer's ranks. Under some of them, transformers loads weights only on rank 0.
_LAUNCHERS_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_", "TORCHELASTIC_"),
    *("ACCELERATE_", "FSDP_", "NCCL_COMM_ID", "NCCL_NET"),
)
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class _Load:
    """How to load one model on the ranks, kept in case they must start again."""

    command: Callable[[Rank], object]
    name: str
    sources: list[Path]
    stamp: object  # The state of the model's files before the first rank read them.

    def check_files(self) -> None:
        if weights_stamp(self.sources) != self.stamp:
            cause = "its files changed on disk, so the tensor-parallel ranks could hold a mix of old and new weights"
            raise ModelError(f"{self.name}: {cause}; load it again")


class RankGroup:
    """The ranks on one set of devices, which all of an engine's models on those devices share."""

    def __init__(self, first_device: torch.device, size: int) -> None:
        self.first_device = first_device
        self.size = size
        self._start_processes = partial(Ranks, size, _environment(size), os.getcwd())
        self._loads: list[_Load] = []
        self.ranks: Ranks | None = None
        self._is_ready = False  # Whether `ranks` have joined their process group and loaded every model.

    def add_model(
        self, checkpoint: Checkpoint, load_shard: LoadShard, placement: Placement, decoding: Decoding | None
    ) -> tuple[int, TreeDecoder]:
        """Loads a model's shards. Returns its index in the group, and a stand-in that has one shard's sizes."""
        command = methodcaller("add_model", load_shard, placement, decoding)
        sources = [source.absolute() for source in checkpoint.sources]
        load = _Load(command, checkpoint.name, sources, weights_stamp(sources))
        self.start()
        outline, messages = self._load(load)
        self._loads.append(load)
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return len(self._loads) - 1, outline

    def start(self) -> None:
        """Starts the ranks, or restarts those that a failed step stopped. A rank's death is final."""
        if self.ranks and (self.ranks.death or (self.ranks.is_running and self._is_ready)):
            return
        self._is_ready = False
        self.stop()
        for load in self._loads:
            load.check_files()
        self.ranks = self._start_processes()
        weakref.finalize(self, self.ranks.stop)
        try:
            self.ranks.run(partial(Rank, self.size, self.first_device), has_collectives=True)
            for load in self._loads:
                self._load(load)
        except BaseException:
            self.stop()
            raise
        self._is_ready = True

    def step(self, model: int, plan: Plan) -> Outputs:
        """Runs a step on every rank. NCCL does not check that the ranks' all-reduces match, so that is checked here."""
        assert self.ranks is not None
        outputs, sizes = zip(*self.ranks.run(methodcaller("step", model, plan), has_collectives=True), strict=True)
        if any(each != sizes[0] for each in sizes):
            self.stop()
            raise ModelError("the tensor-parallel ranks ran different all-reduces in one step; try graphs=False")
        return cast(Outputs, outputs[0])

    def stop(self) -> None:
        if self.ranks:
            self.ranks.stop()

    def _load(self, load: _Load) -> tuple[TreeDecoder, list[str]]:
        assert self.ranks is not None
        try:
            outline, messages = self.ranks.run(load.command, has_collectives=True)[0]
            load.check_files()
        except BaseException:
            self.stop()
            raise
        return outline, messages


class ParallelRunner(DecoderRunner):
    """Schedules a decoder as any runner does, but leaves its memory and its steps to a `ShardRunner` on each rank.

    A failed step stops the ranks. The engine then releases every runner, and the next `start` loads the shards again.
    """

    def __init__(
        self, group: RankGroup, index: int, outline: TreeDecoder, resources: Resources, decoding: Decoding | None
    ) -> None:
        super().__init__(outline, resources, decoding)
        self.path += f"; split over {group.size} ranks"
        self.ranks = group.size
        self.group = group
        self._index = index
        self._fitted: tuple[int, int] | None = None  # The KV slots and states that the ranks last made room for.
        self._cache_holders: Ranks | None = None  # The ranks whose pools hold the KV that the scheduler counts on.

    @property
    def fault(self) -> str | None:
        return self.group.ranks.death if self.group.ranks else None

    def read_tilings(self) -> None:
        """Does nothing, since each rank cuts a plan into the tiles that suit its own GPU."""

    def free_bytes(self) -> int | None:
        """Returns the least free memory of any rank, since all of them follow one budget."""
        self._return_free_memory()
        self.group.start()
        return min((free for free in self._call(ShardRunner.measure_free_bytes) if free is not None), default=None)

    def allocate(self, budget: Budget) -> None:
        self.budget = budget
        self._fitted = None
        self._cache_holders = self.group.ranks
        self._call(ShardRunner.begin, budget, self.resources.new_capture is not None)

    def enlarge(self, budget: Budget) -> None:
        if self.group.ranks is not self._cache_holders:  # The ranks have restarted, so their pools are empty.
            raise Retry
        super().enlarge(budget)
        self._call(ShardRunner.enlarge, budget)

    def fit_pools(self, tokens: int, states: int) -> None:
        """Grows the pools in a command with no collectives, so that running out of memory here stops no rank."""
        if self._fitted == (tokens, states):
            return
        # Once some rank has run out of memory, the ranks' pools may differ in size. A graph pads its all-reduces and an
        # eager step does not, so a rank may not keep its graphs when another has dropped them.
        if len(set(self._call(ShardRunner.grow_pools, tokens, states))) > 1:
            self._call(ShardRunner.drop_graphs)
        self._fitted = tokens, states

    def submit(self, plan: Plan) -> Step:
        outputs = self.group.step(self._index, plan)
        tensors = {readout: torch.from_numpy(values) for readout, values in outputs.items()}
        finished = self.resources.streams.copy.submit(lambda: tensors)
        return Step(plan, self.counts.steps, finished, finished)

    def release(self) -> None:
        super().release()
        with suppress(StoppedError):  # Stopped ranks hold no memory.
            self._call(ShardRunner.release)

    def finish_release(self, moves_weights: bool) -> None:
        super().finish_release(moves_weights=False)
        with suppress(StoppedError):
            self._call(ShardRunner.finish_release, moves_weights)

    def close(self) -> None:
        self.group.stop()

    def _call(self, method: Callable[..., object], *arguments: object) -> list[Any]:
        """Calls a method that has no collectives, on this model's runner on every rank."""
        assert self.group.ranks is not None
        return self.group.ranks.run(methodcaller("call", self._index, method, *arguments))


def find_group(runners: list[ModelRunner], first_device: torch.device, size: int) -> RankGroup:
    """Returns the group that an engine's runners already have on these devices, or else a new one."""
    for runner in runners:
        if isinstance(runner, ParallelRunner) and (runner.group.first_device, runner.ranks) == (first_device, size):
            return runner.group
    return RankGroup(first_device, size)


def _environment(ranks: int) -> dict[str, str]:
    """Returns the ranks' environment variables."""
    threads = str(max(torch.get_num_threads() // ranks, 1))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHERS_VARIABLES)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONHASHSEED": "0",  # Every rank must iterate over a set in the same order.
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        # The collectives have no authentication, so their sockets must not be reachable from another machine.
        "GLOO_SOCKET_IFNAME": _LOOPBACK,
        "NCCL_SOCKET_IFNAME": f"={_LOOPBACK}",
        "NCCL_NET": "Socket",
        "NCCL_RAS_ENABLE": "0",
        "HF_DEACTIVATE_ASYNC_LOAD": "1",  # transformers' threads would read whole tensors faster than they are sliced.
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
