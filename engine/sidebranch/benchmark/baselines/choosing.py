"""Chooses the baseline on plain transformers that computes the same scores as a reward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from sidebranch.benchmark.baselines.embedding import EmbeddingBaseline, embedder_settings
from sidebranch.benchmark.baselines.generating import GeneratingBaseline
from sidebranch.benchmark.baselines.judging import JudgingBaseline, is_judge
from sidebranch.benchmark.baselines.replay import ReplayBaseline
from sidebranch.benchmark.baselines.scoring import (
    BaselineTokenizer,
    Scores,
    Strategies,
    TransformersScorer,
)
from sidebranch.benchmark.baselines.teaching import TeachingBaseline
from sidebranch.benchmark.subject import Subject
from sidebranch.benchmark.workloads import TeacherWorkload, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.merged import MergedCheckpoint, open_checkpoint
from sidebranch.checkpoints.origins import is_from_openrlhf
from sidebranch.checkpoints.reranker import is_converted_reranker
from sidebranch.checkpoints.tensors import SCORE
from sidebranch.config.recipe import Recipe
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.families import DECODERS
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import LibraryCheckpoint, Task, choose_path
from sidebranch.text.chats import Exchange, pair_up
from sidebranch.text.encoding import as_scored

_HYBRIDS_WITH_CLASSIFIERS = ("qwen3_5_text", "qwen3_next")


class Baseline(Protocol):
    """A reward on transformers.

    The methods take our explanations, which hold our token ids and generated texts, or a teacher's `LogProbs`.
    """

    def score(self, job: Workload, explained: Sequence[Any]) -> Scores:
        """Scores each response alone, with no padding."""

    def strategies(self, job: Workload, explained: Sequence[Any]) -> Strategies:
        """Returns the batching strategies to time, the simplest first. Each does all of the reward's work."""


LoadBaseline = Callable[[torch.device, torch.dtype], Baseline]


def choose_baseline(subject: Subject, job: Workload) -> LoadBaseline | None:
    """Returns a loader of the baseline to time, or None if transformers would need custom code for this reward."""
    kind, recipe, setup = subject.kind, subject.recipe, subject.setup
    if has_scorer(kind, setup):
        if isinstance(job, TeacherWorkload):
            return partial(TeachingBaseline, baseline_checkpoints(setup))
        return partial(ScoringBaseline, kind, setup)
    if has_judge(kind, recipe, setup):
        # The judging baseline never generates, so its time is not comparable with that of a judge that does.
        generates = kind == "structural" or recipe.settings.get("max_new_tokens")
        return None if generates else partial(JudgingBaseline, kind, recipe, setup)
    if kind == "process":
        return partial(ReplayBaseline.load, subject.rebuild, None)
    if not subject.has_workload_settings:
        return None
    if kind == "semantic":
        if isinstance(setup.choose_path(Task.EMBED), LibraryCheckpoint):
            return None
        embedder = embedder_settings(setup)
        are_strings = all(isinstance(response, str) for response in job.responses)
        is_plain = are_strings and not embedder.default_prompt and not embedder.lower_case
        return partial(EmbeddingBaseline, setup) if is_plain else None
    if kind != "implicit" and has_scorer("scalar", setup):
        return partial(GeneratingBaseline, kind, recipe, setup)
    return None


def has_scorer(kind: str, setup: Setup) -> bool:
    """Returns whether a `TransformersScorer` computes the same reward from the same folders."""
    if kind not in ("scalar", "implicit") or setup.options.label is not None:
        return False
    checkpoint = setup.checkpoint
    is_adapter = any(isinstance(opened, MergedCheckpoint) for opened in baseline_checkpoints(setup))
    if is_adapter or is_converted_reranker(checkpoint) or not all(map(_is_known, baseline_checkpoints(setup))):
        return False
    return kind == "implicit" or SCORE in checkpoint.shapes or is_from_openrlhf(checkpoint)


def starts_from_text(subject: Subject, job: Workload) -> bool:
    """Returns whether a `ScoringBaseline`, which renders a user's records as they are, reads what the reward does.

    It does not if a text may be truncated, has its own tools or template variables, or has turns that DPO leaves out.
    The reward also writes out the tool calls and reasoning that a template ignores, and escapes special tokens.
    """
    setup = subject.setup
    if job.columns or setup.options.overflow == "truncate":
        return False
    template = setup.chat_encoder(setup.model).template

    def is_unchanged(exchange: Exchange) -> bool:
        chat = [*exchange.prompt, *exchange.response]
        return (
            (subject.kind != "implicit" or len(exchange.response) == 1)
            and all(turn.keys() == {"role", "content"} and turn["role"] != "tool" for turn in chat)
            and template.escape(chat) == chat
            and (template.is_templated or as_scored([exchange], False, template.end_tokens) == [exchange])
        )

    return all(map(is_unchanged, pair_up(job.prompts, job.responses)[0]))


def has_judge(kind: str, recipe: Recipe, setup: Setup) -> bool:
    """Returns whether a `JudgingBaseline` computes the same verdicts from the same folder."""
    is_plain = bool(recipe.model) and not isinstance(setup.checkpoint, MergedCheckpoint)
    return is_plain and kind != "semantic" and _is_known(setup.checkpoint) and is_judge(kind, recipe, setup)


def _is_known(checkpoint: Checkpoint) -> bool:
    """Returns whether the baselines, which pad batches and call a model's submodules, are right for this family."""
    if checkpoint.config.model_type in _HYBRIDS_WITH_CLASSIFIERS:
        return not checkpoint.is_quantised
    return checkpoint.config.model_type in DECODERS and isinstance(
        choose_path(checkpoint, Task.CAUSAL_LM).architecture, DecoderArchitecture
    )


def baseline_checkpoints(setup: Setup) -> list[Checkpoint]:
    """Returns the model's checkpoint, and then its DPO reference's if it has one."""
    reference = setup.options.reference
    if reference is None or reference == "none":
        return [setup.checkpoint]
    return [setup.checkpoint, open_checkpoint(reference, None, setup.options.trust_remote_code)]


def baseline_tokenizer(setup: Setup) -> BaselineTokenizer:
    return BaselineTokenizer(setup.checkpoint.tokenizer, setup.options.templated, setup.options, setup.input_format)


class ScoringBaseline:
    """A scalar or DPO reward on transformers, from text to scores."""

    def __init__(self, kind: str, setup: Setup, device: torch.device, dtype: torch.dtype) -> None:
        implicit = kind == "implicit"
        self._scorer = TransformersScorer.load(baseline_checkpoints(setup), device, dtype, implicit)
        self._encode = partial(baseline_tokenizer(setup).encode, find_start=implicit)

    def score(self, job: Workload, explained: Sequence[Explanation]) -> Scores:
        return self._scorer.score(self._encode(job.prompts, job.responses))

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        return self._scorer.strategies(partial(self._encode, job.prompts, job.responses))
