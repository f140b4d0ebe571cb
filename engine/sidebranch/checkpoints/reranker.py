"""Reads yes/no rerankers: language models that score a query and a document by logit("yes") - logit("no").

Some use the logit of "yes" alone.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.embedder import (
    default_prompt,
    module_kinds,
    read_module_config,
    read_transformer_options,
)
from sidebranch.checkpoints.head_layouts import find_head, has_reward_head, logit_head
from sidebranch.checkpoints.heads import Head, Label
from sidebranch.checkpoints.origins import is_from_openrlhf, is_from_trl, is_trained_here, published_name
from sidebranch.checkpoints.tensors import SCORE

_QWEN3 = re.compile(r"Qwen3-Reranker", re.IGNORECASE)
# The input format that Qwen3-Reranker was trained on. Its tokenizer ships the chat model's template instead.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content }}\n<Query>: {{ messages[1].content }}\n<Document>: {{ messages[2].content }}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_SUPPORTED = ("transformer_task", "modality_config", "module_output_name", "max_seq_length", "unpad_inputs")


@dataclass(frozen=True)
class Reranker:
    head: Head
    tokens: Sequence[int]  # The ids of "yes" and, if used, "no". Empty for a reranker saved as a classifier.
    instruction: str  # Sent as a system message, unless empty.
    template: str | None = None  # None means the tokenizer's template.
    variables: dict[str, Any] = field(default_factory=dict)
    adds_generation_prompt: bool = False
    max_length: int | None = None


def is_converted_reranker(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is a Qwen3-Reranker converted to a classifier and not then fine-tuned on chats."""
    if not _QWEN3.search(name := published_name(checkpoint)) or SCORE not in checkpoint.shapes:
        return False
    if is_trained_here(checkpoint) or is_from_openrlhf(checkpoint):
        return False
    return name.lower().endswith("seq-cls") or not is_from_trl(checkpoint)


def read_reranker(checkpoint: Checkpoint, label: Label | None = None) -> Reranker | None:
    """Describes a reranker, known by its `LogitScore` module or by its name. Returns None for any other model."""
    if is_converted_reranker(checkpoint):
        return Reranker(find_head(checkpoint, label), (), _QWEN3_INSTRUCTION, _QWEN3_TEMPLATE)
    if label is not None or has_reward_head(checkpoint):
        return None
    modules = checkpoint.read_json("modules.json")
    with checkpoint.reading("its sentence-transformers files"):
        if "LogitScore" in module_kinds(modules or ()):
            return _from_modules(checkpoint, modules)
    if not _QWEN3.search(published_name(checkpoint)):
        return None
    vocabulary = checkpoint.tokenizer.get_vocab()
    tokens = [vocabulary.get("yes"), vocabulary.get("no")]
    return Reranker(logit_head(checkpoint, tokens, "yes or no"), tokens, _QWEN3_INSTRUCTION, _QWEN3_TEMPLATE)


def _from_modules(checkpoint: Checkpoint, modules: list[dict[str, Any]]) -> Reranker:
    if (kinds := module_kinds(modules)) != ["Transformer", "LogitScore"]:
        raise checkpoint.error(f"its modules are {', '.join(kinds)}; a reranker's must be Transformer, LogitScore")
    options = read_transformer_options(checkpoint)
    general = checkpoint.read_json("config_sentence_transformers.json")
    processing = dict(options.pop("processing_kwargs", None) or {})
    variables = dict(processing.pop("chat_template", {}))
    if unsupported := [*processing, *(key for key in options if options[key] and key not in _SUPPORTED)]:
        raise checkpoint.error(f"its sentence-transformers option {unsupported[0]} is not supported")
    if "message" not in options.get("modality_config", ()):
        raise checkpoint.error("is a reranker with no chat template for its query and document, which is not supported")
    score = read_module_config(checkpoint, modules[1])
    tokens = [score["true_token_id"], *([] if score.get("false_token_id") is None else [score["false_token_id"]])]
    variables.pop("restore_suffix", None)  # Our truncation always keeps the template's ending.
    return Reranker(
        logit_head(checkpoint, tokens, "yes or no"),
        tokens,
        instruction=default_prompt(general or {}),
        adds_generation_prompt=bool(variables.pop("add_generation_prompt", False)),
        variables=variables,
        max_length=options.get("max_seq_length"),
    )
