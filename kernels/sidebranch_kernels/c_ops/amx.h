// Matmuls on AMX. Its registers hold squares of words, and an instruction adds the product of two PAIRS to a third.
//
// That instruction sums a square's depth by itself before it adds. So a sum has the same bits only if it is always cut
// into the same squares.
#include "lanes.h"

enum { SIDE = 16, SQUARE = SIDE * SIDE };
enum { EXACT_TERMS = 3 };  // Three bfloat16 values of 8 significant bits each add up to a float32 of ordinary size.

#ifdef __AMX_BF16__
enum { HAS_AMX = 1 };

// Each thread calls this first, since other libraries give the registers other shapes.
INLINE void start_amx(void) {
    static const _Alignas(64) struct { uint8_t palette[16]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {
        {1}, {[0 ... 7] = 4 * SIDE}, {[0 ... 7] = SIDE}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

INLINE void stop_amx(void) { _tile_release(); }

// Registers 0 to 2 hold the sums, 3 and 4 take turns with the terms of a, and 5 to 7 hold b.
#define EACH_REGISTER(operation) \
    do { \
        operation(0, 5, 0); \
        if (vectors > 1) operation(1, 6, LANES); \
        if (vectors > 2) operation(2, 7, 2 * LANES); \
    } while (0)
#define ZERO_C(sums, right, at) _tile_zero(sums)
#define LOAD_C(sums, right, at) _tile_loadd(sums, c[0] + lane + at, sizeof(Lanes))
#define STORE_C(sums, right, at) _tile_stored(sums, c[0] + lane + at, sizeof(Lanes))
#define LOAD_B(sums, right, at) _tile_loadd(right, b[0] + lane + at, sizeof(Lanes))
#define ADD_EVEN_TERM(sums, right, at) _tile_dpbf16ps(sums, 3, right)
#define ADD_ODD_TERM(sums, right, at) _tile_dpbf16ps(sums, 4, right)
#define TOUCH(address) __asm__ volatile("" : : "r"(address) : "memory")  // gcc does not know that AMX uses memory.

// The sums are SIDE rows of c, in some vectors from `lane` on. They start from c if `adds`, or else from 0.
INLINE void load_sums(Lanes *c, int adds, int lane, int vectors) {
    TOUCH(c);
    if (adds) EACH_REGISTER(LOAD_C);
    else EACH_REGISTER(ZERO_C);
}

// Adds the product of a square and SIDE rows of b. The square is one term, or EXACT_TERMS that lie SQUARE apart.
INLINE void add_product(const float *square, Int row_words, int terms, Lanes *b, int lane, int vectors) {
    TOUCH(square);
    TOUCH(b);
    _tile_stream_loadd(3, square, 4 * row_words);
    EACH_REGISTER(LOAD_B);
    EACH_REGISTER(ADD_EVEN_TERM);
    if (terms == 1) return;
    _tile_stream_loadd(4, square + SQUARE, 4 * row_words);
    EACH_REGISTER(ADD_ODD_TERM);
    _tile_stream_loadd(3, square + 2 * SQUARE, 4 * row_words);
    EACH_REGISTER(ADD_EVEN_TERM);
}

INLINE void store_sums(Lanes *c, int lane, int vectors) {
    EACH_REGISTER(STORE_C);
    TOUCH(c);
}

// Returns values [at, at + SIDE) of a row in the low halves of a vector's words, or zeros if there is no row.
INLINE Bits load_halves(const Bfloat16 *row, Int at) {
    return row ? (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)(row + at))) : (Bits){0};
}

// Lays x out as strips of SIDE rows, square after square, padded with zeros. A single term is x rounded to bfloat16.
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
INLINE void load_sums(Lanes *c, int adds, int lane, int vectors) {}
INLINE void add_product(const float *square, Int row_words, int terms, Lanes *b, int lane, int vectors) {}
INLINE void store_sums(Lanes *c, int lane, int vectors) {}
INLINE void make_strips(float *strips, const float *x, Int rows, Int words, int terms) {}
INLINE Bits load_halves(const Bfloat16 *row, Int at) { return (Bits){0}; }
#endif

INLINE int suits_amx(Int words) { return HAS_AMX && words % SIDE == 0; }
