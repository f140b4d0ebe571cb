// What every kernel uses. NaN must always reach the output, so nothing here is built with -ffast-math.
//
// A row's result has the same bits whatever else is in its step. So every sum has a fixed order, and the compiler fuses
// no multiply-add by itself, since it might do so in one copy of a loop and not in another.
#if defined(USE_BF16) && __GNUC__ >= 10
#pragma GCC target("avx512bf16")
#endif
#if defined(USE_AMX) && __GNUC__ >= 11
#pragma GCC target("amx-tile,amx-bf16")
#endif

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EACH(i, count) _Pragma("omp simd") for (Int i = 0; i < (count); i++)
#define LOG2_E 1.44269504f

typedef int64_t Int;
typedef uint16_t Bfloat16;  // its 16 raw bits
typedef union { float value; uint32_t bits; } Word;

// One layer's KV, as `LayerKV` has it. With `is_narrow`, it is in bfloat16.
#define POOL char *keys, char *values, Int is_narrow, Int scratch_slots, Int layer_offset

INLINE Int pool_row(Int slot, Int scratch_slots, Int layer_offset) {
    return slot < scratch_slots ? slot : slot + layer_offset;
}

INLINE float widen(Bfloat16 x) { return (Word){.bits = (uint32_t)x << 16}.value; }

INLINE Bfloat16 narrow(float x) {
    uint32_t bits = (Word){x}.bits;
    return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

// 2^x for x up to 100, to a relative 2e-7, in a form that vectorises. It is 0 below -100, since denormals are slow.
INLINE float small_power_of_2(float x) {
    const float rounder = 0x1.8p23f + 127;  // Adding it leaves round(x) + the exponent's bias in the lowest bits.
    Word whole = {x + rounder};
    float f = x - (whole.value - rounder);
    whole.bits <<= 23;
    float fraction = fmaf(1.32647272e-3f, f, 9.67151264e-3f);  // a minimax fit of 2^f, for f in [-1/2, 1/2]
    fraction = fmaf(fraction, f, 5.55073374e-2f);
    fraction = fmaf(fraction, f, 2.40222421e-1f);
    fraction = fmaf(fraction, f, 6.93146978e-1f);
    fraction = fmaf(fraction, f, 1);
    return x < -100 ? 0 : fraction * whole.value;
}

INLINE float power_of_2(float x) { return small_power_of_2(x > 100 ? 100 : x); }

INLINE float sigmoid(float x) { return 1 / (1 + power_of_2(-LOG2_E * x)); }

// SiLU and GELU's tanh form are both x * sigmoid(x * (a + b * x^2)).
INLINE float gate(float x, int gelu) {
    return x * sigmoid(x * fmaf((gelu ? 0.071354816f : 0) * x, x, gelu ? 1.5957691f : 1));
}

// Near 0, 2 sigmoid(2x) - 1 cancels, and a large soft cap would magnify the loss. So Taylor's series serves there.
INLINE float hyperbolic_tangent(float x) {
    float square = x * x, far = 2 * sigmoid(2 * x) - 1;
    float series = fmaf(square, fmaf(square, fmaf(square, 62 / 2835.f, -17 / 315.f), 2 / 15.f), -1 / 3.f);
    return square < 1 / 16.f ? fmaf(x * square, series, x) : far;
}
