"""Runs an embedder that our layers do not support, by calling sentence-transformers for each step."""

import threading
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints.checkpoint import LONGEST, Checkpoint
from sidebranch.checkpoints.embedder import check_is_confined
from sidebranch.errors import InputError, missing_extra
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import TOKEN_BITS, Ints, Readout
from sidebranch.planning.scheduler import Plan, UnsharedScheduler
from sidebranch.planning.step import LENGTH, ROW, StepPlan
from sidebranch.runtime.model_runner import ModelRunner, Resources

_SAMPLE = ["A first text, to see that the model runs."]
_STEP_TOKENS = 32768  # sentence-transformers sorts a step's texts by length, and splits them into its own batches.


class _IdsWithText(np.ndarray):
    """Token ids that remember the text that they came from."""

    text: str


class LibraryTokenizer:
    """sentence-transformers' own preprocessing, which can also map token ids back to their text.

    The engine schedules and counts token ids, but the library's modules take text, and each prepares it in its own
    way. So a text is remembered for as long as any request holds its ids.
    """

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
        self.prompt = self.default_prompt  # Put before every text. Set it before the first text is tokenised.
        self.lock = threading.Lock()  # Guards the library's tokenizer, whose limit `_is_truncated` changes briefly.
        self._in_use = WeakValueDictionary[bytes, _IdsWithText]()

    def encode(self, text: str) -> tuple[Ints, bool]:
        """Returns the text's ids, and whether it was truncated. The text is remembered only while this array lives."""
        with self.lock:
            ids = self._ids(text).view(_IdsWithText)
            ids.text = text
            return self._in_use.setdefault(ids.tobytes(), ids), self._is_truncated(text, len(ids))

    def text_of(self, ids: Ints) -> str:
        return self._in_use[ids.tobytes()].text

    def _ids(self, text: str) -> Ints:
        features = self._model.preprocess([text], prompt=self.prompt)
        ids: Ints = features["input_ids"].flatten().numpy().astype(np.int32)
        return ids

    def _is_truncated(self, text: str, length: int) -> bool:
        if length < self.max_length or self.max_length == LONGEST:
            return False
        try:
            self._model.max_seq_length = self.max_length + 1
            return len(self._ids(text)) > length
        finally:
            self._model.max_seq_length = self.max_length


class SentenceTransformersRunner(ModelRunner):
    """Gives each sequence's unit embedding. The library does the pooling, so the position that is read is ignored."""

    scheduler_type = UnsharedScheduler

    def __init__(self, checkpoint: Checkpoint, max_length: int | None, resources: Resources) -> None:
        check_is_confined(checkpoint)
        self._model, drew_random_numbers = _load(checkpoint, resources, seed=0)
        with checkpoint.reading("a first text with sentence-transformers"):
            sample = self._model.encode(_SAMPLE)  # [1, width]
        # The library initialises a missing tensor at random and only logs that, so compare two seeds.
        if drew_random_numbers:
            reloaded, _ = _load(checkpoint, resources, seed=1)
            if not np.array_equal(sample, reloaded.encode(_SAMPLE)):
                raise checkpoint.error("lacks tensors, which would be random")
        super().__init__(checkpoint.name, 1 << TOKEN_BITS, (), resources, self._model)
        self.tokenizer = LibraryTokenizer(self._model, max_length)
        self.width: int = sample.shape[1]

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        step = max(longest, _STEP_TOKENS)
        return Budget(step, step)

    def forward(self, plan: Plan, inputs: tuple[()]) -> dict[Readout, Tensor]:
        assert isinstance(plan, StepPlan)
        if set(plan.reads) != {Readout.EMBEDDING}:
            raise ValueError("sentence-transformers has no read-out but the embedding")
        runs = plan.runs[:, ROW].searchsorted(plan.read_rows[plan.reads[Readout.EMBEDDING].rows], "right") - 1
        with self.tokenizer.lock:
            spans = plan.runs[runs][:, [ROW, LENGTH]]
            texts = [self.tokenizer.text_of(plan.tokens[row : row + length]) for row, length in spans]
            embeddings = self._model.encode(
                texts, prompt=self.tokenizer.prompt, show_progress_bar=False, convert_to_tensor=True
            )  # [texts, width]
        return {Readout.EMBEDDING: F.normalize(embeddings.float(), dim=1)}


def _load(checkpoint: Checkpoint, resources: Resources, seed: int) -> tuple[Any, bool]:
    """Returns the model, and whether loading it drew any random numbers."""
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
        for parameter in model.parameters():  # `to` would also round the buffers that hold RoPE's frequencies.
            parameter.data = parameter.data.to(resources.dtype)
        return model, not torch.default_generator.get_state().equal(before)
