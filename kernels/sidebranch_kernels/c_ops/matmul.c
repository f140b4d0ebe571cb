// y = x W^T + b, where W is packed in panels: [outputs / BLOCK, words, BLOCK]. A word is as `Operands` says.
#include "amx.h"

#include <omp.h>
#include <unistd.h>

enum { FEW_ROWS = 32, MOST_ROWS = 128 };
enum { NO_ACTIVATION, GELU, SILU_GATE, GELU_GATE };  // With a gate, its panels and the values' alternate.

typedef struct { Lanes *weight; const float *bias; Int outputs, words, operands, activation; } Matmul;

// x * Phi(x), with formula 7.1.26 of Abramowitz and Stegun for erfc, which is within 1.5e-7.
INLINE float gelu(float x) {
    float t = 1 / fmaf(0.3275911f * (float)M_SQRT1_2, fabsf(x), 1);
    float series = fmaf(t, fmaf(t, 0.5f * 1.061405429f, 0.5f * -1.453152027f), 0.5f * 1.421413741f);
    series = fmaf(t, fmaf(t, series, 0.5f * -0.284496736f), 0.5f * 0.254829592f);
    float tail = t * series * small_power_of_2(-0.5f * LOG2_E * x * x);
    return x * (x < 0 ? tail : 1 - tail);
}

INLINE void finish(const Matmul *matmul, float *y, Lanes *sums, Lanes *gates, Int rows, Int column) {
    Int outputs = matmul->outputs, activation = matmul->activation, width = MIN(BLOCK, outputs - column);
    const float *bias = matmul->bias;
    for (Int i = 0; i < rows; i++) {
        if (bias) EACH(l, width) sums[i][l] += bias[column + l];
        if (activation == GELU) EACH(l, BLOCK) sums[i][l] = gelu(sums[i][l]);
        else if (activation) EACH(l, BLOCK) sums[i][l] *= gate(gates[i][l], activation == GELU_GATE);
        if (width == BLOCK) UNROLLED(v, VECTORS) AT(y + i * outputs)[v] = AT(sums[i])[v];
        else memcpy(y + i * outputs, sums[i], 4 * width);
    }
}

typedef struct { _Alignas(64) Int taken; } Queue;  // a cache line each

// A thread works through its share of the tasks and then helps with the others', so a slowed core holds nobody up.
// Returns -1 when none is left.
INLINE Int take_task(Queue *queues, Int threads, Int tasks) {
    for (Int offset = 0; offset < threads; offset++) {
        Int owner = (omp_get_thread_num() + offset) % threads;
        Int task = tasks * owner / threads + __atomic_fetch_add(&queues[owner].taken, 1, __ATOMIC_RELAXED);
        if (task < tasks * (owner + 1) / threads) return task;
    }
    return -1;
}

Int panel_width(void) { return BLOCK; }

Int lora_rows(void) { return TALL_TILE; }

Int has_pairs(void) { return HAS_PAIRS; }

void multiply_lanes(Operands operands, Lanes *c, Int rows, const float *keep, const float *a, Int i_stride,
                    Int j_stride, Lanes *b, Int depth, int lane, int vectors) {
#define AS(operands, count) \
    multiply_as(operands, c, rows, keep, a, i_stride, j_stride, b, depth, lane, count, (Ahead){0})
#define BY_VECTORS(operands) vectors == 3 ? AS(operands, 3) : vectors == 2 ? AS(operands, 2) : AS(operands, 1)
    if (HAS_PAIRS && operands == PAIRS) BY_VECTORS(PAIRS);
    else BY_VECTORS(FLOATS);
}

// An Intel core can barely issue the inner loop in time, so that loop has no more prefetches than its step needs.
static void multiply_piece(Operands operands, Lanes *sums, Int rows, const float *keep, const float *x, Int stride,
                           Lanes *piece, Int depth, const char *ahead, Int step) {
#define FETCHING(operands, lines) \
    multiply_as(operands, sums, rows, keep, x, stride, 1, piece, depth, 0, VECTORS, (Ahead){ahead, step, lines})
#define PIECE_AS(operands) step <= 64 ? FETCHING(operands, 1) : FETCHING(operands, (BLOCK + 15) / 16)
    if (HAS_PAIRS && operands == PAIRS) PIECE_AS(PAIRS);
    else if (operands == WIDENED) PIECE_AS(WIDENED);
    else PIECE_AS(FLOATS);
}

