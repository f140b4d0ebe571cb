"""Runs a decoder's three kinds of step (score, prefill and decode) on its KV pool."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, NamedTuple

import numpy as np
from torch import Tensor

from sidebranch.models.model import States, TreeDecoder, TrunkInputs
from sidebranch.models.sampler import Sampler
from sidebranch.planning.budget import Budget
from sidebranch.planning.cache import PrefixCache
from sidebranch.planning.decode_step import cut_into_segments
from sidebranch.planning.recurrent import INITIAL, NONE
from sidebranch.planning.request import AnyReadout, Ints, Readout, TopLogProbs
from sidebranch.planning.scheduler import Plan, RecurrentScheduler, Scheduler
from sidebranch.planning.step import Phase, Reads, StepPlan, pack_into_tiles
from sidebranch.runtime.decoding import Decoding, NewPrompts, SamplerInputs, prepare_new_prompts, prepare_sampler
from sidebranch.runtime.graphs import Buffer, Fixed, PerRow, table_buffer
from sidebranch.runtime.long_runs import SplitInputs, long_run_threshold, split_runs, tree_layout
from sidebranch.runtime.memory import Pools, choose_decoder_budget
from sidebranch.runtime.model_runner import ModelRunner, Resources, join_top_log_probs
from sidebranch.runtime.staging import Leaf, Table, counted
from sidebranch_kernels import (
    DECODE_PARTS,
    DELTA_CHUNK,
    DELTA_LEVELS,
    Chunks,
    DecodeLayout,
    LayerKV,
    RowAdapters,
    StateLayout,
    TreeLayout,
)


class RowStates(NamedTuple, Generic[Leaf]):
    """Where each row's recurrent state comes from and goes to; see `StateLayout`."""

    previous: Leaf  # [rows]
    targets: Leaf  # [rows]


class RowInputs(NamedTuple, Generic[Leaf]):
    """The inputs that all three kinds of step have."""

    tokens: Leaf  # [rows]
    positions: Leaf  # [rows]
    write_slots: Leaf  # [rows]
    adapters: Leaf  # [rows]
    paths: Leaf  # [entries]
    states: RowStates[Leaf] | None


class TreeInputs(NamedTuple, Generic[Leaf]):
    """The inputs of the layers in a scoring or prefill step; see `TreeLayout` and `Chunks`."""

    rows: RowInputs[Leaf]
    runs: Leaf  # [runs, 4]
    tiles: Table[Leaf]  # [tiles, 3]
    chunks: Table[Leaf] | None = None  # [chunks, 4]; only with recurrent layers
    chains: Table[Leaf] | None = None  # [chains, 3]; only with recurrent layers
    split: SplitInputs[Leaf] | None = None  # only if the step has long runs for torch's attention


class ReadoutInputs(NamedTuple, Generic[Leaf]):
    rows: Leaf  # [values], or [values, 2] row ranges for EMBEDDING; indexes `ReadInputs.rows`
    targets: Leaf | None = None  # [values], for log-probabilities
    # Only for `TopLogProbs`, which is too costly to run on the rows of other read-outs. `rows` then indexes these.
    own_rows: Leaf | None = None  # [distinct rows]; indexes `ReadInputs.rows`


class ReadInputs(NamedTuple, Generic[Leaf]):
    """The inputs of the last layer and the output heads, which run only for the rows whose output is requested."""

    rows: Leaf  # [read rows]
    adapters: Leaf  # [read rows]
    runs: Leaf  # [read runs, 4]
    tiles: Table[Leaf]  # [read tiles, 3]
    readouts: tuple[ReadoutInputs[Leaf], ...]  # in the order of the plan's `reads`


class ScoreInputs(NamedTuple, Generic[Leaf]):
    """All the inputs of a scoring or prefill step. Only `tree` goes into a CUDA graph."""

    tree: TreeInputs[Leaf]
    reads: ReadInputs[Leaf] | None


class BatchInputs(NamedTuple, Generic[Leaf]):
    """The inputs of the layers and the sampler in a decode step; see `DecodeLayout`."""

    rows: RowInputs[Leaf]
    segments: Table[Leaf]  # [segments, 6]
    sampler: SamplerInputs[Leaf]


