"""Lists a step's long runs of tokens apart from its short ones, where tuning chose torch's attention for long runs."""

import sys
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidebranch.models.hosted.survey import row_errors
from sidebranch.models.model import TreeDecoder
from sidebranch.planning.request import Ints
from sidebranch.planning.step import LENGTH, PATH, POSITION, ROW, pack_into_tiles, ranges
from sidebranch.runtime.staging import Leaf, Table, counted, upload
from sidebranch_kernels import HeadShape, KernelSet, LayerKV, TreeLayout, torch_ops
from sidebranch_kernels.cases import Draw, tree_inputs
from sidebranch_kernels.long_runs import LongRuns, SplitLayout, shortest_long_run

# A long run's keys are copied, prefix included. This limit on the prefix, as a multiple of the run's own length, keeps
# the copies of a step within the memory that is budgeted for its activations.
_LONGEST_PREFIX = 3


class SplitInputs(NamedTuple, Generic[Leaf]):
    """The arrays of a `SplitLayout`, beyond those of its `TreeLayout`."""

    long_runs: tuple[Leaf, Leaf, Leaf, Leaf]  # the fields of `LongRuns`
    short_runs: tuple[Leaf, Table[Leaf]] | None  # the runs and the tiles of a `TreeLayout`


def long_run_threshold(model: TreeDecoder) -> int | None:
    """Returns the fewest tokens that make a run long, or None if no run is. The model's GPU must be the current one."""
    # Only the Triton kernels use the split. A GPU user must not pay for importing Numba.
    if model.ops in (torch_ops, sys.modules.get("sidebranch_kernels.numba_ops")):
        return None
    return max(filter(None, (shortest_long_run(shape, model.dtype) for shape in model.head_shapes)), default=None)


def split_runs(runs: Ints, paths: Ints, tile_rows: int, threshold: int | None) -> SplitInputs[Ints] | None:
    """Splits a step's runs, [runs, 4], into long and short ones. Returns None if no run is long."""
    if threshold is None:
        return None
    is_long = (runs[:, LENGTH] >= threshold) & (runs[:, POSITION] <= _LONGEST_PREFIX * runs[:, LENGTH])
    if not is_long.any():
        return None
    long = runs[is_long]
    query_counts = long[:, LENGTH]
    key_counts = long[:, POSITION] + query_counts
    rows = ranges(long[:, ROW], query_counts).astype(np.int32)
    long_runs = rows, paths[ranges(long[:, PATH], key_counts)], _starts(query_counts), _starts(key_counts)
    if is_long.all():
        return SplitInputs(long_runs, None)
    short_runs, tiles = pack_into_tiles(runs[~is_long], paths, tile_rows)
    return SplitInputs(long_runs, (short_runs, counted(tiles)))


def _starts(counts: Ints) -> Ints:
    return np.append(0, counts.cumsum()).astype(np.int32)


def tree_layout(runs: Tensor, tiles: Table[Tensor], paths: Tensor, split: SplitInputs[Tensor] | None) -> TreeLayout:
    """Builds a step's attention layout from its arrays on the device."""
    if split is None:
        return TreeLayout(runs, *tiles, paths)
    short_runs = tree_layout(*split.short_runs, paths, None) if split.short_runs else None
    return SplitLayout(runs, *tiles, paths, long_runs=LongRuns(*split.long_runs), short_runs=short_runs)


def upload_layout(runs: Ints, paths: Ints, tile_rows: int, threshold: int | None, device: torch.device) -> TreeLayout:
    """Returns the layout that a step with these runs would get, for a check or a benchmark of the attention alone."""
    pieces, tiles = pack_into_tiles(runs, paths, tile_rows)
    return tree_layout(*upload((pieces, counted(tiles), paths, split_runs(runs, paths, tile_rows, threshold)), device))


def long_run_error(ops: KernelSet, shape: HeadShape, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the worst relative error of tree attention on a small tree, in which runs of 32 tokens count as long."""
    exact = Draw(torch.device("cpu"), torch.float32, dtype, torch.Generator().manual_seed(0))
    q, kv, layout = tree_inputs(torch_ops, shape, exact)
    split = upload_layout(layout.runs.numpy(), layout.paths.numpy(), ops.tile_rows(shape, dtype), 32, device)
    pool = LayerKV(kv.keys.to(device, dtype), kv.values.to(device, dtype), kv.scratch_slots, kv.layer_offset)
    found = ops.tree_attention(q.to(device, dtype), pool, split).cpu()
    return float(row_errors(found, torch_ops.tree_attention(q, kv, layout)).max())
