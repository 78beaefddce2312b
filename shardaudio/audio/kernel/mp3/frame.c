/* A frame's header, side information and scale factors. */
#include "frame.h"

enum { JOINT_STEREO = 1, SINGLE_CHANNEL = 3, MAX_SIDE_INFO_BYTES = 32 };

size_t mp3_walk(const uint8_t *data, size_t size, size_t offset, const mp3_frame_sizes *sizes,
                int64_t removed, int64_t *ends, size_t most) {
    size_t count = 0;
    for (const size_t first = offset; count < most && offset < size && size - offset >= 4;) {
        const uint8_t *head = data + offset;
        if (head[0] != 0xFF || head[1] != data[first + 1] || !sizes->sizes[head[2]] ||
            (head[3] >> 6 == SINGLE_CHANNEL) != (data[first + 3] >> 6 == SINGLE_CHANNEL))
            break;
        offset += sizes->sizes[head[2]];
        ends[count++] = (int64_t)offset - removed;
    }
    return count;
}

mp3_status mp3_read_header(const uint8_t *data, size_t size, mp3_frame *frame) {
    if (size < 4 || size > MAX_FRAME_BYTES || data[0] != 0xFF || (data[1] & 0xE6) != 0xE2)
        return MP3_BAD_HEADER;
    const uint32_t version = data[1] >> 3 & 3, rate = data[2] >> 2 & 3, mode = data[3] >> 6;
    if (version == 1 || rate == 3)
        return MP3_BAD_HEADER;
    frame->is_mpeg1 = version == 3;
    frame->rate = rate + (version == 3 ? 0 : version == 2 ? 3 : 6);
    frame->granules = frame->is_mpeg1 ? 2 : 1;
    frame->channels = mode == SINGLE_CHANNEL ? 1 : 2;
    frame->is_mid_side = mode == JOINT_STEREO && data[3] & 0x20;
    frame->is_intensity = mode == JOINT_STEREO && data[3] & 0x10;

    static const uint32_t side_info_bytes[2][2] = {{9, 17}, {17, 32}};
    const uint32_t header = data[1] & 1 ? 4 : 6; /* Some encoders get the CRC wrong. */
    const uint32_t before = header + side_info_bytes[frame->is_mpeg1][frame->channels - 1];
    if (size < before)
        return MP3_BAD_HEADER;
    frame->side_info = data + header;
    frame->main_data = data + before;
    frame->main_data_size = (uint32_t)size - before;
    return MP3_OK;
}

static bool read_granule_info(bit_stream *s, const mp3_frame *frame, granule_info *g) {
    const uint16_t *starts = mp3_long_starts[frame->rate];
    g->part2_3_length = take_bits(s, 12);
    g->big_values = take_bits(s, 9);
    g->global_gain = take_bits(s, 8);
    g->scalefac_compress = take_bits(s, frame->is_mpeg1 ? 4 : 9);
    memset(g->subblock_gain, 0, sizeof g->subblock_gain);
    const bool switches_window = take_bits(s, 1);
    g->block_type = switches_window ? take_bits(s, 2) : NORMAL_BLOCK;
    g->is_mixed = switches_window && take_bits(s, 1);
    g->layout = g->block_type != SHORT_BLOCK ? LONG_LAYOUT
                : g->is_mixed                ? MIXED_LAYOUT
                                             : SHORT_LAYOUT;
    for (int region = 0; region < 3; region++)
        g->table_select[region] = take_bits(s, switches_window && region == 2 ? 0 : 5);
    if (switches_window) {
        for (int window = 0; window < 3; window++)
            g->subblock_gain[window] = take_bits(s, 3);
        g->region_ends[0] = g->block_type == SHORT_BLOCK
                                ? mp3_layouts[frame->rate][SHORT_LAYOUT].bands[9].first
                                : starts[8];
        g->region_ends[1] = LINES;
    } else {
        const uint32_t first = take_bits(s, 4) + 1, second = first + take_bits(s, 3) + 1;
        g->region_ends[0] = starts[first];
        g->region_ends[1] = starts[second < LONG_BANDS ? second : LONG_BANDS];
    }
    g->preflag = frame->is_mpeg1 && take_bits(s, 1);
    g->scalefac_scale = take_bits(s, 1);
    g->count1table_select = take_bits(s, 1);
    return g->big_values <= LINES / 2 && !(switches_window && g->block_type == NORMAL_BLOCK);
}

