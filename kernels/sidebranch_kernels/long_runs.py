"""Attention for a step's long runs of tokens, on torch's variable-length FlashAttention.

Our tree attention gathers each key through its KV slot, which suits short siblings. A long unbranched run can be faster
if its keys are first copied into one contiguous block. That path is used only where tuning has found it faster.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from sidebranch_kernels.interface import HeadShape, LayerKV, TreeLayout
from sidebranch_kernels.tuning import LONG_RUNS, Key, chosen

LENGTHS = (1024, 2048, 4096)  # The candidates for the fewest tokens that make a run long.


@dataclass(frozen=True)
class LongRuns:
    """A step's long runs, laid end to end. Each run's queries are the last positions of its keys."""

    rows: Tensor  # [queries], ascending; the step's row of each query
    slots: Tensor  # [keys]; the KV slot of each key, from position 0 of each run's sequence
    query_starts: Tensor  # [runs + 1]; offsets into `rows`
    key_starts: Tensor  # [runs + 1]; offsets into `slots`


@dataclass(frozen=True, kw_only=True)
class SplitLayout(TreeLayout):
    """A `TreeLayout` that also lists its long and short runs apart. A kernel may ignore the split."""

    long_runs: LongRuns
    short_runs: TreeLayout | None  # None if every run is long.


def shortest_long_run(shape: HeadShape, dtype: torch.dtype) -> int | None:
    """Returns the length from which torch's attention was faster on the current GPU, or None if it never was."""
    choice = chosen(Key(LONG_RUNS, shape, dtype))
    return next((length for length in LENGTHS if choice == (length,)), None)


def attend_to_long_runs(q: Tensor, kv: LayerKV, runs: LongRuns, out: Tensor | None) -> Tensor:
    """Writes the long runs' rows of `out`, [rows, heads, head_dim], and returns it. With None, every run is long."""
    pool_rows = kv.rows(runs.slots)
    keys = kv.keys.index_select(0, pool_rows)
    values = kv.values.index_select(0, pool_rows)
    queries = q if out is None else q.index_select(0, runs.rows)
    # The totals are upper bounds on the longest run, and the host knows them without a sync. FlashAttention aligns its
    # causal mask with the last key, so a run's queries see all of its cached prefix.
    attended = _causal_attention()(queries, keys, values, runs.query_starts, runs.key_starts, len(queries), len(keys))
    return attended if out is None else out.index_copy_(0, runs.rows.long(), attended)


@cache
def _causal_attention() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 accepts fewer KV heads than query heads without this flag, and does not know it.
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
    return partial(varlen_attn, window_size=(-1, 0), **grouped)  # type: ignore[arg-type, return-value]
