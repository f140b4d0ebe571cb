"""The layout of ArmoRM (Wang et al. 2024).

A linear layer gives a reward for each objective at the end of the response. A gating MLP reads the end of the prompt,
and gives the objectives' weights. The score is the weighted sum.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.tensors import Shapes
from sidebranch.errors import InputError

CLASS = "LlamaForRewardModelWithGating"
REGRESSION = "regression_layer"
TRANSFORM = "reward_transform_matrix"
SCALE = "gating.logit_scale"
# The gating MLP reads the hidden state at the first token of this marker's last occurrence. The marker leaves out the
# newlines that follow it, since they may be tokenised together with the start of the response.
MARKER = "<|eot_id|><|start_header_id|>assistant<|end_header_id|>"

# The published config does not name the outputs, so these names come from the model card, in order.
OBJECTIVES = (
    *(f"helpsteer-{name}" for name in ("helpfulness", "correctness", "coherence", "complexity", "verbosity")),
    *(f"ultrafeedback-{name}" for name in ("overall_score", "instruction_following", "truthfulness", "honesty")),
    *("ultrafeedback-helpfulness", "beavertails-is_safe", "prometheus-score"),
    *("argilla-overall_quality", "argilla-judge_lm"),
    *(f"code-{name}" for name in ("complexity", "style", "explanation", "instruction-following", "readability")),
)


def is_gated(checkpoint: Checkpoint) -> bool:
    return CLASS in (checkpoint.config.architectures or ())


def gate_modules(checkpoint: Checkpoint) -> list[str]:
    return [f"gating.layers.{index}" for index in range(getattr(checkpoint.config, "gating_n_hidden", 3) + 1)]


def gate_shapes(checkpoint: Checkpoint, objectives: int) -> Shapes:
    """Returns the expected shapes of the head's tensors, other than the regression layer's, from the config."""
    config = checkpoint.config
    modules = gate_modules(checkpoint)
    widths = [config.hidden_size, *[getattr(config, "gating_hidden_dim", 1024)] * (len(modules) - 1), objectives]
    shapes: Shapes = {TRANSFORM: (objectives, objectives), SCALE: (1,)}
    for module, inputs, outputs in zip(modules, widths, widths[1:], strict=False):
        shapes |= {f"{module}.weight": (outputs, inputs), f"{module}.bias": (outputs,)}
    return shapes


def marker_ids(checkpoint: Checkpoint) -> list[int]:
    return list(checkpoint.tokenizer.backend_tokenizer.encode(MARKER, add_special_tokens=False).ids)


def gate_position(ids: NDArray[np.int32], marker: list[int]) -> int:
    if len(ids) >= len(marker) and (found := (sliding_window_view(ids, len(marker)) == marker).all(1)).any():
        return int(np.flatnonzero(found)[-1])
    raise InputError(f"ArmoRM's gate reads the prompt at {MARKER!r}, which this text lacks; use its chat template")


def weigh(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns the score, which is the weighted sum of the objectives' rewards, followed by those rewards.

    `values`, [2, 2 * objectives], is a `GatedHead`'s output at the end of the prompt and at the end of the response.
    """
    (_, weights), (rewards, _) = values.reshape(2, 2, -1)
    return np.concatenate([[weights @ rewards], rewards])
