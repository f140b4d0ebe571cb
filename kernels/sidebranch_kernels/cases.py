"""Seeded inputs for every operation, and the comparison of a backend with the PyTorch references on them.

The first-use self-check, the tests and the GPU check all use these cases.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sidebranch_kernels import torch_ops
from sidebranch_kernels.interface import (
    FLOAT8_ALIGNMENT,
    Chunks,
    DecodeLayout,
    Float8,
    HeadShape,
    KernelSet,
    LayerKV,
    Lora,
    PackedLayout,
    RowAdapters,
    SamplingRule,
    StateLayout,
    TreeLayout,
)

# The largest error allowed in any row, relative to that row's norm, against the reference in float32.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}

_EPS = 1e-5
# The test tree for attention, as (position of the fork, total length) for each branch. It includes a cached prefix,
# query tiles that straddle forks, and one-token branches.
_BRANCHES = ((21, 150), (150, 151), (70, 135), (71, 73), (3, 4), (0, 37))
# The test decode step: each row's position, and the spans of keys that the rows attend to. A span is (first row, row
# count, start position, stop position, index of the partial result).
_POSITIONS = (90, 75, 140, 71, 0, 33)
_SPANS = (
    *((0, 4, 0, 70, 0), (0, 2, 70, 75, 1), (0, 1, 75, 91, 2), (1, 1, 75, 76, 15), (2, 1, 70, 128, 3)),
    *((2, 1, 128, 141, 4), (3, 1, 70, 72, 1), (4, 1, 0, 1, 0), (5, 1, 0, 34, 7)),
)
# The delta rule's test chunks, as (length, slot of the initial state, slot to save the final state to). Some start from
# a state saved in the same step, and some from a state saved in an earlier step.
_CHUNKS = (
    *((32, 0, -1), (19, -1, 3), (1, -1, 4), (2, -1, -1)),
    *((1, 1, 6), (32, -1, -1), (5, 2, -1), (1, 0, 7)),
    *((1, 3, 5), (17, 4, 9), (3, 9, 10), (2, 10, 11), (4, 11, -1), (1, 11, -1)),
)
# The chains that those chunks form, as (first chunk, stop, level in the tree).
_CHAINS = ((0, 4, 0), (4, 6, 0), (6, 7, 0), (7, 8, 0), (8, 9, 1), (9, 10, 1), (10, 11, 2), (11, 14, 3))
_STATE_SLOTS = 12


@dataclass(frozen=True)
class Sizes:
    """The sizes and options that a case is run with."""

    attention: HeadShape
    hidden: int
    intermediate: int
    vocabulary: int
    window: int | None = None
    soft_cap: float | None = None
    qk_norm: bool = False
    rows: int = 5
    rank: int = 24
    sinks: bool = False
    delta: tuple[int, int, int, int] = (1, 2, 24, 40)  # key heads, value heads, key_dim and value_dim
    channels: int = 72  # the convolution's channels
    taps: int = 4
    experts: tuple[int, int] = (6, 3)  # how many experts there are, and how many each token uses


@dataclass(frozen=True)
class Draw:
    """Makes random tensors with values that the dtype `rounding` holds exactly.

    A 16-bit kernel and its float32 reference can therefore be given identical inputs.
    """

    device: torch.device
    dtype: torch.dtype
    rounding: torch.dtype
    generator: torch.Generator

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32) * scale
        return values.to(self.rounding).to(self.device, self.dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device="cpu", dtype=torch.int32).to(self.device)

    def indices(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def _add_rms_norm(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Runs the norm alone as a hosted model does, and then with a native model's float32 residual."""
    x, residual = draw.normal(sizes.rows, sizes.hidden), draw.normal(sizes.rows, sizes.hidden).float()
    weight = draw.normal(sizes.hidden)
    alone = ops.add_rms_norm(None, x, weight, _EPS)
    added = [ops.add_rms_norm(x, residual, weight.float(), _EPS, dtype) for dtype in (draw.dtype, torch.float32)]
    return [alone, *added, residual, x]


