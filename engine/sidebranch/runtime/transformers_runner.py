"""The slower fallback for reward models that we do not implement: runs transformers' own classifier class."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.heads import Label, mix_labels
from sidebranch.checkpoints.merged import MergedCheckpoint
from sidebranch.checkpoints.origins import is_from_openrlhf, openrlhf_head
from sidebranch.checkpoints.tensors import list_names
from sidebranch.models.families import DECODERS, ENCODERS
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import AnyReadout, Ints, Readout
from sidebranch.planning.scheduler import Plan, UnsharedScheduler
from sidebranch.planning.step import LENGTH, ROW, StepPlan
from sidebranch.runtime.model_runner import ModelRunner, Resources

# The size of a batch for transformers, in tokens including padding.
_CPU_BATCH = 2048
_GPU_BATCH = 16384
# The scheduler hands over this many batches' worth of tokens at once, so that sequences of similar length can be
# batched together.
_BATCHES_IN_A_STEP = 4
_PEAK_ACTIVATION_FACTOR = 32  # An upper estimate of one token's peak activations, in multiples of the hidden size.
# The model types that are safe to pad. Other types may pool the last position even if it is padding, or mix positions
# without applying the mask, so they are batched only with sequences of equal length.
_SAFE_TO_PAD = {
    *DECODERS,
    *ENCODERS,
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "falcon", "phi", "phi3", "gemma", "olmo2"),
    *("albert", "camembert", "deberta", "deberta-v2", "distilbert", "electra"),
}
# Weights left over from pre-training, which a classifier may ignore without an error.
_UNUSED = re.compile(r"(.*\.)?(pooler|lm_head)\.|.*position_ids$")


class TransformersRunner(ModelRunner):
    """Scores sequences with transformers' classifier. No prefix is shared, but duplicate sequences run only once."""

    scheduler_type = UnsharedScheduler

    def __init__(self, checkpoint: Checkpoint, label: Label | None, resources: Resources) -> None:
        self._model = _load(checkpoint, resources)
        self._mixing, parts = mix_labels(checkpoint, self._model.config.num_labels, label)
        embeddings = self._model.get_input_embeddings()
        super().__init__(checkpoint.name, embeddings.num_embeddings, parts, resources, self._model)
        self._batch_tokens = _CPU_BATCH if resources.device.type == "cpu" else _GPU_BATCH
        if limit := resources.allowance.limit:
            row_bytes = _PEAK_ACTIVATION_FACTOR * embeddings.embedding_dim * resources.dtype.itemsize
            self._batch_tokens = min(self._batch_tokens, limit // row_bytes)
        is_built_in = type(self._model).__module__.startswith("transformers.models.")
        self._min_fill = 0.8 if is_built_in and self._model.config.model_type in _SAFE_TO_PAD else 1.0

    @property
    def position_offset(self) -> int:
        """The first position id. RoBERTa and its relatives start at pad_id + 1, which lowers their length limit."""
        table = getattr(getattr(self._model.base_model, "embeddings", None), "position_embeddings", None)
        return 0 if (pad_id := getattr(table, "padding_idx", None)) is None else int(pad_id) + 1

    def choose_budget(self, longest: int, free_bytes: int | None) -> Budget:
        step = max(longest, _BATCHES_IN_A_STEP * self._batch_tokens)
        return Budget(step, step)

    def forward(self, plan: Plan, inputs: tuple[()]) -> dict[AnyReadout, Tensor]:
        assert isinstance(plan, StepPlan)
        if set(plan.reads) != {Readout.HEAD}:
            raise ValueError("transformers' classifiers have no read-out but their head")
        logits = torch.empty(len(plan.runs), self._mixing.shape[1], dtype=torch.float64, device="cpu")
        for batch in self._batches(plan.runs[:, LENGTH]):
            rows = [slice(row, row + length) for row, length in plan.runs[batch][:, [ROW, LENGTH]]]
            logits[batch] = self._logits([plan.tokens[at] for at in rows], [plan.adapters[at] for at in rows])
        runs = plan.runs[:, ROW].searchsorted(plan.read_rows[plan.reads[Readout.HEAD].rows], "right") - 1
        return {Readout.HEAD: (logits[runs] @ self._mixing.T).float()}

    def _batches(self, lengths: Ints) -> Iterator[list[int]]:
        """Yields batches of sequence indices, longest first. Each batch has similar lengths, to limit padding."""
        batch: list[int] = []
        for index in np.argsort(-lengths, kind="stable").tolist():
            width = lengths[batch[0]] if batch else 0
            if (len(batch) + 1) * width > self._batch_tokens or lengths[index] < self._min_fill * width:
                yield batch
                batch = []
            batch.append(index)
        yield batch

    def _logits(self, sequences: list[Ints], types: list[Ints]) -> Tensor:
        """Runs one padded batch. Returns its logits, [sequences, labels], on the CPU. `types` are token type ids."""
        config = self._model.config.get_text_config()
        pad_id = configured_pad_id = getattr(config, "pad_token_id", None)
        # transformers finds each sequence's last token by the pad id, so choose an id that no sequence ends with.
        if pad_id is None:
            pad_id = min(set(range(len(sequences) + 1)) - {int(ids[-1]) for ids in sequences})

        def padded(rows: list[Ints], value: int) -> Tensor:
            table = np.stack([np.pad(row, (0, len(rows[0]) - len(row)), constant_values=value) for row in rows])
            return torch.from_numpy(table).to(self.resources.device, torch.int64)

        mask = padded([np.ones_like(ids) for ids in sequences], 0)
        inputs = {"input_ids": padded(sequences, pad_id), "attention_mask": mask}
        if any(row.any() for row in types):
            inputs["token_type_ids"] = padded(types, 0)
        try:
            config.pad_token_id = pad_id
            logits: Tensor = self._model(**inputs).logits
        finally:
            config.pad_token_id = configured_pad_id
        return logits.cpu().double().view(len(sequences), -1)


def transformers_can_run(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is a sequence classifier that transformers can run, judging by its config."""
    classes = checkpoint.config.architectures or ()
    is_classifier = any(name.endswith("ForSequenceClassification") for name in classes) or is_from_openrlhf(checkpoint)
    has_class = type(checkpoint.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    return (
        is_classifier and (has_class or hasattr(checkpoint.config, "auto_map")) and not _unsupported_reason(checkpoint)
    )


def classifier_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the extra `from_pretrained` arguments that make transformers load an OpenRLHF reward head, if any."""
    if not (head := openrlhf_head(checkpoint)):
        return {}
    # OpenRLHF pools the last token even if that is the pad token, so unset the pad id.
    return {"num_labels": 1, "pad_token_id": None, "key_mapping": {rf"^{re.escape(head)}\.": "score."}}


def _unsupported_reason(checkpoint: Checkpoint) -> str | None:
    """Returns the reason that transformers' classifier cannot run a checkpoint, or None. No weights are loaded."""
    if isinstance(checkpoint, MergedCheckpoint):
        return "is an adapter, which the transformers backend does not take; merge it with PEFT"
    if checkpoint.value_head_files():
        return "has a value head, which transformers would not read as its publisher does"
    return None


def _load(checkpoint: Checkpoint, resources: Resources) -> Any:
    if cause := _unsupported_reason(checkpoint):
        raise checkpoint.error(cause)
    layout = classifier_options(checkpoint)
    with checkpoint.reading("it with transformers"), torch.random.fork_rng(devices=[]):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            **checkpoint.transformers_options, **layout, dtype=resources.dtype, output_loading_info=True
        )
    if missing := list(report["missing_keys"]):
        raise checkpoint.error(f"has no reward head, or lacks tensors, which would be random: {list_names(missing)}")
    if unknown := [name for name in report["unexpected_keys"] if not _UNUSED.match(name)]:
        remedy = "; its own code may, with --trust-remote-code" if hasattr(checkpoint.config, "auto_map") else ""
        raise checkpoint.error(f"has tensors that {type(model).__name__} does not use: {list_names(unknown)}{remedy}")
    model.config.use_cache = False
    return model.to(resources.device).eval()
