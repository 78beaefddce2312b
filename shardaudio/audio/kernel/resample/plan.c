/* What is computed once for a ratio of rates. */
#include <math.h>
#include <stdlib.h>

#include "resample.h"

/* The radix of the next pass, or 0 if there is none. Odd ones come first, while the data is large
 * and their strides do not collide in the cache. */
static uint32_t choose_radix(uint32_t size) {
    static const uint32_t radices[] = {23, 19, 17, 13, 11, 7, 5, 9, 3, 8, 4, 2};
    if (size == 16) /* Two passes of 4 cost less than 8 and 2. */
        return 4;
    for (size_t i = 0; i < sizeof radices / sizeof *radices; i++)
        if (size % radices[i] == 0)
            return radices[i];
    return 0;
}

static bool can_transform(uint32_t size) {
    if (size < 2 || size > MAX_BLOCK)
        return false;
    while (choose_radix(size))
        size /= choose_radix(size);
    return size == 1;
}

static bool plan_fft(fft_plan *plan, uint32_t size) {
    plan->size = size;
    plan->places = malloc(size * sizeof *plan->places);
    plan->twiddles = malloc(size * sizeof *plan->twiddles);
    if (!plan->places || !plan->twiddles)
        return false;
    root *twiddle = plan->twiddles;
    for (uint32_t n = size, radix; n > 1; n /= radix) {
        radix = choose_radix(n);
        plan->passes[plan->pass_count++] = (fft_pass){n, radix, twiddle};
        for (uint32_t j = 0; j < n / radix; j++) {
            for (uint32_t k = 1; k < radix; k++) {
                double angle = -2 * PI * j * k / n;
                *twiddle++ = (root){(float)cos(angle), (float)sin(angle)};
            }
        }
    }
    for (uint32_t k = 0; k < size; k++) { /* Its digits, in reverse. */
        uint32_t place = 0, rest = k;
        for (const fft_pass *pass = plan->passes; rest; rest /= pass->radix, pass++)
            place += rest % pass->radix * (pass->size / pass->radix);
        plan->places[k] = place;
    }
    return true;
}

bool resample_can_plan(resample_sizes sizes, size_t bins) {
    if (!can_transform(sizes.input) || !can_transform(sizes.output))
        return false;
    /* Frames move a vector at a time, so no run of them may be shorter: a hop, or a lead. */
    return sizes.input_hop >= MAX_WIDTH && sizes.input_hop < sizes.input &&
           sizes.input - sizes.input_hop >= 2 * MAX_WIDTH && sizes.output_hop >= MAX_WIDTH &&
           sizes.output_hop <= sizes.output && bins >= 1 && bins <= sizes.input / 2 &&
           bins <= sizes.output / 2;
}

resample_plan *resample_new_plan(resample_sizes sizes, const float *response, uint32_t bins) {
    resample_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return NULL;
    plan->input_hop = sizes.input_hop;
    plan->output_hop = sizes.output_hop;
    plan->lead = (sizes.input - sizes.input_hop) / 2;
    plan->bins = bins;
    plan->response = malloc(bins * sizeof *response);
    if (plan->response && plan_fft(&plan->input, sizes.input) &&
        plan_fft(&plan->output, sizes.output)) {
        memcpy(plan->response, response, bins * sizeof *response);
        return plan;
    }
    resample_free_plan(plan);
    return NULL;
}

void resample_free_plan(resample_plan *plan) {
    free(plan->input.places);
    free(plan->input.twiddles);
    free(plan->output.places);
    free(plan->output.twiddles);
    free(plan->response);
    free(plan);
}
