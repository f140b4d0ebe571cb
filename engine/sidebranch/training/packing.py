"""Packs a training batch into a prefix tree, so that training, like scoring, computes a shared prefix only once.

The batch becomes one unpadded sequence for transformers, with a row for each token of the tree. Only attention knows of
the tree: each run (an unbranched stretch of rows) attends to the keys on its path from the root.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from sidebranch.planning.request import Ints, Readout, Request, RequestState, next_token_request
from sidebranch.planning.step import LENGTH, POSITION, Phase, StepBuilder, StepPlan
from sidebranch.planning.tree import build_tree

ATTENTION = "sidebranch_tree"


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    tokens: Ints
    head_position: int | None = None  # the position at which the reward is read
    text_start: int | None = None  # The language-model loss covers the tokens from this position on.
    adapter_start: int | None = None  # An activated LoRA acts from this position on.


@dataclass(frozen=True)
class PackedBatch:
    tokens: Tensor  # [1, rows]; the rows that an activated LoRA acts on come last
    positions: Tensor  # [1, rows]
    adapted_rows: int  # the number of rows that an activated LoRA acts on
    head_rows: Tensor  # [examples with a head position]; the row at which each example's reward is read
    target_rows: Tensor  # [targets]; the row that predicts each target
    targets: Tensor  # [targets]; the tokens that the language-model loss covers

    run_rows: Tensor  # [rows]; the permutation that groups the rows by run (an unbranched stretch of the prefix tree)
    inverse_run_rows: Tensor  # [rows]; the inverse permutation
    path_rows: Tensor  # [sum of path lengths]; the rows from the root to the end of each run
    run_lengths: list[int]
    path_lengths: list[int]
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # keyed by the size of the sliding window

    def masks_for(self, window: int | None) -> list[Tensor]:
        """Returns each run's attention mask, [run length, path length]. All layers share the masks."""
        if window not in self.masks:
            self.masks[window] = [
                self.tokens.new_ones(run, path, dtype=torch.bool)
                .tril(path - run)
                .triu(path - run - (window or path) + 1)
                for run, path in zip(self.run_lengths, self.path_lengths, strict=True)
            ]
        return self.masks[window]


def pack(examples: Sequence[Example], device: torch.device) -> PackedBatch:
    """Merges the examples into a prefix tree with the engine's step planner, and converts the plan to tensors."""
    heads: list[Request] = []
    texts: list[Request] = []
    for example in examples:
        if example.head_position is not None:
            heads.append(_with_adapter(Request(example.tokens, Readout.HEAD, [example.head_position]), example))
        if example.text_start is not None:
            texts.append(_with_adapter(next_token_request(example.tokens, example.text_start), example))
    plan, read_rows = _plan_one_step([*heads, *texts])

    order = np.argsort(plan.adapters, kind="stable")  # The rows of an activated LoRA go last.
    packed_row = np.argsort(order)  # maps each row of the plan to its row in the packed batch

    def to_tensor(values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=device)

    return PackedBatch(
        tokens=to_tensor(plan.tokens[order])[None],
        positions=to_tensor(plan.positions[order])[None],
        adapted_rows=int(plan.adapters.sum()),
        head_rows=to_tensor(packed_row[_concatenate([read_rows[head] for head in heads])]),
        target_rows=to_tensor(packed_row[_concatenate([read_rows[text] for text in texts])]),
        targets=to_tensor(_concatenate([text.targets for text in texts if text.targets is not None])),
        run_rows=to_tensor(packed_row),
        inverse_run_rows=to_tensor(order),
        path_rows=to_tensor(packed_row[plan.paths]),
        run_lengths=plan.runs[:, LENGTH].tolist(),
        path_lengths=(plan.runs[:, POSITION] + plan.runs[:, LENGTH]).tolist(),
    )


def _with_adapter(request: Request, example: Example) -> Request:
    if example.adapter_start is None:
        return request
    return replace(request, adapter=1, adapter_start=example.adapter_start)


def _plan_one_step(requests: Sequence[Request]) -> tuple[StepPlan, dict[Request, Ints]]:
    """Plans one forward pass over the requests' prefix tree, with one row for each token of the tree.

    Also returns, for each request, the rows whose outputs it reads. Nothing is cached, so row r's KV slot is r, and the
    slots in the plan's `paths` can be used as row indices.
    """
    step = StepBuilder(Phase.SCORE)
    read_rows: dict[Request, Ints] = {}
    path = np.empty(0, np.int32)  # the row of each token from the root to the end of the current branch
    for branch in build_tree([RequestState(request) for request in requests]):
        shared = path[: branch.fork]
        first_row = step.rows
        step.add(branch.keys, branch.fork, len(branch.keys), shared)
        path = np.concatenate([shared, np.arange(first_row, step.rows, dtype=np.int32)])
        for state in branch.ends:
            read_rows[state.request] = path[np.asarray(state.request.positions, np.intp)]
    plan, _ = step.build()
    return plan, read_rows


def _concatenate(arrays: Sequence[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int32), *arrays])


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, rows, head_dim]
    key: Tensor,  # [1, kv heads, rows, head_dim]
    value: Tensor,
    attention_mask: None,
    *,
    tree: PackedBatch,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Computes attention over the prefix tree: each unbranched run of tokens attends to itself and its ancestors.

    Each input is gathered and split once rather than sliced for each run, because the backward pass of every slice
    would allocate a gradient as large as the whole input.
    """
    groups = query.shape[1] // key.shape[1]
    queries = query.index_select(2, tree.run_rows).split(tree.run_lengths, 2)
    keys, values = (
        states.index_select(2, tree.path_rows).repeat_interleave(groups, 1).split(tree.path_lengths, 2)
        for states in (key, value)
    )
    outputs = []
    for q, k, v, mask in zip(queries, keys, values, tree.masks_for(sliding_window), strict=True):
        if softcap is None:
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling))
        else:
            scores = ((q @ k.mT).float() * (scaling / softcap)).tanh() * softcap
            outputs.append(F.dropout(scores.masked_fill(~mask, -torch.inf).softmax(-1), dropout).to(v.dtype) @ v)
    return torch.cat(outputs, 2).transpose(1, 2).index_select(1, tree.inverse_run_rows), None


AttentionInterface.register(ATTENTION, _tree_attention)
