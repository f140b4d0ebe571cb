"""A teacher's log-probabilities and its top k on plain transformers."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sidebranch.benchmark.baselines.scoring import Scores, Strategies, Tokens, TransformersScorer, response_rows
from sidebranch.benchmark.workloads import TeacherWorkload, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.log_probs import LogProbs


def as_scores(results: Sequence[LogProbs]) -> Scores:
    """Flattens results for a comparison.

    The top values appear twice, against the baseline's own top values and against its values at our top ids. That
    checks the ids, and still lets tied tokens come in either order.
    """
    arrays = [(each.values, each.top_values, each.top_values, each.reference_values) for each in results]
    return np.concatenate([array.ravel() for row in arrays for array in row if array is not None], dtype=np.float64)


class TeachingBaseline:
    """Takes token ids and our results, and gives its own in the layout of `as_scores`."""

    def __init__(self, checkpoints: Sequence[Checkpoint], device: torch.device, dtype: torch.dtype) -> None:
        self._scorer = TransformersScorer.load(checkpoints, device, dtype, implicit=True)

    @torch.inference_mode()
    def score(self, job: Workload, explained: Sequence[LogProbs], batch_size: int = 1) -> Scores:
        assert isinstance(job, TeacherWorkload)
        pairs = zip(job.prompts, job.responses, strict=True)
        sequences = [Tokens([*prompt, *response], len(prompt)) for prompt, response in pairs]
        batches = [slice(first, first + batch_size) for first in range(0, len(sequences), batch_size)]
        arrays = [array.ravel() for batch in batches for array in self._read(sequences[batch], explained[batch])]
        return torch.cat(arrays).double().cpu().numpy()

    def strategies(self, job: Workload, explained: Sequence[LogProbs]) -> Strategies:
        sizes = {"one at a time": 1, "padded batches": self._scorer.batch_size}
        return {name: partial(self.score, job, explained, size) for name, size in sizes.items()}

    def _read(self, batch: Sequence[Tokens], results: Sequence[LogProbs]) -> Iterator[Tensor]:
        rows = [response_rows(model, batch) for model in self._scorer.models]
        for ours, (log_probs, targets), *reference in zip(results, *rows, strict=True):
            our_ids = torch.from_numpy(ours.top_ids).to(targets)  # [tokens, top_k]
            yield log_probs.gather(1, targets)
            yield log_probs.topk(our_ids.shape[1]).values
            yield log_probs.gather(1, our_ids)
            yield from (reference_log_probs.gather(1, targets) for reference_log_probs, _ in reference)
