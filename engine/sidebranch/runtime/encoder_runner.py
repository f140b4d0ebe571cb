"""Runs an encoder's steps. It has no KV to keep, so a step holds whole sequences."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sidebranch.models.encoder import Encoder
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Ints, Readout
from sidebranch.planning.scheduler import Plan, UnsharedScheduler
from sidebranch.planning.step import LENGTH, PATH, ROW, StepPlan, cut_into_tiles
from sidebranch.runtime.memory import choose_encoder_budget
from sidebranch.runtime.model_runner import ModelRunner, Resources, with_count
from sidebranch.runtime.staging import Tensors
from sidebranch_kernels import PackedLayout

_PADDING = {"tokens": 0, "positions": 0, "types": 0}


class EncoderRunner(ModelRunner):
    scheduler_type = UnsharedScheduler

    def __init__(self, model: Encoder, resources: Resources) -> None:
        super().__init__(model.name, model.vocabulary, model.parts, resources, model)
        self.model = model
        self._tile_rows = model.ops.packed_tile_rows(model.architecture.attention, model.dtype)

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        has_graphs = self.resources.new_capture is not None
        return choose_encoder_budget(self.model, self.resources.allowance, free_bytes, longest, has_graphs)

    def prepare(self, plan: Plan) -> dict[str, Ints]:
        assert isinstance(plan, StepPlan)
        runs = plan.runs.copy()
        runs[:, PATH] = runs[:, LENGTH]  # Packed attention reads a sequence's length there.
        arrays = {"tokens": plan.tokens, "positions": self._positions(plan), "types": plan.adapters}
        arrays |= {"read_rows": plan.read_rows} | with_count("tiles", cut_into_tiles(runs, self._tile_rows))
        for readout, reads in plan.reads.items():
            # A mean needs every row to finish the last layer. Without one, only the rows that are read do.
            rows = plan.read_rows[reads.rows] if self._takes_means(plan) else reads.rows
            if readout is Readout.MEAN:
                ends = runs[:, ROW] + runs[:, LENGTH]
                rows = np.stack([rows, ends[ends.searchsorted(rows, "right")]], 1)
            elif readout is Readout.HEAD and self.model.architecture.head_reads_mean:
                arrays["lengths"], rows = (
                    runs[:, LENGTH],
                    (runs[:, ROW].searchsorted(rows, "right") - 1).astype(np.int32),
                )
            elif readout is Readout.EMBEDDING:
                rows = np.stack([rows, rows + 1], 1)
            arrays[readout.name] = rows
        return arrays

    def forward(self, plan: Plan, inputs: Tensors) -> dict[Readout, Tensor]:
        assert isinstance(plan, StepPlan)
        assert self.budget is not None
        rows, run = self.budget.step_tokens, partial(_run_trunk, self.model)
        summands = self._graphed("trunk", run, rows, _PADDING, {"tiles": (rows, 4), "tiles_count": (1,)})(inputs)
        if not plan.reads:
            return {}
        if not self._takes_means(plan):
            summands = [summand.index_select(0, inputs["read_rows"]) for summand in summands]
        hidden = self.model.finish_layer(summands[0], summands[1])
        states = dict.fromkeys(plan.reads, hidden)
        if "lengths" in inputs:
            states[Readout.HEAD] = torch.segment_reduce(hidden.float(), "mean", lengths=inputs["lengths"], unsafe=True)
        return {readout: self._read_out(readout, states[readout], inputs[readout.name]) for readout in plan.reads}

    def _takes_means(self, plan: StepPlan) -> bool:
        return Readout.MEAN in plan.reads or (Readout.HEAD in plan.reads and self.model.architecture.head_reads_mean)

    def _read_out(self, readout: Readout, hidden: Tensor, rows: Tensor) -> Tensor:
        match readout:
            case Readout.HEAD:
                return self.model.classify(hidden.index_select(0, rows)).reshape(len(rows), -1)
            case Readout.HIDDEN:
                return hidden.index_select(0, rows).float()
            case Readout.EMBEDDING | Readout.MEAN:
                return self.model.ops.pool_embedding(hidden, rows)
        raise ValueError(f"an encoder has no {readout.name} read-out")

    def _positions(self, plan: StepPlan) -> Ints:
        """RoBERTa and its relatives count positions from after their pad id, and skip that token."""
        if (pad_id := self.model.architecture.pad_id) is None:
            return plan.positions
        counted = plan.tokens != pad_id
        totals = counted.cumsum()
        before = (totals - counted)[plan.runs[:, ROW]].repeat(plan.runs[:, LENGTH])
        positions: Ints = ((totals - before) * counted + pad_id).astype(np.int32)
        return positions


def _run_trunk(model: Encoder, inputs: Tensors) -> Sequence[Tensor]:
    layout = PackedLayout(inputs["tiles"], inputs["tiles_count"])
    return model.trunk(inputs["tokens"], inputs["positions"], inputs["types"], layout)
