/* The resampler's work in vector lanes. vector/kernels.h includes it. */

/* Transforms of at most this many bytes are finished pass by pass, in the first-level cache. */
enum { CACHED_BYTES = 1 << 14 };

/* One pass of decimation in frequency, over `count` points. */
INLINE void butterflies(const fft_pass *pass, point *restrict x, size_t count, int radix) {
    const size_t step = pass->size / (size_t)radix;
    point z[MAX_DFT];
    if (step == 1) { /* The last pass has no twiddles. */
        for (point *at = x; at < x + count; at += radix) {
            UNROLLED
            for (int k = 0; k < radix; k++)
                z[k] = (point){at[k].re, at[k].im};
            dft(z, radix);
            UNROLLED
            for (int k = 0; k < radix; k++)
                at[k].re = z[k].re, at[k].im = z[k].im;
        }
        return;
    }
    for (point *group = x; group < x + count; group += step * (size_t)radix) {
        const root *twiddles = pass->twiddles;
        for (point *at = group; at < group + step; at++, twiddles += radix - 1) {
            UNROLLED
            for (int k = 0; k < radix; k++)
                z[k] = (point){at[k * step].re, at[k * step].im};
            dft(z, radix);
            UNROLLED
            for (int k = 0; k < radix; k++) {
                point turned = k ? times(z[k], twiddles[k - 1]) : z[k];
                at[k * step].re = turned.re, at[k * step].im = turned.im;
            }
        }
    }
}

static void run_pass(const fft_pass *pass, point *x, size_t count) {
#define WITH_RADIX(radix)                                                                          \
    case radix:                                                                                    \
        butterflies(pass, x, count, radix);                                                        \
        break
    switch (pass->radix) {
        WITH_RADIX(2);
        WITH_RADIX(3);
        WITH_RADIX(4);
        WITH_RADIX(5);
        WITH_RADIX(7);
        WITH_RADIX(8);
        WITH_RADIX(9);
        WITH_RADIX(11);
        WITH_RADIX(13);
        WITH_RADIX(17);
        WITH_RADIX(19);
        WITH_RADIX(23);
    }
}

/* Runs the passes from `pass` to `end` on one transform of `pass->size` points. */
static void fft(const fft_pass *pass, const fft_pass *end, point *x) {
    const size_t size = pass->size;
    if (size * sizeof *x <= CACHED_BYTES) {
        for (; pass < end; pass++)
            run_pass(pass, x, size);
        return;
    }
    run_pass(pass, x, size);
    for (size_t start = 0; start < size; start += size / pass->radix)
        fft(pass + 1, end, x + start);
}

/* Reads `count` frames of each block. The last WIDTH may overlap those before. */
static void read_blocks(const float *in, size_t hop, point *x, size_t count) {
    for (size_t next = 0; next < count; next += WIDTH) {
        const size_t at = next + WIDTH <= count ? next : count - WIDTH;
        vector v[WIDTH];
        rows_to_lanes(in + at, hop, v);
        UNROLLED
        for (size_t i = 0; i < WIDTH; i++)
            x[at + i].re = v[i];
        rows_to_lanes(in + WIDTH * hop + at, hop, v);
        UNROLLED
        for (size_t i = 0; i < WIDTH; i++)
            x[at + i].im = v[i];
    }
}

/* The parts trade places, here and in write_blocks, which makes the second FFT an inverse one. */
static void filter_spectrum(const resample_plan *plan, const point *restrict x, point *restrict y) {
    const size_t input_size = plan->input.size, output_size = plan->output.size, bins = plan->bins;
    const uint32_t *places = plan->input.places;
    for (size_t k = 0; k < bins; k++) {
        const float gain = plan->response[k];
        const point *up = x + places[k], *down = x + places[k ? input_size - k : 0];
        point *mirror = y + (k ? output_size - k : 0);
        y[k].re = up->im * gain, y[k].im = up->re * gain;
        mirror->re = down->im * gain, mirror->im = down->re * gain;
    }
    memset(y + bins, 0, (output_size + 1 - 2 * bins) * sizeof *y);
}

static void write_blocks(const point *y, const uint32_t *places, float *out, size_t hop) {
    for (size_t next = 0; next < hop; next += WIDTH) {
        const size_t at = next + WIDTH <= hop ? next : hop - WIDTH;
        vector v[WIDTH];
        UNROLLED
        for (size_t i = 0; i < WIDTH; i++)
            v[i] = y[places[at + i]].im;
        lanes_to_rows(v, out + at, hop);
        UNROLLED
        for (size_t i = 0; i < WIDTH; i++)
            v[i] = y[places[at + i]].re;
        lanes_to_rows(v, out + WIDTH * hop + at, hop);
    }
}

static void resample_blocks(const resample_plan *plan, const float *in, float *out, void *scratch) {
    const fft_plan *input = &plan->input, *output = &plan->output;
    point *x = scratch, *y = x + input->size;
    /* A block is circular. With its lead at its end, its hop starts at 0 in both rates. */
    const size_t rest = input->size - plan->lead;
    read_blocks(in, plan->input_hop, x, rest);
    read_blocks(in - plan->lead, plan->input_hop, x + rest, plan->lead);
    fft(input->passes, input->passes + input->pass_count, x);
    filter_spectrum(plan, x, y);
    fft(output->passes, output->passes + output->pass_count, y);
    write_blocks(y, output->places, out, plan->output_hop);
}
