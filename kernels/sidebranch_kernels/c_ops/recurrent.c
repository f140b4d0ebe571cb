// The two operations of recurrent layers. Their formulas are in their Triton kernels' files.
#include "lanes.h"

enum { TOKENS = 16, STRIP = 2 * LANES };  // The delta rule takes this many tokens, and columns of a state, at a time.

typedef struct { int32_t row, length, source, target; } Chunk;
typedef struct { int32_t first, stop; } Chain;

void tree_convolution(Int threads, float *out, const float *x, const float *weight, float *pool,
                      const int32_t *previous, const int32_t *targets, Int rows, Int channels, Int width, Int silu) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (Int row = 0; row < rows; row++) {
        const float *inputs[width];
        float *y = out + row * channels;
        EACH(i, channels) y[i] = 0;
        for (Int tap = 0, at = row, age = 0; tap < width; tap++) {
            const float *input = at >= 0 ? x + at * channels : pool + ((-1 - at) * (width - 1) + age++) * channels;
            EACH(i, channels) y[i] = fmaf(weight[tap * channels + i], input[i], y[i]);
            inputs[tap] = input;
            if (at >= 0) at = previous[at];
        }
        if (silu) EACH(i, channels) y[i] *= sigmoid(y[i]);
        // The oldest goes first, since a decode row moves its inputs within one slot.
        for (Int tap = width - 2; targets[row] >= 0 && tap >= 0; tap--)
            memcpy(pool + (targets[row] * (width - 1) + tap) * channels, inputs[tap], 4 * channels);
    }
}

// One value head's part of the inputs and of the output, at row 0.
typedef struct {
    const float *q, *k, *v, *log_decay, *beta;
    float *out;
    Int stride, heads, key_dim, value_dim;
} Head;

INLINE void normalise(float *unit, const float *x, Int width, float scale) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Int i = 0; i < width; i++) squares += x[i] * x[i];
    scale /= sqrtf(squares + 1e-6f);
    EACH(i, width) unit[i] = x[i] * scale;
}

// Runs up to TOKENS rows. The state is [strips, key_dim], with STRIP columns in each strip.
static void run_tokens(Head head, Lanes *state, Int row, Int count) {
    Int size = head.key_dim;
    float kq[2 * count][size], faded[count][size], since_start[count];
    Lanes k_columns[size], between[count], dots[2 * count], recalled[2 * count], keep;
    float *keys[BLOCK];
    for (Int i = 0; i < count; i++) {
        normalise(kq[i], head.k + (row + i) * head.stride, size, 1);
        normalise(kq[count + i], head.q + (row + i) * head.stride, size, 1 / sqrtf(size));
    }
    for (Int l = 0; l < BLOCK; l++) keys[l] = kq[MIN(l, count - 1)];
    transpose(k_columns, keys, size, 0);
    multiply(dots, 2 * count, NULL, kq[0], size, 1, k_columns, size, 0, TOKENS / LANES, (Ahead){0});
    for (Int i = 0; i < count; i++) {
        float decay = power_of_2(LOG2_E * head.log_decay[(row + i) * head.heads]);
        since_start[i] = i ? since_start[i - 1] * decay : decay;
        if (since_start[i] < 1e-20f) since_start[i] = 0;  // Denormals are slow.
        EACH(j, TOKENS) {
            float left = j < i ? between[i - 1][j] * decay : j == i;
            between[i][j] = left < 1e-20f ? 0 : left;
            dots[i][j] *= between[i][j], dots[count + i][j] *= between[i][j];
        }
    }
    for (Int j = 0; j < count; j++) EACH(d, size) faded[j][d] = kq[j][d] * between[count - 1][j];
    EACH(l, BLOCK) keep[l] = since_start[count - 1];

    for (Int column = 0; column < head.value_dim; column += STRIP, state += size) {
        Int width = MIN(STRIP, head.value_dim - column);
        multiply(recalled, 2 * count, NULL, kq[0], size, 1, state, size, 0, 2, (Ahead){0});
        Lanes *updates = recalled;  // Each takes the place of what its key recalled.
        for (Int i = 0; i < count; i++) {
            Lanes v = {0}, y;
            EACH(l, width) v[l] = head.v[(row + i) * head.stride + column + l];
            UNROLLED(part, 2) {
                Vector update = AT(v)[part] - since_start[i] * AT(recalled[i])[part];
                Vector sum = since_start[i] * AT(recalled[count + i])[part];
                for (Int j = 0; j < i; j++) {
                    update = FUSED(SPREAD(-dots[i][j]), AT(updates[j])[part], update);
                    sum = FUSED(SPREAD(dots[count + i][j]), AT(updates[j])[part], sum);
                }
                AT(updates[i])[part] = update *= head.beta[(row + i) * head.heads];
                AT(y)[part] = sum + dots[count + i][i] * update;
            }
            EACH(l, width) head.out[(row + i) * head.heads * head.value_dim + column + l] = y[l];
        }
        multiply(state, size, keep, faded[0], 1, size, updates, count, 0, 2, (Ahead){0});
    }
}

