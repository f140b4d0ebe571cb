"""Runs an embedding model that we do not implement, by calling sentence-transformers for each batch.

The engine batches and counts token ids, but sentence-transformers takes text. So each array of ids keeps its text, and
the scheduler copies the texts into each batch's plan.
"""

import threading
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints.checkpoint import LONGEST, Checkpoint
from sidebranch.checkpoints.embedder import check_is_confined
from sidebranch.errors import InputError, missing_extra
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import TOKEN_BITS, AnyReadout, Ints, Readout, Stopping
from sidebranch.planning.scheduler import Plan, UnsharedScheduler
from sidebranch.planning.step import ROW, Phase, StepBuilder, StepPlan
from sidebranch.planning.tree import Branch
from sidebranch.runtime.model_runner import ModelRunner, Resources

_SAMPLE = ["A first text, to see that the model runs."]
# The tokens per call of sentence-transformers, which sorts the texts by length and splits them into smaller batches.
_STEP_TOKENS = 32768


class _IdsWithText(np.ndarray):
    """Token ids that remember the text that they came from, and the instruction prompt that was put before it."""

    text: str
    prompt: str


@dataclass(frozen=True, eq=False, kw_only=True)
class TextPlan(StepPlan):
    """The plan of one batch, plus its sequences as text, which is what sentence-transformers takes as input."""

    texts: tuple[str, ...]  # one for each sequence of the batch, in order
    prompt: str  # the instruction, such as "query: ", that sentence-transformers puts before every text


class _TextScheduler(UnsharedScheduler):
    """Adds the requests' texts to each plan, so that a model in another process needs nothing but the plan."""

    def __init__(self, budget: Budget, stopping: Stopping | None = None) -> None:
        super().__init__(budget, stopping)
        self._added: list[_IdsWithText] = []  # the sequences of the batch that is being planned

    def schedule(self, phases: Container[Phase] = tuple(Phase)) -> Plan | None:
        try:
            if (plan := super().schedule(phases)) is None:
                return None
            return TextPlan(**vars(plan), texts=tuple(ids.text for ids in self._added), prompt=self._added[0].prompt)
        finally:
            self._added.clear()

    def _add_branch(self, step: StepBuilder, branch: Branch) -> bool:
        ids = branch.ends[0].request.tokens
        assert isinstance(ids, _IdsWithText)
        if self._added and ids.prompt != self._added[0].prompt:  # A batch has one prompt, and rewards' may differ.
            return False
        if fits := super()._add_branch(step, branch):
            self._added.append(ids)
        return fits


class LibraryTokenizer:
    """Tokenises with sentence-transformers' own preprocessing, which differs from one model to another."""

    def __init__(self, model: Any, max_length: int | None) -> None:
        self._model = model
        limit = int(min(model.max_seq_length or LONGEST, LONGEST))
        if max_length and max_length != limit:
            if limit == LONGEST or max_length > limit:
                raise InputError(f"max_length is {max_length}, but sentence-transformers reads up to {limit} tokens")
            model.max_seq_length = max_length
        self.max_length = max_length or limit
        self.prompts: dict[str, str] = model.prompts
        self.default_prompt: str = self.prompts.get(model.default_prompt_name) or ""
        self.prompt = self.default_prompt  # The instruction before every text. Set it before tokenising any.
        # `count` briefly changes the model's `max_seq_length`, so every use of the model takes this lock.
        self.lock = threading.Lock()

    def encode(self, text: str) -> Ints:
        """Returns the text's token ids, truncated to `max_length`, in an array that also holds the text."""
        with self.lock:
            ids = self._ids(text).view(_IdsWithText)
        ids.text = text
        ids.prompt = self.prompt
        return ids

    def count(self, text: str) -> int:
        """Returns how many token ids the text has without truncation."""
        with self.lock:
            try:
                self._model.max_seq_length = LONGEST
                return len(self._ids(text))
            finally:
                self._model.max_seq_length = self.max_length

    def _ids(self, text: str) -> Ints:
        features = self._model.preprocess([text], prompt=self.prompt)
        ids: Ints = features["input_ids"].flatten().numpy().astype(np.int32)
        return ids


class SentenceTransformersRunner(ModelRunner):
    """Computes L2-normalised embeddings. sentence-transformers pools, so a request's token positions are ignored."""

    scheduler_type = _TextScheduler

    def __init__(self, checkpoint: Checkpoint, max_length: int | None, resources: Resources) -> None:
        check_is_confined(checkpoint)
        self._model, drew_random_numbers = _load(checkpoint, resources, seed=0)
        with checkpoint.reading("a first text with sentence-transformers"):
            sample = self._model.encode(_SAMPLE)  # [1, width]
        # sentence-transformers fills a weight that the checkpoint lacks with random values, and only logs that. To
        # detect it, load the model again with another seed, and compare the embeddings.
        if drew_random_numbers:
            reloaded, _ = _load(checkpoint, resources, seed=1)
            if not np.array_equal(sample, reloaded.encode(_SAMPLE)):
                raise checkpoint.error("lacks tensors, which would be random")
        super().__init__(checkpoint.name, 1 << TOKEN_BITS, (), resources, self._model)
        self.tokenizer = LibraryTokenizer(self._model, max_length)
        self.width: int = sample.shape[1]

    @property
    def shares_prefixes(self) -> bool:
        return False

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        step = max(longest, _STEP_TOKENS)
        return Budget(step, step)

    def forward(self, plan: Plan, inputs: tuple[()]) -> dict[AnyReadout, Tensor]:
        assert isinstance(plan, TextPlan)
        if set(plan.reads) != {Readout.EMBEDDING}:
            raise ValueError("sentence-transformers has no read-out but the embedding")
        runs = plan.runs[:, ROW].searchsorted(plan.read_rows[plan.reads[Readout.EMBEDDING].rows], "right") - 1
        with self.tokenizer.lock:
            embeddings = self._model.encode(
                [plan.texts[run] for run in runs], prompt=plan.prompt, show_progress_bar=False, convert_to_tensor=True
            )  # [texts, width]
        return {Readout.EMBEDDING: F.normalize(embeddings.float(), dim=1)}


def _load(checkpoint: Checkpoint, resources: Resources, seed: int) -> tuple[Any, bool]:
    """Loads the model. Also returns whether loading used the random generator, which may mean missing weights."""
    try:
        from sentence_transformers import SentenceTransformer
    except ModuleNotFoundError:
        raise checkpoint.error(str(missing_extra("sentence-transformers", "embed"))) from None
    location = checkpoint.location
    with checkpoint.reading("it with sentence-transformers"), torch.random.fork_rng(devices=[]):
        before = torch.default_generator.manual_seed(seed).get_state()
        model = SentenceTransformer(
            str(location["pretrained_model_name_or_path"]),
            revision=location.get("revision"),
            device=str(resources.device),
            trust_remote_code=checkpoint.trust_remote_code,
            model_kwargs={"dtype": resources.dtype, "attn_implementation": None, "experts_implementation": None},
        )
        # Cast only the parameters. `model.to(dtype)` would also round the buffers that hold RoPE's frequencies.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(resources.dtype)
        return model, not torch.default_generator.get_state().equal(before)
