/* Small Fourier and cosine transforms, one in each lane. With a constant size they unroll whole. */
#include "roots.h"
#include "vector.h"

enum { MAX_DFT = 23 };

typedef struct {
    vector re, im;
} point;

INLINE point plus(point a, point b) { return (point){a.re + b.re, a.im + b.im}; }
INLINE point minus(point a, point b) { return (point){a.re - b.re, a.im - b.im}; }
INLINE point times_minus_i(point a) { return (point){a.im, -a.re}; }
INLINE point times(point a, root w) {
    return (point){a.re * w.re - a.im * w.im, a.re * w.im + a.im * w.re};
}

INLINE void dft_2(point *x) {
    point sum = plus(x[0], x[1]);
    x[1] = minus(x[0], x[1]);
    x[0] = sum;
}

INLINE void dft_4(point *x) {
    point a = plus(x[0], x[2]), b = minus(x[0], x[2]);
    point c = plus(x[1], x[3]), d = times_minus_i(minus(x[1], x[3]));
    x[0] = plus(a, c);
    x[1] = plus(b, d);
    x[2] = minus(a, c);
    x[3] = minus(b, d);
}

INLINE void dft_8(point *x) {
    const float half_root = 0.70710678118654752f;
    point even[4] = {x[0], x[2], x[4], x[6]}, odd[4] = {x[1], x[3], x[5], x[7]};
    dft_4(even);
    dft_4(odd);
    odd[1] = plus(odd[1], times_minus_i(odd[1]));
    odd[2] = times_minus_i(odd[2]);
    odd[3] = minus(times_minus_i(odd[3]), odd[3]);
    UNROLLED
    for (int k = 0; k < 4; k++) {
        point turned = k % 2 ? (point){odd[k].re * half_root, odd[k].im * half_root} : odd[k];
        x[k] = plus(even[k], turned);
        x[k + 4] = minus(even[k], turned);
    }
}

/* For any odd size. Inputs j and n - j share their cosines and sines, and so do such outputs. */
INLINE void dft_odd(point *x, int n) {
    point first = x[0], sums[MAX_DFT / 2 + 1], differences[MAX_DFT / 2 + 1];
    UNROLLED
    for (int j = 1; j <= n / 2; j++) {
        sums[j] = plus(x[j], x[n - j]);
        differences[j] = minus(x[j], x[n - j]);
        x[0] = plus(x[0], sums[j]);
    }
    UNROLLED
    for (int k = 1; k <= n / 2; k++) {
        point even = first, odd = {{0}, {0}};
        UNROLLED
        for (int j = 1; j <= n / 2; j++) {
            root w = unit_roots[n][j * k % n];
            point term = {differences[j].re * w.im, differences[j].im * w.im};
            even = plus(even, (point){sums[j].re * w.re, sums[j].im * w.re});
            odd = j == 1 ? term : plus(odd, term);
        }
        x[k] = minus(even, times_minus_i(odd));
        x[n - k] = plus(even, times_minus_i(odd));
    }
}

INLINE void dft_9(point *x) {
    point rows[3][3];
    UNROLLED
    for (int j = 0; j < 3; j++) {
        point column[3] = {x[j], x[j + 3], x[j + 6]};
        dft_odd(column, 3);
        UNROLLED
        for (int k = 0; k < 3; k++)
            rows[k][j] = j && k ? times(column[k], unit_roots[9][j * k]) : column[k];
    }
    UNROLLED
    for (int k = 0; k < 3; k++) {
        dft_odd(rows[k], 3);
        x[k] = rows[k][0], x[k + 3] = rows[k][1], x[k + 6] = rows[k][2];
    }
}

/* In place. `n` is 2, 4, 8, or odd and at most MAX_DFT. */
INLINE void dft(point *x, int n) {
    if (n == 2)
        dft_2(x);
    else if (n == 4)
        dft_4(x);
    else if (n == 8)
        dft_8(x);
    else if (n == 9)
        dft_9(x);
    else
        dft_odd(x, n);
}

/* y[m] is the sum of x[k] cos(pi (2m + 1)(2k + 1) / 4n), by a DFT of half the size. The inputs
 * stand `step` apart. */
INLINE void dct_iv(const vector *x, int step, vector *y, int n) {
    point z[9];
    UNROLLED
    for (int k = 0; k < n / 2; k++) {
        point pair = {x[2 * k * step], x[(n - 1 - 2 * k) * step]};
        z[k] = times(pair, unit_roots[8 * n][4 * k + 1]);
    }
    dft(z, n / 2);
    UNROLLED
    for (int k = 0; k < n / 2; k++) {
        point turned = k ? times(z[k], unit_roots[2 * n][k]) : z[k];
        y[2 * k] = turned.re;
        y[n - 1 - 2 * k] = -turned.im;
    }
}

/* Halves a DCT-II of n points. Its odd outputs are a DCT-IV of differences, and go to `out`, whose
 * values stand `step` apart. Its even outputs are a DCT-II of the sums, which are left in `x`. */
INLINE void halve_dct_ii(vector *x, int n, vector *out, int step) {
    vector differences[16], odd[16];
    UNROLLED
    for (int k = 0; k < n / 2; k++) {
        differences[k] = x[k] - x[n - 1 - k];
        x[k] += x[n - 1 - k];
    }
    if (n == 2)
        odd[0] = differences[0] * unit_roots[8][1].re;
    else
        dct_iv(differences, 1, odd, n / 2);
    UNROLLED
    for (int k = 0; k < n / 2; k++)
        out[(2 * k + 1) * step] = odd[k];
}

/* In place, on values that stand `step` apart: the sums of x[k] cos(pi m (2k + 1) / 64). */
INLINE void dct_ii_32(vector *values, int step) {
    vector x[32];
    UNROLLED
    for (int k = 0; k < 32; k++)
        x[k] = values[k * step];
    halve_dct_ii(x, 32, values, step);
    halve_dct_ii(x, 16, values, 2 * step);
    halve_dct_ii(x, 8, values, 4 * step);
    halve_dct_ii(x, 4, values, 8 * step);
    halve_dct_ii(x, 2, values, 16 * step);
    values[0] = x[0];
}
