/* A libFuzzer target for the MP3 kernel. A crop must equal the slice, a mix the average, and all
 * instruction sets each other. run.py builds it.
 *
 * An input is four bytes (channels, a crop's start and length, and a way to walk), then frames,
 * each after its size in two bytes.
 */
#include <math.h>

#include "../../shardaudio/audio/kernel/instruction_sets.h"
#include "require.h"

enum { PREFIX = 4, MAX_FRAMES = 24 };

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    prepare_kernels();
    return 0;
}

static mp3_status decode(const mp3_kernels *kernels, mp3_job *job) {
    job->stride = (size_t)job->count;
    job->out = malloc((job->mixes_down ? 1 : job->channels) * job->stride * sizeof(float));
    return mp3_decode(kernels, job);
}

static void check_crop(const mp3_kernels *kernels, const mp3_job *whole, const uint8_t *choices) {
    mp3_job crop = *whole;
    crop.first = whole->count * choices[0] / 257;
    crop.count = (whole->count - crop.first) * choices[1] / 255;
    REQUIRE(decode(kernels, &crop) == MP3_OK);
    for (size_t i = 0; i < whole->channels; i++)
        REQUIRE(!memcmp(crop.out + i * crop.stride, whole->out + i * whole->stride + crop.first,
                        crop.stride * sizeof(float)));
    free(crop.out);
}

/* Rounding errors grow with the loudest sample. */
static void check_close(const mp3_job *whole, const mp3_job *other) {
    const size_t count = whole->stride, total = whole->channels * count;
    float peak = 1e-20f;
    for (size_t i = 0; i < total; i++) {
        REQUIRE(isfinite(whole->out[i]));
        peak = fmaxf(peak, fabsf(whole->out[i]));
    }
    for (size_t i = 0; i < (other->mixes_down ? count : total); i++) {
        const float expected =
            other->mixes_down ? (whole->out[i] + whole->out[total - count + i]) / 2 : whole->out[i];
        REQUIRE(fabsf(other->out[i] - expected) <= peak / 16);
    }
}

static void check_walk(const mp3_job *job, uint8_t choice) {
    mp3_frame_sizes sizes;
    int64_t ends[4];
    for (size_t i = 0; i < 256; i++)
        sizes.sizes[i] = (uint16_t)(i * choice / 16);
    const size_t count = mp3_walk(job->data, job->size, choice % 4, &sizes, 0, ends, 4);
    REQUIRE(count <= 4 && (count < 2 || (size_t)ends[count - 2] + 4 <= job->size));
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < PREFIX + 2)
        return 0;
    uint8_t *data = malloc(size);
    int64_t offsets[MAX_FRAMES + 1] = {0};
    size_t frames = 0;
    for (size_t at = PREFIX; at + 2 <= size && frames < MAX_FRAMES; frames++) {
        size_t length = (size_t)(input[at] << 8 | input[at + 1]) % 6000;
        length = length < size - at - 2 ? length : size - at - 2;
        memcpy(data + offsets[frames], input + at + 2, length);
        offsets[frames + 1] = offsets[frames] + (int64_t)length;
        at += 2 + length;
    }
    const size_t used = (size_t)offsets[frames];
    uint8_t *exact = memcpy(malloc(used), data, used);
    const int64_t frame_samples = used > 1 && exact[1] & 8 ? 2 * LINES : LINES;
    mp3_job whole = {exact, used, offsets, frames, input[0] % 2 + 1u, 0, frames * frame_samples};
    check_walk(&whole, input[3]);

    instruction_set sets[MAX_INSTRUCTION_SETS];
    const size_t count = list_instruction_sets(sets);
    const mp3_kernels *one = sets[input[0] / 2 % count].mp3;
    const mp3_kernels *another = sets[(input[0] / 2 + 1) % count].mp3;
    mp3_job other = whole;
    other.mixes_down = input[0] >= 128;
    const mp3_status status = decode(one, &whole);
    REQUIRE(decode(another, &other) == status && other.frame == whole.frame);
    if (status == MP3_OK) {
        check_close(&whole, &other);
        check_crop(one, &whole, input + 1);
    }
    free(whole.out);
    free(other.out);
    free(exact);
    free(data);
    return 0;
}
