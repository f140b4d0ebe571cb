"""Chooses the peer on plain transformers that computes the same scores as a reward."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from transformers import AutoModel, AutoModelForCausalLM

from sidebranch.benchmark.baselines.embedding import TextEmbedder
from sidebranch.benchmark.baselines.generating import generate
from sidebranch.benchmark.baselines.judging import JudgingBaseline, is_judge
from sidebranch.benchmark.baselines.scoring import (
    BaselineTokenizer,
    Scores,
    Strategies,
    Tokens,
    TransformersScorer,
    load_model,
)
from sidebranch.benchmark.subject import Subject
from sidebranch.benchmark.workloads import Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.embedder import Embedder, read_embedder
from sidebranch.checkpoints.merged import MergedCheckpoint, open_checkpoint
from sidebranch.checkpoints.origins import is_from_openrlhf
from sidebranch.checkpoints.reranker import is_converted_reranker
from sidebranch.checkpoints.tensors import SCORE
from sidebranch.config.recipe import Recipe
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.families import DECODERS
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import LibraryCheckpoint, Task, choose_path, is_native_encoder

_GENERATED_ROWS = 80  # in one call of `generate`
_HYBRIDS_WITH_CLASSIFIERS = ("qwen3_5_text", "qwen3_next")


class Baseline(Protocol):
    """Both methods take our explanations of the job, since a peer that generates scores the texts that we wrote."""

    def score(self, job: Workload, explained: Sequence[Explanation]) -> Scores:
        """Scores each response alone, with no padding."""

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        """Returns the strategies that are worth timing. Each does all of the reward's work."""


def choose_baseline(subject: Subject, job: Workload) -> Callable[[torch.device, torch.dtype], Baseline] | None:
    """Returns what loads the peer, or None if transformers would need code written for this reward's settings."""
    setup, kind = subject.setup, subject.kind
    if has_scorer(kind, setup):
        return partial(_ScoringBaseline, subject)
    if has_judge(kind, subject.recipe, setup):  # This peer does not generate, so its time would not compare.
        generates = kind == "structural" or subject.recipe.settings.get("max_new_tokens")
        return None if generates else partial(JudgingBaseline, kind, subject.recipe, setup)
    if not subject.has_workload_settings:
        return None
    if kind == "semantic":
        if isinstance(setup.choose_path(Task.EMBED), LibraryCheckpoint):
            return None
        embedder, are_strings = _read_embedder(setup), all(isinstance(response, str) for response in job.responses)
        is_plain = are_strings and not embedder.default_prompt and not embedder.lower_case
        return partial(_EmbeddingBaseline, subject) if is_plain else None
    return partial(_GeneratingBaseline, subject) if kind != "implicit" and has_scorer("scalar", setup) else None


def has_scorer(kind: str, setup: Setup) -> bool:
    """Returns whether a `TransformersScorer` computes the same reward from the same folders."""
    if kind not in ("scalar", "implicit") or setup.options.label is not None:
        return False
    checkpoint = setup.checkpoint
    is_adapter = any(isinstance(opened, MergedCheckpoint) for opened in baseline_checkpoints(setup))
    if is_adapter or is_converted_reranker(checkpoint) or not all(map(_is_known, baseline_checkpoints(setup))):
        return False
    return kind == "implicit" or SCORE in checkpoint.shapes or is_from_openrlhf(checkpoint)


def has_judge(kind: str, recipe: Recipe, setup: Setup) -> bool:
    """Returns whether a `JudgingBaseline` computes the same verdicts from the same folder."""
    is_plain = bool(recipe.model) and not isinstance(setup.checkpoint, MergedCheckpoint)
    return is_plain and kind != "semantic" and _is_known(setup.checkpoint) and is_judge(kind, recipe, setup)


def _is_known(checkpoint: Checkpoint) -> bool:
    """The peers pad their batches and reach into a model's layers, which is known to be right only for these."""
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


def _read_embedder(setup: Setup) -> Embedder:
    return read_embedder(setup.checkpoint, not is_native_encoder(setup.checkpoint))


class _ScoringBaseline:
    def __init__(self, subject: Subject, device: torch.device, dtype: torch.dtype) -> None:
        implicit = subject.kind == "implicit"
        self._scorer = TransformersScorer.load(baseline_checkpoints(subject.setup), device, dtype, implicit)
        self._encode = partial(baseline_tokenizer(subject.setup).encode, find_start=implicit)

    def score(self, job: Workload, explained: Sequence[Explanation]) -> Scores:
        return self._scorer.score(self._encode(job.prompts, job.responses))

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        return self._scorer.strategies(partial(self._encode, job.prompts, job.responses))


class _GeneratingBaseline:
    """Starts from our token ids and generates as many tokens. It then scores our texts, so that the scores compare."""

    def __init__(self, subject: Subject, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint, self._is_critique = subject.setup.checkpoint, subject.kind == "critique"
        self._new_tokens = subject.recipe.settings["max_new_tokens"]
        self._scorer = TransformersScorer.load([self._checkpoint], device, dtype)
        if self._is_critique:  # The head reads the closing token, even if that is also the pad token.
            self._scorer.models[0].config.pad_token_id = None

    def score(self, job: Workload, explained: Sequence[Explanation], batch_size: int = 1) -> Scores:
        names = list(explained[0].texts) if self._is_critique else ["reward"]
        sequences = [Tokens(explanation.token_ids[name]) for explanation in explained for name in names]
        means: Scores = self._scorer.score(sequences, batch_size).reshape(len(explained), -1).mean(1)
        return means

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        [classifier], new_tokens = self._scorer.models, self._new_tokens
        generator = load_model(AutoModelForCausalLM, self._checkpoint, dtype=classifier.dtype)
        generator.model = classifier.model  # The two share one backbone, as ours do.
        generator.tie_weights()
        generator.to(classifier.device)
        options: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
        if self._is_critique:
            options |= {"do_sample": True, "temperature": 0.5, "top_k": 0}
        added = new_tokens + self._is_critique  # A critique also ends with its closing token.
        rows = [explanation.token_ids[name][:-added] for explanation in explained for name in explanation.texts]

        def generate_and_score() -> Scores:
            for first in range(0, len(rows), _GENERATED_ROWS):
                generate(generator, rows[first : first + _GENERATED_ROWS], **options)
            return self.score(job, explained, 32 if classifier.device.type == "cuda" else 1)

        return {"generate, then score": generate_and_score}


class _EmbeddingBaseline:
    def __init__(self, subject: Subject, device: torch.device, dtype: torch.dtype) -> None:
        setup, settings = subject.setup, _read_embedder(subject.setup)
        model = load_model(AutoModel, setup.checkpoint, device, dtype)
        max_length = min(settings.max_length, setup.options.max_length or model.config.max_position_embeddings)
        self._embedder = TextEmbedder(model, setup.checkpoint.tokenizer, settings.pooling, max_length)
        self._batch_sizes = (32, 128) if device.type == "cuda" else (4, 16)

    def score(self, job: Workload, explained: Sequence[Explanation], batch_size: int = 1) -> Scores:
        [references] = job.columns.values()
        return self._embedder.cosines(job.responses, references, batch_size)

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        return {f"sorted batches of {size}": partial(self.score, job, explained, size) for size in self._batch_sizes}