class DecodeInputs(NamedTuple, Generic[Leaf]):
    """All the inputs of a decode step. Only `batch` goes into a CUDA graph."""

    batch: BatchInputs[Leaf]
    head_rows: Leaf  # the indices of the rows at which the reward head is read
    new_prompts: NewPrompts[Leaf] | None


class DecoderRunner(ModelRunner):
    sampler_type = Sampler

    def __init__(self, model: TreeDecoder, resources: Resources, decoding: Decoding | None = None) -> None:
        resources = replace(resources, new_capture=None) if model.reads_back else resources
        super().__init__(model.name, model.vocabulary, model.parts, resources, model)
        self.model = model
        self.path = model.path
        if model.lm_head is not None:
            self.lm_head_size = len(model.lm_head)
        if model.reads_back:
            self.path += "; it reads values back, so it uses no CUDA graphs"
        self.stopping = decoding.stopping if decoding else None
        self.pools = Pools(model)
        self.kv = self.pools.kv
        self.states = self.pools.states
        self._decoding = decoding
        self._cache = PrefixCache(range(0))
        self._last_need = (0, 0)  # the KV slots and state slots that were in use before the last `release`
        if model.state_shapes:
            self.scheduler_type = RecurrentScheduler
        self._sampler: Sampler | None = None
        self._run_now(self.read_tilings)

    def read_tilings(self) -> None:
        """Notes the kernels' tile sizes. They depend on the current CUDA device, so this runs on the model's stream."""
        self._tile_rows = self.model.tile_rows
        self._segment_size = self.model.segment_size
        self._long_run_threshold = long_run_threshold(self.model)

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        has_graphs = self.resources.new_capture is not None
        return choose_decoder_budget(
            self.model, self.resources.allowance, free_bytes, longest, has_graphs, self.stopping
        )

    def allocate(self, budget: Budget) -> None:
        super().allocate(budget)
        if self._decoding:  # The sampler's last batch index is for padding.
            batch_size = budget.batch_indices + 1
            self._sampler = self.sampler_type(self.model, self._decoding.rule, self._decoding.stopping, batch_size)

    def start(self, longest: int) -> Scheduler:
        scheduler = super().start(longest)
        self._cache = scheduler.cache
        return scheduler

    def make_room(self, plan: Plan) -> None:
        self.fit_pools(self._cache.most_used, self._cache.states.most_used if self._cache.states else 0)

    def fit_pools(self, tokens: int, states: int) -> None:
        """Grows the pools, if needed, to hold this many KV slots and recurrent states.

        After `release`, they go straight to the size that they last needed, since successive jobs are often alike.
        """
        assert self.budget is not None
        need = tokens, states
        if not self.pools.fit(*need):
            grows = bool(self.kv)
            tokens, states = need if grows else map(max, need, self._last_need)
            self.resources.streams.drop_graphs()
            self._run_now(partial(self.pools.grow, self.budget, tokens, states))
            if grows:
                self._return_free_memory()
        self._last_need = need

    def release(self) -> None:
        self.budget = None
        self._sampler = None
        self.pools.free()
        super().release()

    def prepare(self, plan: Plan) -> ScoreInputs[Ints] | DecodeInputs[Ints]:
        if isinstance(plan, StepPlan):
            reads = _prepare_reads(plan, self._tile_rows) if plan.reads else None
            return ScoreInputs(prepare_trunk(plan, self._tile_rows, self._long_run_threshold), reads)
        assert self._decoding is not None
        segments = cut_into_segments(plan.spans, *self._segment_size, DECODE_PARTS)
        batch = BatchInputs(_prepare_rows(plan), counted(segments), prepare_sampler(plan))
        new_prompts = prepare_new_prompts(plan) if self._decoding.rule.repetition_penalty != 1 else None
        return DecodeInputs(batch, plan.head_rows, new_prompts)

    def forward(self, plan: Plan, inputs: ScoreInputs[Tensor] | DecodeInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        if isinstance(inputs, DecodeInputs):
            return self._decode(inputs)
        assert isinstance(plan, StepPlan)
        return self._score(plan, inputs)

    def _score(self, plan: StepPlan, inputs: ScoreInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        """Runs a scoring or prefill step. Only the rows whose output is requested go through the whole last layer."""
        assert self.budget is not None
        run = partial(run_trunk, self.model, self.kv, self.states, plan.phase is Phase.SCORE)
        if inputs.tree.split:  # The sizes of the long runs' copies vary, so no CUDA graph could replay this step.
            trunk_outputs = run(inputs.tree)
        else:
            trunk_outputs = self._graphed(plan.phase, run, self.budget.step_tokens, self._tree_buffers)(inputs.tree)
        if (reads := inputs.reads) is None:
            return {}
        q, residual = trunk_outputs
        layout = TreeLayout(reads.runs, *reads.tiles, inputs.tree.rows.paths)
        update, residual = self.model.finish_rows(q, residual, reads.rows, layout, RowAdapters(reads.adapters), self.kv)

        readouts = dict(zip(plan.reads, reads.readouts, strict=True))
        outputs: dict[AnyReadout, Tensor] = {}
        # The head has the final norm fused into it. It runs first, since `final_hidden` changes `residual` in place.
        if head := readouts.pop(Readout.HEAD, None):
            outputs[Readout.HEAD] = self._read_head(update, residual, head.rows)
        if readouts:
            hidden = self.model.final_hidden(update, residual)  # [read rows, hidden]
            for readout, readout_inputs in readouts.items():
                outputs[readout] = self._read_out(readout, hidden, readout_inputs)
        return outputs

    def _read_out(self, readout: AnyReadout, hidden: Tensor, inputs: ReadoutInputs[Tensor]) -> Tensor:
        match readout:
            case Readout.LOG_PROB:
                assert inputs.targets is not None
                return self.model.log_probs(hidden, inputs.rows, inputs.targets)
            case TopLogProbs(k, temperature):
                assert inputs.targets is not None
                assert inputs.own_rows is not None
                hidden = hidden.index_select(0, inputs.own_rows)
                found = self.model.top_log_probs(hidden, inputs.rows, inputs.targets, k, temperature)
                return join_top_log_probs(*found, inputs.rows)
            case Readout.HIDDEN:
                return hidden.index_select(0, inputs.rows).float()
            case Readout.EMBEDDING:
                return self.model.ops.pool_embedding(hidden, inputs.rows)
        raise ValueError(f"a decoder has no read-out {readout}")

    def _read_head(self, update: Tensor, residual: Tensor, rows: Tensor) -> Tensor:
        return self.model.read_head(update, residual, rows).reshape(len(rows), -1)

    def _decode(self, inputs: DecodeInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        assert self.budget is not None
        assert self._sampler is not None
        run = partial(_run_decode, self.model, self.kv, self.states, self._sampler)
        forward = self._graphed(Phase.DECODE, run, self.budget.decode_rows, self._batch_buffers)
        if inputs.new_prompts:
            self._sampler.admit(*inputs.new_prompts)
        tokens, update, residual = forward(inputs.batch)
        # The tokens are cloned, since a graph's next replay overwrites its results.
        outputs: dict[AnyReadout, Tensor] = {Readout.NEXT_TOKEN: tokens.clone()}
        if len(inputs.head_rows):
            outputs[Readout.HEAD] = self._read_head(update, residual, inputs.head_rows)
        return outputs

    def _row_buffers(self, budget: Budget) -> RowInputs[Buffer]:
        """Describes a CUDA graph's per-row input buffers.

        A padding row writes its KV to a slot that nothing reads, starts from the initial recurrent state, and saves no
        state.
        """
        return RowInputs(
            tokens=PerRow(),
            positions=PerRow(),
            write_slots=PerRow(budget.sink_slot),
            adapters=PerRow(),
            paths=Fixed((budget.path_entries,)),
            states=RowStates(previous=PerRow(-1 - INITIAL), targets=PerRow(NONE)) if self.states else None,
        )

    def _tree_buffers(self) -> TreeInputs[Buffer]:
        assert self.budget is not None
        rows = self.budget.step_tokens
        return TreeInputs(
            rows=self._row_buffers(self.budget),
            runs=Fixed((rows, 4)),
            tiles=table_buffer(rows, 3),
            chunks=table_buffer(rows, 4) if self.states else None,
            chains=table_buffer(rows, 3) if self.states else None,
        )

    def _batch_buffers(self) -> BatchInputs[Buffer]:
        assert self.budget is not None
        padding_index = PerRow(self.budget.batch_indices)
        return BatchInputs(
            rows=self._row_buffers(self.budget),
            segments=table_buffer(self.budget.decode_rows * DECODE_PARTS, 6),
            sampler=SamplerInputs(batch_indices=padding_index, random_keys=PerRow(), may_stop=PerRow()),
        )


def prepare_trunk(plan: StepPlan, tile_rows: int, long_from: int | None = None) -> TreeInputs[Ints]:
    """Returns the host arrays that the model's layers need for a scoring or prefill step."""
    runs, tiles = pack_into_tiles(plan.runs, plan.paths, tile_rows)
    split = split_runs(plan.runs, plan.paths, tile_rows, long_from)
    if plan.states is None:
        return TreeInputs(_prepare_rows(plan), runs, counted(tiles), split=split)
    chunks, chains = plan.states.cut_into_chunks(DELTA_CHUNK, DELTA_LEVELS)
    return TreeInputs(_prepare_rows(plan), runs, counted(tiles), counted(chunks), counted(chains), split)


def _prepare_rows(plan: Plan) -> RowInputs[Ints]:
    states = RowStates(plan.states.previous_rows(), plan.states.targets) if plan.states else None
    return RowInputs(plan.tokens, plan.positions, plan.write_slots, plan.adapters, plan.paths, states)


def _prepare_reads(plan: StepPlan, tile_rows: int) -> ReadInputs[Ints]:
    runs, tiles = pack_into_tiles(plan.read_runs, plan.paths, tile_rows)
    readouts = tuple(_prepare_readout(readout, reads) for readout, reads in plan.reads.items())
    return ReadInputs(plan.read_rows, plan.adapters[plan.read_rows], runs, counted(tiles), readouts)


def _prepare_readout(readout: AnyReadout, reads: Reads) -> ReadoutInputs[Ints]:
    match readout:
        case Readout.LOG_PROB:
            return ReadoutInputs(reads.rows, reads.targets)
        case TopLogProbs():
            own_rows, rows = np.unique(reads.rows, return_inverse=True)
            return ReadoutInputs(rows.astype(np.int32), reads.targets, own_rows)
        case Readout.EMBEDDING:
            return ReadoutInputs(np.stack([reads.rows, reads.rows + 1], 1))
    return ReadoutInputs(reads.rows)


def run_trunk(
    model: TreeDecoder, kv: Sequence[LayerKV], states: Sequence[Tensor], is_read: bool, inputs: TreeInputs[Tensor]
) -> Sequence[Tensor]:
    """Runs the model's layers on a scoring or prefill step, and returns what `finish_rows` needs.

    A prefill (`is_read` is False) only writes KV, so it returns nothing and its CUDA graphs keep no outputs.
    """
    layout = tree_layout(inputs.runs, inputs.tiles, inputs.rows.paths, inputs.split)
    chunks = Chunks(*inputs.chunks, *inputs.chains) if inputs.chunks and inputs.chains else None
    outputs = model.trunk(_trunk_inputs(inputs.rows, layout, states, chunks), kv)
    return outputs if is_read else []


def _run_decode(
    model: TreeDecoder, kv: Sequence[LayerKV], states: Sequence[Tensor], sampler: Sampler, inputs: BatchInputs[Tensor]
) -> Sequence[Tensor]:
    """Returns the sampled tokens, [rows], and the last layer's output and residual, each [rows, hidden]."""
    rows = inputs.rows._replace(tokens=sampler.feed(inputs.rows.tokens, inputs.sampler.batch_indices))
    layout = DecodeLayout(*inputs.segments, rows.positions, rows.paths)
    logits, update, residual = model.decode(_trunk_inputs(rows, layout, states), kv)
    return sampler.sample(logits, *inputs.sampler), update, residual


def _trunk_inputs(
    rows: RowInputs[Tensor], layout: TreeLayout | DecodeLayout, pools: Sequence[Tensor], chunks: Chunks | None = None
) -> TrunkInputs:
    states = States(StateLayout(*rows.states, chunks), pools) if rows.states else None
    return TrunkInputs(rows.tokens, rows.positions, rows.write_slots, layout, RowAdapters(rows.adapters), states)
