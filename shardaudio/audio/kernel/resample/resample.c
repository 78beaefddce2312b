/* Feeds a signal to the vector kernel, one group of blocks at a time. */
#include <stdlib.h>

#include "resample.h"

/* Fills `out` with the source's average from the frame `start` on, and with silence around it. */
static void mix_down(const resample_source *source, int64_t start, float *restrict out,
                     size_t count) {
    size_t before = start < 0 ? (size_t)-start : 0, first = start < 0 ? 0 : (size_t)start;
    size_t held = first < source->count ? source->count - first : 0;
    if (held > count - before)
        held = count - before;
    memset(out, 0, before * sizeof *out);
    out += before;
    memset(out + held, 0, (count - before - held) * sizeof *out);
    const float share = 1.0f / (float)source->channels;
    for (size_t channel = 0; held && channel < source->channels; channel++) {
        const float *in = source->samples + channel * source->stride + first;
        for (size_t i = 0; i < held; i++)
            out[i] = (channel ? out[i] : 0) + in[i] * share;
    }
}

bool resample(const resample_kernels *kernels, const resample_plan *plan,
              const resample_source *source, float *out, size_t count) {
    const size_t blocks = 2 * kernels->width;
    const size_t input_step = blocks * plan->input_hop, output_step = blocks * plan->output_hop;
    const size_t span = input_step + plan->input.size - plan->input_hop;
    const size_t scratch_floats = blocks * (plan->input.size + plan->output.size);
    void *memory = malloc((MAX_WIDTH + scratch_floats + span + output_step) * sizeof(float));
    if (!memory)
        return false;
    float *scratch = align_for_vectors(memory);
    float *mixed = scratch + scratch_floats, *last_output = mixed + span;

    int64_t start = -(int64_t)plan->lead;
    for (size_t done = 0; done < count; done += output_step, start += (int64_t)input_step) {
        const float *in = mixed;
        if (source->channels == 1 && start >= 0 && (size_t)start + span <= source->count)
            in = source->samples + start;
        else
            mix_down(source, start, mixed, span);
        bool fits = count - done >= output_step;
        kernels->resample_blocks(plan, in + plan->lead, fits ? out + done : last_output, scratch);
        if (!fits)
            memcpy(out + done, last_output, (count - done) * sizeof *out);
    }
    free(memory);
    return true;
}
