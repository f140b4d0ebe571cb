// What the matmuls on vectors and on AMX have in common. Both read W in panels: [outputs / BLOCK, words, BLOCK].
#include "lanes.h"

#include <omp.h>

// ADD adds the result to y. The gates come last, and a gate's panels alternate with the values'.
enum { NO_ACTIVATION, ADD, GELU, SILU_GATE, GELU_GATE };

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
        if (activation == ADD) EACH(l, width) sums[i][l] += y[i * outputs + l];
        else if (activation == GELU) EACH(l, BLOCK) sums[i][l] = gelu(sums[i][l]);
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

// Returns the size of each of the fewest equal parts of `total` that are at most `most`.
INLINE Int even_part(Int total, Int most) { return 1 + (total - 1) / (1 + (total - 1) / most); }
