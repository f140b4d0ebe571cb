// Attention with an online softmax, for trees, decode steps and encoders alike.
//
// A query is one head of one row, and each has a vector lane. Keys and values are broadcast to the lanes, so the
// softmax needs no sum across lanes, and a GQA group and all siblings in a block read each key once.
//
// The softmax takes tiles of positions that start at multiples of KEYS. Where a tree forks within a tile, all its
// pieces are scored before any is weighed. So a query's sums are the same wherever its siblings leave it.
#include "amx.h"

enum { KEYS = 64, MOST_BLOCKS = 4 };  // The blocks of a task share each copy of keys and values.

// Rows [row, row + rows) may see positions [start, stop), and position p is in slot paths[path + p].
typedef struct { int32_t row, rows, start, stop, path; } Span;

// Lanes [lane, stop_lane) of a block, and positions [start, stop).
typedef struct { int lane, stop_lane, start, stop; } Area;

typedef struct {
    Lanes scores[KEYS];                 // the current tile's, in base 2, and then their weights
    Lanes top, mass, keep;              // each query's highest score, its sum of weights, and what a new top leaves
    int32_t position[BLOCK];
    Lanes *q, *out;                     // [head_dim]
    Area area;                          // all of the current tile's pieces together
    int pieces;
} Block;

typedef struct { const Span *span; Block *block; Area area; int is_masked; } Piece;

// What all the tasks of one KV head have in common. A query sees `before` keys before its own, and `after` after it.
typedef struct {
    const char *keys, *values;
    const int32_t *paths;
    const float *bias;  // [2 * bias_reach + 1], by a key's position minus its query's
    Int scratch_slots, layer_offset, row_bytes, head_dim, is_narrow, before, after, bias_reach;
    float soft_cap;
    Operands operands;
    int on_amx;
} Head;

INLINE int first_lane(Area area) { return area.lane / LANES * LANES; }

INLINE int vectors_of(Area area) { return (area.stop_lane - first_lane(area) + LANES - 1) / LANES; }

// Returns a mask of the area's lanes in the vector that starts at `lane`.
INLINE Order lanes_inside(Area area, int lane) {
    Order lanes;
    UNROLLED(l, LANES) lanes[l] = l;
    return (lanes + lane >= area.lane) & (lanes + lane < area.stop_lane);
}

#define EACH_VECTOR(area) for (int lane = first_lane(area); lane < (area).stop_lane; lane += LANES)
#define EACH_LANE _Pragma("omp simd") for (int l = lane; l < lane + LANES; l++)
#define EACH_KEY(area) for (int k = (area).start - tile; k < (area).stop - tile; k++)

INLINE const void *row_at(const Head *head, const char *pool, const Span *span, Int position) {
    Int slot = head->paths[span->path + position];
    return pool + pool_row(slot, head->scratch_slots, head->layer_offset) * head->row_bytes;
}

// In place, a head's rows may be a multiple of 4 KiB apart, and evict each other from the L1 cache.
static void gather(float *target, const Head *head, const char *pool, const Span *span, int tile, int stop,
                   int widens) {
    Int size = head->head_dim, words = head->is_narrow && !widens ? size / 2 : size;
    for (Int position = MAX(span->start, tile); position < MIN(span->stop, stop); position++) {
        const void *row = row_at(head, pool, span, position);
        float *copy = target + (position - tile) * size;
        if (widens) EACH(d, size) copy[d] = widen(((const Bfloat16 *)row)[d]);
        else EACH(d, words) ((uint32_t *)copy)[d] = ((const uint32_t *)row)[d];
    }
}

// Each word gets the values of two positions. The earlier is in the high half, which the processor adds first, so the
// sum is the same where a fork parts the two.
static void gather_pairs(float *target, const Head *head, const Span *span, int tile, int stop) {
    Int size = head->head_dim, first = MAX(span->start, tile), last = MIN(span->stop, stop) - 1;
    for (Int position = first & ~1; position <= last; position += 2) {
        const Bfloat16 *early = row_at(head, head->values, span, MAX(position, first));
        const Bfloat16 *late = row_at(head, head->values, span, MIN(position + 1, last));
        uint32_t *copy = (uint32_t *)target + (position - tile) / 2 * size;
        EACH(d, size) copy[d] = (uint32_t)early[d] << 16 | late[d];
    }
}

