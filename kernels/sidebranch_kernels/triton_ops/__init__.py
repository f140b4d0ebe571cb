"""The Triton kernels. Lengths are passed at run time, so a new batch shape triggers no recompilation."""

from sidebranch_kernels.triton_ops.activation import gated_activation
from sidebranch_kernels.triton_ops.attention import tile_rows, tree_attention
from sidebranch_kernels.triton_ops.convolution import tree_convolution
from sidebranch_kernels.triton_ops.decode_attention import decode_attention, segment_size
from sidebranch_kernels.triton_ops.delta_rule import gated_delta_rule
from sidebranch_kernels.triton_ops.experts import combine_experts, group_by_expert
from sidebranch_kernels.triton_ops.float8 import gated_activation_float8, linear_float8, pack_float8, quantise
from sidebranch_kernels.triton_ops.head import reward_head
from sidebranch_kernels.triton_ops.layer_norm import add_layer_norm
from sidebranch_kernels.triton_ops.log_prob import token_log_prob, top_log_probs
from sidebranch_kernels.triton_ops.lora import add_lora
from sidebranch_kernels.triton_ops.matmul import (
    head_linear,
    linear,
    linear_gated,
    linear_gelu,
    linear_into,
    pack_weight,
)
from sidebranch_kernels.triton_ops.mlp_head import mlp_head
from sidebranch_kernels.triton_ops.norm import add_rms_norm, add_rms_norm_float8
from sidebranch_kernels.triton_ops.packed_attention import packed_attention, packed_tile_rows
from sidebranch_kernels.triton_ops.pool_embedding import pool_embedding
from sidebranch_kernels.triton_ops.rope import rope_kv_write
from sidebranch_kernels.triton_ops.sample import sample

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
    "top_log_probs",
    "tree_attention",
    "tree_convolution",
]
