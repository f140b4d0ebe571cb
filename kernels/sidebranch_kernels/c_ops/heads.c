// Reward heads and the LM head. They are in float32, and read their weights as they are stored: [outputs, width].
#include "lanes.h"

#include <omp.h>

enum { TOKENS = 48 };  // tokens of the vocabulary taken at a time

Int buffer_rows(void) { return TOKENS; }

INLINE float dot(const float *x, const float *y, Int width) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Int i = 0; i < width; i++) sum += x[i] * y[i];
    return sum;
}

INLINE float sum_of_lanes(Vector x) {
    Order lanes;
    UNROLLED(l, LANES) lanes[l] = l;
    UNROLLED(round, __builtin_ctz(LANES)) x += __builtin_shuffle(x, lanes ^ (1 << round));
    return x[0];
}

enum { HEAD_ROWS = TILE / 2, HEAD_OUTPUTS = 6 };

// A tile at an edge repeats its last row or output, so every result is summed by the same instructions.
void head_linear(Int threads, float *y, const float *x, const float *weight, Int rows, Int outputs, Int width) {
    Int whole = width / LANES * LANES;
#pragma omp parallel for collapse(2) num_threads(threads) if (rows * outputs > 64)
    for (Int output = 0; output < outputs; output += HEAD_OUTPUTS)
        for (Int row = 0; row < rows; row += HEAD_ROWS) {
            const float *a[HEAD_ROWS], *b[HEAD_OUTPUTS];
            Vector sums[HEAD_ROWS][HEAD_OUTPUTS] = {0};
            UNROLLED(i, HEAD_ROWS) a[i] = x + MIN(row + i, rows - 1) * width;
            UNROLLED(j, HEAD_OUTPUTS) b[j] = weight + MIN(output + j, outputs - 1) * width;
            for (Int k = 0; k < whole; k += LANES)
                UNROLLED(i, HEAD_ROWS) UNROLLED(j, HEAD_OUTPUTS)
                    sums[i][j] = FUSED(*AT(a[i] + k), *AT(b[j] + k), sums[i][j]);
            UNROLLED(i, HEAD_ROWS) UNROLLED(j, HEAD_OUTPUTS) {
                float sum = sum_of_lanes(sums[i][j]);
                for (Int k = whole; k < width; k++) sum = fmaf(a[i][k], b[j][k], sum);
                if (row + i < rows && output + j < outputs) y[(row + i) * outputs + output + j] = sum;
            }
        }
}

// Returns some rows of the table in float32, which `buffer` may have to hold.
INLINE const float *rows_of(const void *table, Int is_narrow, Int first, Int count, Int width, float *buffer) {
    if (!is_narrow) return (const float *)table + first * width;
    EACH(i, count * width) buffer[i] = widen(((const Bfloat16 *)table)[first * width + i]);
    return buffer;
}

// Writes the log-sum-exp of each part of the vocabulary, as [parts, blocks]. `hidden` is [blocks, width]: each row has
// a lane, so no sum crosses lanes. `buffers` has TOKENS rows for each thread.
void log_sum_exp(Int threads, Lanes *out, Lanes *hidden, const void *table, float *buffers, Int is_narrow, Int rows,
                 Int width, Int vocabulary, Int part_size, double soft_cap) {
    Int blocks = (rows + BLOCK - 1) / BLOCK;
    float cap = soft_cap;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Int start = 0; start < vocabulary; start += part_size) {
        Lanes *top = out + start / part_size * blocks, mass[blocks], logits[TOKENS], peak;
        for (Int b = 0; b < blocks; b++) EACH(l, BLOCK) top[b][l] = -1e30f, mass[b][l] = 0;
        for (Int first = start, stop = MIN(start + part_size, vocabulary); first < stop; first += TOKENS) {
            Int count = MIN(TOKENS, stop - first);
            float *buffer = buffers + omp_get_thread_num() * TOKENS * width;
            const float *weights = rows_of(table, is_narrow, first, count, width, buffer);
            for (Int b = 0; b < blocks; b++) {
                Int vectors = (MIN(BLOCK, rows - b * BLOCK) + LANES - 1) / LANES, lanes = vectors * LANES;
                multiply_lanes(FLOATS, logits, count, NULL, weights, width, 1, hidden + b * width, width, 0, vectors);
                for (Int k = 0; cap && k < count; k++)
                    EACH(l, lanes) logits[k][l] = cap * hyperbolic_tangent(logits[k][l] / cap);
                EACH(l, lanes) peak[l] = top[b][l];
                for (Int k = 0; k < count; k++) EACH(l, lanes) peak[l] = MAX(logits[k][l], peak[l]);
                EACH(l, lanes) mass[b][l] *= small_power_of_2(LOG2_E * (top[b][l] - peak[l])), top[b][l] = peak[l];
                Lanes added = {0};  // Summing in two stages keeps the rounding error small.
                for (Int k = 0; k < count; k++)
                    EACH(l, lanes) added[l] += small_power_of_2(LOG2_E * (logits[k][l] - peak[l]));
                EACH(l, lanes) mass[b][l] += added[l];
            }
        }
        for (Int row = 0; row < rows; row++) top[row / BLOCK][row % BLOCK] += logf(mass[row / BLOCK][row % BLOCK]);
    }
}

// `totals` is the result of log_sum_exp, as [parts, stride].
void target_log_prob(Int threads, float *out, const float *hidden, const void *table, Int is_narrow,
                     const float *totals, const int32_t *rows, const int32_t *targets, Int pairs, Int width, Int parts,
                     Int stride, double soft_cap) {
#pragma omp parallel for num_threads(threads) if (pairs > 16)
    for (Int pair = 0; pair < pairs; pair++) {
        float buffer[width], top = -1e30f;
        const float *total = totals + rows[pair];
        const float *target = rows_of(table, is_narrow, targets[pair], 1, width, buffer);
        double logit = dot(hidden + rows[pair] * width, target, width);
        double mass = 0;
        for (Int part = 0; part < parts; part++) top = MAX(total[part * stride], top);
        for (Int part = 0; part < parts; part++) mass += exp(total[part * stride] - top);
        out[pair] = (soft_cap ? soft_cap * tanh(logit / soft_cap) : logit) - top - log(mass);
    }
}
