"""The CPU backend in float32 on x86 Linux: C for what every layer runs, and the PyTorch references for the rest."""

from sidebranch_kernels.c_ops.attention import decode_attention, packed_attention, tile_rows, tree_attention
from sidebranch_kernels.c_ops.matmul import linear, linear_gelu, pack_weight
from sidebranch_kernels.c_ops.recurrent import gated_delta_rule, tree_convolution
from sidebranch_kernels.c_ops.rowwise import add_layer_norm, add_rms_norm, gated_activation, rope_kv_write
from sidebranch_kernels.torch_ops import (
    add_lora,
    mlp_head,
    packed_tile_rows,
    pool_embedding,
    reward_head,
    sample,
    segment_size,
    token_log_prob,
)

__all__ = [
    "add_layer_norm",
    "add_lora",
    "add_rms_norm",
    "decode_attention",
    "gated_activation",
    "gated_delta_rule",
    "linear",
    "linear_gelu",
    "mlp_head",
    "pack_weight",
    "packed_attention",
    "packed_tile_rows",
    "pool_embedding",
    "reward_head",
    "rope_kv_write",
    "sample",
    "segment_size",
    "tile_rows",
    "token_log_prob",
    "tree_attention",
    "tree_convolution",
]
