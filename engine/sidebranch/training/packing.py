"""Packs a training batch into the engine's token tree, so that a shared prefix is computed once here too.

The batch becomes one unpadded row of tokens for transformers. Only attention knows of the tree: each run of rows
attends to the keys on its own path.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from sidebranch.planning.cache import PrefixCache
from sidebranch.planning.request import Ints, Readout, Request, split_keys, with_adapter
from sidebranch.planning.scheduler import Budget, schedule
from sidebranch.planning.step import LENGTH, POSITION
from sidebranch.planning.tree import build_tree

ATTENTION = "sidebranch_tree"


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    tokens: Ints
    head_position: int | None = None  # where the reward is read
    text_start: int | None = None  # the tokens from here on are learnt
    adapter_start: int | None = None  # where an activated LoRA begins to act


@dataclass(frozen=True)
class Pack:
    tokens: Tensor  # [1, rows]; those that an activated LoRA acts on come last
    positions: Tensor  # [1, rows]
    adapted_rows: int
    head_rows: Tensor  # [examples with a head position]
    target_rows: Tensor  # [learnt tokens], each the row that predicts it
    targets: Tensor  # [learnt tokens]

    run_rows: Tensor  # [rows]: the rows, run after run
    row_places: Tensor  # [rows]: the inverse of that
    path_rows: Tensor  # each run's rows from the root, joined
    run_lengths: list[int]
    path_lengths: list[int]
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # by window

    def masks_for(self, window: int | None) -> list[Tensor]:
        """For each run, [its length, its path's]. All layers share them."""
        if window not in self.masks:
            self.masks[window] = [
                self.tokens.new_ones(run, path, dtype=torch.bool)
                .tril(path - run)
                .triu(path - run - (window or path) + 1)
                for run, path in zip(self.run_lengths, self.path_lengths, strict=True)
            ]
        return self.masks[window]


def pack(examples: Sequence[Example], device: torch.device) -> Pack:
    heads, texts = [], []
    for own in examples:
        keys = own.tokens if own.adapter_start is None else with_adapter(own.tokens, 1, own.adapter_start)
        if own.head_position is not None:
            heads.append(Request(keys, Readout.HEAD, range(own.head_position, own.head_position + 1)))
        if own.text_start is not None:
            texts.append(Request(keys, Readout.LOG_PROB, range(own.text_start - 1, len(keys) - 1)))
    tree = build_tree([*heads, *texts])
    budget = Budget(tree.size, cache_tokens=sum(len(own.tokens) for own in examples))
    [plan] = schedule(tree, PrefixCache(budget.cache_slots), budget)
    assert plan is not None

    order = np.argsort(plan.adapters, kind="stable")
    row_of = np.argsort(order)
    row_of_slot = np.empty(budget.cache_slots.stop, np.int64)
    row_of_slot[plan.write_slots] = row_of
    sources = plan.sources[np.argsort(plan.outputs)]
    read_rows = row_of[plan.read_rows[np.concatenate([plan.head_rows, plan.target_rows])]][sources]
    _, targets = split_keys(plan.targets[sources[len(heads) :] - len(plan.head_rows)])

    def put(values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=device)

    return Pack(
        tokens=put(plan.tokens[order])[None],
        positions=put(plan.positions[order])[None],
        adapted_rows=int(plan.adapters.sum()),
        head_rows=put(read_rows[: len(heads)]),
        target_rows=put(read_rows[len(heads) :]),
        targets=put(targets),
        run_rows=put(row_of),
        row_places=put(order),
        path_rows=put(row_of_slot[plan.paths]),
        run_lengths=plan.runs[:, LENGTH].tolist(),
        path_lengths=(plan.runs[:, POSITION] + plan.runs[:, LENGTH]).tolist(),
    )


def _tree_attention(
    module: torch.nn.Module,
    query: Tensor,  # [1, heads, rows, head_dim]
    key: Tensor,  # [1, kv heads, rows, head_dim]
    value: Tensor,
    attention_mask: None,
    *,
    tree: Pack,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """One gather and one split for each input, since the gradient of every slice would be as large as the whole."""
    groups = query.shape[1] // key.shape[1]
    queries = query.index_select(2, tree.run_rows).split(tree.run_lengths, 2)
    keys, values = (
        own.index_select(2, tree.path_rows).repeat_interleave(groups, 1).split(tree.path_lengths, 2)
        for own in (key, value)
    )
    outputs = []
    for q, k, v, mask in zip(queries, keys, values, tree.masks_for(sliding_window), strict=True):
        if softcap is None:
            outputs.append(F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scaling))
        else:
            scores = ((q @ k.mT).float() * (scaling / softcap)).tanh() * softcap
            outputs.append(F.dropout(scores.masked_fill(~mask, -torch.inf).softmax(-1), dropout).to(v.dtype) @ v)
    return torch.cat(outputs, 2).transpose(1, 2).index_select(1, tree.row_places), None


AttentionInterface.register(ATTENTION, _tree_attention)
