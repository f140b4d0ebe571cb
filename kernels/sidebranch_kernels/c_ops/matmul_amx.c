// y = x W^T + b on AMX, where W is in bfloat16. With PAIRS x is rounded, and with WIDENED it is split into exact terms.
#include "amx.h"
#include "matmul.h"

enum { MOST_ROWS = 192 };   // for a single term; a band of x then stays in the L2 cache
enum { MOST_DEPTH = 144 };  // Such a piece of a panel stays in the L1 cache, which is 48 KiB wherever there is AMX.

// One panel of y for a band of rows. Its sums are finished one row at a time, and `row` is the next.
typedef struct { Lanes sums[2][MOST_ROWS]; float *y; Int column, height, row; } Panel;

INLINE int terms_of(Int operands) { return operands == PAIRS ? 1 : EXACT_TERMS; }

// Returns how many words a thread needs for a band of x, or 0 if this matmul is not for AMX.
Int amx_band_words(int words, int operands) { return operands != FLOATS && suits_amx(words) ? MOST_ROWS * words : 0; }

INLINE void finish_row(const Matmul *matmul, Panel *panel) {
    Int row = panel->row++, last = matmul->activation >= SILU_GATE;
    float *y = panel->y + row * matmul->outputs + panel->column;
    UNROLLED(v, VECTORS) __builtin_prefetch(y + 8 * matmul->outputs + v * LANES, 1);
    finish(matmul, y, panel->sums[last] + row, panel->sums[0] + row, 1, panel->column);
}

// Sums a panel. Meanwhile the vector units, which would be idle, finish the previous one.
static void multiply_panel(const Matmul *matmul, const float *strips, Panel *panel, Panel *previous) {
    Int words = matmul->words, most_depth = SIDE * even_part(words / SIDE, MOST_DEPTH / SIDE);
    Int parts = matmul->activation >= SILU_GATE ? 2 : 1, terms = terms_of(matmul->operands);
    Int lines = 1 + (BLOCK - 1) / (1 + (panel->height - 1) / SIDE);  // Each strip fetches its share of the next piece.
    for (Int part = 0; part < parts; part++)
        for (Int k = 0; k < words; k += most_depth) {
            Int stop = MIN(k + most_depth, words);
            Lanes *weight = matmul->weight + (panel->column / BLOCK * parts + part) * words;
            const char *ahead = (char *)weight[stop];
            for (Int i = 0; i < panel->height; i += SIDE) {
                load_sums(panel->sums[part] + i, k > 0, 0, VECTORS);
                for (Int j = k; j < stop; j += SIDE) {
                    add_product(strips + (i * words + j * SIDE) * terms, SIDE, terms, weight + j, 0, VECTORS);
                    for (Int line = 0; line < lines; line++, ahead += 64) __builtin_prefetch(ahead, 0, 2);
                    if (previous->row < previous->height) finish_row(matmul, previous);
                }
                store_sums(panel->sums[part] + i, 0, VECTORS);
            }
        }
    while (previous->row < previous->height) finish_row(matmul, previous);
}

// `buffers` is [threads, amx_band_words].
void linear_on_amx(Int threads, float *y, const float *x, Lanes *weight, const float *bias, Int rows, Int outputs,
                   Int words, Int operands, Int activation, float *buffers) {
    Matmul matmul = {weight, bias, outputs, words, operands, activation};
    Int terms = terms_of(operands), most_rows = MOST_ROWS / terms, strip_count = (rows + SIDE - 1) / SIDE;
    Int panels = (outputs + BLOCK - 1) / BLOCK, bands = (rows + most_rows - 1) / most_rows;
    Queue queues[threads];
    memset(queues, 0, sizeof queues);
#pragma omp parallel num_threads(threads)
    {
        float *strips = buffers + omp_get_thread_num() * MOST_ROWS * words;
        Panel turns[2], *previous = turns;
        previous->row = previous->height = 0;
        start_amx();
        for (Int task, last_band = -1; (task = take_task(queues, threads, bands * panels)) >= 0;) {
            Int band = task / panels, first = strip_count * band / bands * SIDE;
            Panel *panel = turns + (previous == turns);
            panel->y = y + first * outputs, panel->column = task % panels * BLOCK, panel->row = 0;
            panel->height = MIN(strip_count * (band + 1) / bands * SIDE, rows) - first;
            if (band != last_band) make_strips(strips, x + first * 2 * words, panel->height, words, terms);
            multiply_panel(&matmul, strips, panel, previous);
            previous = panel, last_band = band;
        }
        stop_amx();
        while (previous->row < previous->height) finish_row(&matmul, previous);
    }
}
