"""A mean-pooling embedder on ONNX Runtime in float32, with as many threads as torch has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModel

from sidebranch.benchmark.baselines.scoring import load_model
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.planning.request import Floats

_INPUTS = ["input_ids", "attention_mask"]


class _Exported(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids, attention_mask).last_hidden_state


def onnx_encoders(checkpoint: Checkpoint, folder: Path) -> dict[str, Callable[..., Floats]]:
    """Returns one encoder for the graph as it is exported, and one after ONNX Runtime's fusions for BERT."""
    tokenizer, model = checkpoint.tokenizer, load_model(AutoModel, checkpoint, attn_implementation="eager")
    sample = tokenizer(["a b c", "d"], padding=True, return_tensors="pt")
    plain, fused = str(folder / "plain.onnx"), str(folder / "fused.onnx")
    torch.onnx.export(
        _Exported(model).eval(),
        tuple(sample[name] for name in _INPUTS),
        plain,
        dynamo=False,
        input_names=_INPUTS,
        output_names=["hidden"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in (*_INPUTS, "hidden")},
    )
    optimize_model(plain, "bert", model.config.num_attention_heads, model.config.hidden_size).save_model_to_file(fused)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Spinning would slow whoever runs next.

    def encode(session: Any, texts: list[str], batch_size: int) -> Floats:
        """Returns unit embeddings, [texts, hidden]."""
        sequences = tokenizer(texts, truncation=True, max_length=256)["input_ids"]
        order = np.argsort([len(ids) for ids in sequences])
        embeddings = np.empty((len(texts), model.config.hidden_size), np.float32)
        for batch in np.array_split(order, range(batch_size, len(order), batch_size)):
            padded = tokenizer.pad({"input_ids": [sequences[index] for index in batch]}, return_tensors="np")
            [hidden] = session.run(None, dict(padded))
            embeddings[batch] = np.einsum("blh,bl->bh", hidden, padded["attention_mask"].astype(np.float32))
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        return embeddings

    files = {"exported": plain, "fused": fused}
    return {graph: partial(encode, onnxruntime.InferenceSession(file, options)) for graph, file in files.items()}
