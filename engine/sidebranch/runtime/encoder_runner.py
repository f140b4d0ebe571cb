"""Runs an encoder's steps. An encoder keeps no KV, so a step holds whole sequences."""

from collections.abc import Sequence
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sidebranch.models.encoder import Encoder
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import AnyReadout, Ints, Readout
from sidebranch.planning.scheduler import Plan, UnsharedScheduler
from sidebranch.planning.step import LENGTH, PATH, ROW, StepPlan, cut_into_tiles
from sidebranch.runtime.graphs import Buffer, PerRow, table_buffer
from sidebranch.runtime.memory import choose_encoder_budget
from sidebranch.runtime.model_runner import ModelRunner, Resources
from sidebranch.runtime.staging import Leaf, Table, counted
from sidebranch_kernels import PackedLayout


class PackedInputs(NamedTuple, Generic[Leaf]):
    """The inputs of the layers; see `PackedLayout`."""

    tokens: Leaf  # [rows]
    positions: Leaf  # [rows]
    types: Leaf  # [rows]
    tiles: Table[Leaf]  # [tiles, 4]


class EncoderInputs(NamedTuple, Generic[Leaf]):
    """All the inputs of a step. Only `packed` goes into a CUDA graph."""

    packed: PackedInputs[Leaf]
    read_rows: Leaf  # [read rows]
    lengths: Leaf | None  # [sequences]; only if the classifier head uses mean pooling
    readouts: tuple[Leaf, ...]  # the rows or spans of each read-out, in the order of the plan's `reads`


class EncoderRunner(ModelRunner):
    scheduler_type = UnsharedScheduler

    def __init__(self, model: Encoder, resources: Resources) -> None:
        super().__init__(model.name, model.vocabulary, model.parts, resources, model)
        self.model = model
        self._tile_rows = model.ops.packed_tile_rows(model.architecture.attention, model.dtype)

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        has_graphs = self.resources.new_capture is not None
        return choose_encoder_budget(self.model, self.resources.allowance, free_bytes, longest, has_graphs)

    def prepare(self, plan: Plan) -> EncoderInputs[Ints]:
        assert isinstance(plan, StepPlan)
        runs = plan.runs.copy()
        runs[:, PATH] = runs[:, LENGTH]  # Packed attention reads a sequence's length from this column.
        tiles = counted(cut_into_tiles(runs, self._tile_rows))
        return EncoderInputs(
            packed=PackedInputs(plan.tokens, self._positions(plan), plan.adapters, tiles),
            read_rows=plan.read_rows,
            lengths=runs[:, LENGTH] if self._head_reads_mean(plan) else None,
            readouts=tuple(self._prepare_readout(plan, readout) for readout in plan.reads),
        )

    def forward(self, plan: Plan, inputs: EncoderInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        assert isinstance(plan, StepPlan)
        assert self.budget is not None
        run = partial(_run_trunk, self.model)
        summands = self._graphed(plan.phase, run, self.budget.step_tokens, self._buffers)(inputs.packed)
        if not plan.reads:
            return {}
        if not self._takes_means(plan):
            summands = [summand.index_select(0, inputs.read_rows) for summand in summands]
        hidden = self.model.finish_layer(summands[0], summands[1])
        outputs = {}
        for readout, rows in zip(plan.reads, inputs.readouts, strict=True):
            states = hidden
            if readout is Readout.HEAD and inputs.lengths is not None:
                states = torch.segment_reduce(hidden, "mean", lengths=inputs.lengths, unsafe=True)
            outputs[readout] = self._read_out(readout, states, rows)
        return outputs

    def _buffers(self) -> PackedInputs[Buffer]:
        assert self.budget is not None
        return PackedInputs(PerRow(), PerRow(), PerRow(), table_buffer(self.budget.step_tokens, 4))

    def _head_reads_mean(self, plan: StepPlan) -> bool:
        return Readout.HEAD in plan.reads and self.model.architecture.head_reads_mean

    def _takes_means(self, plan: StepPlan) -> bool:
        """Returns whether the step uses mean pooling, for which all rows must finish the last layer."""
        return Readout.MEAN in plan.reads or self._head_reads_mean(plan)

    def _prepare_readout(self, plan: StepPlan, readout: AnyReadout) -> Ints:
        """Returns the row indices, [values], or the row ranges to pool, [values, 2], at which an output is computed."""
        rows = plan.reads[readout].rows
        if self._takes_means(plan):
            rows = plan.read_rows[rows]
        starts = plan.runs[:, ROW]
        if readout is Readout.MEAN:
            ends = starts + plan.runs[:, LENGTH]
            return np.stack([rows, ends[ends.searchsorted(rows, "right")]], 1)
        if readout is Readout.HEAD and self._head_reads_mean(plan):
            return (starts.searchsorted(rows, "right") - 1).astype(np.int32)  # The means have one row per sequence.
        if readout is Readout.EMBEDDING:
            return np.stack([rows, rows + 1], 1)
        return rows

    def _read_out(self, readout: AnyReadout, hidden: Tensor, rows: Tensor) -> Tensor:
        match readout:
            case Readout.HEAD:
                return self.model.classify(hidden.index_select(0, rows)).reshape(len(rows), -1)
            case Readout.HIDDEN:
                return hidden.index_select(0, rows)
            case Readout.EMBEDDING | Readout.MEAN:
                return self.model.ops.pool_embedding(hidden, rows)
        raise ValueError(f"an encoder has no read-out {readout}")

    def _positions(self, plan: StepPlan) -> Ints:
        """Returns the position ids. RoBERTa and its relatives start at pad_id + 1, and do not count pad tokens."""
        if (pad_id := self.model.architecture.pad_id) is None:
            return plan.positions
        is_counted = plan.tokens != pad_id
        totals = is_counted.cumsum()
        before = (totals - is_counted)[plan.runs[:, ROW]].repeat(plan.runs[:, LENGTH])
        positions: Ints = ((totals - before) * is_counted + pad_id).astype(np.int32)
        return positions


def _run_trunk(model: Encoder, inputs: PackedInputs[Tensor]) -> Sequence[Tensor]:
    return model.trunk(inputs.tokens, inputs.positions, inputs.types, PackedLayout(*inputs.tiles))
