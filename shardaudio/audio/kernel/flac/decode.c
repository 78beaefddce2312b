/* Frames, in groups of up to LANES. The lanes that one job leaves free go to the next.
 *
 * FLAC does not store a frame's length, so where the next ones start is first guessed by a search
 * for their headers. A guess counts only once the frame before it has been decoded and has ended
 * exactly there. The result is that of a decoder that reads one frame after another.
 */
#include <stdlib.h>
#include <string.h>

#include "bits.h"

/* Keeps every bit position within 31 bits. */
#define MAX_GROUP_BYTES ((size_t)1 << 27)

typedef struct {
    flac_job *job;
    frame_header header;
    size_t offset;
    int32_t *channels[MAX_CHANNELS];
    int32_t *scratch; /* holds the channels if the output wants only part of the frame */
} frame;

typedef struct {
    const flac_kernels *kernels;
    uint32_t count, channels; /* the most that a frame has */
    frame frames[LANES];
    subframe subframes[LANES];
} group;

static int64_t end_sample(const frame *f) { return f->header.sample + f->header.block_size; }

static int64_t end_wanted(const flac_job *job) { return job->output.first + job->output.count; }

static bool has_ended(const flac_job *job) {
    return job->status != FLAC_OK || job->cursor.offset >= job->size ||
           job->cursor.sample >= end_wanted(job);
}

/* The frame at the cursor, and the bytes from there that a group may read. */
static flac_status first_frame(flac_job *job, frame *f, bit_reader *bits) {
    size_t rest = job->size - job->cursor.offset;
    *bits = (bit_reader){job->data + job->cursor.offset,
                         (uint32_t)(rest < MAX_GROUP_BYTES ? rest : MAX_GROUP_BYTES), 0};
    f->job = job;
    f->offset = job->cursor.offset;
    flac_status status = flac_read_frame_header(bits->data, bits->size, &job->format, &f->header);
    if (status == FLAC_OK && f->header.sample != job->cursor.sample)
        return FLAC_OUT_OF_SEQUENCE;
    return status;
}

static bool guess_next_frame(const flac_kernels *kernels, const uint8_t *end, const frame *last,
                             frame *next) {
    const flac_job *job = next->job = last->job;
    /* No sensible frame is longer than its samples written out. */
    size_t reach = (size_t)last->header.block_size * job->format.channels * 5 + 1024;
    const uint8_t *at = job->data + last->offset + last->header.header_size;
    const uint8_t *stop = (size_t)(end - at) < reach ? end : at + reach;
    for (; (at = kernels->find_sync(at, stop)) != NULL; at++) {
        if (!flac_read_frame_header(at, (size_t)(end - at), &job->format, &next->header) &&
            next->header.sample == end_sample(last)) {
            next->offset = (size_t)(at - job->data);
            return true;
        }
    }
    return false;
}

static flac_status place_frame(frame *f) {
    const flac_output *out = &f->job->output;
    const uint32_t channels = f->job->format.channels;
    int32_t *samples;
    size_t stride;
    f->scratch = NULL;
    if (out->samples && f->header.sample >= out->first && end_sample(f) <= end_wanted(f->job)) {
        samples = out->samples + (f->header.sample - out->first);
        stride = out->stride;
    } else {
        stride = f->header.block_size;
        samples = f->scratch = malloc(stride * channels * sizeof *samples);
        if (!samples)
            return FLAC_NO_MEMORY;
    }
    for (uint32_t channel = 0; channel < channels; channel++)
        f->channels[channel] = samples + channel * stride;
    return FLAC_OK;
}

/* Gives free lanes to the job's next frames. */
static void add_frames(group *g, flac_job *job) {
    frame *f = &g->frames[g->count];
    bit_reader bits;
    if ((job->status = first_frame(job, f, &bits)) != FLAC_OK)
        return;
    if (job->format.channels > g->channels)
        g->channels = job->format.channels;
    for (bool has_more = true; has_more; f++) {
        subframe *s = &g->subframes[g->count++];
        bits.position = ((uint32_t)(f->offset - job->cursor.offset) + f->header.header_size) * 8;
        s->bits = bits;
        s->status = place_frame(f);
        has_more = g->count < LANES && end_sample(f) < end_wanted(job) &&
                   guess_next_frame(g->kernels, bits.data + bits.size, f, f + 1);
    }
}

/* The side channel of 32-bit stereo has 33 bits, and only the low 32 are kept. Those restore left
 * and right, except that mid/side halves the side: there the lost bit is added to the mid. */
static void decode_wide_side(subframe *s, const frame *f, int32_t *target) {
    int64_t *samples = malloc(s->block_size * sizeof *samples);
    if (!samples) {
        s->status = FLAC_NO_MEMORY;
        return;
    }
    flac_decode_serially(s, samples, s->block_size);
    for (uint32_t i = 0; i < s->block_size && s->status == FLAC_OK; i++) {
        int64_t side = samples[i] * ((int64_t)1 << s->wasted);
        target[i] = (int32_t)side;
        if (f->header.stereo == MID_SIDE && target[i] != side)
            f->channels[0][i] ^= INT32_MIN;
    }
    free(samples);
}

