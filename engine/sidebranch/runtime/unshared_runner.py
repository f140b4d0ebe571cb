"""The slower path for a decoder: transformers runs each distinct sequence alone."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.models.hosted.unshared import Pass, UnsharedDecoder
from sidebranch.models.sampler import Sampler
from sidebranch.planning.budget import Budget
from sidebranch.planning.decode_step import DecodePlan
from sidebranch.planning.request import AnyReadout, Ints, Readout, TopLogProbs, split_keys
from sidebranch.planning.scheduler import Plan, UnsharedScheduler
from sidebranch.planning.step import LENGTH, ROW, StepPlan
from sidebranch.runtime.decoding import Decoding, NewPrompts, SamplerInputs, prepare_new_prompts, prepare_sampler
from sidebranch.runtime.model_runner import ModelRunner, Resources, join_top_log_probs
from sidebranch.runtime.staging import Leaf

_STEP_TOKENS = 2048
# Sequences decode one at a time and each holds its own KV cache, so a larger batch would only take more memory.
_DECODE_ROWS = 4
_LOGIT_ROWS = 64  # The rows of logits that are converted to float32 at a time.


class UnsharedInputs(NamedTuple, Generic[Leaf]):
    tokens: Leaf  # [rows]
    adapters: Leaf  # [rows]
    sampler: SamplerInputs[Leaf] | None = None  # only in a decode step
    new_prompts: NewPrompts[Leaf] | None = None


@dataclass
class _Text:
    """A sequence that is being generated."""

    tokens: Tensor  # [length]
    adapters: Tensor  # [length]
    cache: Any = None
    cached: int = 0


class UnsharedRunner(ModelRunner):
    scheduler_type = UnsharedScheduler

    def __init__(self, model: UnsharedDecoder, resources: Resources, decoding: Decoding | None = None) -> None:
        super().__init__(model.name, model.vocabulary, model.parts, resources, model)
        self.model = model
        self.path = model.path
        self.lm_head_size = model.lm_head_size
        self.stopping = decoding.stopping if decoding else None
        self._sampler = Sampler(model, decoding.rule, decoding.stopping, _DECODE_ROWS) if decoding else None
        self._texts: dict[int, _Text] = {}  # by batch index

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        step = max(longest, _STEP_TOKENS)
        return Budget(step, step, _DECODE_ROWS if self.stopping else 0)

    def release(self) -> None:
        self._texts.clear()
        super().release()

    def prepare(self, plan: Plan) -> UnsharedInputs[Ints]:
        if isinstance(plan, DecodePlan):
            return UnsharedInputs(plan.tokens, plan.adapters, prepare_sampler(plan), prepare_new_prompts(plan))
        return UnsharedInputs(plan.tokens, plan.adapters)

    def forward(self, plan: Plan, inputs: UnsharedInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        return self._decode(plan, inputs) if isinstance(plan, DecodePlan) else self._score(plan, inputs)

    def _score(self, plan: StepPlan, inputs: UnsharedInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        # For each read-out and sequence: the values, and their indices among all the step's values.
        values: dict[AnyReadout, list[Tensor]] = {readout: [] for readout in plan.reads}
        indices: dict[AnyReadout, list[np.ndarray]] = {readout: [] for readout in plan.reads}
        for start, length in plan.runs[:, [ROW, LENGTH]].tolist():
            stop = start + length
            read_rows = plan.read_rows[(plan.read_rows >= start) & (plan.read_rows < stop)]
            if not len(read_rows):
                continue
            result = self.model.run(inputs.tokens[start:stop], int(stop - read_rows[0]), inputs.adapters[start:stop])
            for readout, reads in plan.reads.items():
                rows = plan.read_rows[reads.rows]
                in_run = np.flatnonzero((rows >= start) & (rows < stop))
                result_rows = (rows[in_run] - read_rows[0]).tolist()
                values[readout].append(self._read_out(readout, result, result_rows, reads.targets[in_run]))
                indices[readout].append(in_run)
        return {
            readout: torch.cat(values[readout])[np.concatenate(indices[readout]).argsort().tolist()]
            for readout in plan.reads
        }

    def _read_out(self, readout: AnyReadout, result: Pass, rows: list[int], targets: Ints) -> Tensor:
        if readout is Readout.HEAD:
            return self.model.read_head(result)[rows]
        if readout is Readout.LOG_PROB and result.logits is not None:
            totals = torch.cat([each.float().logsumexp(1) for each in result.logits.split(_LOGIT_ROWS)])
            return result.logits[rows, targets.tolist()].float() - totals[rows]
        if isinstance(readout, TopLogProbs) and result.logits is not None:
            pairs = torch.tensor([rows, targets.tolist()], dtype=torch.int64, device=self.model.device)
            return torch.cat([_top_log_probs(result.logits, each, readout) for each in pairs.split(_LOGIT_ROWS, 1)])
        if readout in (Readout.HIDDEN, Readout.EMBEDDING) and result.hidden is not None:
            return (
                result.hidden[rows].float() if readout is Readout.HIDDEN else F.normalize(result.hidden[rows].float())
            )
        raise ValueError(f"this decoder was not loaded for a read-out {readout}")

    def _decode(self, plan: DecodePlan, inputs: UnsharedInputs[Tensor]) -> dict[AnyReadout, Tensor]:
        assert self._sampler is not None
        assert inputs.sampler is not None
        if plan.joined and inputs.new_prompts:
            self._sampler.admit(*inputs.new_prompts)
            for index, keys in plan.joined.by_batch_index().items():
                adapters, given = (torch.from_numpy(each).to(self.model.device) for each in split_keys(keys))
                self._texts[index] = _Text(given, adapters)
        tokens = self._sampler.feed(inputs.tokens, inputs.sampler.batch_indices)
        results = []
        for row, (index, position) in enumerate(zip(plan.batch_indices.tolist(), plan.positions.tolist(), strict=True)):
            text = self._texts[index]
            text.tokens = torch.cat([text.tokens[:position], tokens[row : row + 1]])
            text.adapters = torch.cat([text.adapters[:position], inputs.adapters[row : row + 1]])
            # A step planned before a stop token reached the host is redone at the same position. transformers' KV cache
            # cannot roll back, so the sequence is then recomputed from its start.
            start, cache = (position, text.cache) if text.cache is not None and text.cached == position else (0, None)
            results.append(self.model.extend(text.tokens[start:], text.adapters[start:], cache))
            text.cache = results[-1].cache
            text.cached = position + 1
        logits = torch.cat([each.logits.float() for each in results if each.logits is not None])
        logits = F.pad(logits, (0, self.vocabulary - logits.shape[1]), value=-torch.inf).contiguous()
        drawn = self._sampler.sample(logits, *inputs.sampler)
        heads = [self.model.read_head(results[row]) for row in plan.head_rows.tolist()]
        return {Readout.NEXT_TOKEN: drawn, Readout.HEAD: torch.cat(heads)} if heads else {Readout.NEXT_TOKEN: drawn}


def _top_log_probs(logits: Tensor, pairs: Tensor, readout: TopLogProbs) -> Tensor:
    rows, targets = pairs  # each [values]
    log_probs = (logits[rows].float() / readout.temperature).log_softmax(1)  # [rows, vocabulary]
    every_row = torch.arange(len(rows), device=rows.device)
    top = log_probs.topk(readout.k)
    return join_top_log_probs(log_probs[every_row, targets], top.values, top.indices, every_row)
