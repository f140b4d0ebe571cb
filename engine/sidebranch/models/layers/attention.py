"""A decoder's causal attention over the KV pool, and an encoder's attention within each packed sequence."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sidebranch.checkpoints.tensors import Shapes
from sidebranch.errors import ModelError
from sidebranch.models.layers.linear import Linear
from sidebranch.models.layers.module import Module, WeightLoader
from sidebranch_kernels import DecodeLayout, Float8, HeadShape, LayerKV, PackedLayout, RowAdapters, TreeLayout


def read_head_shape(config: Any) -> HeadShape:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return HeadShape(config.num_attention_heads, config.num_key_value_heads, head_dim)


def read_window(config: Any, index: int) -> int | None:
    """Returns the sliding window of one layer, for a config that says in `layer_types` which layers have one."""
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


@dataclass
class QKNorm(Module):
    """The weights of an RMS norm on each query and key head. The RoPE kernel applies them."""

    name: str  # The name of the attention layer.
    head_dim: int
    eps: float

    def shapes(self) -> Shapes:
        return {f"{self.name}.q_norm.weight": (self.head_dim,), f"{self.name}.k_norm.weight": (self.head_dim,)}

    def read_weights(self, loader: WeightLoader) -> None:
        self.weight = loader.read(*self.shapes()).view(2, self.head_dim)


@dataclass
class Attention(Module):
    """Grouped-query attention with RoPE.

    `write_kv` and `attend` are separate, because the last layer writes KV for every row, but attends only for the rows
    whose output is requested.
    """

    name: str
    hidden: int
    shape: HeadShape
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: QKNorm | None = None
    window: int | None = None
    query_scale: float = 1.0  # Applied in addition to 1 / √head_dim.
    soft_cap: float | None = None

    def __post_init__(self) -> None:
        name = self.name
        heads = self.shape.heads
        kv_heads = self.shape.kv_heads
        head_dim = self.shape.head_dim
        # Reject shapes for which a kernel would leave part of its output unwritten.
        if kv_heads < 1 or heads % kv_heads:
            raise ModelError(f"its {heads} heads cannot be shared evenly among {kv_heads} KV heads")
        if head_dim % 2:
            raise ModelError(f"head_dim must be even, not {head_dim}")
        if self.window is not None and self.window < 1:
            raise ModelError("sliding_window must be at least 1")
        q_width = heads * head_dim
        kv_width = kv_heads * head_dim
        widths = {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Linear(widths, self.hidden, self.qkv_bias)
        self.output = Linear({f"{name}.o_proj": self.hidden}, q_width, self.output_bias)

    def write_kv(
        self, x: Tensor | Float8, cos: Tensor, sin: Tensor, kv: LayerKV, slots: Tensor, adapters: RowAdapters | None
    ) -> Tensor:
        """Writes the KV of `x`, [rows, hidden], to `slots`. Returns its queries, [rows, heads, head_dim]."""
        norms, eps = (self.qk_norm.weight, self.qk_norm.eps) if self.qk_norm else (None, 0.0)
        q = self.ops.rope_kv_write(self.qkv(x, adapters), cos, sin, norms, eps, kv, slots)
        if self.query_scale != 1:
            q *= self.query_scale
        return q

    def attend(self, q: Tensor, kv: LayerKV, layout: TreeLayout | DecodeLayout) -> Tensor:
        """Returns the attention output for `q`, [rows, heads * head_dim], before the output projection."""
        if isinstance(layout, DecodeLayout):
            attended = self.ops.decode_attention(q, kv, layout, self.window, self.soft_cap)
        else:
            attended = self.ops.tree_attention(q, kv, layout, self.window, self.soft_cap)
        return attended.flatten(1)


@dataclass
class EncoderAttention(Module):
    """Bidirectional attention. The caller applies the output projection, which the last layer skips for most rows."""

    qkv_names: tuple[str, str, str]
    output_name: str
    hidden: int
    heads: int

    def __post_init__(self) -> None:
        self.shape = HeadShape(self.heads, self.heads, self.hidden // self.heads)
        self.qkv = Linear(dict.fromkeys(self.qkv_names, self.hidden), self.hidden, has_bias=True)
        self.output = Linear({self.output_name: self.hidden}, self.hidden, has_bias=True)

    def attend(self, x: Tensor, layout: PackedLayout, bias: Tensor | None) -> Tensor:
        """Attends within each sequence: [rows, hidden] to [rows, hidden]. `bias` is any relative position bias."""
        return self.ops.packed_attention(self.qkv(x), self.shape, layout, bias)


class DistanceBias(Module):
    """A bias on the attention scores that depends on a key's position minus its query's. A family fills in `table`."""

    table: Tensor  # [heads, 2 * reach + 1], float32, for the distances from -reach to reach
