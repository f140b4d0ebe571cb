"""Finds how a model turns its last hidden states into logits, so that we can compute them for chosen tokens only."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.pretrained import has_unmerged_lora
from sidebranch.errors import UnsupportedError
from sidebranch.models.hosted.survey import row_errors

_ALIGNMENT = 16
_HUGE = 1e9


@dataclass(frozen=True)
class LogitRule:
    """How a model computes its logits: logits = cap · tanh(scale · (hidden · tableᵀ) ÷ cap).

    `table` is the LM head's weight. Any bias is an extra column of `table`, which `features` pairs with a constant.
    """

    table: Tensor  # [vocabulary, width]
    scale: float
    bias_scale: float
    cap: float | None

    def features(self, hidden: Tensor) -> Tensor:
        """Scales the hidden states and pads them for the bias column: [rows, hidden] to [rows, width]."""
        scaled = (hidden if self.scale == 1 else hidden * self.scale).to(self.table.dtype)
        return F.pad(scaled, (0, self.table.shape[1] - hidden.shape[1]), value=self.bias_scale)

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)

    def as_head(self, head: Head, hidden: int) -> Head:
        """Fills in the weights of a head whose score is one token's logit minus another's."""
        if self.cap is not None:
            raise UnsupportedError("its logits are soft-capped, so their difference is no linear head")
        rows = self.table[list(head.tokens)].float()
        row = rows[:1] - rows[1:].sum(0)
        return replace(head, layers=((row[:, :hidden] * self.scale, row[:, hidden:].sum(1) * self.bias_scale),))


def find_logit_rule(model: Any, tokens: Tensor, hidden: Tensor) -> LogitRule:
    """Measures the scale and soft cap that the model applies to its logits. `hidden` is its output for `tokens`.

    A hook replaces the LM head's output with a wide range of values, which exposes a cap that real logits never reach.
    """
    layer = model.get_output_embeddings()
    taken = list[Tensor]()
    if has_unmerged_lora(layer):
        raise UnsupportedError("its LM head has a LoRA that is too small to merge in 16 bits")

    def swap(module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        ramp = torch.linspace(-100, 100, output.shape[-1], device=output.device).expand(output.shape).clone()
        ramp[0, 0, :2] = ramp.new_tensor([2**-10, _HUGE])
        taken.extend([inputs[0][0], output[0], ramp[0].clone()])
        return ramp

    with layer.register_forward_hook(swap):
        logits = model(input_ids=tokens[None]).logits[0].float()
    features, output, ramp = taken
    after = _snap_to_one(float(logits[0, 0]) * 2**10)
    top = float(logits[0, 1])
    before = _snap_to_one(float((features.double() * hidden).sum() / hidden.double().square().sum()))
    rule = LogitRule(_read_table(layer, hidden), before * after, after, top if top < _HUGE * after / 2 else None)
    tolerance = max(1e-5, 4 * torch.finfo(hidden.dtype).eps)
    predicted = F.linear(rule.features(hidden), rule.table)
    if logits.shape != ramp.shape or row_errors(rule.capped(ramp * after), logits).max() > 1e-5:
        raise UnsupportedError("it changes its logits in a way that is neither a scale nor a soft cap")
    if row_errors(predicted, output.float() * after).max() > tolerance:
        raise UnsupportedError("its logits are not a linear function of its last hidden states")
    return rule


def _snap_to_one(scale: float) -> float:
    """Rounds a measured scale of almost 1 to exactly 1, so that the multiplication can be skipped."""
    return 1.0 if abs(scale - 1) < 1e-6 else scale


def _read_table(layer: Any, hidden: Tensor) -> Tensor:
    """Returns the LM head's weight, with any bias appended. A quantised head is read by applying it to the identity."""
    width = hidden.shape[1]
    bias = layer(hidden.new_zeros(1, width))
    if type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter and "forward" not in vars(layer):
        table: Tensor = layer.weight.detach().to(hidden.dtype)
    else:
        table = (layer(torch.eye(width, dtype=hidden.dtype, device=hidden.device)) - bias).T.contiguous()
    return torch.cat([table, F.pad(bias.T, (0, _ALIGNMENT - 1))], 1) if bias.any() else table
