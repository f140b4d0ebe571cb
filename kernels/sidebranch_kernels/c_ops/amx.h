// Matmuls on AMX. Its tiles are squares of words, and one instruction adds the product of two, as PAIRS, to a third.
//
// That instruction sums a square's depth by itself before it adds. So a sum has the same bits only if it is always cut
// into the same squares.
#include "lanes.h"

enum { SIDE = 16, SQUARE = SIDE * SIDE };
enum { EXACT_TERMS = 3 };  // Three bfloat16 values of 8 significant bits each add up to any float32.

// SIDE rows of a left operand, which is the sum of `terms` matrices that lie SQUARE apart. Strides are in words.
typedef struct { const float *start; Int row_stride, square_stride; int terms; } Strip;

#ifdef __AMX_BF16__
enum { HAS_AMX = 1 };

// Each thread calls this first, since other libraries shape the tiles in their own ways.
INLINE void start_amx(void) {
    static const _Alignas(64) struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        {1}, {[0 ... 7] = 4 * SIDE}, {[0 ... 7] = SIDE}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void stop_amx(void) { _tile_release(); }

// Tiles 0 to 2 hold the sums, 3 and 4 take turns with the terms of a, and 5 to 7 hold b.
#define EACH_TILE(operation) \
    do { \
        operation(0, 5, 0); \
        if (vectors > 1) operation(1, 6, LANES); \
        if (vectors > 2) operation(2, 7, 2 * LANES); \
    } while (0)
#define ZERO_C(sums, right, at) _tile_zero(sums)
#define LOAD_C(sums, right, at) _tile_loadd(sums, c[0] + lane + at, sizeof(Lanes))
#define STORE_C(sums, right, at) _tile_stored(sums, c[0] + lane + at, sizeof(Lanes))
#define LOAD_B(sums, right, at) _tile_loadd(right, b[j] + lane + at, sizeof(Lanes))
#define ADD_EVEN(sums, right, at) _tile_dpbf16ps(sums, 3, right)
#define ADD_ODD(sums, right, at) _tile_dpbf16ps(sums, 4, right)

// c = a b, or with `adds` c += a b, for SIDE rows and some vectors from `lane` on. SIDE divides the depth.
INLINE void multiply_strip(Lanes *c, int adds, Strip a, Lanes *b, Int depth, int lane, int vectors, Ahead ahead) {
    __asm__ volatile("" : : "r"(c), "r"(a.start), "r"(b) : "memory");  // gcc does not know that tiles touch memory.
    if (adds) EACH_TILE(LOAD_C);
    else EACH_TILE(ZERO_C);
    for (Int j = 0; j < depth; j += SIDE, a.start += a.square_stride, ahead.start += ahead.step) {
        _tile_stream_loadd(3, a.start, 4 * a.row_stride);
        EACH_TILE(LOAD_B);
        EACH_TILE(ADD_EVEN);
        for (int line = 0; line < ahead.lines; line++) __builtin_prefetch(ahead.start + 64 * line, 0, 2);
        if (a.terms == 1) continue;
        _tile_stream_loadd(4, a.start + SQUARE, 4 * a.row_stride);
        EACH_TILE(ADD_ODD);
        _tile_stream_loadd(3, a.start + 2 * SQUARE, 4 * a.row_stride);
        EACH_TILE(ADD_EVEN);
    }
    EACH_TILE(STORE_C);
    __asm__ volatile("" : : : "memory");
}

// Returns values [at, at + SIDE) of a row in the low halves of a vector's words, or zeros if there is no row.
INLINE Bits load_halves(const Bfloat16 *row, Int at) {
    return row ? (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(row + at))) : (Bits){0};
}

// Lays x out as strips, one after another, and fills the last with zeros. A single term is x rounded to bfloat16.
INLINE void make_strips(float *strips, const float *x, Int rows, Int words, int terms) {
    for (Int i = 0; i < rows || i % SIDE; i++)
        for (Int j = 0; j < words; j += SIDE) {
            float *target = strips + (i / SIDE * words + j) * terms * SIDE + i % SIDE * SIDE;
            Vector first = i < rows ? AT(x + 2 * (i * words + j))[0] : SPREAD(0);
            Vector second = i < rows ? AT(x + 2 * (i * words + j))[1] : SPREAD(0);
            for (int term = 1; term < terms; term++, target += SQUARE) {
                Vector first_top = (Vector)((Bits)first & 0xFFFF0000), second_top = (Vector)((Bits)second & 0xFFFF0000);
                *AT(target) = (Vector)_mm512_cvtne2ps_pbh(second_top, first_top);
                first -= first_top, second -= second_top;
            }
            *AT(target) = (Vector)_mm512_cvtne2ps_pbh(second, first);
        }
}
#else
enum { HAS_AMX = 0 };  // The rest is then never reached.
INLINE void start_amx(void) {}
INLINE void stop_amx(void) {}
INLINE void multiply_strip(Lanes *c, int adds, Strip a, Lanes *b, Int depth, int lane, int vectors, Ahead ahead) {}
INLINE void make_strips(float *strips, const float *x, Int rows, Int words, int terms) {}
INLINE Bits load_halves(const Bfloat16 *row, Int at) { return (Bits){0}; }
#endif

INLINE int suits_amx(Int words) { return HAS_AMX && words % SIDE == 0; }
