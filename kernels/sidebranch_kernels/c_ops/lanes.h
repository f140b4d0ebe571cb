// Matrices with one column for each vector lane of a block: their matmul, and their transpose to and from rows.
#pragma once
#include "common.h"

#include <immintrin.h>

#ifdef __AVX512F__
enum { LANES = 16, TILE = 8 };
#define INTERLEAVE {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}
#define SPREAD (Vector)_mm512_set1_ps
#define FUSED (Vector)_mm512_fmadd_ps
#define PICK_BYTES(words, order) (Vector)_mm512_shuffle_epi8((__m512i)(words), _mm512_broadcast_i32x4(order))
#else
enum { LANES = 8, TILE = 4 };
#define INTERLEAVE {0, 8, 1, 9, 2, 10, 3, 11}
#define SPREAD (Vector)_mm256_set1_ps
#define FUSED (Vector)_mm256_fmadd_ps
#define PICK_BYTES(words, order) (Vector)_mm256_shuffle_epi8((__m256i)(words), _mm256_broadcastsi128_si256(order))
#endif
enum { VECTORS = 3, BLOCK = VECTORS * LANES };  // TILE * VECTORS sums stay in registers.
enum { TALL_TILE = 8 };                         // One vector needs this many rows to keep the multipliers busy.

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int32_t Order __attribute__((vector_size(4 * LANES)));
typedef float Lanes[BLOCK] __attribute__((aligned(4 * LANES)));

#define AT(floats) ((Vector *)(floats))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

// What a product's operands hold. With WIDENED, each word of b is two bfloat16 values of one column, which are widened:
// that gives the same bits as FLOATS. With PAIRS, so is each word of a, and one instruction multiplies both.
typedef enum { FLOATS, WIDENED, PAIRS } Operands;

#ifdef __AVX512BF16__
enum { HAS_PAIRS = 1 };
#define FUSED_PAIRS(a, b, c) (Vector)_mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))

// Rounds two vectors to bfloat16, as the high and the low halves of one.
INLINE Vector pair(Vector high, Vector low) {
    const Order lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, order = lanes | (lanes + 16) << 16;
    return (Vector)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(high, low));
}

// Rounds 2 * words floats to bfloat16. Only the tail is masked, since masked loads from memory are slow on AMD.
INLINE void round_to_pairs(float *pairs, const float *x, Int words) {
    Int i = 0;
    for (; i + 2 * LANES <= 2 * words; i += 2 * LANES)
        *AT(pairs + i / 2) = (Vector)_mm512_cvtne2ps_pbh(AT(x + i)[1], AT(x + i)[0]);
    for (; i < 2 * words; i += LANES) {
        __mmask16 inside = (1 << MIN(2 * words - i, LANES)) - 1;
        __m256bh rounded = _mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(inside, x + i));
        _mm256_mask_storeu_epi16(pairs + i / 2, inside, (__m256i)rounded);
    }
}
#else
enum { HAS_PAIRS = 0 };  // The rest is then never reached.
#define FUSED_PAIRS(a, b, c) SPREAD(NAN)
INLINE Vector pair(Vector high, Vector low) { return SPREAD(NAN); }
INLINE void round_to_pairs(float *pairs, const float *x, Int words) {}
#endif

// Returns row j of a matrix of WIDENED. One shuffle serves both halves, so it takes no more registers than FLOATS.
INLINE Vector widen_row(Lanes *b, Int j, int lane) {
    static const _Alignas(16) int8_t orders[2][16] = {{-1, -1, 0, 1, -1, -1, 4, 5, -1, -1, 8, 9, -1, -1, 12, 13},
                                                      {-1, -1, 2, 3, -1, -1, 6, 7, -1, -1, 10, 11, -1, -1, 14, 15}};
    return PICK_BYTES(*AT(b[j >> 1] + lane), *(const __m128i *)orders[j & 1]);
}

