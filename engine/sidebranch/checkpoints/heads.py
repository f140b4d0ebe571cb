"""Reward heads: their weights, and what they compute."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

LinearOp = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # It takes what F.linear does.


def activate(x: Tensor, name: str) -> Tensor:
    """On a CPU, torch's GELU and SiLU round an element by its place in the tensor, and these forms do not."""
    is_spelled_out = x.is_cpu and x.dtype == torch.float32  # In 16 bits, each operation would round again.
    if is_spelled_out and name == "gelu":
        return x.mul(0.5**0.5).erf_().add_(1).mul_(x).mul_(0.5)
    activated: Tensor = x / (-x).exp_().add_(1) if is_spelled_out and name == "silu" else getattr(F, name)(x)
    return activated


@dataclass(frozen=True)
class Head:
    """A reward head: linear layers in float32, with an activation between them. The first output is the score."""

    layers: tuple[tuple[Tensor, Tensor | None], ...]  # each a weight, [outputs, inputs], and its bias
    activation: str = "relu"
    pad_id: int | None = None  # If this is set, the head reads the last token that is not this one.
    parts: tuple[str, ...] = ()  # the names of any further outputs
    tensors: frozenset[str] = frozenset()  # the names of the checkpoint's tensors that it was made from
    tokens: tuple[int, ...] = ()  # If it has any, it is the first one's logit less any second's.

    def to(self, device: torch.device) -> "Head":
        return replace(self, layers=tuple((w.to(device), None if b is None else b.to(device)) for w, b in self.layers))

    def apply(self, hidden: Tensor, linear: LinearOp = F.linear) -> Tensor:
        """Maps [rows, hidden] in float32 to [rows, outputs]."""
        for layer in self.layers[:-1]:
            hidden = activate(linear(hidden, *layer), self.activation)
        return linear(hidden, *self.layers[-1])

    def score_only(self) -> "Head":
        """Returns the head without its parts."""
        weight, bias = self.layers[-1]
        return replace(self, layers=(*self.layers[:-1], (weight[:1], None if bias is None else bias[:1])), parts=())


@dataclass(frozen=True, kw_only=True)
class GatedHead(Head):
    """ArmoRM's head. At each position it gives the objectives' rewards, and then the weights that the gate gives them.

    The score is the product of the response's rewards with the prompt's weights, so it takes two positions.
    """

    gate: Head
    temperature: float
    transform: Tensor  # [objectives, objectives]; it maps the gate's probabilities to weights.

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
    norm: Head  # Its one layer has the norm's weight and bias.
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
