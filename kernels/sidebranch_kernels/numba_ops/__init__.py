"""The CPU backend, compiled by Numba. Activations are in float32, and weights and KV may be in bfloat16."""

from ..torch_ops import add_layer_norm, combine_experts, group_by_expert, packed_tile_rows, segment_size, tile_rows
from ..torch_ops.float8 import add_rms_norm_float8, quantise
from .attention import packed_attention, tree_attention
from .attention import tree_attention as decode_attention
from .heads import head_linear, mlp_head, reward_head, token_log_prob, top_log_probs
from .lora import add_lora
from .matmul import linear, linear_float8, linear_gated, linear_gelu, linear_into, pack_float8, pack_weight
from .recurrent import gated_delta_rule, tree_convolution
from .rowwise import add_rms_norm, gated_activation, gated_activation_float8, pool_embedding, rope_kv_write
from .sampling import sample
