"""Feed-forward layers. Each maps [rows, hidden] to [rows, hidden]."""

from dataclasses import dataclass

from torch import Tensor

from sidebranch.errors import UnsupportedError
from sidebranch.models.layers.linear import Linear
from sidebranch.models.layers.module import Module
from sidebranch_kernels import Float8, RowAdapters

_SILUS = ("silu", "swish")
_TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new")


def is_gelu(activation: str) -> bool:
    """Returns whether a config's activation is GELU's tanh approximation, and not SiLU. Any other is refused."""
    if activation not in (*_SILUS, *_TANH_GELUS):
        raise UnsupportedError(f"hidden_act {str(activation)!r} is not supported")
    return activation in _TANH_GELUS


@dataclass
class GatedMLP(Module):
    """Computes down(activation(gate(x)) * up(x))."""

    name: str
    hidden: int
    intermediate: int
    gelu: bool  # in place of SiLU
    has_bias: bool = False

    def __post_init__(self) -> None:
        widths = {f"{self.name}.gate_proj": self.intermediate, f"{self.name}.up_proj": self.intermediate}
        self.gate_up = Linear(widths, self.hidden, self.has_bias, is_gated=True)
        self.down = Linear({f"{self.name}.down_proj": self.hidden}, self.intermediate, self.has_bias)

    def __call__(self, x: Tensor | Float8, adapters: RowAdapters | None) -> Tensor:
        return self.down(self.activations(x, adapters), adapters)

    def activations(self, x: Tensor | Float8, adapters: RowAdapters | None) -> Tensor | Float8:
        """Returns the down projection's input, [rows, intermediate]."""
        if self.down.takes_float8 and isinstance(self.gate_up.weight, Float8):
            return self.ops.gated_activation_float8(self.gate_up(x, adapters), self.gelu)
        return self.gate_up.gated(x, self.gelu, adapters)


@dataclass
class GeluMLP(Module):
    """Computes down(gelu(up(x))), with the exact GELU and with biases."""

    up_name: str
    down_name: str
    hidden: int
    intermediate: int

    def __post_init__(self) -> None:
        self.up = Linear({self.up_name: self.intermediate}, self.hidden, has_bias=True)
        self.down = Linear({self.down_name: self.hidden}, self.intermediate, has_bias=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up.gelu(x))
