"""The slower path for an embedder: sentence-transformers runs it, outside the engine."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from sidebranch.checkpoints.checkpoint import LONGEST, Checkpoint
from sidebranch.checkpoints.module_files import check_is_confined
from sidebranch.errors import InputError, RowError, missing_extra
from sidebranch.models.model import not_finite
from sidebranch.planning.request import Floats, Ints
from sidebranch.runtime.graphs import return_free_memory
from sidebranch.runtime.hosting import warn_of_slower_path
from sidebranch.runtime.modes import engine_modes
from sidebranch.runtime.offloading import Weights
from sidebranch.runtime.placement import Placement

_SAMPLE = ["A first text, to see that the model runs."]


class LibraryEmbedder:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, max_length: int | None, cause: str) -> None:
        self._name, self._dtype, self._lock = checkpoint.name, placement.dtype, threading.Lock()
        self._device = placement.device
        check_is_confined(checkpoint)
        self._model, drew = _load(checkpoint, placement, seed=0)
        with checkpoint.reading("a first text with sentence-transformers"):
            sample = self._model.encode(_SAMPLE)
        # The library fills in a tensor that is missing, and says so only in its log.
        if drew and not np.array_equal(sample, _load(checkpoint, placement, seed=1)[0].encode(_SAMPLE)):
            raise checkpoint.error("lacks tensors, which would be random")
        limit = int(min(self._model.max_seq_length or LONGEST, LONGEST))
        if max_length and max_length != limit:
            if limit == LONGEST or max_length > limit:
                raise InputError(f"max_length is {max_length}, but sentence-transformers reads up to {limit} tokens")
            self._model.max_seq_length = max_length
        self.max_length, self.width = max_length or limit, sample.shape[1]
        self._weights = Weights(self._model)
        self.prompts: dict[str, str] = self._model.prompts
        self.default_prompt = self.prompts.get(self._model.default_prompt_name) or ""
        self.path = warn_of_slower_path(checkpoint.name, cause, "sentence-transformers")

    def tokenise(self, texts: Iterable[str], prompt: str) -> list[tuple[Ints, bool]]:
        """Returns each text's ids, and whether it was cut."""
        with self._lock:
            return [(ids := self._ids(text, prompt), self._is_cut(text, prompt, ids)) for text in texts]

    def embed(self, texts: Sequence[str], prompt: str) -> list[Floats | RowError]:
        """Returns each text's unit vector. A batch's texts do not attend to each other, so a NaN stays with its own."""
        with self._lock, engine_modes(self._device):
            self._weights.bring_back()
            found = self._model.encode(list(texts), prompt=prompt, show_progress_bar=False, convert_to_numpy=False)
        units = [torch.nn.functional.normalize(each.float(), dim=0).cpu().numpy() for each in found]
        return [unit if np.isfinite(unit).all() else not_finite(self._name, self._dtype) for unit in units]

    def move_to_host(self) -> None:
        with self._lock:
            self._weights.move_to_host()
            if self._model.device.type == "cuda":
                return_free_memory()

    def _ids(self, text: str, prompt: str) -> Ints:
        ids: Ints = self._model.preprocess([text], prompt=prompt)["input_ids"].flatten().numpy().astype(np.int32)
        return ids

    def _is_cut(self, text: str, prompt: str, ids: Ints) -> bool:
        if len(ids) < self.max_length or self.max_length == LONGEST:
            return False
        try:
            self._model.max_seq_length = self.max_length + 1
            return len(self._ids(text, prompt)) > len(ids)
        finally:
            self._model.max_seq_length = self.max_length


def _load(checkpoint: Checkpoint, placement: Placement, seed: int) -> tuple[Any, bool]:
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
            device=str(placement.device),
            trust_remote_code=checkpoint.trust_remote_code,
            model_kwargs={"dtype": placement.dtype, "attn_implementation": None, "experts_implementation": None},
        )
        for parameter in model.parameters():  # `to` would also round the buffers that hold RoPE's frequencies.
            parameter.data = parameter.data.to(placement.dtype)
        return model, not torch.default_generator.get_state().equal(before)
