"""Records how a model calls its attention, and checks that nothing else in the model mixes tokens.

Attention is replaced by a stub that mixes no tokens. Each row's output must then depend only on its own token and
position. The model is compared with itself and not with a reference, so the test is as strict in 16 bits as in 32.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sidebranch.errors import UnsupportedError
from sidebranch.models.hosted.hook import MaskRule, run_packed
from sidebranch_kernels import HeadShape

ROWS = 37  # The number of tokens in a test step, chosen to differ from any dimension of a model.
_MAX_POSITION = 1 << 21
_MAX_HEAD_DIM = 512
_SUPPORTED = ("scaling", "softcap", "s_aux")
# Attention kwargs that can be ignored: the mask already encodes them, or they do not affect attention.
_IGNORED = (
    *("sliding_window", "is_causal", "position_ids", "cache_position", "use_cache", "deterministic"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
)
_LOOKUPS = ("index", "gather", "scatter", "embedding")


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """The settings of one layer's attention. Queries, keys and values are padded to the largest of their head sizes."""

    shape: HeadShape
    value_dim: int
    query_scale: float  # Applied in addition to 1 / √head_dim.
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None  # [heads], in float32
    kv_layer: int  # The index of the KV cache layer. Calls that share keys and values have the same index.


@dataclass(frozen=True)
class Survey:
    calls: list[AttentionCall]
    reads_back: bool  # Whether the forward pass syncs with the host, which rules out CUDA graphs.


def probe_tokens(count: int, vocabulary: int, device: torch.device) -> Tensor:
    """Returns `count` seeded random token ids, avoiding both ends of the vocabulary, where special tokens lie."""
    generator = torch.Generator().manual_seed(0)
    top = min(vocabulary, 1024)
    return torch.randint(top // 4, top, (count,), generator=generator, device="cpu").to(device)


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns each row's relative error, with NaN as infinite."""
    errors: Tensor = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf, torch.inf)


def survey(backbone: Any, longest: int) -> Survey:
    """Describes the model's attention calls. Raises `UnsupportedError` if prefixes up to `longest` cannot be shared."""
    table = backbone.get_input_embeddings().weight
    longest = min(longest, _MAX_POSITION)
    tokens = probe_tokens(ROWS, len(table), table.device)
    near = torch.arange(ROWS, device=table.device) % longest
    far = torch.cat([near[:-1], near.new_full((1,), longest - 1)])
    run_packed(backbone, tokens, near, _AttentionStub())  # Warm up, so that one-time setup is not traced below.
    with _Tracer(_has_grouped_kernel(table)) as tracer:
        hidden = run_packed(backbone, tokens, near, stub := _AttentionStub())
    if not stub.seen:
        raise UnsupportedError("it does not use transformers' attention interface")
    if tracer.counts_rows:
        raise UnsupportedError("it computes with a token's index, and not with its position")
    tolerance = 1e-5 if table.dtype == torch.float32 else 2 * torch.finfo(table.dtype).eps
    reversed_rows = run_packed(backbone, tokens.flip(0), near.flip(0), _AttentionStub()).flip(0)
    if row_errors(reversed_rows, hidden).max() > tolerance:
        raise UnsupportedError("it mixes tokens outside its attention, or ignores their positions")
    # Moving one token can change how an MoE groups the others, and so their rounding. So compare the median error.
    beside_far = run_packed(backbone, tokens, far, _AttentionStub())
    if row_errors(beside_far[:-1], hidden[:-1]).median() > tolerance:
        raise UnsupportedError("its tokens' values depend on the length of their sequence")
    return Survey(_describe(stub.seen, longest), tracer.reads_back)


