/* A libFuzzer target for the resampler. Whatever the sizes, all instruction sets must agree. run.py
 * builds it.
 *
 * An input is eight numbers of two bytes (a block's sizes, a hop's, the bins, the channels, and the
 * two lengths), then bytes that give the response and the samples.
 */
#include <math.h>

#include "../../shardaudio/audio/kernel/instruction_sets.h"
#include "require.h"

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    prepare_kernels();
    return 0;
}

static float *repeat_as_floats(const uint8_t *data, size_t size, size_t count, float scale) {
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (int8_t)data[i % size] / 128.0f * scale;
    return values;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint16_t n[8];
    if (size <= sizeof n)
        return 0;
    memcpy(n, data, sizeof n);
    data += sizeof n, size -= sizeof n;
    const resample_sizes sizes = {n[0] % 1500, n[1] % 1500, n[2], n[3]};
    if (!resample_can_plan(sizes, n[4]))
        return 0;
    const size_t channels = n[5] % 3 + 1, frames = n[6], count = n[7] % (70 * sizes.output_hop);
    float *response = repeat_as_floats(data, size, n[4], 1.0f / sizes.input);
    float *samples = repeat_as_floats(data, size, channels * frames, 1);
    const resample_source source = {samples, channels, frames, frames};
    resample_plan *plan = resample_new_plan(sizes, response, n[4]);

    instruction_set sets[MAX_INSTRUCTION_SETS];
    float *first = malloc(count * sizeof *first), *other = malloc(count * sizeof *other);
    for (size_t i = 0, set_count = list_instruction_sets(sets); i < set_count; i++) {
        REQUIRE(resample(sets[i].resample, plan, &source, i ? other : first, count));
        for (size_t k = 0; i && k < count; k++)
            REQUIRE(fabsf(first[k] - other[k]) < 1e-4f);
    }
    resample_free_plan(plan);
    free(response);
    free(samples);
    free(first);
    free(other);
    return 0;
}
