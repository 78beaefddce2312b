/* Vectors of WIDTH floats, in the compilers' own vector types. Each float is a *lane*.
 *
 * Code that uses them is written once, in a header. portable.c, avx2.c and avx512.c in this folder
 * each choose a WIDTH and an instruction set, and include those headers.
 */
#include "../common.h"

typedef float vector __attribute__((vector_size(4 * WIDTH)));
typedef float unaligned_vector __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * WIDTH)));

/* Calls a macro for each group of four lanes, with the number of its first lane. */
#if WIDTH == 4
#define EACH_QUAD(f) f(0)
#elif WIDTH == 8
#define EACH_QUAD(f) f(0), f(4)
#else
#define EACH_QUAD(f) f(0), f(4), f(8), f(12)
#endif

/* Picks lanes of `a` and `b`. Those of `b` are numbered from WIDTH on. */
#ifdef __clang__
#define SHUFFLE(a, b, pattern) __builtin_shufflevector(a, b, EACH_QUAD(pattern))
#else
#define SHUFFLE(a, b, pattern) __builtin_shuffle(a, b, (integers){EACH_QUAD(pattern)})
#endif

#define LOW_SINGLES(q) q, WIDTH + q, q + 1, WIDTH + q + 1
#define HIGH_SINGLES(q) q + 2, WIDTH + q + 2, q + 3, WIDTH + q + 3
#define LOW_PAIRS(q) q, q + 1, WIDTH + q, WIDTH + q + 1
#define HIGH_PAIRS(q) q + 2, q + 3, WIDTH + q + 2, WIDTH + q + 3
#define FOUR_FROM(lane) lane, lane + 1, lane + 2, lane + 3
#define LOW_QUADS(q) FOUR_FROM(q / 4 % 2 * WIDTH + q / 8 * 4)
#define HIGH_QUADS(q) FOUR_FROM(q / 4 % 2 * WIDTH + q / 8 * 4 + WIDTH / 2)
#define ROTATED(q) (q + WIDTH - 1) % WIDTH, q, q + 1, q + 2

INLINE vector load_vector(const float *from) { return *(const unaligned_vector *)from; }

/* Moves each value up a lane. `carry` goes into the first lane, and then takes the last value. */
INLINE vector shift_lanes(vector v, float *carry) {
    const integers others = ~(integers){-1}, rotated = (integers)SHUFFLE(v, v, ROTATED);
    const vector shifted = (vector)((rotated & others) | (integers)(vector){*carry});
    memcpy(carry, &rotated, sizeof *carry);
    return shifted;
}

/* Transposes four vectors within each group of four lanes. */
INLINE void transpose_quads(vector v[4]) {
    vector a = SHUFFLE(v[0], v[1], LOW_SINGLES), b = SHUFFLE(v[0], v[1], HIGH_SINGLES);
    vector c = SHUFFLE(v[2], v[3], LOW_SINGLES), d = SHUFFLE(v[2], v[3], HIGH_SINGLES);
    v[0] = SHUFFLE(a, c, LOW_PAIRS);
    v[1] = SHUFFLE(a, c, HIGH_PAIRS);
    v[2] = SHUFFLE(b, d, LOW_PAIRS);
    v[3] = SHUFFLE(b, d, HIGH_PAIRS);
}

/* Transposes WIDTH vectors: within their groups of four lanes, and then those groups, by
 * interleaving the first half of the vectors with the second. */
INLINE void transpose_vectors(vector v[WIDTH]) {
    UNROLLED
    for (int i = 0; i < WIDTH; i += 4)
        transpose_quads(v + i);
    UNROLLED
    for (int round = 0; round < WIDTH / 8; round++) {
        vector mixed[WIDTH];
        UNROLLED
        for (int i = 0; i < WIDTH / 2; i++) {
            mixed[i + i / 4 * 4] = SHUFFLE(v[i], v[i + WIDTH / 2], LOW_QUADS);
            mixed[i + i / 4 * 4 + 4] = SHUFFLE(v[i], v[i + WIDTH / 2], HIGH_QUADS);
        }
        UNROLLED
        for (int i = 0; i < WIDTH; i++)
            v[i] = mixed[i];
    }
}

/* Reads WIDTH floats in a row for each lane. The lanes' rows start `stride` floats apart. */
INLINE void rows_to_lanes(const float *rows, size_t stride, vector v[WIDTH]) {
    UNROLLED
    for (size_t lane = 0; lane < WIDTH; lane++)
        v[lane] = load_vector(rows + lane * stride);
    transpose_vectors(v);
}

/* The reverse. It spoils `v`. */
INLINE void lanes_to_rows(vector v[WIDTH], float *rows, size_t stride) {
    transpose_vectors(v);
    UNROLLED
    for (size_t lane = 0; lane < WIDTH; lane++)
        *(unaligned_vector *)(rows + lane * stride) = v[lane];
}
