"""A judge on plain transformers, which starts from our token ids and so does no rendering or tokenising."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from sidebranch.benchmark.baselines.scoring import Scores, Strategies, load_model
from sidebranch.benchmark.workloads import Workload
from sidebranch.checkpoints.reranker import is_converted_reranker, read_reranker
from sidebranch.config.recipe import Recipe
from sidebranch.planning.request import common_prefix
from sidebranch.rewards.judging.choices import A_OR_B, YES_OR_NO
from sidebranch.rewards.judging.criteria import read_criteria
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import is_native_encoder

Row = tuple[int, ...]  # token ids
# Takes a model and rows, and returns the logits after each row's last token, as [rows, vocabulary].
LastLogits = Callable[[Any, Sequence[Row]], Tensor]


def is_judge(kind: str, recipe: Recipe, setup: Setup) -> bool:
    """Returns whether the reward's scores come from a language model's logits for a few choices."""
    if kind == "scalar":
        return (
            setup.options.label is None
            and not is_native_encoder(setup.checkpoint)
            and not is_converted_reranker(setup.checkpoint)
            and read_reranker(setup.checkpoint) is not None
        )
    return kind in ("judge", "compare") or recipe.settings.get("reader", "").lower() == "judge"


@torch.inference_mode()
def in_batches(model: Any, rows: Sequence[Row], batch_size: int = 1) -> Tensor:
    """Returns the last token's logits, [rows, vocabulary]. Batches are sorted and right-padded, so need no mask."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    states: dict[int, Tensor] = {}
    for first in range(0, len(rows), batch_size):
        batch = order[first : first + batch_size]
        states |= zip(batch, last_states(model, [rows[index] for index in batch]), strict=True)
    return to_logits(model, torch.stack([states[index] for index in range(len(rows))]))


def last_states(model: Any, rows: Sequence[Row], cache: Any = None) -> Tensor:
    """Returns [rows, hidden]. The cache is passed by position, since its keyword varies by version."""
    width = max(map(len, rows))
    ids = torch.tensor([row + (0,) * (width - len(row)) for row in rows], device=model.device)
    hidden: Tensor = model.model(ids, None, None, cache, use_cache=cache is not None).last_hidden_state
    return hidden[range(len(rows)), [len(row) - 1 for row in rows]]


def to_logits(model: Any, states: Tensor) -> Tensor:
    logits: Tensor = model.lm_head(states).float()
    cap = getattr(model.config, "final_logit_softcapping", None)
    return cap * torch.tanh(logits / cap) if cap else logits


class JudgingBaseline:
    def __init__(self, kind: str, recipe: Recipe, setup: Setup, device: torch.device, dtype: torch.dtype) -> None:
        self._kind = kind
        self._model = load_model(AutoModelForCausalLM, setup.checkpoint, device, dtype)
        choices = recipe.settings.get("choices", A_OR_B if kind == "compare" else YES_OR_NO)
        encode = partial(setup.checkpoint.tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
        prefix = recipe.settings.get("verdict_prefix", "")
        verdicts = [tuple(encode(f"{prefix}{text}")) for text in choices]
        # Our sequences end in those tokens of the prefix that are the same before every choice.
        lead = min(common_prefix(np.array(encode(prefix)), np.array(tokens)) for tokens in verdicts)
        self._spellings = [tokens[lead:] for tokens in verdicts]
        self._values = np.array(list(choices.values()), np.float64)
        self._points = {each.name: each.points for each in read_criteria(recipe.settings.get("criteria", {}))}
        self._reranker = read_reranker(setup.checkpoint) if kind == "scalar" else None

    def score(self, job: Workload, explained: Sequence[Explanation], run: LastLogits = in_batches) -> Scores:
        sequences = [self._sequences(explanation) for explanation in explained]
        rows = list(dict.fromkeys(row for named in sequences for row in named.values()))
        verdicts = dict(zip(rows, self._verdicts(rows, run), strict=True))
        return np.array([self._reduce({name: verdicts[row] for name, row in named.items()}) for named in sequences])

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        sizes = {"one at a time": 1, "sorted batches": 32 if self._model.device.type == "cuda" else 8}
        runs = {name: partial(in_batches, batch_size=size) for name, size in sizes.items()}
        return {name: partial(self.score, job, explained, run) for name, run in runs.items()}

    def _sequences(self, explanation: Explanation) -> dict[str, Row]:
        """Returns the token ids that each verdict is read after, leaving out a structural reward's branches."""
        named = {name: tuple(ids) for name, ids in explanation.token_ids.items()}
        if self._kind != "structural":
            return named
        read = [row for name, row in named.items() if name.partition(".")[0] == "reward"]
        return dict(zip(self._points or ["reward"], read, strict=True))

    def _verdicts(self, rows: Sequence[Row], run: LastLogits) -> list[float]:
        if self._reranker:
            logits = run(self._model, rows)[:, list(self._reranker.tokens)]  # [rows, yes and no]
            return list((logits[:, 0] - logits[:, 1:].sum(1)).tolist())
        totals = np.zeros((len(rows), len(self._spellings)))
        for stem in {tokens[:end] for tokens in self._spellings for end in range(len(tokens))}:
            log_probs = run(self._model, [row + stem for row in rows]).log_softmax(-1)
            for choice, tokens in enumerate(self._spellings):
                if len(tokens) > len(stem) and tokens[: len(stem)] == stem:
                    totals[:, choice] += log_probs[:, tokens[len(stem)]].cpu().numpy()
        shares = torch.from_numpy(totals).softmax(1).numpy()  # [rows, choices]
        # A choice that begins longer ones keeps what they leave, so the longest are settled first.
        spellings = sorted(enumerate(self._spellings), key=lambda item: -len(item[1]))
        for (longer, tokens), (shorter, start) in combinations(spellings, 2):
            if tokens[: len(start)] == start:
                shares[:, shorter] -= shares[:, longer]
        return list(shares @ self._values / shares.sum(1))

    def _reduce(self, verdicts: Mapping[str, float]) -> float:
        if self._kind == "compare":
            return fmean(1 - value if ".swapped" in name else value for name, value in verdicts.items())
        samples = defaultdict(list)
        for name, value in verdicts.items():
            samples[name.partition(".")[0]].append(value)
        points = np.array([self._points.get(name, 1.0) for name in samples])
        return float(points @ list(map(fmean, samples.values())) / points.clip(min=0).sum())