// Returns what some lanes of a block see of a span, within one tile.
static Piece cut(const Head *head, const Span *span, Block *block, int lane, int stop_lane, int tile) {
    int earliest = INT32_MAX, latest = 0;
    for (int l = lane; l < stop_lane; l++)
        earliest = MIN(earliest, block->position[l]), latest = MAX(latest, block->position[l]);
    int start = MAX(MAX(span->start, tile), earliest - head->before);
    int stop = MIN(MIN(span->stop, tile + KEYS), latest + head->after + 1);
    int is_masked = lane % LANES || stop_lane % LANES;
    is_masked |= start < latest - head->before || stop > earliest + head->after + 1;
    return (Piece){span, block, {lane, stop_lane, start, stop}, is_masked};
}

// c = a b, or with `adds` c += a b, on AMX, for SIDE rows and the area's lanes.
INLINE void multiply_strip(Lanes *c, int adds, const float *a, Int row_words, Lanes *b, Int depth, Area area) {
    int lane = first_lane(area), vectors = vectors_of(area);
    load_sums(c, adds, lane, vectors);
    for (Int j = 0; j < depth; j += SIDE) add_product(a + j, row_words, 1, b + j, lane, vectors);
    store_sums(c, lane, vectors);
}

static void score(const Head *head, Piece piece, const float *keys, int tile) {
    Block *block = piece.block;
    Area area = piece.area;
    Lanes apart[KEYS], *scores = block->pieces > 1 ? apart : block->scores;
    Int skipped = area.start - tile, size = head->head_dim, reach = head->bias_reach;
    if (HAS_AMX && head->on_amx)
        for (Int k = skipped / SIDE * SIDE; k < area.stop - tile; k += SIDE)
            multiply_strip(scores + k, 0, keys + k * size, size, block->q, size / 2, area);
    else
        multiply_lanes(head->operands, scores + skipped, area.stop - area.start, NULL, keys + skipped * size, size, 1,
                       block->q, head->operands == PAIRS ? size / 2 : size, first_lane(area), vectors_of(area));
    float cap = head->soft_cap * LOG2_E;
    int before = head->before, after = head->after;
    EACH_VECTOR(area) {
        if (cap) EACH_KEY(area) EACH_LANE scores[k][l] = cap * hyperbolic_tangent(1 / cap * scores[k][l]);
        if (head->bias) EACH_KEY(area) for (int l = lane; l < lane + LANES; l++)
            scores[k][l] += LOG2_E * head->bias[reach + MAX(-reach, MIN(tile + k - block->position[l], reach))];
        if (block->pieces == 1 && !piece.is_masked) continue;
        Order position = (Order)*AT(block->position + lane), inside = lanes_inside(area, lane);
        EACH_KEY(area) {
            Order seen = inside & (position - before <= tile + k) & (position + after >= tile + k);
            Vector other = block->pieces > 1 ? *AT(block->scores[k] + lane) : SPREAD(-INFINITY);
            *AT(block->scores[k] + lane) = (Vector)(((Order)*AT(scores[k] + lane) & seen) | ((Order)other & ~seen));
        }
    }
}

INLINE void weigh_lanes(Block *restrict block, int tile, int lane, const int lanes) {
    Lanes top, mass;
    EACH(l, lanes) top[l] = block->top[lane + l];
    EACH_KEY(block->area) EACH(l, lanes) top[l] = MAX(block->scores[k][lane + l], top[l]);
    EACH(l, lanes) {
        block->keep[lane + l] = small_power_of_2(block->top[lane + l] - top[l]);
        mass[l] = block->mass[lane + l] * block->keep[lane + l];
    }
    EACH_KEY(block->area)
        EACH(l, lanes) mass[l] += block->scores[k][lane + l] = small_power_of_2(block->scores[k][lane + l] - top[l]);
    EACH(l, lanes) block->top[lane + l] = top[l], block->mass[lane + l] = mass[l];
}