class _AttentionStub:
    def __init__(self) -> None:
        self.seen: list[tuple[Tensor, Tensor, Tensor, Any, dict[str, Any]]] = []

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, keywords: dict[str, Any]) -> Tensor:
        if not (q.dim() == 3 and len(q) == len(k) == len(v) == ROWS and k.shape[1] == v.shape[1]):
            raise UnsupportedError("its attention does not get one query, key and value for each token")
        self.seen.append((q, k, v, mask, keywords))
        k, v = (each[:, :, None].expand(-1, -1, q.shape[1] // each.shape[1], -1).flatten(1, 2) for each in (k, v))
        return v + F.pad((q + k).tanh(), (0, v.shape[2] - q.shape[2]))


class _Tracer(TorchDispatchMode):
    """Traces a forward pass, to detect host syncs and any use of the row index as a position.

    An `arange` over the rows that flows into a float tensor is taken as a position, which packing would break.
    """

    def __init__(self, has_grouped_kernel: bool) -> None:
        super().__init__()
        self._has_grouped_kernel = has_grouped_kernel
        self.counts_rows = self.reads_back = False
        self._indices: dict[int, Tensor] = {}  # Tensors derived from the row index, held so that `id` stays unique.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        inputs, outputs = (
            [each for each in tree_leaves(tree) if isinstance(each, Tensor)] for tree in ((args, kwargs), result)
        )
        is_lookup = any(word in name for word in _LOOKUPS)
        is_count = name == "arange" and result.numel() == ROWS
        if is_count or (not is_lookup and any(id(each) in self._indices for each in inputs)):
            self.counts_rows |= any(each.is_floating_point() for each in outputs)
            self._indices |= {id(each): each for each in outputs}
        has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags
        self.reads_back |= (
            torch.Tag.data_dependent_output in func.tags
            or (any(each.dtype == torch.bool for each in inputs[1:]) if is_lookup else has_dynamic_shape)
            or name == "lift_fresh"  # The op behind `torch.tensor`, which copies from the host.
            or ("grouped_mm" in name and not (name == "_grouped_mm" and self._has_grouped_kernel))
            or len({each.device for each in (*inputs, *outputs) if each.dim()}) > 1
        )
        return result


def _has_grouped_kernel(x: Tensor) -> bool:
    """Returns whether torch's grouped matmul is one kernel for this device and dtype, and not a host loop."""
    return x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _describe(seen: list[tuple[Tensor, Tensor, Tensor, Any, dict[str, Any]]], longest: int) -> list[AttentionCall]:
    calls = []
    windows = dict[int, int | None]()
    kv_layers = dict[object, int]()
    for q, k, v, mask, keywords in seen:
        given = {name for name, value in keywords.items() if isinstance(value, Tensor) or value}
        if unknown := given.difference(_SUPPORTED, _IGNORED):
            raise UnsupportedError(f"its attention takes {', '.join(sorted(unknown))}, which ours does not")
        if not isinstance(sinks := keywords.get("s_aux"), torch.nn.Parameter | None):
            raise UnsupportedError("its attention sinks are not fixed weights")
        if (head_dim := max(q.shape[2], v.shape[2])) > _MAX_HEAD_DIM:
            raise UnsupportedError(f"its heads are wider than {_MAX_HEAD_DIM}")
        if id(mask) not in windows:
            windows[id(mask)] = _find_window(mask, longest)
        calls.append(
            AttentionCall(
                HeadShape(q.shape[1], k.shape[1], head_dim),
                v.shape[2],
                float(keywords.get("scaling") or q.shape[2] ** -0.5) * head_dim**0.5,
                windows[id(mask)],
                keywords.get("softcap") or None,
                None if sinks is None else sinks.detach().float(),
                kv_layers.setdefault((k.data_ptr(), k.shape, v.data_ptr(), v.shape), len(kv_layers)),
            )
        )
    return calls


def _find_window(mask: Any, longest: int) -> int | None:
    """Returns the sliding window, or None. Evaluating the mask function up to `longest` also exposes chunked masks."""
    if not isinstance(mask, MaskRule):
        raise UnsupportedError("it builds its own attention mask")
    keys = torch.arange(longest, device="cpu")

    def seen_by(position: int) -> Tensor:
        return mask.sees(keys[0], keys[0], keys[position], keys).expand(longest)

    window = int(seen_by(longest - 1).sum())
    for position in {0, 1, window - 1, window, *(longest * 2**step // 3**step for step in range(30))}:
        if 0 <= position < longest and not seen_by(position).equal((keys <= position) & (keys > position - window)):
            raise UnsupportedError("its attention is neither causal nor a sliding window")
    return window if window < longest else None
