/* A decoder for Layer III of MPEG-1, 2 and 2.5 audio (ISO/IEC 11172-3 and 13818-3). Finding the
 * frames, and all tags, are left to Python.
 *
 * A frame holds one or two *granules* of 576 frequency *lines* for each channel. Reading them is
 * serial (frame.c, huffman.c, spectrum.c). What follows has no feedback, so consecutive granules
 * lie side by side in vector lanes (synthesis.h). decode.c drives both.
 */
#ifndef SHARDAUDIO_MP3_H
#define SHARDAUDIO_MP3_H

#include "../common.h"

enum {
    SUBBANDS = 32,
    SLOTS = 18, /* a subband's lines in a granule, and later its samples */
    LINES = SUBBANDS * SLOTS,
    LONG_BANDS = 22,
    SHORT_BANDS = 13,
    MAX_BANDS = 3 * SHORT_BANDS,
    MIXED_SUBBANDS = 2, /* the long ones of a mixed block */
    TAPS = 16,          /* of the synthesis filter */
};

/* _mp3_native.py has a message for each of these, in this order. */
typedef enum {
    MP3_OK,
    MP3_BAD_HEADER,
    MP3_BAD_SIDE_INFO,
    MP3_TOO_FEW_FRAMES,
    MP3_NO_MEMORY,
} mp3_status;

/* Samples `first` to `first + count` of a stream go to `out`, whose channels are `stride` apart. */
typedef struct {
    const uint8_t *data;
    size_t size;
    const int64_t *offsets; /* where each frame starts, and where the last one ends */
    size_t frames;
    uint32_t channels;
    int64_t first, count;
    float *out;
    size_t stride;
    bool mixes_down; /* `out` is the average of the channels. */
    size_t frame;    /* a result: the frame that a status is about */
} mp3_job;

typedef enum { NORMAL_BLOCK, START_BLOCK, SHORT_BLOCK, STOP_BLOCK } block_type;

/* One channel of the granules in the lanes. Each array of MAX_WIDTH has a value for each lane. */
typedef struct {
    float *lines;        /* LINES vectors */
    uint32_t line_count; /* From this line on, all lanes are zero. */
    float gains[LONG_BANDS][MAX_WIDTH];
    uint8_t block_types[MAX_WIDTH];
    bool is_mixed[MAX_WIDTH];

    /* What the last lane leaves to the next granules. */
    float long_overlap[SUBBANDS][SLOTS], short_overlap[SUBBANDS][12];
    float history[SUBBANDS][TAPS - 1];
    uint32_t last_subbands;
    bool was_short;
} channel_lanes;

typedef struct {
    channel_lanes channels[2];
    uint32_t channel_count;
    bool mixes_down;
    bool is_mid_side[MAX_WIDTH];
    const uint16_t *band_starts;
} granule_lanes;

typedef struct {
    uint32_t width;
    /* Writes width * LINES samples for each channel. It spoils the lines. */
    void (*synthesise)(granule_lanes *lanes, float *out, size_t stride);
} mp3_kernels;

/* Constants of synthesis.h. */
typedef struct {
    float alias_cosines[8], alias_sines[8];
    float long_windows[4][2 * SLOTS], short_window[12]; /* The long one of SHORT_BLOCK is zero. */
    float filter[SUBBANDS / 2 + 1][TAPS][2];            /* for samples j and 32 - j of a slot */
} synthesis_tables;

extern synthesis_tables mp3_synthesis;

/* A stream's frames, by the third byte of their header: their size, or 0 if they are not its own.
 */
typedef struct {
    uint16_t sizes[256];
} mp3_frame_sizes;

/* Follows the frames from `offset` on, as long as their headers agree with the one there. Stores
 * where each ends, less `removed`, and returns their count: at most `most`. */
size_t mp3_walk(const uint8_t *data, size_t size, size_t offset, const mp3_frame_sizes *sizes,
                int64_t removed, int64_t *ends, size_t most);

void mp3_prepare(void);
/* The samples do not depend on `first` and `count`: a crop equals a slice. */
mp3_status mp3_decode(const mp3_kernels *kernels, mp3_job *job);

#endif
