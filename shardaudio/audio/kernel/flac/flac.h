/* A decoder for FLAC frames (RFC 9639). Metadata and seeking are left to Python.
 *
 * Within a frame, Rice decoding and prediction are serial. Frames are independent, though, so
 * up to LANES of them, from one stream or several, are decoded side by side, one in each vector
 * lane. A *row* holds the same sample number of every lane.
 */
#ifndef SHARDAUDIO_FLAC_H
#define SHARDAUDIO_FLAC_H

#include "../common.h"

enum {
    LANES = 16,
    TILE_ROWS = 128, /* rows decoded at a time, so that they stay in the first-level cache */
    MAX_ORDER = 32,
    MAX_CHANNELS = 8,
};

/* _flac_native.py has a message for each of these, in this order. */
typedef enum {
    FLAC_OK,
    FLAC_TRUNCATED,
    FLAC_BAD_SYNC,
    FLAC_BAD_HEADER,
    FLAC_BAD_HEADER_CRC,
    FLAC_FORMAT_CHANGE,
    FLAC_OUT_OF_SEQUENCE,
    FLAC_BAD_SUBFRAME,
    FLAC_BAD_CRC,
    FLAC_OUT_OF_RANGE,
    FLAC_NO_MEMORY,
} flac_status;

typedef struct {
    uint32_t sample_rate, channels, depth;
    uint32_t step; /* samples per unit of a frame's coded number: the block size, or 1 */
} flac_format;

/* Where samples go: one run of `count` 4-byte values for each channel, `stride` values apart. */
typedef struct {
    int32_t *samples; /* NULL checks the frames and keeps nothing */
    size_t stride;
    int64_t first, count;
    bool as_float;
} flac_output;

/* The next frame to decode: its byte offset, and the number of its first sample. */
typedef struct {
    size_t offset;
    int64_t sample;
} flac_cursor;

/* The work on one stream. It ends when the output is full, when the data ends between two frames,
 * or with a status that says what is wrong with the frame at the cursor. */
typedef struct {
    const uint8_t *data;
    size_t size;
    flac_format format;
    flac_output output;
    flac_cursor cursor;
    flac_status status;
} flac_job;

typedef enum { INDEPENDENT, LEFT_SIDE, SIDE_RIGHT, MID_SIDE } stereo_mode;

typedef struct {
    int64_t sample;
    uint32_t block_size, header_size;
    stereo_mode stereo;
} frame_header;

typedef struct {
    const uint8_t *data;
    uint32_t size;     /* in bytes */
    uint32_t position; /* in bits; it may pass the end, where all bits read as zero */
} bit_reader;

/* Every subframe type is held as a linear predictor and a residual. A verbatim subframe has
 * order 0 and one escaped partition; a constant one repeats its last sample and adds nothing. */
typedef struct {
    bit_reader bits;
    flac_status status;
    uint32_t left, parameter; /* of the current partition; an escaped one's parameter is a width */
    bool escaped;
    uint32_t partition_size, parameter_width;
    uint32_t block_size, depth, wasted, order, shift;
    int32_t coefficients[MAX_ORDER];
    int64_t warm_up[MAX_ORDER];
} subframe;

typedef int32_t row[LANES];

INLINE uint32_t lowest_lane(uint32_t mask) { return (uint32_t)__builtin_ctz(mask); }

#define FOR_EACH_LANE(lane, mask)                                                                  \
    for (uint32_t rest = (mask), lane; rest && (lane = lowest_lane(rest), true); rest &= rest - 1)

/* Where the lanes stand in their residuals. While lanes run, this holds their bit positions. */
typedef struct {
    row position, parameter, size;
    const uint8_t *data[LANES]; /* of `size` bytes, in idle lanes too */
    uint32_t rice; /* a bit mask of the lanes that are within a partition of Rice codes */
    subframe *subframes;
} residual_lanes;

/* The narrowest arithmetic that is exact in every lane. */
typedef enum { SAMPLES_16, SUMS_32, SUMS_64 } arithmetic;

typedef struct {
    row coefficients[MAX_ORDER], shift;
    uint32_t taps; /* the highest order, rounded up to 4, 8, 12, 16 or 32 */
    arithmetic arithmetic;
} predictor;

/* What each instruction set provides. `lanes` is 8 or 16, and `count` at most TILE_ROWS. */
typedef struct {
    /* Reads `count` codes from each lane in `r->rice`. The other columns may change. */
    void (*read_rice)(residual_lanes *r, uint32_t lanes, row *rows, uint32_t count);
    /* Turns residuals into samples. The `taps` rows before `rows` hold the earlier samples. */
    void (*predict)(const predictor *p, uint32_t lanes, row *rows, uint32_t count);
    /* Copies the columns in the bit mask `live`, and maybe others, each to its own array. */
    void (*transpose)(row *rows, uint32_t live, uint32_t count, int32_t *const *targets);
    /* See finish.h. */
    bool (*finish)(int32_t *const *channels, uint32_t count, const flac_format *format,
                   stereo_mode stereo, bool as_float);
    /* The first pair of bytes in [from, to) that is a sync code, or NULL. */
    const uint8_t *(*find_sync)(const uint8_t *from, const uint8_t *to);
} flac_kernels;

extern const flac_kernels flac_portable, flac_avx2, flac_avx512;

/* No job's result depends on another's. With `may_skip`, frames before the output's first are
 * passed over by their headers alone. Audio can imitate a header, so a job that then fails may yet
 * succeed without it. */
void flac_decode(const flac_kernels *kernels, flac_job *jobs, size_t count, bool may_skip);

uint8_t flac_crc8(const uint8_t *data, size_t size);
/* For a whole frame, with its CRC. */
bool flac_crc16_holds(const uint8_t *data, size_t size);

flac_status flac_read_frame_header(const uint8_t *data, size_t size, const flac_format *format,
                                   frame_header *header);

void flac_read_subframe_header(subframe *s, uint32_t block_size, uint32_t depth);
void flac_read_partition_header(subframe *s);
/* These fill one lane's column, and are right for any data. */
void flac_read_rice(residual_lanes *r, uint32_t lane, row *rows, uint32_t count);
void flac_read_escaped(residual_lanes *r, uint32_t lane, row *rows, uint32_t count);
/* Decodes a subframe's first `count` samples, one by one. */
void flac_decode_serially(subframe *s, int64_t *samples, uint32_t count);

/* Decodes the subframes in the bit mask `live` side by side: at least one. Their headers
 * have been read. */
void flac_decode_lanes(const flac_kernels *kernels, subframe *subframes, uint32_t live,
                       int32_t *const *targets);

#endif