// Turns the tile's scores into weights.
static void weigh(const Head *head, Block *block, int tile) {
    if (vectors_of(block->area) == VECTORS) weigh_lanes(block, tile, 0, BLOCK);
    else EACH_VECTOR(block->area) weigh_lanes(block, tile, lane, LANES);
    if (block->pieces > 1 || head->on_amx) EACH_VECTOR(block->area) {
        for (Int d = 0; d < head->head_dim; d++) *AT(block->out[d] + lane) *= *AT(block->keep + lane);
        *AT(block->keep + lane) = SPREAD(1);
    }
}

static void add_values(Piece piece, const float *values, Int head_dim, int tile) {
    Block *block = piece.block;
    Area area = piece.area;
    Lanes apart[KEYS], *weights = block->pieces > 1 ? apart : block->scores;
    if (block->pieces > 1) EACH_VECTOR(area) EACH_KEY(area)
        EACH_LANE apart[k][l] = (l >= area.lane) & (l < area.stop_lane) ? block->scores[k][l] : 0;
    Int skipped = area.start - tile;
    multiply_lanes(FLOATS, block->out, head_dim, block->keep, values + skipped * head_dim, 1, head_dim,
                   weights + skipped, area.stop - area.start, first_lane(area), vectors_of(area));
}

// Rounds the weights of pairs [first, first + count) of the tile's keys. Those outside the area are 0.
INLINE void pair_weights(Lanes *weights, const Block *block, Area area, int tile, int first, int count) {
    int start = area.start - tile, stop = area.stop - tile;
    EACH_VECTOR(area) {
        Bits inside = (Bits)lanes_inside(area, lane);
        for (int k = 2 * first; k < 2 * (first + count); k += 2) {
            Vector early = k >= start && k < stop ? *AT(block->scores[k] + lane) : SPREAD(0);
            Vector late = k + 1 >= start && k + 1 < stop ? *AT(block->scores[k + 1] + lane) : SPREAD(0);
            *AT(weights[k / 2] + lane) = (Vector)((Bits)pair(early, late) & inside);
        }
    }
}

static void add_value_pairs(Piece piece, const float *values, Int head_dim, int tile) {
    Block *block = piece.block;
    Area area = piece.area;
    Lanes weights[KEYS / 2];
    int first = (area.start - tile) / 2, count = (area.stop - tile + 1) / 2 - first;
    pair_weights(weights, block, area, tile, first, count);
    multiply_lanes(PAIRS, block->out, head_dim, block->keep, values + first * head_dim, 1, head_dim, weights + first,
                   count, first_lane(area), vectors_of(area));
}

// Lays a tile's values out as strips, in which a row is one dimension. A missing position gives zeros.
static void gather_strips(float *strips, const Bfloat16 *const *rows, Int head_dim) {
    for (Int d = 0; d < head_dim; d += SIDE)
        for (Int k = 0; k < KEYS; k += 2 * SIDE) {
            Vector square[LANES];
            UNROLLED(i, LANES)
                square[i] = (Vector)(load_halves(rows[k + 2 * i], d) << 16 | load_halves(rows[k + 2 * i + 1], d));
            transpose_square(square);
            UNROLLED(i, LANES) *AT(strips + ((d + i) * KEYS + k) / 2) = square[i];
        }
}

// AMX would round a sum differently if a fork cut it. So lanes that see the same pieces take their values all at once.
static void add_values_on_amx(const Head *head, Block *blocks, Int block_count, const Piece *pieces, Int count,
                              int tile, int stop) {
    float strips[head->head_dim * KEYS / 2] __attribute__((aligned(64)));
    const Bfloat16 *gathered[KEYS] = {0};
    Lanes weights[KEYS / 2];
    for (Block *block = blocks; block < blocks + block_count; block++)
        for (Area area = block->area; block->pieces && area.lane < block->area.stop_lane; area.lane = area.stop_lane) {
            const Bfloat16 *rows[KEYS] = {0};
            int seen = 0;
            area.stop_lane = block->area.stop_lane;
            for (const Piece *piece = pieces; piece < pieces + count; piece++) {
                if (piece->block != block || piece->area.stop_lane <= area.lane) continue;
                int is_seen = piece->area.lane <= area.lane;
                area.stop_lane = MIN(area.stop_lane, is_seen ? piece->area.stop_lane : piece->area.lane);
                for (int at = MAX(piece->span->start, tile); is_seen && at < MIN(piece->span->stop, stop); at++)
                    rows[at - tile] = row_at(head, head->values, piece->span, at), seen = 1;
            }
            if (!seen) continue;
            if (memcmp(rows, gathered, sizeof rows))
                gather_strips(strips, memcpy(gathered, rows, sizeof rows), head->head_dim);
            pair_weights(weights, block, area, tile, 0, KEYS / 2);
            for (Int d = 0; d < head->head_dim; d += SIDE)
                multiply_strip(block->out + d, 1, strips + d * KEYS / 2, KEYS / 2, weights, KEYS / 2, area);
        }
}