mp3_status mp3_read_side_info(mp3_frame *frame) {
    uint8_t padded[MAX_SIDE_INFO_BYTES + 8] = {0};
    memcpy(padded, frame->side_info, (size_t)(frame->main_data - frame->side_info));
    bit_stream s = {padded, 0};
    const uint32_t channels = frame->channels;
    frame->main_data_begin = take_bits(&s, frame->is_mpeg1 ? 9 : 8);
    s.position += frame->is_mpeg1 ? (channels == 1 ? 5 : 3) : channels; /* private bits */
    for (uint32_t channel = 0; channel < channels; channel++) {
        frame->info[0][channel].scfsi = 0;
        frame->info[1][channel].scfsi = take_bits(&s, frame->is_mpeg1 ? 4 : 0);
    }
    uint32_t bits = 0;
    for (uint32_t granule = 0; granule < frame->granules; granule++) {
        for (uint32_t channel = 0; channel < channels; channel++) {
            if (!read_granule_info(&s, frame, &frame->info[granule][channel]))
                return MP3_BAD_SIDE_INFO;
            bits += frame->info[granule][channel].part2_3_length;
        }
    }
    const bool fits = bits <= 8 * (frame->main_data_begin + frame->main_data_size);
    return fits ? MP3_OK : MP3_BAD_SIDE_INFO;
}

/* Scale factors come in four runs, each of so many factors of so many bits. */
typedef struct {
    const uint8_t *counts;
    uint32_t bits[4];
} factor_runs;

static factor_runs runs_of_mpeg1(const granule_info *g) {
    static const uint8_t counts[3][4] = {{6, 5, 5, 5}, {9, 9, 9, 9}, {8, 9, 9, 9}};
    static const uint8_t slen1[16] = {0, 0, 0, 0, 3, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4};
    static const uint8_t slen2[16] = {0, 1, 2, 3, 0, 1, 2, 3, 1, 2, 3, 1, 2, 3, 2, 3};
    const uint32_t low = slen1[g->scalefac_compress], high = slen2[g->scalefac_compress];
    return (factor_runs){counts[g->layout], {low, low, high, high}};
}

/* `scalefac_compress` falls in one of six ranges. Within it, its digits are the runs' bits. */
static factor_runs runs_of_mpeg2(granule_info *g, bool holds_positions) {
    static const struct {
        uint16_t start;
        uint8_t bases[4], counts[3][4];
    } ranges[6] = {
        {0, {5, 5, 4, 4}, {{6, 5, 5, 5}, {9, 9, 9, 9}, {6, 9, 9, 9}}},
        {400, {5, 5, 4, 1}, {{6, 5, 7, 3}, {9, 9, 12, 6}, {6, 9, 12, 6}}},
        {500, {4, 3, 1, 1}, {{11, 10, 0, 0}, {18, 18, 0, 0}, {15, 18, 0, 0}}},
        {0, {5, 6, 6, 1}, {{7, 7, 7, 0}, {12, 12, 12, 0}, {6, 15, 12, 0}}},
        {180, {4, 4, 4, 1}, {{6, 6, 6, 3}, {12, 9, 9, 6}, {6, 12, 9, 6}}},
        {244, {4, 3, 1, 1}, {{8, 8, 5, 0}, {15, 12, 9, 0}, {6, 18, 9, 0}}},
    };
    uint32_t number = g->scalefac_compress >> holds_positions, range = holds_positions ? 5 : 2;
    while (number < ranges[range].start)
        range--;
    number -= ranges[range].start;
    g->preflag = range == 2;
    factor_runs runs = {ranges[range].counts[g->layout], {0}};
    for (int run = 3; run >= 0; run--) {
        runs.bits[run] = number % ranges[range].bases[run];
        number /= ranges[range].bases[run];
    }
    return runs;
}

void mp3_read_scale_factors(bit_stream *s, mp3_frame *frame, uint32_t granule, uint32_t channel) {
    granule_info *g = &frame->info[granule][channel];
    const factor_runs runs =
        frame->is_mpeg1 ? runs_of_mpeg1(g) : runs_of_mpeg2(g, frame->is_intensity && channel);
    memset(g->scale_factors, 0, sizeof g->scale_factors); /* The top band has none. */
    bit_stream bits = *s;
    for (uint32_t run = 0, band = 0; run < 4; run++) {
        const bool is_reused = g->layout == LONG_LAYOUT && g->scfsi >> (3 - run) & 1;
        for (uint32_t end = band + runs.counts[run]; band < end; band++) {
            g->scale_factors[band] = is_reused ? frame->info[0][channel].scale_factors[band]
                                               : (uint8_t)take_bits(&bits, runs.bits[run]);
            g->scale_factor_bits[band] = (uint8_t)runs.bits[run];
        }
    }
    *s = bits;
}
