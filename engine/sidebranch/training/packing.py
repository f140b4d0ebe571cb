"""Packs a training batch into a prefix tree, so that a prompt shared by several sequences is computed only once.

transformers sees the batch as one unpadded sequence, with a row for each token of the tree. Only our attention function
knows of the tree: each run (a stretch of tokens with no fork in it) attends to itself and its ancestors.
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
    head_position: int | None = None  # the token position whose hidden state goes to the reward head
    text_start: int | None = None  # The language-model loss covers the tokens from this position on.
    adapter_start: int | None = None  # An activated LoRA (PEFT's aLoRA) applies only from this position on.


@dataclass(frozen=True)
class PackedBatch:
    # [1, rows]; the batch's tokens as one sequence, with shared prefixes stored once. Tokens to which an activated LoRA
    # (PEFT's aLoRA) applies come last.
    tokens: Tensor
    positions: Tensor  # [1, rows]
    adapted_rows: int  # the number of tokens, at the end of `tokens`, to which an activated LoRA applies
    head_rows: Tensor  # [rewards]; for each reward, the index in `tokens` whose hidden state goes to the reward head
    target_rows: Tensor  # [targets]; the index in `tokens` whose logits predict each target
    targets: Tensor  # [targets]; the tokens that the language-model loss covers

    # [rows]; a permutation of the tokens that makes each run contiguous. A run is a stretch of the batch's prefix tree
    # with no fork in it, such as a shared prompt or one response.
    run_rows: Tensor
    inverse_run_rows: Tensor  # [rows]; the inverse permutation
    # [sum(path_lengths)]; for each run in turn, the tokens that it attends to: its whole prefix, and then itself
    path_rows: Tensor
    run_lengths: list[int]
    path_lengths: list[int]
    # The attention masks that have been built so far, keyed by the size of the sliding window.
    masks: dict[int | None, list[Tensor]] = field(default_factory=dict)

    def masks_for(self, window: int | None) -> list[Tensor]:
        """Returns a causal mask, [queries, keys], for each unforked stretch of tokens. All layers reuse the masks."""
        if window not in self.masks:
            self.masks[window] = [
                self.tokens.new_ones(run, path, dtype=torch.bool)
                .tril(path - run)
                .triu(path - run - (window or path) + 1)
                for run, path in zip(self.run_lengths, self.path_lengths, strict=True)
            ]
        return self.masks[window]


def pack(examples: Sequence[Example], device: torch.device) -> PackedBatch:
    """Packs the examples into one batch in which shared prefixes appear once, using the inference engine's planner."""
    heads: list[Request] = []
    texts: list[Request] = []
    for example in examples:
        if example.head_position is not None:
            heads.append(_with_adapter(Request(example.tokens, Readout.HEAD, [example.head_position]), example))
        if example.text_start is not None:
            texts.append(_with_adapter(next_token_request(example.tokens, example.text_start), example))
    plan, read_rows = _plan_one_step([*heads, *texts])

    # PEFT's activated LoRA applies to the last N tokens of a sequence, so move the tokens that use the adapter to the
    # end.
    order = np.argsort(plan.adapters, kind="stable")
    packed_row = np.argsort(order)  # the inverse permutation: each planned token's index after the move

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
    """Plans one forward pass in which each distinct token of the requests' prefix tree is one row of the batch.

    Also returns, for each request, the rows whose outputs it needs. There is no KV cache in training, so a token's KV
    slot equals its row, and `plan.paths` (the slots that each sequence attends to) can be used as row indices.
    """
    step = StepBuilder(Phase.SCORE)
    read_rows: dict[Request, Ints] = {}
    path = np.empty(0, np.int32)  # the batch row of each token of the sequence that was added last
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
    """Computes attention for a batch packed as a prefix tree, where each token attends to its own sequence's prefix.

    Each input is gathered and split once rather than sliced for each stretch of the tree, because the backward pass of
    every slice would allocate a gradient as large as the whole input.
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
