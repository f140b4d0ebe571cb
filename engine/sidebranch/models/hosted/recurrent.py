"""Runs the recurrent layers of hybrid models with prefix sharing, using transformers' projections and our kernels."""

from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.errors import UnsupportedError
from sidebranch.models.model import States, StateShape
from sidebranch_kernels import KernelSet

# The hybrid model types, each with the `layer_types` entry that marks its recurrent layers.
RECURRENT_LAYER_TYPES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "linear_attention"),
    **dict.fromkeys(("lfm2", "lfm2_moe"), "conv"),
}
# The current step's recurrent states. While it is None, as during the checks in `survey.py`, a recurrent layer treats
# each token on its own.
STATES = ContextVar[States | None]("states", default=None)


def replace_recurrent_layers(backbone: Any, ops: KernelSet) -> list[StateShape]:
    """Patches the recurrent layers to use our kernels, and returns the shapes of the states that they keep."""
    if backbone.config.model_type not in RECURRENT_LAYER_TYPES:
        return []
    shapes: list[StateShape] = []
    for layer in backbone.modules():
        for suffix, kind in (("GatedDeltaNet", _GatedDeltaNet), ("ShortConv", _ShortConvolution)):
            if type(layer).__name__.endswith(suffix):
                layer.forward = replacement = kind(layer, ops, len(shapes))
                shapes += replacement.state_shapes
    # In older versions of transformers, this method syncs with the host to read the mask.
    if hasattr(backbone, "_update_linear_attn_mask"):
        backbone._update_linear_attn_mask = lambda *_: None
    backbone.register_forward_pre_hook(_hide_padding_mask, with_kwargs=True)
    return shapes


def _hide_padding_mask(backbone: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """Adds a dimension to the mask. transformers would sync with the host to check a 2D mask for padding."""
    return arguments, keywords | {"attention_mask": keywords["attention_mask"][None]}


class _RecurrentLayer(ABC):
    def __init__(self, layer: Any, convolution: Any, ops: KernelSet, first_pool: int) -> None:
        self._layer = layer
        self._ops = ops
        self._first_pool = first_pool
        self._weight = convolution.weight[:, 0].flip(1).T.float().contiguous()  # [width, channels], newest first
        width, channels = self._weight.shape
        if width < 2:
            raise UnsupportedError("its convolution has a width of 1")
        self.state_shapes = [StateShape((width - 1, channels), convolution.weight.dtype)]

    def __call__(self, hidden_states: Tensor, **_: Any) -> Tensor:
        y: Tensor = self._layer.out_proj(self._mix(hidden_states[0])[None])
        return y

    @abstractmethod
    def _mix(self, x: Tensor) -> Tensor:
        """Maps [rows, hidden] to the input of the output projection."""

    def _convolve(self, x: Tensor, silu: bool) -> Tensor:
        if (states := STATES.get()) is None:
            return x
        return self._ops.tree_convolution(x, self._weight, states.pools[self._first_pool], states.layout, silu)


class _ShortConvolution(_RecurrentLayer):
    """LFM2's layer: a convolution between two gates."""

    def __init__(self, layer: Any, ops: KernelSet, first_pool: int) -> None:
        super().__init__(layer, layer.conv, ops, first_pool)

    def _mix(self, x: Tensor) -> Tensor:
        input_gate, output_gate, x = self._layer.in_proj(x).chunk(3, 1)
        y = self._convolve(input_gate * x, silu=False)
        bias = self._layer.conv.bias
        return (y if bias is None else y.add_(bias)).mul_(output_gate)


class _GatedDeltaNet(_RecurrentLayer):
    """The layer of Qwen3.5 and Qwen3-Next: a convolution, the gated delta rule, and a gated norm on each head."""

    def __init__(self, layer: Any, ops: KernelSet, first_pool: int) -> None:
        if layer.activation not in ("silu", "swish"):
            raise UnsupportedError(f"its convolution's activation is {layer.activation!r}")
        super().__init__(layer, layer.conv1d, ops, first_pool)
        self._decay_rates = -layer.A_log.float().exp()
        self.state_shapes.append(StateShape((layer.num_v_heads, layer.head_k_dim, layer.head_v_dim), torch.float32))

    def _mix(self, x: Tensor) -> Tensor:
        layer = self._layer
        qkv, gate, beta, step = self._project(x)
        qkv = self._convolve(qkv, silu=True)
        if states := STATES.get():
            log_decay = self._decay_rates * F.softplus(step.float() + layer.dt_bias)
            pool = self._first_pool + 1
            y = self._ops.gated_delta_rule(qkv, log_decay, beta.float().sigmoid(), states.pools[pool], states.layout)
        else:
            y = qkv[:, -layer.value_dim :].contiguous()
        y = self._ops.add_rms_norm(None, y.view(-1, layer.head_v_dim), layer.norm.weight, layer.layer_norm_epsilon)
        return y.view_as(gate).mul_(F.silu(gate, inplace=True))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns qkv, gate, beta and the time step. Qwen3-Next has two fused projections, grouped by key head."""
        layer = self._layer
        if not hasattr(layer, "in_proj_qkvz"):
            return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
        groups = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x[None]), layer.in_proj_ba(x[None]))
        q, k, v, gate, beta, step = (each.reshape(len(x), -1) for each in groups)
        return torch.cat([q, k, v], 1), gate, beta.contiguous(), step.contiguous()
