/* The parts of a frame, and the functions that read them. */
#ifndef SHARDAUDIO_MP3_FRAME_H
#define SHARDAUDIO_MP3_FRAME_H

#include "mp3.h"

enum {
    MAX_FRAME_BYTES = 5776, /* in free format */
    MAX_RESERVOIR_BYTES = 511,
    /* Reads are not checked one by one. Instead this many bytes follow a granule's start, which is
     * more than 39 scale factors of 5 bits, 288 pairs of 47 bits and a last peek can take. */
    GRANULE_REACH = 1792,
    RATES = 9,
    LONG_WINDOW = 3, /* a band's `window`, unless it is one of the three short ones */
};

typedef struct {
    const uint8_t *data;
    uint32_t position; /* in bits */
} bit_stream;

/* At least the next 57 bits, at the top of a word. */
INLINE uint64_t peek_bits(const bit_stream *s) {
    return big_endian(s->data + (s->position >> 3)) << (s->position & 7);
}

INLINE uint32_t take_bits(bit_stream *s, uint32_t width) {
    uint64_t word = peek_bits(s);
    s->position += width;
    return (uint32_t)(word >> 1 >> (63 - width));
}

/* The lines of one scale factor. Those of the three short windows are interleaved. */
typedef struct {
    uint16_t first, count;
    uint8_t step, window;
} band;

/* The bands of a long, short or mixed block, in the order of the stream. */
typedef struct {
    uint32_t count;
    band bands[MAX_BANDS];
} band_layout;

typedef enum { LONG_LAYOUT, SHORT_LAYOUT, MIXED_LAYOUT } layout_kind;

extern const uint16_t mp3_long_starts[RATES][LONG_BANDS + 1];
extern band_layout mp3_layouts[RATES][3];

/* One channel of one granule. The names are the standard's. */
typedef struct {
    uint32_t part2_3_length, big_values, global_gain, scalefac_compress, scfsi;
    block_type block_type;
    bool is_mixed, preflag, scalefac_scale, count1table_select;
    uint32_t table_select[3], subblock_gain[4];
    uint32_t region_ends[2]; /* in lines */
    layout_kind layout;
    uint8_t scale_factors[MAX_BANDS], scale_factor_bits[MAX_BANDS];
} granule_info;

typedef struct {
    uint32_t rate; /* 0 to 2 in MPEG-1, then MPEG-2 and 2.5 */
    bool is_mpeg1, is_mid_side, is_intensity;
    uint32_t channels, granules;
    const uint8_t *side_info, *main_data;
    uint32_t main_data_size, main_data_begin;
    granule_info info[2][2]; /* by granule and channel */
} mp3_frame;

/* Fills in all that comes before `main_data_begin`. */
mp3_status mp3_read_header(const uint8_t *data, size_t size, mp3_frame *frame);
mp3_status mp3_read_side_info(mp3_frame *frame);
void mp3_read_scale_factors(bit_stream *s, mp3_frame *frame, uint32_t granule, uint32_t channel);

void mp3_prepare_huffman(void);
/* Reads the lines up to the bit `end`, each raised to the power 4/3, to places `stride` apart that
 * hold zeros. Returns how many it wrote: none if the codes run past `end`. */
uint32_t mp3_read_lines(bit_stream s, uint32_t end, const granule_info *info, float *lines,
                        size_t stride);

void mp3_prepare_spectrum(void);
/* Reads a granule into a lane. `s` stands at its start, and is left at its end. */
void mp3_read_granule(bit_stream *s, mp3_frame *frame, uint32_t granule, granule_lanes *lanes,
                      uint32_t lane, uint32_t width);

#endif