def _rope_kv_write(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    shape = sizes.attention
    rows = sizes.rows
    pool = draw.normal(2, 3 * rows, shape.kv_heads, shape.head_dim)
    kv = LayerKV(pool[0].clone(), pool[1].clone(), scratch_slots=rows, layer_offset=rows)
    cos, sin = (draw.normal(rows, shape.head_dim // 2).float() for _ in range(2))
    norms = draw.normal(2, shape.head_dim) if sizes.qk_norm else None
    slots = draw.permutation(2 * rows)[:rows]
    return [ops.rope_kv_write(draw.normal(rows, shape.qkv_width), cos, sin, norms, _EPS, kv, slots), kv.keys, kv.values]


def tree_inputs(ops: KernelSet, shape: HeadShape, draw: Draw) -> tuple[Tensor, LayerKV, TreeLayout]:
    """Returns the inputs for a small ragged tree on scattered slots. Every slot off the tree holds NaN."""
    free = draw.permutation(400).tolist()
    tile_rows = ops.tile_rows(shape, draw.dtype)
    path = [free.pop() for _ in range(_BRANCHES[0][0])]
    runs: list[list[int]] = []
    tiles: list[list[int]] = []
    paths: list[int] = []
    rows = 0
    for fork, length in _BRANCHES:
        path = path[:fork] + [free.pop() for _ in range(length - fork)]
        position = fork
        while position < length:  # Fill every query tile completely, however few keys its runs share.
            if not rows % tile_rows:
                tiles.append([len(runs), len(runs), position + 1])
            taken = min(tile_rows - rows % tile_rows, length - position)
            runs.append([rows, taken, position, len(paths)])
            tiles[-1][1:] = len(runs), min(tiles[-1][2], fork if position == fork else length)
            rows = rows + taken
            position = position + taken
        paths += path
    layout = TreeLayout(draw.indices(runs), draw.indices(tiles[::-1]), draw.indices([len(tiles)]), draw.indices(paths))
    kv = _pool(shape, draw, scratch_slots=200, written=paths)
    return draw.normal(rows, shape.heads, shape.head_dim, scale=2.0), kv, layout


def decode_inputs(ops: KernelSet, shape: HeadShape, draw: Draw) -> tuple[Tensor, LayerKV, DecodeLayout]:
    """Returns decode inputs for sequences with nested shared prefixes, on scattered KV slots. Unused slots hold NaN."""
    free = draw.permutation(400).tolist()
    most_rows, _ = ops.segment_size(shape, draw.dtype)
    segments: list[list[int]] = []
    paths: list[int] = []
    for row, rows, start, stop, part in _SPANS:
        for first in range(row, row + rows, most_rows):
            segments.append([first, min(most_rows, row + rows - first), start, stop, len(paths) - start, part])
        paths += [free.pop() for _ in range(start, stop)]
    count = draw.indices([len(segments)])
    positions = draw.indices(list(_POSITIONS))
    layout = DecodeLayout(draw.indices(segments), count, positions, draw.indices(paths))
    kv = _pool(shape, draw, scratch_slots=0, written=paths)
    return draw.normal(len(_POSITIONS), shape.heads, shape.head_dim, scale=2.0), kv, layout


def _pool(shape: HeadShape, draw: Draw, scratch_slots: int, written: list[int]) -> LayerKV:
    keys, values = (draw.normal(600, shape.kv_heads, shape.head_dim) for _ in range(2))
    kv = LayerKV(keys, values, scratch_slots, layer_offset=200)
    unused = torch.ones(600, dtype=torch.bool, device=draw.device)
    unused.index_fill_(0, kv.rows(draw.indices(written)).long(), False)
    keys[unused] = values[unused] = torch.nan
    return kv


def _options(sizes: Sizes, draw: Draw) -> tuple[int | None, float | None, Tensor | None]:
    return sizes.window, sizes.soft_cap, draw.normal(sizes.attention.heads, scale=3.0).float() if sizes.sinks else None


def _tree_attention(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    return [ops.tree_attention(*tree_inputs(ops, sizes.attention, draw), *_options(sizes, draw))]


def _decode_attention(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    return [ops.decode_attention(*decode_inputs(ops, sizes.attention, draw), *_options(sizes, draw))]


def _state_layouts(draw: Draw) -> list[StateLayout]:
    """Returns the layouts of a prefill and of a decode step.

    Some decode rows overwrite the state that they read, some save to another slot, and one saves nothing.
    """
    previous: list[int] = []
    targets: list[int] = []
    table = []
    for length, source, target in _CHUNKS:
        table.append([row := len(previous), length, source, target])
        first = row - 1 if source < 0 else targets.index(source) if source in targets else -1 - source
        previous += [first, *range(row, row + length - 1)]
        targets += [-1] * (length - 1) + [target]
    chains = draw.indices(list(map(list, _CHAINS)))
    chunks = Chunks(draw.indices(table), draw.indices([len(table)]), chains, draw.indices([len(chains)]))
    decode = StateLayout(-1 - draw.indices([3, 4, 4, 0, 6]), draw.indices([3, 8, 1, -1, 6]))
    return [StateLayout(draw.indices(previous), draw.indices(targets), chunks), decode]


def _tree_convolution(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    pool = draw.normal(_STATE_SLOTS, sizes.taps - 1, sizes.channels)
    weight = draw.normal(sizes.taps, sizes.channels)
    results = [
        ops.tree_convolution(draw.normal(len(layout.previous), sizes.channels), weight.float(), pool, layout, silu)
        for layout, silu in zip(_state_layouts(draw), (True, False), strict=True)
    ]
    return [*results, pool]


def _gated_delta_rule(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Uses similar keys and mostly slow decays, so that a chunk's tokens depend strongly on each other."""
    key_heads, heads, key_dim, value_dim = sizes.delta
    pool = draw.normal(_STATE_SLOTS, heads, key_dim, value_dim).float()
    results = []
    for layout in _state_layouts(draw):
        rows = len(layout.previous)
        qkv = torch.cat([draw.normal(rows, 2 * key_heads * key_dim).abs(), draw.normal(rows, heads * value_dim)], 1)
        log_decay = -(2 * draw.normal(rows, heads).float() - 3).exp()
        beta = draw.normal(rows, heads).float().sigmoid()
        results.append(ops.gated_delta_rule(qkv, log_decay, beta, pool, layout).flatten(1))
    return [*results, pool.flatten(2)]


def _combine_experts(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Also covers `group_by_expert`. Expert 1 gets no tokens, and some go to an expert on another device."""
    experts, top_k = sizes.experts
    choices = (draw.permutation(sizes.rows * top_k).long() * 7 % (experts + 1)).view(sizes.rows, top_k)
    choices[:, 0] %= experts
    choices.masked_fill_(choices == 1, 0)
    grouped, places, ends = ops.group_by_expert(draw.normal(sizes.rows, sizes.hidden), choices, experts)
    used = int(ends[-1])
    outputs = draw.normal(len(grouped), sizes.hidden)
    outputs[used:] = torch.nan  # A grouped matmul leaves these rows unwritten.
    combined = ops.combine_experts(outputs, places, draw.normal(sizes.rows, top_k))
    return [grouped[:used], ends[None].float(), combined]


def _add_lora(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Runs with the adapters interleaved as in a decode step, and then in runs as in a prefill."""
    rows = sizes.rows + 70
    width = sizes.hidden
    outputs = sizes.attention.qkv_width
    rank = sizes.rank
    lora = Lora(draw.normal(3, rank, width, scale=width**-0.5), draw.normal(3, outputs, rank, scale=rank**-0.5))
    x = draw.normal(rows, width)
    results = [draw.normal(rows, outputs), draw.normal(rows, outputs)]
    for y, ids in zip(
        results, (draw.permutation(rows) % 4, draw.indices([3] * 30 + [1] * 33 + [0] * (rows - 63))), strict=True
    ):
        ops.add_lora(y, x, lora, RowAdapters(ids))
    return results


def _sample(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Returns the sampled tokens as one-hot rows, so that a token that differs from the reference is a large error."""
    rows = min(sizes.rows, 16)
    logits = draw.normal(rows, sizes.vocabulary, scale=2.0)
    seen = (draw.normal(rows, sizes.vocabulary) > 0).byte()
    keys = (draw.permutation(rows) - 8) * 123456789
    batch_indices = draw.permutation(rows)
    tokens = [
        ops.sample(logits, SamplingRule(), keys, None, batch_indices),
        ops.sample(logits, SamplingRule(0.8), keys, None, batch_indices),
        ops.sample(logits, SamplingRule(1.3, top_p=0.4, repetition_penalty=1.5), keys, seen, batch_indices),
    ]
    return [(torch.cat(tokens)[:, None] == torch.arange(sizes.vocabulary, device=draw.device)).float()]


def _gated_activation(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    return [
        ops.gated_activation(draw.normal(sizes.rows, 2 * sizes.intermediate, scale=3.0), gelu) for gelu in (False, True)
    ]


def _reward_head(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    x, residual = draw.normal(sizes.rows + 3, sizes.hidden), draw.normal(sizes.rows + 3, sizes.hidden).float()
    rows = draw.permutation(sizes.rows + 3)[: sizes.rows]
    norm = draw.normal(sizes.hidden).float()
    heads = [draw.normal(labels, sizes.hidden).float() for labels in (1, 3)]
    return [ops.reward_head(x, residual, rows, norm, _EPS, head).flatten() for head in heads]


def _mlp_head(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    x, residual = draw.normal(sizes.rows + 20, sizes.hidden), draw.normal(sizes.rows + 20, sizes.hidden).float()
    rows = draw.permutation(sizes.rows + 20)[3:]
    norm = draw.normal(sizes.hidden).float()
    width = sizes.hidden // 2 + 1
    dense = draw.normal(width, sizes.hidden, scale=sizes.hidden**-0.5).float()
    bias = draw.normal(width).float()
    out = draw.normal(2, width).float()
    return [ops.mlp_head(x, residual, rows, norm, _EPS, dense, bias, out, relu).flatten() for relu in (False, True)]


def _log_prob_inputs(sizes: Sizes, draw: Draw) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    hidden = draw.normal(sizes.rows, sizes.hidden)
    lm_head = draw.normal(sizes.vocabulary, sizes.hidden, scale=3 * sizes.hidden**-0.5)
    rows = draw.permutation(2 * sizes.rows) // 2  # Each row serves two targets.
    targets = (draw.permutation(2 * sizes.rows) * 7919 - 1) % sizes.vocabulary
    return hidden, lm_head, rows, targets


def _token_log_prob(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    return [ops.token_log_prob(*_log_prob_inputs(sizes, draw), sizes.soft_cap)[:, None]]


def _top_log_probs(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Compares the ids by their logits, since rounding may swap two tokens that nearly tie."""
    hidden, lm_head, rows, targets = _log_prob_inputs(sizes, draw)
    k = min(20, sizes.vocabulary)
    values, top_values, top_ids = ops.top_log_probs(hidden, lm_head, rows, targets, k, sizes.soft_cap, 1.25)
    return [values[:, None], top_values, (lm_head[top_ids].float() * hidden[:, None].float()).sum(2)]


def _add_layer_norm(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    x, residual = draw.normal(sizes.rows, sizes.hidden), draw.normal(sizes.rows, sizes.hidden).abs().float()
    weight, bias = (draw.normal(sizes.hidden).float() for _ in range(2))
    return list(ops.add_layer_norm(x, residual, weight, bias, _EPS))


def _packed_attention(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    shape = replace(sizes.attention, kv_heads=sizes.attention.heads)
    tiles = []
    rows = 0
    size = ops.packed_tile_rows(shape, draw.dtype)
    for length in (67, 1, 5, 5):
        tiles += [[rows + start, min(size, length - start), start, length] for start in range(0, length, size)]
        rows += length
    qkv = draw.normal(rows, shape.qkv_width)
    layout = PackedLayout(draw.indices(tiles[::-1]), draw.indices([len(tiles)]))
    biases = (None, draw.normal(shape.heads, 41).float())
    return [ops.packed_attention(qkv, shape, layout, bias, sizes.window) for bias in biases]


def _pool_embedding(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    spans = draw.indices([[3, 140], [149, 150], [0, 1], [1, 7], [1, 7]])
    return [ops.pool_embedding(draw.normal(150, sizes.hidden).abs().float(), spans)]


def _rounded_away(found: Float8, exact: Tensor) -> Tensor:
    """Returns |exact| plus the size of each value's rounding error.

    Near a tie, two correct kernels may round in opposite directions. Their values then differ by a whole FP8 step, but
    their errors have the same size.
    """
    return exact.abs() + (found.dequantised() - exact).abs()


def _quantise(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Quantises rows of very different sizes. Then checks which of four rows stay finite: NaN, infinity, 0 and 1."""
    x = draw.normal(sizes.rows, sizes.attention.heads * sizes.attention.head_dim)
    x[::2] *= 1024
    special = draw.normal(4, x.shape[1]).mul_(0)
    special[:, 1] = special.new_tensor([torch.nan, torch.inf, 0, 1])
    is_finite = ops.quantise(special).dequantised().isfinite().all(1)
    return [_rounded_away(ops.quantise(x), x.float()), is_finite.float()]


def _add_rms_norm_float8(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    update, residual = draw.normal(sizes.rows, sizes.hidden), draw.normal(sizes.rows, sizes.hidden).float()
    weight = draw.normal(sizes.hidden).float()
    results = []
    for x in (None, update):
        exact = torch_ops.add_rms_norm(x, residual.clone(), weight, _EPS)
        results.append(_rounded_away(ops.add_rms_norm_float8(x, residual, weight, _EPS), exact))
    return [*results, residual]


def _gated_activation_float8(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    gate_up = draw.normal(sizes.rows, 2 * sizes.intermediate, scale=3.0)
    return [
        _rounded_away(ops.gated_activation_float8(gate_up, gelu), torch_ops.gated_activation(gate_up.float(), gelu))
        for gelu in (False, True)
    ]


def _linear_float8(ops: KernelSet, sizes: Sizes, draw: Draw) -> list[Tensor]:
    """Runs with few rows and with many, since torch has different kernels for them."""
    inputs = sizes.hidden + -sizes.hidden % FLOAT8_ALIGNMENT
    outputs = 17 * FLOAT8_ALIGNMENT
    weight = ops.pack_float8(torch_ops.quantise(draw.normal(outputs, inputs, scale=inputs**-0.5)))
    return [
        ops.linear_float8(torch_ops.quantise(draw.normal(rows, inputs)), weight, bias, draw.dtype)
        for rows, bias in ((sizes.rows, None), (sizes.rows + 300, draw.normal(outputs)))
    ]


Case = Callable[[KernelSet, Sizes, Draw], list[Tensor]]
CASES: dict[str, Case] = {
    "add_rms_norm": _add_rms_norm,
    "rope_kv_write": _rope_kv_write,
    "tree_attention": _tree_attention,
    "gated_activation": _gated_activation,
    "reward_head": _reward_head,
    "token_log_prob": _token_log_prob,
    "top_log_probs": _top_log_probs,
    "mlp_head": _mlp_head,
    "decode_attention": _decode_attention,
    "tree_convolution": _tree_convolution,
    "gated_delta_rule": _gated_delta_rule,
    "combine_experts": _combine_experts,
    "add_lora": _add_lora,
    "sample": _sample,
    "add_layer_norm": _add_layer_norm,
    "packed_attention": _packed_attention,
    "pool_embedding": _pool_embedding,
}
# On a GPU, these need FP8 hardware, and run only in bfloat16.
FLOAT8_CASES: dict[str, Case] = {
    "quantise": _quantise,
    "add_rms_norm_float8": _add_rms_norm_float8,
    "gated_activation_float8": _gated_activation_float8,
    "linear_float8": _linear_float8,
}


def error_against_reference(name: str, ops: KernelSet, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> float:
    """Returns the worst relative error of any row, with NaN counted as infinite.

    The reference runs on the CPU in float32, where the GPU's TF32 setting cannot affect it.
    """
    draw = Draw(device, dtype, dtype, torch.Generator().manual_seed(0))
    exact = replace(draw, device=torch.device("cpu"), dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    case = (CASES | FLOAT8_CASES)[name]
    errors = []
    for actual, expected in zip(case(ops, sizes, draw), case(torch_ops, sizes, exact), strict=True):
        relative = (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
        errors.append(float(relative.nan_to_num(torch.inf, torch.inf).max()))
    return max(errors)


def cpu_kernels_agree(ops: KernelSet, dtype: torch.dtype) -> bool:
    """Compares the matmul and attention with their references, since their code differs most between processors.

    The widths suit AMX. Activations are in float32, and the weight and the KV hold bfloat16 values.
    """
    draw = Draw(torch.device("cpu"), torch.float32, torch.bfloat16, torch.Generator().manual_seed(0))
    x = draw.normal(40, 320) * 1.001  # The factor gives x all the bits of float32.
    weight = draw.normal(100, 320)
    q, kv, layout = tree_inputs(ops, HeadShape(3, 1, 64), draw)
    stored = replace(kv, keys=kv.keys.to(dtype), values=kv.values.to(dtype))
    # A trainer's autocast and matmul precision leave float64 alone.
    exact = replace(kv, keys=kv.keys.double(), values=kv.values.double())
    results = [
        (ops.linear(x, ops.pack_weight(weight.bfloat16(), dtype)), x.double() @ weight.double().T),
        (ops.tree_attention(q, stored, layout), torch_ops.tree_attention(q.double(), exact, layout)),
    ]
    errors = [((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() for found, expected in results]
    return all(error <= TOLERANCE[dtype] for error in errors)
