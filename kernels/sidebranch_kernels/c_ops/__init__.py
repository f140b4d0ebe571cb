"""The CPU backend on x86 Linux. Activations are in float32, and weights and KV may be in bfloat16."""

from sidebranch_kernels.c_ops.attention import decode_attention, packed_attention, tile_rows, tree_attention
from sidebranch_kernels.c_ops.float8 import add_rms_norm_float8, gated_activation_float8, linear_float8, pack_float8
from sidebranch_kernels.c_ops.heads import head_linear, mlp_head, reward_head, token_log_prob
from sidebranch_kernels.c_ops.matmul import add_lora, linear, linear_gated, linear_gelu, linear_into, pack_weight
from sidebranch_kernels.c_ops.recurrent import gated_delta_rule, tree_convolution
from sidebranch_kernels.c_ops.rowwise import (
    add_layer_norm,
    add_rms_norm,
    gated_activation,
    pool_embedding,
    rope_kv_write,
)
from sidebranch_kernels.c_ops.sampling import sample
from sidebranch_kernels.torch_ops import combine_experts, group_by_expert, packed_tile_rows, quantise, segment_size

__all__ = [
    "add_layer_norm",
    "add_lora",
    "add_rms_norm",
    "add_rms_norm_float8",
    "combine_experts",
    "decode_attention",
    "gated_activation",
    "gated_activation_float8",
    "gated_delta_rule",
    "group_by_expert",
    "head_linear",
    "linear",
    "linear_float8",
    "linear_gated",
    "linear_gelu",
    "linear_into",
    "mlp_head",
    "pack_float8",
    "pack_weight",
    "packed_attention",
    "packed_tile_rows",
    "pool_embedding",
    "quantise",
    "reward_head",
    "rope_kv_write",
    "sample",
    "segment_size",
    "tile_rows",
    "token_log_prob",
    "tree_attention",
    "tree_convolution",
]
