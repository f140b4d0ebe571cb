"""Models with recurrent layers train on transformers' own layers, one sequence at a time.

Those layers would run on from one packed sequence into the next, and our kernels for them have no gradients.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_MAPPING
from transformers.modeling_layers import GenericForSequenceClassification

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.pretrained import load_language_model
from sidebranch.models.hosted.recurrent import RECURRENT_LAYER_TYPES

# These are the large linear layers. Routed experts are not among them.
LORA_TARGETS = r".*\.([qkvo]_proj|(gate|up|down|in|out)_proj|in_proj_(qkv|z|qkvz)|w[123])"


def is_hybrid(checkpoint: Checkpoint) -> bool:
    """Says whether the model has recurrent layers. A quantised one does not count, since it cannot be trained."""
    return checkpoint.text_config.model_type in RECURRENT_LAYER_TYPES and not checkpoint.is_quantised


def read_tensors(checkpoint: Checkpoint, predicts: bool, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the text model's tensors, by the names that its class gives them."""
    heads = [name for name in checkpoint.shapes if not name.startswith("model.")]
    model = load_language_model(checkpoint, predicts, heads, torch.device("cpu"), dtype, must_merge=True)
    tensors = model.get_decoder().state_dict(prefix="model.")
    if predicts and not checkpoint.text_config.tie_word_embeddings:
        tensors |= model.get_output_embeddings().state_dict(prefix="lm_head.")
    return {name: tensor.clone() for name, tensor in tensors.items()}  # They may be mapped from the files.


def classifier_class(config: Any) -> Any:
    """Returns the usual classifier for a family that transformers has none for, such as LFM2."""
    base = MODEL_MAPPING[type(config)].__base__
    name = base.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
    return type(name, (GenericForSequenceClassification, base), {"config_class": type(config)})
