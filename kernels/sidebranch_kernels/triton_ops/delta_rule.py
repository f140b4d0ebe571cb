"""The gated delta rule: S = decay * S; S += βk(v - Sᵀk)ᵀ; y = Sᵀq / √key_dim, where q and k are scaled to unit length.

qkv: [rows, 2 * key_heads * key_dim + heads * value_dim]. log_decay, beta: [rows, heads], float32.
pool: [slots, heads, key_dim, value_dim], float32. Result: [rows, heads, value_dim].

A prefill processes a chunk of tokens at a time with matmuls (Yang et al. 2024, arXiv 2412.06464). The first kernel
computes the terms that do not depend on the state S, for all chunks in parallel. Each program of the second kernel runs
through one chain of dependent chunks, with some columns of one head's state in registers. That kernel is launched once
for each level of the token tree, so siblings run in parallel. A decode step uses a third kernel, which advances each
state by one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import DELTA_CHUNK, DELTA_LEVELS, StateLayout
from sidebranch_kernels.triton_ops.target import Tiling, chip, dot_block

_WIDE = Tiling(rows=DELTA_CHUNK, columns=64, warps=8, stages=1)
# The narrow tiling is used wherever the wide one would spill registers. That is in float32 on any GPU, and in any dtype
# on the GPUs below, whose tensor cores need both operands in registers.
_NARROW = Tiling(rows=DELTA_CHUNK, columns=16, warps=8, stages=1)
_NARROW_CHIPS = (80, 86, 87, 89, 120, 121)
# Programs launched beyond the minimum, since some chunks are only partly full. If there are still more chunks than
# programs, each program loops over several.
_SPARE_PROGRAMS = 32
_CHAINS_IN_FLIGHT = 64  # The most chains of chunks that run in parallel. With more, each program loops over several.


@triton.jit
def _unit(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + 1e-6)


@triton.jit
def _exact_dot(a: tl.tensor, b: tl.tensor, DTYPE: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """Returns total + a @ b to nearly float32's precision, by matmuls in DTYPE.

    For a 16-bit DTYPE, each float32 operand is split into a rounded value and its remainder. So the tensor cores do the
    work, and yet rounding errors do not build up in the recurrent state.
    """
    a_high, b_high = a.to(DTYPE), b.to(DTYPE)
    result = tl.dot(a_high, b_high, total, input_precision="ieee")
    if b.dtype != DTYPE:
        result = tl.dot(a_high, (b - b_high.to(tl.float32)).to(DTYPE), result)
    if a.dtype != DTYPE:
        result = tl.dot((a - a_high.to(tl.float32)).to(DTYPE), b_high, result)
    return result


@triton.jit
def _solve_chunks(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    solved: tl.tensor,
    scales: tl.tensor,
    chunks: tl.tensor,
    chunk_count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Computes the terms of each chunk that do not depend on the recurrent state.

    For each token and head, `solved` gets one row of each of two [CHUNK, CHUNK] matrices: the inverse of the chunk's
    triangular system, and its query-key scores. `scales` gets four decay and normalisation factors.
    """
    head, tokens, dims = tl.program_id(0) % HEADS, tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    i, j = tokens[:, None], tokens[None, :]
    for chunk in range(tl.program_id(0) // HEADS, tl.load(chunk_count), tl.num_programs(0) // HEADS):
        rows, inside = (tl.load(chunks + 4 * chunk) + tokens).to(tl.int64), tokens < tl.load(chunks + 4 * chunk + 1)
        entries = rows * HEADS + head
        queries = qkv + rows[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM) + dims
        queries += head // (HEADS // KEY_HEADS) * KEY_DIM
        k = tl.load(queries + KEY_HEADS * KEY_DIM, inside[:, None] & (dims < KEY_DIM), 0.0)
        k_scale = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + 1e-6)
        logs, rate = tl.load(log_decay + entries, inside, 0.0), tl.load(beta + entries, inside, 0.0)

        # The decay from token j to token i. Summing only the log-decays between them avoids the cancellation error of
        # subtracting two cumulative sums.
        terms = tl.where(i > j, logs[:, None], 0.0)
        between = tl.where(i >= j, tl.exp(tl.cumsum(terms, 0)), 0.0) * k_scale[None, :]
        q = tl.load(queries, inside[:, None] & (dims < KEY_DIM), 0.0)
        q_scale = tl.rsqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + 1e-6) * KEY_DIM**-0.5
        attention = tl.dot(q, tl.trans(k), input_precision="ieee") * between * q_scale[:, None]
        tl.store(solved + entries[:, None] * 2 * CHUNK + CHUNK + j, attention, inside[:, None])

        since_start = tl.exp(tl.cumsum(logs, 0))
        tl.store(scales + 4 * entries, since_start * q_scale, inside)
        tl.store(scales + 4 * entries + 1, since_start * k_scale, inside)
        tl.store(scales + 4 * entries + 2, tl.exp(tl.sum(terms, 0)) * k_scale, inside)
        tl.store(scales + 4 * entries + 3, since_start, inside)

        system = tl.dot(k, tl.trans(k), input_precision="ieee") * between * (rate * k_scale)[:, None]
        # Invert the unit lower-triangular system block by block, starting from 2 x 2 diagonal blocks and doubling their
        # size. This method is numerically stable.
        inverse = tl.where(i == j, 1.0, tl.where((i > j) & (i // 2 == j // 2), -system, 0.0))
        size = 2
        while size < CHUNK:
            corners = tl.where((i // size == j // size + 1) & (i // size % 2 == 1), system, 0.0)
            inverse -= _exact_dot(_exact_dot(inverse, corners, k.dtype), inverse, k.dtype)
            size *= 2
        tl.store(solved + entries[:, None] * 2 * CHUNK + j, inverse * rate[None, :], inside[:, None])


@triton.jit(do_not_specialize=["level"])
def _walk_chains(
    qkv: tl.tensor,
    solved: tl.tensor,
    scales: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    chains: tl.tensor,
    chain_count: tl.tensor,
    level: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Runs the chains of one tree level.

    The state is held transposed, as [COLUMNS, KEY_BLOCK]. Each matmul's result is then the next one's left operand, and
    stays in the same registers.
    """
    head, columns = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    tokens, dims = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    cells = (head * KEY_DIM + dims) * VALUE_DIM + columns
    in_state = (dims < KEY_DIM) & (columns < VALUE_DIM)
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    # disable_licm stops the compiler from computing all addresses before the loop, which would spill registers.
    for chain in tl.range(tl.program_id(0), tl.load(chain_count), tl.num_programs(0), disable_licm=True):
        state = tl.zeros((COLUMNS, KEY_BLOCK), tl.float32)
        first = tl.load(chains + 3 * chain)
        stop = tl.where(tl.load(chains + 3 * chain + 2) == level, tl.load(chains + 3 * chain + 1), first)
        for chunk in tl.range(first, stop, disable_licm=True):
            row, length = tl.load(chunks + 4 * chunk).to(tl.int64), tl.load(chunks + 4 * chunk + 1)
            source, target = tl.load(chunks + 4 * chunk + 2), tl.load(chunks + 4 * chunk + 3)
            if source >= 0:
                tl.debug_barrier()  # Other threads of this program may have saved that state.
                state = tl.load(pool + source.to(tl.int64) * (HEADS * KEY_DIM * VALUE_DIM) + cells, in_state, 0.0)
            inside, entry, inputs = tokens < length, row * HEADS + head, qkv + row * WIDTH
            queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + (tokens[:, None] * WIDTH + dims)
            in_key, in_value = inside[:, None] & (dims < KEY_DIM), inside[None, :] & (columns < VALUE_DIM)
            k = tl.load(queries + KEY_HEADS * KEY_DIM, in_key, 0.0)  # [CHUNK, KEY_BLOCK]
            values = inputs + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM

            factors = scales + 4 * entry + 4 * HEADS * tokens
            matrices = solved + entry * 2 * CHUNK + (tokens[None, :] * HEADS * 2 * CHUNK + tokens[:, None])
            recalled = _exact_dot(state, tl.trans(k), k.dtype) * tl.load(factors + 1, inside, 0.0)[None, :]
            y = _exact_dot(state, tl.trans(tl.load(queries, in_key, 0.0)), k.dtype)
            y *= tl.load(factors, inside, 0.0)[None, :]
            v = tl.load(values + (tokens[None, :] * WIDTH + columns), in_value, 0.0)  # [COLUMNS, CHUNK]
            updates = _exact_dot(v.to(tl.float32) - recalled, tl.load(matrices, inside[None, :], 0.0), k.dtype)
            y = _exact_dot(updates, tl.load(matrices + CHUNK, inside[None, :], 0.0), k.dtype, y)
            tl.store(out + entry * VALUE_DIM + (tokens[None, :] * HEADS * VALUE_DIM + columns), y, in_value)

            state *= tl.load(scales + 4 * (entry + (length - 1) * HEADS) + 3)
            state = _exact_dot(updates * tl.load(factors + 2, inside, 0.0)[None, :], k, k.dtype, state)
            if target >= 0:
                tl.store(pool + target.to(tl.int64) * (HEADS * KEY_DIM * VALUE_DIM) + cells, state, in_state)


@triton.jit
def _step_states(
    qkv: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    pool: tl.tensor,
    out: tl.tensor,
    previous: tl.tensor,
    targets: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, columns = tl.arange(0, KEY_BLOCK)[:, None], tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inputs, entry = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM), row * HEADS + head
    queries = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + dims
    q = _unit(tl.load(queries, dims < KEY_DIM, 0.0), 0) * KEY_DIM**-0.5
    k = _unit(tl.load(queries + KEY_HEADS * KEY_DIM, dims < KEY_DIM, 0.0), 0)
    v = tl.load(inputs + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
    cells, inside = pool + (head * KEY_DIM + dims) * VALUE_DIM + columns, (dims < KEY_DIM) & (columns < VALUE_DIM)
    source, target = -1 - tl.load(previous + row).to(tl.int64), tl.load(targets + row).to(tl.int64)
    state = tl.load(cells + source * (HEADS * KEY_DIM * VALUE_DIM), inside, 0.0) * tl.exp(tl.load(log_decay + entry))
    state += k * (tl.load(beta + entry) * (v.to(tl.float32) - tl.sum(state * k, 0, keep_dims=True)))
    if target >= 0:
        tl.store(cells + target * (HEADS * KEY_DIM * VALUE_DIM), state, inside)
    tl.store(out + entry * VALUE_DIM + columns, tl.sum(state * q, 0, keep_dims=True), columns < VALUE_DIM)


def gated_delta_rule(qkv: Tensor, log_decay: Tensor, beta: Tensor, pool: Tensor, layout: StateLayout) -> Tensor:
    """Applies the gated delta rule. In a prefill, output rows that belong to no chunk are left unwritten."""
    rows = len(qkv)
    _, heads, key_dim, value_dim = pool.shape
    tiling = _NARROW if qkv.element_size() == 4 or chip() in _NARROW_CHIPS else _WIDE
    sizes = (qkv.shape[1] - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim, dot_block(key_dim)
    out = qkv.new_empty(rows, heads, value_dim)
    strips = triton.cdiv(value_dim, tiling.columns)
    if (chunks := layout.chunks) is None:
        tensors = qkv, log_decay, beta, pool, out, layout.previous, layout.targets
        _step_states[(rows, heads, strips)](*tensors, *sizes, tiling.columns, **tiling.options)
        return out
    solved = beta.new_empty(rows, heads, 2, DELTA_CHUNK)
    scales = beta.new_empty(rows, heads, 4)
    programs = min(len(chunks.table), triton.cdiv(rows, DELTA_CHUNK) + _SPARE_PROGRAMS)
    _solve_chunks[(programs * heads,)](
        qkv, log_decay, beta, solved, scales, chunks.table, chunks.count, *sizes, DELTA_CHUNK, **tiling.options
    )
    for level in range(DELTA_LEVELS):  # The number of launches is fixed, so that one CUDA graph serves any tree.
        _walk_chains[(min(len(chunks.chains), _CHAINS_IN_FLIGHT), heads, strips)](
            *(qkv, solved, scales, pool, out, chunks.table, chunks.chains, chunks.chain_count, level),
            *(*sizes, DELTA_CHUNK, tiling.columns),
            **tiling.options,
        )
    return out
