"""A stand-in for torch's FlashAttention operator, which exists only for CUDA, so that `varlen_attn` runs on a CPU."""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right


@cache
def install() -> torch.library.Library:
    """Registers the stand-in for the rest of this process."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    return library


def _forward(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
    """Refuses what the CUDA kernel refuses. Like it, aligns the causal mask with each sequence's last key."""
    query_starts, key_starts, most_queries, most_keys, _, is_causal, _ = arguments
    if q.dtype not in (torch.float16, torch.bfloat16) or q.shape[2] > 256 or q.shape[2] % 8:
        raise RuntimeError("FlashAttention takes 16-bit heads, of a multiple of 8 values up to 256")
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert is_causal
    assert options.get("window_size_left") in (None, -1)
    out = torch.full_like(q, torch.nan)
    for rows, slots in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        # Each is [heads, length, head_dim].
        queries, keys, values = (
            x[slice(*span)].transpose(0, 1).float() for x, span in ((q, rows), (k, slots), (v, slots))
        )
        assert queries.shape[1] <= most_queries
        assert keys.shape[1] <= most_keys
        mask = causal_lower_right(queries.shape[1], keys.shape[1])._materialize()
        out[slice(*rows)] = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True).transpose(0, 1)
    return out, *(q.new_empty(0) for _ in range(4))