// Memory that a matmul prefetches while it works: `step` bytes for each j, as so many cache lines.
typedef struct { const char *start; Int step; int lines; } Ahead;

INLINE void multiply_tile(Lanes *c, const float *keep, const float *a, Int i_stride, Int j_stride, Lanes *b, Int depth,
                          int lane, const int vectors, Ahead ahead, const Operands operands, const int tile) {
    Vector sums[TALL_TILE][VECTORS];
    UNROLLED(i, tile) UNROLLED(v, vectors) sums[i][v] = keep ? AT(c[i] + lane)[v] * AT(keep + lane)[v] : (Vector){0};
#pragma GCC unroll 4
    for (Int j = 0; j < depth; j++) {
        UNROLLED(line, ahead.lines) __builtin_prefetch(ahead.start + j * ahead.step + 64 * line, 0, 2);
        Vector columns[VECTORS];
        UNROLLED(v, vectors) columns[v] = operands == WIDENED ? widen_row(b, j, lane + v * LANES) : AT(b[j] + lane)[v];
        UNROLLED(i, tile) {
            Vector x = SPREAD(a[i * i_stride + j * j_stride]);
            UNROLLED(v, vectors)
                sums[i][v] = operands == PAIRS ? FUSED_PAIRS(x, columns[v], sums[i][v])
                                               : FUSED(x, columns[v], sums[i][v]);
        }
    }
    UNROLLED(i, tile) UNROLLED(v, vectors) AT(c[i] + lane)[v] = sums[i][v];
}

// c[i] = c[i] * keep + the sum over j of a[i * i_stride + j * j_stride] * b[j], in some vectors from `lane` on.
INLINE void multiply_as(const Operands operands, Lanes *c, Int rows, const float *keep, const float *a, Int i_stride,
                        Int j_stride, Lanes *b, Int depth, int lane, const int vectors, Ahead ahead) {
    Int i = 0;
#define IN_TILES(size) \
    for (; i + size <= rows; i += size) \
        multiply_tile(c + i, keep, a + i * i_stride, i_stride, j_stride, b, depth, lane, vectors, ahead, operands, size)
    if (vectors == 1 && (int)TALL_TILE > TILE) IN_TILES(TALL_TILE);
    IN_TILES(TILE);
    IN_TILES(TILE / 2);
    IN_TILES(1);
}

#define multiply(...) multiply_as(FLOATS, __VA_ARGS__)

// This is the same for a number of vectors that is known only at run time. It is in matmul.c.
void multiply_lanes(Operands operands, Lanes *c, Int rows, const float *keep, const float *a, Int i_stride,
                    Int j_stride, Lanes *b, Int depth, int lane, int vectors);

INLINE void transpose_square(Vector *square) {
    const Order low = INTERLEAVE, high = low + LANES / 2;
    UNROLLED(round, __builtin_ctz(LANES)) {
        Vector next[LANES];
        UNROLLED(i, LANES) next[i] = __builtin_shuffle(square[i / 2], square[(i + LANES) / 2], i % 2 ? high : low);
        UNROLLED(i, LANES) square[i] = next[i];
    }
}

// columns[d][l] = rows[l][d], or the reverse.
INLINE void transpose(Lanes *columns, float *const *rows, Int width, const int to_rows) {
    Int d = 0;
    for (; d + LANES <= width; d += LANES)
        for (int l = 0; l < BLOCK; l += LANES) {
            Vector square[LANES];
            UNROLLED(i, LANES) square[i] = *AT(to_rows ? columns[d + i] + l : rows[l + i] + d);
            transpose_square(square);
            UNROLLED(i, LANES) *AT(to_rows ? rows[l + i] + d : columns[d + i] + l) = square[i];
        }
    for (; d < width; d++)
        for (int l = 0; l < BLOCK; l++)
            if (to_rows) rows[l][d] = columns[d][l];
            else columns[d][l] = rows[l][d];
}
