"""Runs a decoder's three kinds of step (score, prefill and decode) on its KV pool."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from sidebranch.models.sampler import Sampler
from sidebranch.models.tree_decoder import States, TreeDecoder, TrunkInputs
from sidebranch.planning.budget import Budget
from sidebranch.planning.cache import PrefixCache
from sidebranch.planning.decode_step import DecodePlan, cut_into_segments
from sidebranch.planning.recurrent import INITIAL, NONE
from sidebranch.planning.request import Ints, Readout
from sidebranch.planning.scheduler import Plan, RecurrentScheduler, Scheduler
from sidebranch.planning.step import Phase, StepPlan, pack_into_tiles
from sidebranch.runtime.decoding import SAMPLER_INPUTS, Decoding, prepare_admissions
from sidebranch.runtime.graphs import Forward
from sidebranch.runtime.memory import choose_decoder_budget
from sidebranch.runtime.model_runner import ModelRunner, Resources, with_count
from sidebranch.runtime.pools import Pools
from sidebranch.runtime.staging import Tensors
from sidebranch_kernels import (
    DECODE_PARTS,
    DELTA_CHUNK,
    Chunks,
    DecodeLayout,
    LayerKV,
    RowAdapters,
    StateLayout,
    TreeLayout,
)

_ROW_INPUTS = ("tokens", "positions", "write_slots", "adapters")


class DecoderRunner(ModelRunner):
    def __init__(self, model: TreeDecoder, resources: Resources, decoding: Decoding | None = None) -> None:
        resources = replace(resources, new_capture=None) if model.reads_back else resources
        super().__init__(model.name, model.vocabulary, model.parts, resources, model)
        self.path = model.path + "; it reads values back, so it uses no CUDA graphs" * model.reads_back
        self.model, self.stopping, self._decoding = model, decoding.stopping if decoding else None, decoding
        self.pools, self._cache = Pools(model), PrefixCache(range(0))
        self.kv, self.states = self.pools.kv, self.pools.states
        self._last_need = (0, 0)  # It used this many slots and states before it was released.
        if model.state_shapes:
            self.scheduler_type = RecurrentScheduler
        self._sampler: Sampler | None = None
        # Tilings depend on the current GPU, which is the model's only on its streams.
        self._tile_rows, self._segment_size = self._run_now(lambda: (model.tile_rows, model.segment_size))

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        has_graphs = self.resources.new_capture is not None
        return choose_decoder_budget(
            self.model, self.resources.allowance, free_bytes, longest, has_graphs, self.stopping
        )

    def allocate(self, budget: Budget) -> None:
        super().allocate(budget)
        if self._decoding:  # The sampler's last batch index is for padding.
            self._sampler = Sampler(self.model, self._decoding.rule, self._decoding.stopping, budget.batch_indices + 1)

    def start(self, longest: int) -> Scheduler:
        scheduler = super().start(longest)
        self._cache = scheduler.cache
        return scheduler

    def make_room(self, plan: Plan) -> None:
        """After `release`, the pool starts at the size that the last job needed, since the next is mostly like it."""
        assert self.budget is not None
        need = self._cache.most_used, self._cache.states.most_used if self._cache.states else 0
        if not self.pools.fit(*need):
            grows = bool(self.kv)
            tokens, states = need if grows else map(max, need, self._last_need)
            self.resources.streams.drop_graphs()
            self._run_now(partial(self.pools.grow, self.budget, tokens, states))
            if grows:
                self._return_free_memory()
        self._last_need = need

    def release(self) -> None:
        self.budget, self._sampler = None, None
        self.pools.free()
        super().release()

    def prepare(self, plan: Plan) -> dict[str, Ints]:
        if isinstance(plan, DecodePlan):
            return _prepare_rows(plan) | self._prepare_decode(plan)
        arrays = prepare_trunk(plan, self._tile_rows)
        if plan.reads:
            arrays |= {"read_rows": plan.read_rows, "read_adapters": plan.adapters[plan.read_rows]}
            arrays["read_runs"], tiles = pack_into_tiles(plan.read_runs, plan.paths, self._tile_rows)
            arrays |= with_count("read_tiles", tiles)
        for readout, reads in plan.reads.items():
            arrays[readout.name] = reads.rows
            if readout is Readout.LOG_PROB:
                arrays["targets"] = reads.targets
            elif readout is Readout.EMBEDDING:
                arrays[readout.name] = np.stack([reads.rows, reads.rows + 1], 1)
        return arrays

    def forward(self, plan: Plan, inputs: Tensors) -> dict[Readout, Tensor]:
        if isinstance(plan, DecodePlan):
            return self._decode(inputs)
        summands = self._trunk(plan.phase)(inputs)
        return self._read_out(plan, inputs, *summands) if plan.reads else {}

    def _read_out(self, plan: StepPlan, inputs: Tensors, q: Tensor, residual: Tensor) -> dict[Readout, Tensor]:
        """Finishes the last layer for the rows that are read, and applies each read-out to its rows."""
        layout = TreeLayout(inputs["read_runs"], inputs["read_tiles"], inputs["read_tiles_count"], inputs["paths"])
        model, adapters = self.model, RowAdapters(inputs["read_adapters"])
        update, residual = model.finish_rows(q, residual, inputs["read_rows"], layout, adapters, self.kv)
        outputs = {}
        if Readout.HEAD in plan.reads:  # The head has the final norm fused into it.
            outputs[Readout.HEAD] = self._read_head(update, residual, inputs[Readout.HEAD.name])
        if others := [readout for readout in plan.reads if readout is not Readout.HEAD]:
            hidden = model.final_hidden(update, residual)  # [read rows, hidden]
        for readout in others:
            match readout:
                case Readout.LOG_PROB:
                    outputs[readout] = model.log_probs(hidden, inputs[readout.name], inputs["targets"])
                case Readout.HIDDEN:
                    outputs[readout] = hidden.index_select(0, inputs[readout.name]).float()
                case Readout.EMBEDDING:
                    outputs[readout] = model.ops.pool_embedding(hidden, inputs[readout.name])
                case _:
                    raise ValueError(f"a decoder has no {readout.name} read-out")
        return outputs

    def _read_head(self, update: Tensor, residual: Tensor, rows: Tensor) -> Tensor:
        return self.model.read_head(update, residual, rows).reshape(len(rows), -1)

    def _prepare_decode(self, plan: DecodePlan) -> dict[str, Ints]:
        arrays = {name: getattr(plan, name) for name in (*SAMPLER_INPUTS, "head_rows")}
        if self._decoding and self._decoding.rule.repetition_penalty != 1:
            arrays |= prepare_admissions(plan)
        return arrays | with_count("segments", cut_into_segments(plan.spans, *self._segment_size, DECODE_PARTS))

    def _decode(self, inputs: Tensors) -> dict[Readout, Tensor]:
        assert self.budget is not None
        assert self._sampler is not None
        rows, run = self.budget.decode_rows, partial(_run_decode, self.model, self.kv, self.states, self._sampler)
        padding = self._padding | dict.fromkeys(SAMPLER_INPUTS, 0) | {"batch_indices": self.budget.batch_indices}
        forward = self._graphed("decode", run, rows, padding, self._tables("segments", (rows * DECODE_PARTS, 6)))
        if "joined" in inputs:
            self._sampler.admit(inputs["joined"], inputs["seen_by"], inputs["seen_tokens"])
        tokens, update, residual = forward(inputs)
        outputs = {Readout.NEXT_TOKEN: tokens.clone()}  # A graph's next replay overwrites its results.
        if len(inputs["head_rows"]):
            outputs[Readout.HEAD] = self._read_head(update, residual, inputs["head_rows"])
        return outputs

    def _trunk(self, phase: Phase) -> Forward:
        assert self.budget is not None
        rows, run = self.budget.step_tokens, partial(run_trunk, self.model, self.kv, self.states, phase is Phase.SCORE)
        tables = self._tables("tiles", (rows, 3)) | {"runs": (rows, 4)}
        if self.states:
            tables |= self._tables("chunks", (rows, 4)) | self._tables("chains", (rows, 2))
        return self._graphed(phase.name, run, rows, self._padding, tables)

    @property
    def _padding(self) -> dict[str, int]:
        assert self.budget is not None
        states = {"previous": -1 - INITIAL, "state_targets": NONE} if self.states else {}
        return dict.fromkeys(_ROW_INPUTS, 0) | {"write_slots": self.budget.sink_slot} | states

    def _tables(self, name: str, size: tuple[int, int]) -> dict[str, tuple[int, ...]]:
        assert self.budget is not None
        return {name: size, f"{name}_count": (1,), "paths": (self.budget.path_entries,)}


def prepare_trunk(plan: StepPlan, tile_rows: int) -> dict[str, Ints]:
    """Lists the arrays that `run_trunk` needs."""
    runs, tiles = pack_into_tiles(plan.runs, plan.paths, tile_rows)
    arrays = _prepare_rows(plan) | {"runs": runs} | with_count("tiles", tiles)
    if plan.states:
        chunks, chains = plan.states.cut_into_chunks(DELTA_CHUNK)
        arrays |= with_count("chunks", chunks) | with_count("chains", chains)
    return arrays


def run_trunk(
    model: TreeDecoder, kv: Sequence[LayerKV], states: Sequence[Tensor], is_read: bool, inputs: Tensors
) -> Sequence[Tensor]:
    """A prefill only writes KV, so it returns nothing, and its graphs keep no output buffers."""
    layout = TreeLayout(inputs["runs"], inputs["tiles"], inputs["tiles_count"], inputs["paths"])
    summands = model.trunk(_trunk_inputs(inputs, layout, states), kv)
    return summands if is_read else []


def _run_decode(
    model: TreeDecoder, kv: Sequence[LayerKV], states: Sequence[Tensor], sampler: Sampler, inputs: Tensors
) -> Sequence[Tensor]:
    layout = DecodeLayout(inputs["segments"], inputs["segments_count"], inputs["positions"], inputs["paths"])
    tokens = sampler.feed(inputs["tokens"], inputs["batch_indices"])
    logits, update, residual = model.decode(_trunk_inputs(inputs | {"tokens": tokens}, layout, states), kv)
    return sampler.sample(logits, *(inputs[name] for name in SAMPLER_INPUTS)), update, residual


def _prepare_rows(plan: Plan) -> dict[str, Ints]:
    arrays = {name: getattr(plan, name) for name in (*_ROW_INPUTS, "paths")}
    if plan.states:
        arrays |= {"previous": plan.states.previous_rows(), "state_targets": plan.states.targets}
    return arrays


def _trunk_inputs(inputs: Tensors, layout: TreeLayout | DecodeLayout, pools: Sequence[Tensor]) -> TrunkInputs:
    adapters, chunks = RowAdapters(inputs["adapters"]), None
    if "chunks" in inputs:
        chunks = Chunks(inputs["chunks"], inputs["chunks_count"], inputs["chains"], inputs["chains_count"])
    states = States(StateLayout(inputs["previous"], inputs["state_targets"], chunks), pools) if pools else None
    return TrunkInputs(inputs["tokens"], inputs["positions"], inputs["write_slots"], layout, adapters, states)
