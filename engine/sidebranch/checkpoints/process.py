"""Tells a process reward model's layout, and reads its head, whose one output is the logit of a step being right."""

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.head_layouts import read_layers
from sidebranch.checkpoints.heads import Head

_CLASSES = {"Qwen2ForProcessRewardModel": "qwen", "Qwen2ForPrmModel": "skywork"}
# Each has the head's modules, and the weights of its outputs. A softmax of two classes is the sigmoid of their gap.
_HEADS = {"qwen": (["score.0", "score.2"], [-1, 1]), "skywork": (["v_head.summary"], [1]), "trl": (["score"], [-1, 1])}


def detect_layout(checkpoint: Checkpoint) -> str | None:
    """Returns a process reward model's layout, or None. Two layouts are plain language models, and go undetected."""
    for name in checkpoint.config.architectures or ():
        if (
            name.endswith("ForTokenClassification")
            and checkpoint.shapes.get(f"{_token_head(checkpoint)}.weight", (0,))[0] == 2
        ):
            return "trl"
        if name in _CLASSES:
            return _CLASSES[name]
    return None


def _token_head(checkpoint: Checkpoint) -> str:
    return "classifier" if "classifier.weight" in checkpoint.shapes else "score"


def read_step_head(checkpoint: Checkpoint, layout: str) -> Head:
    (modules, weights), found = _HEADS[layout], checkpoint.shapes
    modules = [_token_head(checkpoint)] if layout == "trl" else modules
    if found.get(f"{modules[-1]}.weight", (0,))[0] != len(weights):
        raise checkpoint.error(f"has no {modules[-1]} with {len(weights)} output(s), which the {layout} layout needs")
    has_bias = layout != "trl" or f"{modules[0]}.bias" in found
    return read_layers(checkpoint, {name: name for name in found}, modules, weights, has_bias).score_only()