// Returns the size of each of the fewest equal parts of `total` that are at most `most`.
INLINE Int even_part(Int total, Int most) { return 1 + (total - 1) / (1 + (total - 1) / most); }

// Returns how many rows of floats a piece of a panel may have. It shares the L2 cache with the next one and with x.
static Int piece_depth(void) {
    static Int depth;  // Asking runs CPUID, which is slow in a virtual machine.
    if (!depth) depth = MAX(256, MIN(sysconf(_SC_LEVEL2_CACHE_SIZE) / 8 / (Int)sizeof(Lanes), 1024));
    return depth;
}

// Computes one panel of y for `height` rows.
static void multiply_panel(const Matmul *matmul, float *y, const float *x, Int height, Int panel) {
    Int words = matmul->words, operands = matmul->operands, outputs = matmul->outputs, column = panel * BLOCK;
    Int per_word = operands == WIDENED ? 2 : 1, stride = words * per_word;
    Int most_depth = even_part(words, piece_depth() / per_word), parts = matmul->activation >= SILU_GATE ? 2 : 1;
    // Many rows repay widening a piece once. Few rows are bound by memory, and widen it in registers.
    int widens = operands == WIDENED && height > FEW_ROWS;
    // Each tile of rows fetches its share of the next piece. With few rows, this is what keeps memory busy.
    Int share = MIN(4 * BLOCK, (2 * BLOCK * TILE + height - 1) / height * 2);  // in bytes for each word
    Lanes ones, sums[2][MOST_ROWS], wide[widens ? 2 * most_depth : 1];
    EACH(l, BLOCK) ones[l] = 1;
    for (Int part = 0; part < parts; part++)
        for (Int k = 0; k < words; k += most_depth) {
            Int depth = MIN(most_depth, words - k);
            Lanes *piece = matmul->weight + (panel * parts + part) * words + k;
            for (Int j = 0; widens && j < 2 * depth; j++)
                UNROLLED(v, VECTORS) AT(wide[j])[v] = widen_row(piece, j, v * LANES);
            for (Int i = 0; i < height; i += TILE) {
                Int count = MIN(TILE, height - i);
                const char *ahead = (char *)piece[depth] + i / TILE * depth * share;
                multiply_piece(widens ? FLOATS : operands, sums[part] + i, count, k ? ones : NULL,
                               x + i * stride + k * per_word, stride, widens ? wide : piece, depth * per_word,
                               ahead, share / per_word);
                if (k + depth == words && part + 1 == parts)
                    finish(matmul, y + i * outputs + column, sums[part] + i, sums[0] + i, count, column);
            }
        }
}

// Returns how many bfloat16 terms stand for each value of x on AMX, or 0 where vectors multiply.
INLINE int amx_terms(Int operands, Int words) {
    return operands == FLOATS || !suits_amx(words) ? 0 : operands == PAIRS ? 1 : EXACT_TERMS;
}

// Computes one panel of y for `height` rows, whose strips lie one after another.
static void multiply_panel_on_amx(const Matmul *matmul, float *y, const float *strips, Int height, Int panel) {
    Int words = matmul->words, outputs = matmul->outputs, column = panel * BLOCK;
    Int most_depth = SIDE * even_part(words / SIDE, piece_depth() / SIDE);
    Int parts = matmul->activation >= SILU_GATE ? 2 : 1;
    int terms = amx_terms(matmul->operands, words);
    int lines = 1 + (BLOCK - 1) / (1 + (height - 1) / SIDE);  // Each strip fetches its share of the next piece.
    Lanes sums[2][MOST_ROWS];
    for (Int part = 0; part < parts; part++)
        for (Int k = 0; k < words; k += most_depth) {
            Int depth = MIN(most_depth, words - k);
            Lanes *piece = matmul->weight + (panel * parts + part) * words + k;
            for (Int i = 0; i < height; i += SIDE) {
                Int count = MIN(SIDE, height - i);
                Strip strip = {strips + (i * words + k * SIDE) * terms, SIDE, SQUARE * terms, terms};
                Ahead ahead = {(char *)piece[depth] + i * depth / SQUARE * lines * 64, lines * 64, lines};
                multiply_strip(sums[part] + i, k > 0, strip, piece, depth, 0, VECTORS, ahead);
                if (k + depth == words && part + 1 == parts)
                    finish(matmul, y + i * outputs + column, sums[part] + i, sums[0] + i, count, column);
            }
        }
}