static void restore_wasted_bits(subframe *s, int32_t *samples) {
    uint32_t half = 1u << (s->depth - 1), excess = 0;
    for (uint32_t i = 0, count = s->block_size, wasted = s->wasted; i < count; i++) {
        excess |= (uint32_t)samples[i] + half;
        samples[i] = (int32_t)((uint32_t)samples[i] << wasted);
    }
    if (excess >> s->depth)
        s->status = FLAC_BAD_SUBFRAME;
}

static void decode_channel(group *g, uint32_t channel) {
    int32_t *targets[LANES];
    uint32_t live = 0;
    for (uint32_t i = 0; i < g->count; i++) {
        const frame *f = &g->frames[i];
        subframe *s = &g->subframes[i];
        if (channel >= f->job->format.channels || s->status != FLAC_OK)
            continue;
        stereo_mode stereo = f->header.stereo;
        bool is_side = stereo != INDEPENDENT && channel == (stereo == SIDE_RIGHT ? 0u : 1u);
        uint32_t depth = f->job->format.depth + is_side;
        targets[i] = f->channels[channel];
        flac_read_subframe_header(s, f->header.block_size, depth);
        if (s->status == FLAC_OK && depth > 32)
            decode_wide_side(s, f, targets[i]);
        else if (s->status == FLAC_OK)
            live |= 1u << i;
    }
    if (live)
        flac_decode_lanes(g->kernels, g->subframes, live, targets);
    for (uint32_t i = 0; i < g->count; i++) {
        subframe *s = &g->subframes[i];
        if (s->status != FLAC_NO_MEMORY && is_past_end(&s->bits))
            s->status = FLAC_TRUNCATED;
        if (live >> i & 1 && s->status == FLAC_OK && s->wasted)
            restore_wasted_bits(s, targets[i]);
    }
}

static void copy_wanted_part(const frame *f) {
    const flac_output *out = &f->job->output;
    int64_t start = f->header.sample > out->first ? f->header.sample : out->first;
    int64_t end = end_sample(f) < end_wanted(f->job) ? end_sample(f) : end_wanted(f->job);
    for (uint32_t channel = 0; start < end && channel < f->job->format.channels; channel++)
        memcpy(out->samples + channel * out->stride + (start - out->first),
               f->channels[channel] + (start - f->header.sample), (size_t)(end - start) * 4);
}

/* Checks the frame at the cursor, and moves the cursor past it. */
static flac_status finish_frame(const flac_kernels *kernels, const frame *f, const subframe *s) {
    flac_job *job = f->job;
    if (s->status != FLAC_OK)
        return s->status;
    uint32_t end = (s->bits.position + 7) / 8 + 2;
    if (end > s->bits.size)
        return FLAC_TRUNCATED;
    size_t size = (size_t)(s->bits.data + end - (job->data + f->offset));
    if (!flac_crc16_holds(job->data + f->offset, size))
        return FLAC_BAD_CRC;
    if (!kernels->finish(f->channels, f->header.block_size, &job->format, f->header.stereo,
                         job->output.as_float))
        return FLAC_OUT_OF_RANGE;
    if (f->scratch && job->output.samples)
        copy_wanted_part(f);
    job->cursor = (flac_cursor){f->offset + size, end_sample(f)};
    return FLAC_OK;
}

static void decode_group(group *g) {
    for (uint32_t channel = 0; channel < g->channels; channel++)
        decode_channel(g, channel);
    for (uint32_t i = 0; i < g->count; i++) {
        const frame *f = &g->frames[i];
        flac_job *job = f->job;
        if (job->status == FLAC_OK && job->cursor.offset == f->offset &&
            job->cursor.sample == f->header.sample)
            job->status = finish_frame(g->kernels, f, &g->subframes[i]);
        free(f->scratch);
    }
}

static void skip_frames(const flac_kernels *kernels, flac_job *job) {
    frame last = {.offset = 0}, next = last;
    bit_reader bits;
    if (has_ended(job) || first_frame(job, &last, &bits) != FLAC_OK)
        return;
    while (end_sample(&last) <= job->output.first &&
           guess_next_frame(kernels, bits.data + bits.size, &last, &next))
        last = next;
    job->cursor = (flac_cursor){last.offset, last.header.sample};
}

void flac_decode(const flac_kernels *kernels, flac_job *jobs, size_t count, bool may_skip) {
    group g = {.kernels = kernels};
    for (size_t i = 0; may_skip && i < count; i++)
        skip_frames(kernels, &jobs[i]);
    for (size_t first = 0; first < count; first++) {
        while (!has_ended(&jobs[first])) {
            g.count = g.channels = 0;
            for (size_t i = first; i < count && g.count < LANES; i++)
                if (!has_ended(&jobs[i]))
                    add_frames(&g, &jobs[i]);
            decode_group(&g);
        }
    }
}