// Takes the pieces of one tile, in the order of their positions. No query sees position `stop`.
static void absorb(const Head *head, Block *blocks, Int block_count, const Piece *pieces, Int count, int tile,
                   int stop) {
    float copy[KEYS * head->head_dim] __attribute__((aligned(64)));
    for (Block *block = blocks; block < blocks + block_count; block++) block->pieces = 0;
    for (const Piece *piece = pieces; piece < pieces + count; piece++) {
        Area *all = &piece->block->area, one = piece->area;
        if (!piece->block->pieces++) *all = one;
        *all = (Area){MIN(all->lane, one.lane), MAX(all->stop_lane, one.stop_lane), MIN(all->start, one.start),
                      MAX(all->stop, one.stop)};
    }
    for (Block *block = blocks; block < blocks + block_count; block++)
        if (block->pieces > 1) EACH_KEY(block->area) EACH(l, BLOCK) block->scores[k][l] = -INFINITY;
    for (Int i = 0; i < count; i++) {
        if (!i || pieces[i].span != pieces[i - 1].span)
            gather(copy, head, head->keys, pieces[i].span, tile, stop, head->is_narrow && head->operands != PAIRS);
        score(head, pieces[i], copy, tile);
    }
    for (Block *block = blocks; block < blocks + block_count; block++)
        if (block->pieces) weigh(head, block, tile);
    if (HAS_AMX && head->on_amx) return add_values_on_amx(head, blocks, block_count, pieces, count, tile, stop);
    for (Int i = 0; i < count; i++) {
        int is_new = !i || pieces[i].span != pieces[i - 1].span;
        if (HAS_PAIRS && head->operands == PAIRS) {
            if (is_new) gather_pairs(copy, head, pieces[i].span, tile, stop);
            add_value_pairs(pieces[i], copy, head->head_dim, tile);
        } else {
            if (is_new) gather(copy, head, head->values, pieces[i].span, tile, stop, head->is_narrow);
            add_values(pieces[i], copy, head->head_dim, tile);
        }
    }
}

// The blocks hold the queries [first, first + lanes), of which each row has `group`.
static void attend_to_spans(const Head *head, Block *blocks, Int first, Int lanes, Int group, const Span *spans,
                            Int span_count) {
    const Span *seen[span_count + 1];
    Int count = 0, start = INT32_MAX, stop = 0, last = 0, block_count = (lanes + BLOCK - 1) / BLOCK;
    for (const Span *span = spans; span < spans + span_count; span++)
        if (span->row * group < first + lanes && (span->row + span->rows) * group > first)
            seen[count++] = span, last = MAX(last, span->stop);
    for (Int l = 0; l < lanes; l++) {
        Int position = blocks[l / BLOCK].position[l % BLOCK];
        start = MIN(start, MAX(position - head->before, 0)), stop = MAX(stop, MIN(position + head->after + 1, last));
    }
    Piece pieces[count * block_count + 1];
    for (int tile = start / KEYS * KEYS; tile < stop; tile += KEYS) {
        Int found = 0;
        for (Int i = 0; i < count && seen[i]->start < tile + KEYS; i++) {
            Int from = MAX(seen[i]->row * group - first, 0);
            Int to = MIN((seen[i]->row + seen[i]->rows) * group - first, lanes);
            for (Int at = from / BLOCK * BLOCK; at < to && seen[i]->stop > tile; at += BLOCK) {
                Piece piece = cut(head, seen[i], blocks + at / BLOCK, MAX(from - at, 0), MIN(to - at, BLOCK), tile);
                if (piece.area.start < piece.area.stop) pieces[found++] = piece;
            }
        }
        absorb(head, blocks, block_count, pieces, found, tile, MIN(stop, tile + KEYS));
    }
}