// Returns how many words a thread needs for its band of x in bfloat16.
Int band_words(int rows, int words, int operands) {
    Int height = MIN((rows + SIDE - 1) / SIDE * SIDE, MOST_ROWS);
    return height * words * MAX(operands == PAIRS, amx_terms(operands, words));
}

// `buffers` is [threads, band_words].
void linear(Int threads, float *y, const float *x, Lanes *weight, const float *bias, Int rows, Int outputs, Int words,
            Int operands, Int activation, float *buffers) {
    Matmul matmul = {weight, bias, outputs, words, operands, activation};
    int terms = amx_terms(operands, words);
    Int most_rows = terms > 1 ? MOST_ROWS / 2 : MOST_ROWS, tile = terms ? SIDE : TILE;  // A band stays in the L2 cache.
    Int panels = (outputs + BLOCK - 1) / BLOCK, bands = (rows + most_rows - 1) / most_rows;
    Int tiles = (rows + tile - 1) / tile, inputs = operands == FLOATS ? words : 2 * words;
    Queue queues[threads];
    memset(queues, 0, sizeof queues);
#pragma omp parallel num_threads(threads)
    {
        float *narrowed = buffers + omp_get_thread_num() * band_words(rows, words, operands);
        if (terms) start_amx();
        for (Int task, last_band = -1; (task = take_task(queues, threads, bands * panels)) >= 0;) {
            Int band = task / panels, first = tiles * band / bands * tile, panel = task % panels;
            Int height = MIN(tiles * (band + 1) / bands * tile, rows) - first;
            const float *source = x + first * inputs;
            if (terms) {
                if (band != last_band) make_strips(narrowed, source, height, words, terms);
                multiply_panel_on_amx(&matmul, y + first * outputs, narrowed, height, panel);
            } else {
                if (band != last_band && operands == PAIRS) round_to_pairs(narrowed, source, height * words);
                multiply_panel(&matmul, y + first * outputs, operands == PAIRS ? narrowed : source, height, panel);
            }
            last_band = band;
        }
        if (terms) stop_amx();
    }
}

// A group (adapter, first, count) is the rows order[first : first + count], of which there are at most TALL_TILE.
typedef struct { int32_t adapter, first, count; } Group;

// y += up[a] down[a] x, where each adapter's two matrices are packed as FLOATS.
void add_lora(Int threads, float *y, const float *x, Lanes *down, Lanes *up, const int32_t *order, const Group *groups,
              Int group_count, Int outputs, Int inputs, Int rank) {
    Int low_panels = (rank + BLOCK - 1) / BLOCK, panels = (outputs + BLOCK - 1) / BLOCK;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Int index = 0; index < group_count; index++) {
        Group group = groups[index];
        const int32_t *rows = order + group.first;
        float gathered[group.count][inputs], low[group.count][low_panels * BLOCK];
        Lanes sums[TALL_TILE];
        for (Int i = 0; i < group.count; i++) memcpy(gathered[i], x + rows[i] * inputs, 4 * inputs);
        for (Int panel = 0; panel < low_panels; panel++) {
            int vectors = (MIN(BLOCK, rank - panel * BLOCK) + LANES - 1) / LANES;
            Lanes *weight = down + (group.adapter * low_panels + panel) * inputs;
            multiply_lanes(FLOATS, sums, group.count, NULL, gathered[0], inputs, 1, weight, inputs, 0, vectors);
            for (Int i = 0; i < group.count; i++) memcpy(low[i] + panel * BLOCK, sums[i], 4 * vectors * LANES);
        }
        for (Int panel = 0; panel < panels; panel++) {
            Lanes *weight = up + (group.adapter * panels + panel) * rank;
            // A product this shallow is bound by memory, so y and the next panel are fetched while it runs.
            for (Int i = 0; i < group.count; i++)
                UNROLLED(v, VECTORS) __builtin_prefetch(y + rows[i] * outputs + (panel + 1) * BLOCK + v * LANES);
            const char *ahead = (char *)weight[rank];
            multiply_piece(FLOATS, sums, group.count, NULL, low[0], low_panels * BLOCK, weight, rank, ahead, 4 * BLOCK);
            for (Int i = 0, width = MIN(BLOCK, outputs - panel * BLOCK); i < group.count; i++)
                EACH(l, width) y[rows[i] * outputs + panel * BLOCK + l] += sums[i][l];
        }
    }
}
