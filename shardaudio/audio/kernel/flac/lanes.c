/* Subframes of several frames, side by side. */
#include <string.h>

#include "bits.h"

static uint32_t smaller(uint32_t a, uint32_t b) { return a < b ? a : b; }

static arithmetic arithmetic_for(const subframe *s) {
    uint64_t gain = 0;
    for (uint32_t j = 0; j < s->order; j++)
        gain += (uint64_t)(s->coefficients[j] < 0 ? -s->coefficients[j] : s->coefficients[j]);
    /* With no shift, a sum that wraps around is still right in its low 32 bits. */
    if (s->shift && gain << (s->depth - 1) > INT32_MAX)
        return SUMS_64;
    return s->depth <= 16 ? SAMPLES_16 : SUMS_32;
}

static void gather_predictors(const subframe *subframes, uint32_t live, predictor *p) {
    memset(p, 0, sizeof *p);
    p->taps = 4;
    FOR_EACH_LANE (lane, live) {
        const subframe *s = &subframes[lane];
        arithmetic needed = arithmetic_for(s);
        if (needed > p->arithmetic)
            p->arithmetic = needed;
        while (p->taps < s->order)
            p->taps += p->taps < 16 ? 4 : 16;
        p->shift[lane] = (int32_t)s->shift;
        for (uint32_t j = 0; j < s->order; j++)
            p->coefficients[j][lane] = s->coefficients[j];
    }
}

/* Lanes differ in their warm-up, so each is brought to the same sample number alone. */
static void decode_lead(subframe *s, uint32_t taps, row *rows, uint32_t lane, int32_t *target) {
    int64_t samples[MAX_ORDER];
    uint32_t count = smaller(taps, s->block_size);
    flac_decode_serially(s, samples, count);
    for (uint32_t i = 0; i < count && s->status == FLAC_OK; i++)
        rows[i][lane] = target[i] = (int32_t)samples[i];
}

typedef struct {
    residual_lanes lanes;
    row partition_end; /* a sample number, or INT32_MAX for a lane that is done */
    row block_size, partition_size, parameter_width; /* copies, which stay in the cache */
    uint32_t escaped;                                /* a bit mask, as `lanes.rice` is */
} residuals;

/* Moves a lane into the partition that holds sample `at`, or ends it. */
static void enter_partition(residuals *r, uint32_t lane, uint32_t at) {
    subframe *s = &r->lanes.subframes[lane];
    uint32_t is_live = s->status == FLAC_OK && at < s->block_size;
    s->bits.position = (uint32_t)r->lanes.position[lane];
    if (is_live && !s->left)
        flac_read_partition_header(s);
    r->lanes.position[lane] = (int32_t)s->bits.position;
    r->lanes.parameter[lane] = is_live && !s->escaped ? (int32_t)s->parameter : 0;
    r->lanes.rice = (r->lanes.rice & ~(1u << lane)) | (is_live && !s->escaped) << lane;
    r->escaped = (r->escaped & ~(1u << lane)) | (is_live && s->escaped) << lane;
    r->partition_end[lane] = is_live ? (int32_t)(at + s->left) : INT32_MAX;
    r->block_size[lane] = (int32_t)s->block_size;
    r->partition_size[lane] = (int32_t)s->partition_size;
    r->parameter_width[lane] = (int32_t)s->parameter_width;
    s->left = 0;
}

/* `enter_partition` for the usual case, from one partition of Rice codes to another. */
INLINE bool go_on_with_rice(residuals *r, uint32_t lane, uint32_t at) {
    residual_lanes *l = &r->lanes;
    if (!(l->rice >> lane & 1) || at >= (uint32_t)r->block_size[lane])
        return false;
    bit_reader bits = {l->data[lane], (uint32_t)l->size[lane], (uint32_t)l->position[lane]};
    uint32_t width = (uint32_t)r->parameter_width[lane], parameter = read_unsigned(&bits, width);
    if (parameter == (1u << width) - 1 || is_past_end(&bits))
        return false;
    l->position[lane] = (int32_t)bits.position;
    l->parameter[lane] = (int32_t)parameter;
    r->partition_end[lane] += r->partition_size[lane];
    return true;
}

/* Fills rows with the residuals from sample `start` on, in runs that cross no partition's end. */
static void read_residuals(const flac_kernels *kernels, residuals *r, uint32_t lanes,
                           uint32_t start, row *rows, uint32_t count) {
    for (uint32_t at = start, stop; at < start + count; at = stop) {
        uint32_t ended = 0;
        stop = start + count;
        for (uint32_t lane = 0; lane < LANES; lane++)
            stop = smaller(stop, (uint32_t)r->partition_end[lane]);
        if (r->lanes.rice)
            kernels->read_rice(&r->lanes, lanes, rows + (at - start), stop - at);
        FOR_EACH_LANE (lane, r->escaped)
            flac_read_escaped(&r->lanes, lane, rows + (at - start), stop - at);
        for (uint32_t lane = 0; lane < LANES; lane++)
            ended |= (uint32_t)(r->partition_end[lane] == (int32_t)stop) << lane;
        FOR_EACH_LANE (lane, ended)
            if (!go_on_with_rice(r, lane, stop))
                enter_partition(r, lane, stop);
    }
}

static void store_samples(const flac_kernels *kernels, const subframe *subframes, uint32_t live,
                          uint32_t start, row *rows, uint32_t count, int32_t *const *targets) {
    int32_t unwanted[TILE_ROWS], *places[LANES];
    for (uint32_t lane = 0; lane < LANES; lane++)
        places[lane] = unwanted;
    FOR_EACH_LANE (lane, live) {
        uint32_t end = subframes[lane].block_size;
        if (start + count <= end)
            places[lane] = targets[lane] + start;
        else
            for (uint32_t i = start; i < end; i++)
                targets[lane][i] = rows[i - start][lane];
    }
    kernels->transpose(rows, live, count, places);
}

void flac_decode_lanes(const flac_kernels *kernels, subframe *subframes, uint32_t live,
                       int32_t *const *targets) {
    _Alignas(64) row tile[MAX_ORDER + TILE_ROWS] = {{0}};
    _Alignas(64) predictor p;
    row *rows = tile + MAX_ORDER;
    uint32_t lanes = live >> 8 ? 16 : 8, longest = 0;
    _Alignas(64) residuals r = {.lanes.subframes = subframes};

    gather_predictors(subframes, live, &p);
    for (uint32_t lane = 0; lane < LANES; lane++) {
        const bit_reader *bits = &subframes[live >> lane & 1 ? lane : lowest_lane(live)].bits;
        r.lanes.data[lane] = bits->data;
        r.lanes.size[lane] = (int32_t)bits->size;
        r.partition_end[lane] = INT32_MAX;
    }
    FOR_EACH_LANE (lane, live) {
        decode_lead(&subframes[lane], p.taps, rows - p.taps, lane, targets[lane]);
        r.lanes.position[lane] = (int32_t)subframes[lane].bits.position;
        enter_partition(&r, lane, p.taps);
        if (subframes[lane].block_size > longest)
            longest = subframes[lane].block_size;
    }
    for (uint32_t start = p.taps, count; start < longest; start += count) {
        count = smaller(TILE_ROWS - start % TILE_ROWS, longest - start);
        read_residuals(kernels, &r, lanes, start, rows, count);
        kernels->predict(&p, lanes, rows, count);
        store_samples(kernels, subframes, live, start, rows, count, targets);
        memmove(rows - p.taps, rows + count - p.taps, p.taps * sizeof(row));
    }
}
