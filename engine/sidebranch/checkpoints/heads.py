"""Reward heads: their weights, what they compute, and how the user's choice of label weighs their outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints import gating
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.errors import InputError

LinearOp = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # The signature of F.linear.

Label = str | int | Mapping[str | int, float] | Sequence[float]


def activate(x: Tensor, name: str) -> Tensor:
    """Applies an activation.

    On a CPU, the rounding of torch's GELU and SiLU depends on an element's position in the tensor, so in float32 they
    are computed from their formulas instead.
    """
    # In 16 bits, every step of the formula would add a rounding error.
    is_spelled_out = x.is_cpu and x.dtype == torch.float32
    if is_spelled_out and name == "gelu":
        return x.mul(0.5**0.5).erf_().add_(1).mul_(x).mul_(0.5)
    activated: Tensor = x / (-x).exp_().add_(1) if is_spelled_out and name == "silu" else getattr(F, name)(x)
    return activated


@dataclass(frozen=True)
class Head:
    """A reward head: linear layers in float32, with an activation between them. The first output is the score."""

    layers: tuple[tuple[Tensor, Tensor | None], ...]  # each a weight, [outputs, inputs], and its bias
    activation: str = "relu"
    pad_id: int | None = None  # If set, the head reads the last token that is not padding.
    parts: tuple[str, ...] = ()  # the names of the outputs that follow the score
    tensors: frozenset[str] = frozenset()  # the names of the checkpoint's tensors that the head was built from
    tokens: tuple[int, ...] = ()  # If set, the score is the logit of tokens[0], minus that of tokens[1] if given.

    def to(self, device: torch.device) -> "Head":
        return replace(self, layers=tuple((w.to(device), None if b is None else b.to(device)) for w, b in self.layers))

    def apply(self, hidden: Tensor, linear: LinearOp = F.linear) -> Tensor:
        """Maps [rows, hidden] in float32 to [rows, outputs]."""
        for layer in self.layers[:-1]:
            hidden = activate(linear(hidden, *layer), self.activation)
        return linear(hidden, *self.layers[-1])

    def score_only(self) -> "Head":
        """Returns the head with only its first output, the score."""
        weight, bias = self.layers[-1]
        return replace(self, layers=(*self.layers[:-1], (weight[:1], None if bias is None else bias[:1])), parts=())


@dataclass(frozen=True, kw_only=True)
class GatedHead(Head):
    """ArmoRM's head. Outputs each objective's reward, followed by the gate's weight for each objective.

    The score is the dot product of the rewards at the response's end and the weights at the prompt's end.
    """

    gate: Head
    temperature: float
    transform: Tensor  # [objectives, objectives]; maps the gate's probabilities to weights.

    def to(self, device: torch.device) -> "Head":
        moved = Head.to(self, device).layers
        return replace(self, layers=moved, gate=self.gate.to(device), transform=self.transform.to(device))

    def apply(self, hidden: Tensor, linear: LinearOp = F.linear) -> Tensor:
        """Maps [rows, hidden] in float32 to [rows, 2 * objectives]."""
        weights = linear((self.gate.apply(hidden, linear) / self.temperature).softmax(-1), self.transform, None)
        return torch.cat([Head.apply(self, hidden, linear), weights], 1)


@dataclass(frozen=True, kw_only=True)
class NormedHead(Head):
    """ModernBERT's head: a dense layer, its activation and a layer norm, before the classifier."""

    dense: Head
    norm: Head  # A single layer that holds the norm's weight and bias.
    eps: float

    def to(self, device: torch.device) -> "Head":
        return replace(
            self, layers=Head.to(self, device).layers, dense=self.dense.to(device), norm=self.norm.to(device)
        )

    def apply(self, hidden: Tensor, linear: LinearOp = F.linear) -> Tensor:
        hidden = F.layer_norm(
            activate(self.dense.apply(hidden, linear), self.activation),
            hidden.shape[1:],
            *self.norm.layers[0],
            self.eps,
        )
        return Head.apply(self, hidden, linear)


def label_names(checkpoint: Checkpoint, count: int) -> list[str]:
    named = checkpoint.config.id2label or {}
    has_names = len(set(named.values())) == count
    if gating.is_gated(checkpoint) and count == len(gating.OBJECTIVES) and not (has_names and named[0] != "LABEL_0"):
        return list(gating.OBJECTIVES)
    return [str(named.get(index, index)) if has_names else f"LABEL_{index}" for index in range(count)]


def mix_labels(checkpoint: Checkpoint, count: int, label: Label | None) -> tuple[Tensor, tuple[str, ...]]:
    """Returns the matrix that maps a head's `count` outputs to the score and its parts, and the parts' names.

    The score is the sum of the outputs, weighted as `label` asks. The parts are the unweighted outputs, and a head with
    one output has none. The matrix is [1 + parts, count], in float64.
    """
    names = label_names(checkpoint, count)
    if label is None and count > 1:
        raise checkpoint.error(
            f"its head has {count} labels: {', '.join(names)[:300]}. Pick one with --label NAME, or weigh them with "
            "--label NAME=WEIGHT,... (in Python, label=...)"
        )
    if isinstance(label, Sequence) and not isinstance(label, str):
        if len(label) != count:
            raise InputError(f"label has {len(label)} weights, but the head has {count} labels: {', '.join(names)}")
        label = dict(enumerate(label))
    weights: dict[int, float] = {}
    for key, weight in label.items() if isinstance(label, Mapping) else [(0 if label is None else label, 1.0)]:
        if isinstance(weight, bool) or not isinstance(weight, int | float) or not math.isfinite(weight):
            raise InputError(f"the weight of the label {key!r} must be a finite number, not {weight!r}")
        if (index := _index_of(key, names)) in weights:
            raise InputError(f"label has {names[index]} twice")
        weights[index] = weight
    if not any(weights.values()):
        raise InputError("label needs a weight that is not 0")
    score = torch.tensor([[weights.get(index, 0) for index in range(count)]], dtype=torch.float64, device="cpu")
    return (score, ()) if count == 1 else (torch.cat([score, torch.diag(score.new_ones(count))]), tuple(names))


def _index_of(key: object, names: list[str]) -> int:
    """Returns a label's index. Text is tried as a name first, in any letter case, and only then as a number."""
    folded = [name.casefold() for name in names]
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, str) and folded.count(key.strip().casefold()) == 1:
        return folded.index(key.strip().casefold())
    if str(key).strip() in map(str, range(len(names))):
        return int(str(key))
    raise InputError(f"unknown label {key!r}; the head has {', '.join(names)}, or their numbers from 0")
