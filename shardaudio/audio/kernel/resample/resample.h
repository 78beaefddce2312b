/* Resampling by overlap-save.
 *
 * The signal is cut into overlapping *blocks*. Each is transformed, its spectrum is multiplied by
 * the filter's response and cut or padded to the output's size, and it is transformed back. The
 * ends of a block are spoilt by wrapping round, so only a *hop* in its middle is kept.
 *
 * Blocks lie side by side in vector lanes, so the FFT needs no shuffles. The response is real, so a
 * lane holds two blocks: one as its real part, and one as its imaginary part.
 */
#ifndef SHARDAUDIO_RESAMPLE_H
#define SHARDAUDIO_RESAMPLE_H

#include "../common.h"
#include "../vector/roots.h"

enum { MAX_BLOCK = 1 << 15, MAX_PASSES = 15 };

/* One pass splits each transform of `size` points into `radix` smaller ones. */
typedef struct {
    uint32_t size, radix;
    const root *twiddles; /* radix - 1 for each butterfly */
} fft_pass;

typedef struct {
    uint32_t size, pass_count;
    fft_pass passes[MAX_PASSES];
    uint32_t *places; /* It works in place, and leaves output k at places[k]. */
    root *twiddles;
} fft_plan;

/* A block's frames and a hop's, before and after. */
typedef struct {
    uint32_t input, output, input_hop, output_hop;
} resample_sizes;

typedef struct {
    fft_plan input, output;
    uint32_t input_hop, output_hop;
    uint32_t lead; /* frames of input that a block has before its hop */
    uint32_t bins; /* The response is zero from this bin on. */
    float *response;
} resample_plan;

typedef struct {
    uint32_t width;
    /* Resamples 2 * width blocks in a row. `in` is the start of the first one's hop. `scratch` has
     * room for a complex vector for each point of both transforms. */
    void (*resample_blocks)(const resample_plan *plan, const float *in, float *out, void *scratch);
} resample_kernels;

/* Channels of `count` floats each, `stride` apart. Their average is what gets resampled. */
typedef struct {
    const float *samples;
    size_t channels, stride, count;
} resample_source;

/* Whether a plan can be made. The sizes of a block must have no prime factor above 23. */
bool resample_can_plan(resample_sizes sizes, size_t bins);
/* NULL if memory runs out. It copies `response`. */
resample_plan *resample_new_plan(resample_sizes sizes, const float *response, uint32_t bins);
void resample_free_plan(resample_plan *plan);

/* Writes `count` frames. There is silence around the source. False if memory runs out. */
bool resample(const resample_kernels *kernels, const resample_plan *plan,
              const resample_source *source, float *out, size_t count);

#endif