// `spans` ascend by their starts. Strides are between rows, in elements; `out` is [rows, heads, head_dim].
void attend(Int threads, float *out, float *q, Int q_stride, POOL, Int kv_stride, const int32_t *paths,
            const Span *spans, Int span_count, const int32_t *positions, Int rows, Int kv_heads, Int group,
            Int head_dim, Int before, Int after, double soft_cap, const float *sinks, const float *bias,
            Int bias_reach) {
    Int queries = rows * group, bytes = is_narrow ? 2 : 4;
    int on_amx = is_narrow && suits_amx(head_dim / 2);
    Int most_blocks = on_amx ? 2 * MOST_BLOCKS : MOST_BLOCKS;  // On AMX, a copy costs more beside the products.
    Int size = BLOCK * MAX(1, MIN(most_blocks, kv_heads * queries / BLOCK / threads / 4));
    Int tasks = (queries + size - 1) / size;
    float scale = LOG2_E / sqrt(head_dim);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Int task = 0; task < kv_heads * tasks; task++) {
        Int kv_head = task / tasks, first = (tasks - 1 - task % tasks) * size;  // Late rows have most keys.
        Int lanes = MIN(size, queries - first), block_count = (lanes + BLOCK - 1) / BLOCK;
        Int skipped = kv_head * head_dim * bytes;
        Head head = {keys + skipped, values + skipped, paths, bias ? bias + kv_head * (2 * bias_reach + 1) : NULL,
                     scratch_slots, layer_offset, kv_stride * bytes, head_dim, is_narrow, before, after, bias_reach,
                     soft_cap, HAS_PAIRS && is_narrow ? PAIRS : FLOATS, on_amx};
        Block blocks[block_count];
        Lanes columns[block_count][2][head_dim];
        float unused[head_dim], *sources[BLOCK], *targets[block_count][BLOCK];
        for (Int b = 0; b < block_count; b++) {
            Block *block = blocks + b;
            Lanes *q_lanes = block->q = columns[b][0];
            block->out = columns[b][1];
            for (Int l = 0; l < BLOCK; l++) {
                uint32_t query = first + MIN(b * BLOCK + l, lanes - 1), row = query / (uint32_t)group;
                Int index = kv_head * group + query - row * group;
                sources[l] = q + row * q_stride + index * head_dim;
                targets[b][l] = b * BLOCK + l < lanes ? out + (row * kv_heads * group + index) * head_dim : unused;
                block->position[l] = positions[row];
                block->top[l] = sinks ? sinks[index] * LOG2_E : -1e30f;  // A query may see no first key.
                block->mass[l] = sinks != NULL;
            }
            transpose(q_lanes, sources, head_dim, 0);
            for (Int d = 0; d < head_dim; d++) UNROLLED(v, VECTORS) AT(q_lanes[d])[v] *= scale;
            for (Int d = 0; head.operands == PAIRS && d < head_dim / 2; d++)
                UNROLLED(v, VECTORS) AT(q_lanes[d])[v] = pair(AT(q_lanes[2 * d + 1])[v], AT(q_lanes[2 * d])[v]);
            memset(block->out, 0, head_dim * sizeof(Lanes));
        }
        if (head.on_amx) start_amx();
        attend_to_spans(&head, blocks, first, lanes, group, spans, span_count);
        if (head.on_amx) stop_amx();
        for (Block *block = blocks; block < blocks + block_count; block++) {
            UNROLLED(v, VECTORS) {
                Vector share = 1 / AT(block->mass)[v];
                for (Int d = 0; d < head_dim; d++) AT(block->out[d])[v] *= share;
            }
            transpose(block->out, targets[block - blocks], head_dim, 1);
        }
    }
}
