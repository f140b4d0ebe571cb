// The operations that read each row once. Their formulas are in their PyTorch references.
#include "common.h"

#define EACH_ROW _Pragma("omp parallel for num_threads(threads) if (rows > 16)") for (Int row = 0; row < rows; row++)

INLINE void rms_norm(float *out, const float *x, const float *weight, Int width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (Int i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + eps);
    EACH(i, width) out[i] = x[i] * scale * weight[i];
}

void add_rms_norm(Int threads, float *out, const float *x, float *residual, const float *weight, Int rows, Int width,
                  double eps) {
    EACH_ROW {
        Int offset = row * width;
        if (x) EACH(i, width) residual[offset + i] += x[offset + i];
        rms_norm(out + offset, residual + offset, weight, width, eps);
    }
}

void add_layer_norm(Int threads, float *out, const float *x, const float *residual, const float *weight,
                    const float *bias, Int rows, Int width, double eps) {
    EACH_ROW {
        float *target = out + row * width, sum = 0;
#pragma omp simd reduction(+ : sum)
        for (Int i = 0; i < width; i++) sum += target[i] = x[row * width + i] + residual[row * width + i];
        EACH(i, width) target[i] -= sum / width;
        rms_norm(target, target, weight, width, eps);
        EACH(i, width) target[i] += bias[i];
    }
}

void gated_activation(Int threads, float *out, const float *gate_up, Int rows, Int width, Int gelu) {
    EACH_ROW {
        const float *x = gate_up + 2 * row * width;
        EACH(i, width) out[row * width + i] = gate(x[i], gelu) * x[width + i];
    }
}

INLINE void store(void *pool, Int offset, const float *x, Int width, Int is_narrow) {
    if (is_narrow) EACH(i, width) ((Bfloat16 *)pool)[offset + i] = narrow(x[i]);
    else memcpy((float *)pool + offset, x, 4 * width);
}

void rope_kv_write(Int threads, float *q, POOL, const float *qkv, const float *cos, const float *sin,
                   const float *norms, const int32_t *slots, Int rows, Int heads, Int kv_heads, Int head_dim,
                   double eps) {
    Int half = head_dim / 2, kv_width = kv_heads * head_dim;
    EACH_ROW {
        const float *source = qkv + row * (heads + 2 * kv_heads) * head_dim;
        const float *c = cos + row * half, *s = sin + row * half;
        float rotated_keys[kv_width];
        for (Int head = 0; head < heads + kv_heads; head++, source += head_dim) {
            int is_key = head >= heads;
            float *target = is_key ? rotated_keys + (head - heads) * head_dim : q + (row * heads + head) * head_dim;
            if (norms) rms_norm(target, source, norms + is_key * head_dim, head_dim, eps);
            const float *x = norms ? target : source;
            EACH(i, half) {
                float low = x[i], high = x[half + i];
                target[i] = fmaf(low, c[i], -high * s[i]);
                target[half + i] = fmaf(high, c[i], low * s[i]);
            }
        }
        Int offset = pool_row(slots[row], scratch_slots, layer_offset) * kv_width;
        store(keys, offset, rotated_keys, kv_width, is_narrow);
        store(values, offset, source, kv_width, is_narrow);
    }
}

void pool_embedding(Int threads, float *out, const float *hidden, const int32_t *spans, Int rows, Int width) {
    EACH_ROW {
        float *sum = out + row * width, squares = 0;
        EACH(i, width) sum[i] = 0;
        for (Int token = spans[2 * row]; token < spans[2 * row + 1]; token++)
            EACH(i, width) sum[i] += hidden[token * width + i];
#pragma omp simd reduction(+ : squares)
        for (Int i = 0; i < width; i++) squares += sum[i] * sum[i];
        float length = MAX(1e-12f, sqrtf(squares));
        EACH(i, width) sum[i] /= length;
    }
}
