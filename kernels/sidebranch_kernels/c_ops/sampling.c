// One token for each row of logits. `torch_ops/sample.py` describes the method, and draws the same tokens.
#include "common.h"

typedef struct { Int token; float log_mass; } Draw;

// This is Chris Wellons's lowbias32 hash.
INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    x = (x ^ x >> 15) * 0x846CA68B;
    return x ^ x >> 16;
}

INLINE float gumbel(uint32_t key, uint32_t index) {
    return -logf(-logf(((mix(mix(key) + index * 0x9E3779B9) >> 9) + 0.5f) * 0x1p-23f));
}

// Returns the largest logit, or infinity if any is NaN.
INLINE float peak_of(const float *logits, Int count) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (Int i = 0; i < count; i++) {
        float logit = logits[i] == logits[i] ? logits[i] : INFINITY;
        peak = MAX(logit, peak);
    }
    return peak;
}

// Draws from the softmax of the logits that are above `floor`. `peaks` has the largest logit of each block.
static Draw draw(const float *logits, const float *peaks, Int vocabulary, Int block_size, float sharpness, float floor,
                 uint32_t key) {
    Int blocks = (vocabulary + block_size - 1) / block_size, chosen = 0;
    float log_masses[blocks], best = -INFINITY, top = -INFINITY, total = 0;
    for (Int block = 0; block < blocks; block++) {
        log_masses[block] = -INFINITY;
        if (peaks[block] <= floor) continue;
        const float *part = logits + block * block_size, peak = peaks[block];
        Int count = MIN(block_size, vocabulary - block * block_size);
        float mass = 0;
#pragma omp simd reduction(+ : mass)
        for (Int i = 0; i < count; i++)
            mass += small_power_of_2(part[i] > floor ? (part[i] - peak) * sharpness * LOG2_E : -INFINITY);
        log_masses[block] = peak * sharpness + logf(mass), top = MAX(log_masses[block], top);
        float noisy = log_masses[block] + gumbel(key, block);
        if (noisy > best) best = noisy, chosen = block;
    }
    for (Int block = 0; block < blocks; block++) total += small_power_of_2((log_masses[block] - top) * LOG2_E);
    Draw result = {chosen * block_size, top + logf(total)};
    best = -INFINITY;
    for (Int token = result.token; token < MIN((chosen + 1) * block_size, vocabulary); token++) {
        float noisy = logits[token] > floor ? logits[token] * sharpness + gumbel(key + 1, token) : -INFINITY;
        if (noisy > best) best = noisy, result.token = token;
    }
    return result;
}

static Int sample_row(const float *logits, Int vocabulary, Int block_size, double temperature, double top_p,
                      uint32_t key) {
    Int blocks = (vocabulary + block_size - 1) / block_size, highest = 0;
    float peaks[blocks];
    for (Int block = 0; block < blocks; block++) {
        peaks[block] = peak_of(logits + block * block_size, MIN(block_size, vocabulary - block * block_size));
        if (peaks[block] > peaks[highest]) highest = block;
    }
    if (!isfinite(peaks[highest])) return -1;
    if (!temperature) {
        Int token = highest * block_size;
        while (logits[token] != peaks[highest]) token++;
        return token;
    }
    Draw first = draw(logits, peaks, vocabulary, block_size, 1 / temperature, -INFINITY, key);
    Int token = first.token;
    while (top_p < 1 && logits[token] < peaks[highest]) {
        Draw likelier = draw(logits, peaks, vocabulary, block_size, 1 / temperature, logits[token], key += 2);
        if (!(likelier.log_mass - first.log_mass >= (float)log(top_p))) break;
        token = likelier.token;
    }
    return token;
}

void sample(Int threads, int32_t *tokens, const float *logits, const uint32_t *keys, Int rows, Int vocabulary,
            Int block_size, double temperature, double top_p) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows > 1)
    for (Int row = 0; row < rows; row++)
        tokens[row] = sample_row(logits + row * vocabulary, vocabulary, block_size, temperature, top_p, keys[row]);
}