// Copies a state, [key_dim, value_dim], to or from its strips.
static void move_state(Head head, Lanes *strips, float *state, int to_strips) {
    for (Int column = 0; column < head.value_dim; column += STRIP)
        for (Int d = 0, width = MIN(STRIP, head.value_dim - column); d < head.key_dim; d++, strips++) {
            float *stored = state + d * head.value_dim + column;
            if (to_strips) EACH(l, STRIP) (*strips)[l] = l < width ? stored[l] : 0;
            else EACH(l, width) stored[l] = (*strips)[l];
        }
}

// The one-token form reads the state twice and writes it once, where it lies. `target` may be `source`.
static void run_token(Head head, const float *source, float *target, Int row) {
    Int size = head.key_dim, width = head.value_dim;
    float k[size], q[size], update[width], *y = head.out + row * head.heads * width;
    float decay = power_of_2(LOG2_E * head.log_decay[row * head.heads]), beta = head.beta[row * head.heads];
    normalise(k, head.k + row * head.stride, size, 1);
    normalise(q, head.q + row * head.stride, size, 1 / sqrtf(size));
    EACH(l, width) update[l] = y[l] = 0;
    for (Int d = 0; d < size; d++) EACH(l, width) update[l] = fmaf(k[d], source[d * width + l], update[l]);
    EACH(l, width) update[l] = beta * (head.v[row * head.stride + l] - decay * update[l]);
    for (Int d = 0; d < size; d++)
        EACH(l, width) y[l] += q[d] * (target[d * width + l] = decay * source[d * width + l] + k[d] * update[l]);
}

// With no chunks, each row is a task of the one-token form.
void gated_delta_rule(Int threads, float *out, const float *qkv, const float *log_decay, const float *beta, float *pool,
                      const int32_t *previous, const int32_t *targets, const Chunk *chunks, const Chain *chains,
                      Int tasks, Int key_heads, Int heads, Int key_dim, Int value_dim) {
    Int key_width = key_heads * key_dim, size = key_dim * value_dim;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Int task = 0; task < tasks * heads; task++) {
        Int at = task / heads, h = task % heads;
        const float *q = qkv + h / (heads / key_heads) * key_dim;
        Head head = {q, q + key_width, qkv + 2 * key_width + h * value_dim, log_decay + h, beta + h,
                     out + h * value_dim, 2 * key_width + heads * value_dim, heads, key_dim, value_dim};
        Lanes strips[(value_dim + STRIP - 1) / STRIP * key_dim];
#define STATE(slot) (pool + ((slot) * heads + h) * size)
        if (!chunks) {
            run_token(head, STATE(-1 - previous[at]), targets[at] < 0 ? strips[0] : STATE(targets[at]), at);
            continue;
        }
        for (const Chunk *chunk = chunks + chains[at].first; chunk < chunks + chains[at].stop; chunk++) {
            if (chunk->source >= 0) move_state(head, strips, STATE(chunk->source), 1);
            for (Int done = 0; done < chunk->length; done += TOKENS)
                run_tokens(head, strips, chunk->row + done, MIN(TOKENS, chunk->length - done));
            if (chunk->target >= 0) move_state(head, strips, STATE(chunk->target), 0);
        }
    }
}
