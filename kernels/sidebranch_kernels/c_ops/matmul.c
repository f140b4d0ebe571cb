// y = x W^T + b, on vectors. A word of W is as `Operands` says.
#include "matmul.h"

#include <unistd.h>

enum { FEW_ROWS = 32, MOST_ROWS = 128 };

Int panel_width(void) { return BLOCK; }

Int band_rows(void) { return MOST_ROWS; }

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
            for (Int j = 0; widens && j < depth; j++)
                UNROLLED(h, 2) UNROLLED(v, VECTORS) AT(wide[2 * j + h])[v] = widen_row(piece + j, h, v * LANES);
            int finishes = k + depth == words && part + 1 == parts;
            for (Int i = 0; i < height; i += TILE) {
                Int count = MIN(TILE, height - i);
                // The tile of y is fetched while its sums are made, or adding the residual would wait for memory.
                for (Int row = i; finishes && row < i + count; row++)
                    UNROLLED(v, VECTORS) __builtin_prefetch(y + row * outputs + column + v * LANES);
                const char *ahead = (char *)piece[depth] + i / TILE * depth * share;
                multiply_piece(widens ? FLOATS : operands, sums[part] + i, count, k ? ones : NULL,
                               x + i * stride + k * per_word, stride, widens ? wide : piece, depth * per_word,
                               ahead, share / per_word);
                if (finishes) finish(matmul, y + i * outputs + column, sums[part] + i, sums[0] + i, count, column);
            }
        }
}

// With PAIRS, each thread rounds its band of x into its part of `rounded`, which is [threads, a band's rows, words].
void linear(Int threads, float *y, const float *x, Lanes *weight, const float *bias, Int rows, Int outputs, Int words,
            Int operands, Int activation, float *rounded) {
    Matmul matmul = {weight, bias, outputs, words, operands, activation};
    Int panels = (outputs + BLOCK - 1) / BLOCK, bands = (rows + MOST_ROWS - 1) / MOST_ROWS;
    Int tiles = (rows + TILE - 1) / TILE, inputs = operands == FLOATS ? words : 2 * words;
    Queue queues[threads];
    memset(queues, 0, sizeof queues);
#pragma omp parallel num_threads(threads)
    for (Int task, last_band = -1; (task = take_task(queues, threads, bands * panels)) >= 0;) {
        Int band = task / panels, first = tiles * band / bands * TILE;
        Int height = MIN(tiles * (band + 1) / bands * TILE, rows) - first;
        const float *source = x + first * inputs;
        if (operands == PAIRS) {
            float *pairs = rounded + omp_get_thread_num() * MIN(rows, MOST_ROWS) * words;
            if (band != last_band) round_to_pairs(pairs, source, height * words);
            source = pairs, last_band = band;
        }
        multiply_panel(&matmul, y + first * outputs, source, height, task % panels);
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
