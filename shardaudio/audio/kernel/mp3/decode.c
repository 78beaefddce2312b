/* Walks the frames that a span of samples needs, and hands full lanes to the vector kernel. */
#include <stdlib.h>

#include "frame.h"

/* A granule's samples depend on the two before it, through the overlap and the filter. */
enum { LEAD_IN_GRANULES = 2 };

/* A frame's main data may begin in earlier frames. The newest frame's follows theirs here. */
typedef struct {
    uint8_t bytes[MAX_RESERVOIR_BYTES + MAX_FRAME_BYTES + GRANULE_REACH];
    uint32_t size;
} reservoir;

typedef struct {
    const mp3_kernels *kernels;
    mp3_job *job;
    mp3_frame frame;
    uint32_t rate;
    granule_lanes lanes;
    float *samples; /* for lanes that are not wanted whole */
    reservoir reservoir;
} decoder;

static mp3_status read_header(mp3_job *job, size_t number, mp3_frame *frame) {
    job->frame = number;
    if (number >= job->frames)
        return MP3_TOO_FEW_FRAMES;
    const int64_t start = job->offsets[number], end = job->offsets[number + 1];
    if (start < 0 || end < start || (uint64_t)end > job->size)
        return MP3_BAD_HEADER;
    return mp3_read_header(job->data + start, (size_t)(end - start), frame);
}

/* Returns how many bytes stand before the frame's own. */
static uint32_t add_main_data(reservoir *r, const mp3_frame *frame) {
    const uint32_t kept = r->size < MAX_RESERVOIR_BYTES ? r->size : MAX_RESERVOIR_BYTES;
    memmove(r->bytes, r->bytes + r->size - kept, kept);
    memcpy(r->bytes + kept, frame->main_data, frame->main_data_size);
    r->size = kept + frame->main_data_size;
    return kept;
}

/* Fills the reservoir as decoding from the stream's start would have. */
static mp3_status seek(decoder *d, size_t number) {
    size_t earlier = number;
    for (size_t bytes = 0; earlier && bytes < MAX_RESERVOIR_BYTES;) {
        const mp3_status status = read_header(d->job, --earlier, &d->frame);
        if (status)
            return status;
        bytes += d->frame.main_data_size;
    }
    for (; earlier < number; earlier++) {
        const mp3_status status = read_header(d->job, earlier, &d->frame);
        if (status)
            return status;
        add_main_data(&d->reservoir, &d->frame);
    }
    return MP3_OK;
}

static mp3_status read_frame(decoder *d, size_t number, uint32_t lane) {
    mp3_frame *frame = &d->frame;
    mp3_status status = read_header(d->job, number, frame);
    if (!status && (frame->rate != d->rate || frame->channels > d->job->channels))
        status = MP3_BAD_HEADER;
    if (status || (status = mp3_read_side_info(frame)))
        return status;
    const uint32_t earlier = add_main_data(&d->reservoir, frame);
    if (frame->main_data_begin > earlier) /* It was cut from a longer stream, and stays silent. */
        return MP3_OK;
    bit_stream s = {d->reservoir.bytes, 8 * (earlier - frame->main_data_begin)};
    for (uint32_t granule = 0; granule < frame->granules; granule++)
        mp3_read_granule(&s, frame, granule, &d->lanes, lane + granule, d->kernels->width);
    return MP3_OK;
}

static void clear_lanes(granule_lanes *lanes, uint32_t width) {
    memset(lanes->is_mid_side, 0, sizeof lanes->is_mid_side);
    for (uint32_t i = 0; i < lanes->channel_count; i++) {
        channel_lanes *channel = &lanes->channels[i];
        memset(channel->lines, 0, LINES * width * sizeof(float));
        memset(channel->block_types, 0, sizeof channel->block_types);
        channel->line_count = 0;
    }
}

/* Writes what is wanted of the lanes, whose first sample is the stream's sample `start`. */
static void write_lanes(decoder *d, int64_t start) {
    const mp3_job *job = d->job;
    const int64_t size = LINES * d->kernels->width, stop = job->first + job->count;
    if (start >= job->first && start + size <= stop) {
        d->kernels->synthesise(&d->lanes, job->out + (start - job->first), job->stride);
        return;
    }
    d->kernels->synthesise(&d->lanes, d->samples, (size_t)size);
    const int64_t from = start > job->first ? start : job->first;
    const int64_t to = start + size < stop ? start + size : stop;
    for (size_t i = 0; from < to && i < (job->mixes_down ? 1 : job->channels); i++)
        memcpy(job->out + i * job->stride + (from - job->first),
               d->samples + i * (size_t)size + (from - start), (size_t)(to - from) * sizeof(float));
}

static mp3_status decode_frames(decoder *d) {
    const mp3_job *job = d->job;
    mp3_status status = read_header(d->job, 0, &d->frame);
    if (status)
        return status;
    d->rate = d->frame.rate;
    d->lanes.band_starts = mp3_long_starts[d->rate];
    const uint32_t granules = d->frame.granules, width = d->kernels->width;
    const int64_t frame_samples = LINES * granules, needed = job->first - LEAD_IN_GRANULES * LINES;
    const size_t end = (size_t)((job->first + job->count + frame_samples - 1) / frame_samples);
    size_t number = needed > 0 ? (size_t)(needed / frame_samples) : 0;
    status = seek(d, number);
    while (!status && number < end) {
        const int64_t start = (int64_t)number * frame_samples;
        clear_lanes(&d->lanes, width);
        for (uint32_t lane = 0; !status && lane < width && number < end; lane += granules)
            status = read_frame(d, number++, lane);
        write_lanes(d, start);
    }
    return status;
}

mp3_status mp3_decode(const mp3_kernels *kernels, mp3_job *job) {
    if (!job->count)
        return MP3_OK;
    const size_t floats = LINES * kernels->width; /* of one channel */
    decoder *d = calloc(1, sizeof *d);
    void *memory = malloc((MAX_WIDTH + 4 * floats) * sizeof(float));
    mp3_status status = MP3_NO_MEMORY;
    if (d && memory) {
        d->kernels = kernels;
        d->job = job;
        d->lanes.channel_count = job->channels;
        d->lanes.mixes_down = job->mixes_down && job->channels == 2;
        d->lanes.channels[0].lines = align_for_vectors(memory);
        d->lanes.channels[1].lines = d->lanes.channels[0].lines + floats;
        d->samples = d->lanes.channels[1].lines + floats;
        status = decode_frames(d);
    }
    free(d);
    free(memory);
    return status;
}
