/* From a granule's bits to its lane.
 *
 * Most granules are long blocks. Their lines go straight into the lane, and synthesis.h scales them
 * and undoes mid and side. The rest is done here, line by line: short blocks and intensity stereo.
 */
#include <math.h>

#include "frame.h"

enum {
    UNIT_GAIN = 210,
    LOWEST_GAIN = -8 * 7 - 4 * (31 + 3), /* with the most that a window and a band take away */
    ROOT_OF_2 = 2,
    HIGHEST_GAIN = 255 + ROOT_OF_2,
    NO_POSITION = 7,
};

static float gains[HIGHEST_GAIN + 1 - LOWEST_GAIN]; /* by steps of a quarter of an octave */
static float left_shares[NO_POSITION];

void mp3_prepare_spectrum(void) {
    /* With exp2, the wheel would need glibc 2.29. */
    for (int gain = LOWEST_GAIN; gain <= HIGHEST_GAIN; gain++)
        gains[gain - LOWEST_GAIN] = (float)sqrt(sqrt(ldexp(1, gain - UNIT_GAIN)));
    for (int position = 0; position < NO_POSITION; position++) {
        const double angle = position * PI / 12;
        left_shares[position] = (float)(sin(angle) / (sin(angle) + cos(angle)));
    }
}

INLINE float gain_of(const granule_info *g, uint32_t band, uint32_t window) {
    static const uint8_t pretab[LONG_BANDS] = {[11] = 1, 1, 1, 1, 2, 2, 3, 3, 3, 2};
    const int factor =
        g->scale_factors[band] + (window == LONG_WINDOW && g->preflag ? pretab[band] : 0);
    const int loss = 8 * (int)g->subblock_gain[window] + (factor << (1 + g->scalefac_scale));
    return gains[(int)g->global_gain - loss - LOWEST_GAIN];
}

/* Scales `count` values, and puts them in order of frequency. Returns the end of those lines. */
static uint32_t scale_and_reorder(const float *values, uint32_t count, const granule_info *g,
                                  const band_layout *layout, float *lines, size_t stride) {
    uint32_t end = 0;
    for (uint32_t i = 0, done = 0; done < count; i++) {
        const band b = layout->bands[i];
        const float gain = gain_of(g, i, b.window);
        for (uint32_t k = 0; k < b.count; k++)
            lines[(b.first + k * b.step) * stride] = values[done++] * gain;
        end = b.first + b.count * b.step;
    }
    return end < LINES ? end : LINES;
}

static bool is_silent(band b, const float *lines, size_t stride) {
    for (uint32_t k = 0; k < b.count; k++)
        if (lines[(b.first + k * b.step) * stride] != 0)
            return false;
    return true;
}

/* How much of the first channel goes to each side. False if the position is "none". */
static bool find_shares(const mp3_frame *frame, const granule_info *g, uint32_t band,
                        float shares[2]) {
    const int position = g->scale_factors[band], bits = g->scale_factor_bits[band];
    if (frame->is_mpeg1) {
        if (position >= NO_POSITION)
            return false;
        shares[0] = left_shares[position];
        shares[1] = left_shares[NO_POSITION - 1 - position];
        return true;
    }
    if (bits && position == (1 << bits) - 1)
        return false;
    const int loss = (position + 1) / 2 << (g->scalefac_compress & 1);
    shares[position % 2] = 1;
    shares[1 - position % 2] = gains[UNIT_GAIN - loss - LOWEST_GAIN];
    return true;
}

/* Above the second channel's last line in each window, its scale factors are positions between
 * left and right. Below it, the channels are mid and side or are left alone. */
static void undo_intensity(const mp3_frame *frame, const granule_info *g, float *left, float *right,
                           size_t stride) {
    const band_layout *layout = &mp3_layouts[frame->rate][g->layout];
    const uint32_t windows = g->layout == LONG_LAYOUT ? 1 : 3;
    bool has_lines[4] = {false}; /* by window */
    for (uint32_t i = layout->count; i--;) {
        const band b = layout->bands[i];
        if (!is_silent(b, right, stride))
            has_lines[b.window] = has_lines[LONG_WINDOW] = true;
        const uint32_t source =
            i + windows < layout->count ? i : i - windows; /* The top has none. */
        float shares[2];
        const bool is_placed = !has_lines[b.window] && find_shares(frame, g, source, shares);
        for (uint32_t k = 0; k < b.count; k++) {
            const size_t at = (b.first + k * b.step) * stride;
            const float first = left[at], second = right[at];
            if (is_placed) {
                left[at] = first * shares[0];
                right[at] = first * shares[1];
            } else if (frame->is_mid_side) {
                left[at] = (first + second) * 0.70710678118654752f;
                right[at] = (first - second) * 0.70710678118654752f;
            }
        }
    }
}

/* In both granules, since the second may use the first one's scale factors. */
static bool has_one_block_type(const mp3_frame *frame) {
    for (uint32_t granule = 0; granule < frame->granules; granule++) {
        const granule_info *info = frame->info[granule];
        if (info[0].block_type != info[1].block_type || info[0].is_mixed != info[1].is_mixed)
            return false;
    }
    return true;
}

void mp3_read_granule(bit_stream *s, mp3_frame *frame, uint32_t granule, granule_lanes *lanes,
                      uint32_t lane, uint32_t width) {
    granule_info *info = frame->info[granule];
    bool is_mid_side = frame->is_mid_side && !frame->is_intensity;
    uint32_t channels = frame->channels;
    /* Left plus right is mid times the square root of 2, so a mix need not read the side at all. */
    if (lanes->mixes_down && is_mid_side && has_one_block_type(frame)) {
        info[0].global_gain += ROOT_OF_2;
        is_mid_side = false;
        channels = 1;
    }
    for (uint32_t channel = 0; channel < channels; channel++) {
        const granule_info *g = &info[channel];
        channel_lanes *out = &lanes->channels[channel];
        const uint32_t end = s->position + g->part2_3_length;
        uint32_t count;
        mp3_read_scale_factors(s, frame, granule, channel);
        if (g->layout == LONG_LAYOUT && !frame->is_intensity) {
            count = mp3_read_lines(*s, end, g, out->lines + lane, width);
            for (uint32_t band = 0; band < LONG_BANDS; band++)
                out->gains[band][lane] = gain_of(g, band, LONG_WINDOW);
        } else {
            const band_layout *layout = &mp3_layouts[frame->rate][g->layout];
            float values[LINES] = {0};
            count = mp3_read_lines(*s, end, g, values, 1);
            count = scale_and_reorder(values, count, g, layout, out->lines + lane, width);
            for (uint32_t band = 0; band < LONG_BANDS; band++)
                out->gains[band][lane] = 1;
        }
        if (count > out->line_count)
            out->line_count = count;
        out->block_types[lane] = (uint8_t)g->block_type;
        out->is_mixed[lane] = g->is_mixed;
        s->position = end;
    }
    if (channels < frame->channels)
        s->position += info[1].part2_3_length;
    lanes->is_mid_side[lane] = is_mid_side;
    channel_lanes *left = &lanes->channels[0], *right = &lanes->channels[1];
    if (frame->is_intensity)
        undo_intensity(frame, &info[1], left->lines + lane, right->lines + lane, width);
    if (frame->is_intensity || is_mid_side) /* Each channel gets lines from the other. */
        left->line_count = right->line_count =
            left->line_count > right->line_count ? left->line_count : right->line_count;
}
