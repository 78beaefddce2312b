/* A libFuzzer target for the FLAC kernel. Every instruction set must give the same result, whole
 * and cropped, alone and beside other jobs, and that result must be libFLAC's. run.py builds it.
 *
 * An input is five bytes (channels, depth, crop, and two of block size), then frames. A first pass
 * mends most inputs' CRCs, so that mutations reach the code behind them in both decoders.
 */
#include <FLAC/stream_decoder.h>

#include "../../shardaudio/audio/kernel/instruction_sets.h"
#include "require.h"

enum { PREFIX = 5, COUNT = 6000, STREAM_HEADER = 42, RATE = 16000 };

/* The linker sends the kernel's calls here. */
static bool is_mending;
uint8_t __real_flac_crc8(const uint8_t *data, size_t size);
bool __real_flac_crc16_holds(const uint8_t *data, size_t size);

uint8_t __wrap_flac_crc8(uint8_t *data, size_t size) {
    if (is_mending)
        data[size - 1] = __real_flac_crc8(data, size - 1);
    return __real_flac_crc8(data, size);
}

bool __wrap_flac_crc16_holds(uint8_t *data, size_t size) {
    uint16_t crc = 0;
    for (size_t i = 0; is_mending && i < size - 2; i++) {
        crc ^= data[i] << 8;
        for (int bit = 0; bit < 8; bit++)
            crc = (uint16_t)(crc << 1 ^ (crc & 0x8000 ? 0x8005 : 0));
    }
    if (is_mending) {
        data[size - 2] = (uint8_t)(crc >> 8);
        data[size - 1] = (uint8_t)crc;
    }
    bool holds = __real_flac_crc16_holds(data, size);
    REQUIRE(holds || !is_mending);
    return holds;
}

static flac_job new_job(const uint8_t *data, size_t size, flac_format format, int64_t first,
                        bool as_float) {
    size_t count = (size_t)(COUNT - first);
    return (flac_job){
        data, size, format, {malloc(format.channels * count * 4), count, first, count, as_float}};
}

typedef struct {
    const uint8_t *data;
    size_t size;
    const flac_job *ours;
    int64_t sample; /* how far libFLAC got before its first complaint */
    bool has_complained, has_bad_crc;
} reference;

static unsigned long long compared_samples;

static FLAC__StreamDecoderReadStatus on_read(const FLAC__StreamDecoder *decoder, FLAC__byte *buffer,
                                             size_t *count, void *context) {
    reference *r = context;
    if (r->has_complained || !r->size) {
        *count = 0;
        return FLAC__STREAM_DECODER_READ_STATUS_END_OF_STREAM;
    }
    *count = *count < r->size ? *count : r->size;
    memcpy(buffer, r->data, *count);
    r->data += *count;
    r->size -= *count;
    return FLAC__STREAM_DECODER_READ_STATUS_CONTINUE;
}

static FLAC__StreamDecoderWriteStatus on_frame(const FLAC__StreamDecoder *decoder,
                                               const FLAC__Frame *frame,
                                               const FLAC__int32 *const *channels, void *context) {
    reference *r = context;
    /* Where the blocking bit changes, libFLAC sees a gap and fills it with silence. */
    if (frame->header.number.sample_number != (uint64_t)r->sample)
        r->has_complained = true;
    if (r->has_complained)
        return FLAC__STREAM_DECODER_WRITE_STATUS_ABORT;
    int64_t start = r->sample, end = r->sample += frame->header.blocksize;
    if (start >= r->ours->cursor.sample || start >= COUNT)
        return FLAC__STREAM_DECODER_WRITE_STATUS_ABORT;
    REQUIRE(end <= r->ours->cursor.sample);
    size_t count = (size_t)((end < COUNT ? end : COUNT) - start);
    for (size_t channel = 0; channel < frame->header.channels; channel++) {
        const int32_t *ours = r->ours->output.samples + channel * COUNT + start;
        REQUIRE(memcmp(ours, channels[channel], count * 4) == 0);
        compared_samples += count;
    }
    return FLAC__STREAM_DECODER_WRITE_STATUS_CONTINUE;
}

static void on_error(const FLAC__StreamDecoder *decoder, FLAC__StreamDecoderErrorStatus status,
                     void *context) {
    reference *r = context;
    if (!r->has_complained)
        r->has_bad_crc = status == FLAC__STREAM_DECODER_ERROR_STATUS_FRAME_CRC_MISMATCH;
    r->has_complained = true;
}

static void write_stream_header(uint8_t *out, const flac_format *format) {
    /* Unequal block sizes tell libFLAC that frames are numbered by sample. */
    uint32_t sizes = format->step == 1 ? 16 << 16 | 65535 : format->step << 16 | format->step;
    uint32_t fields = RATE << 12 | (format->channels - 1) << 9 | (format->depth - 1) << 4;
    memset(out, 0, STREAM_HEADER);
    memcpy(out, "fLaC\x80\0\0\x22", 8);
    for (int i = 0; i < 4; i++) {
        out[8 + i] = (uint8_t)(sizes >> (24 - 8 * i));
        out[18 + i] = (uint8_t)(fields >> (24 - 8 * i));
    }
}

/* Each decoder refuses a few oddities that the other reads: libFLAC, padding bits that are set;
 * the kernel, a gap or a change of format. They must agree on samples, cuts and CRCs. */
static void compare_with_libflac(const uint8_t *stream, size_t size, const flac_job *ours) {
    reference r = {stream, size, ours};
    FLAC__StreamDecoder *decoder = FLAC__stream_decoder_new();
    REQUIRE(FLAC__stream_decoder_init_stream(decoder, on_read, NULL, NULL, NULL, NULL, on_frame,
                                             NULL, on_error,
                                             &r) == FLAC__STREAM_DECODER_INIT_STATUS_OK);
    FLAC__stream_decoder_process_until_end_of_stream(decoder);
    FLAC__stream_decoder_delete(decoder);
    if (r.sample < ours->cursor.sample)
        REQUIRE(r.has_complained && !r.has_bad_crc);
    if (r.sample > ours->cursor.sample)
        REQUIRE(ours->status != FLAC_TRUNCATED && ours->status != FLAC_BAD_SYNC &&
                ours->status != FLAC_BAD_HEADER_CRC && ours->status != FLAC_BAD_CRC);
}

static void compare_with_crop(const flac_job *whole, const flac_job *crop) {
    REQUIRE((whole->status == FLAC_OK) == (crop->status == FLAC_OK));
    REQUIRE(whole->cursor.offset == crop->cursor.offset);
    const flac_output *out = &crop->output;
    const float scale = 1.0f / (float)(1u << (crop->format.depth - 1));
    int64_t common = (whole->cursor.sample < COUNT ? whole->cursor.sample : COUNT) - out->first;
    for (size_t channel = 0; channel < whole->format.channels; channel++) {
        for (int64_t i = 0; i < common; i++) {
            int32_t sample = whole->output.samples[channel * COUNT + out->first + i];
            float value = (float)sample * scale;
            if (out->as_float)
                memcpy(&sample, &value, 4);
            REQUIRE(out->samples[channel * out->stride + i] == sample);
        }
    }
}

/* Between two crops stands a shorter copy under another format, which mostly fails. */
static void check_together(const flac_kernels *kernels, const flac_job *whole, uint8_t choice) {
    flac_format format = whole->format, other = format;
    other.channels = choice & 1 ? format.channels : choice / 2 % 8 + 1;
    other.depth = choice & 2 ? format.depth : choice % 29 + 4;
    size_t cut = whole->size * (choice % 16) / 15;
    uint8_t *copy = memcpy(malloc(cut), whole->data, cut);
    flac_job jobs[] = {new_job(whole->data, whole->size, format, choice, false),
                       new_job(copy, cut, other, 0, choice & 4),
                       new_job(whole->data, whole->size, format, choice / 2, true)};
    flac_decode(kernels, jobs, 3, false);
    compare_with_crop(whole, &jobs[0]);
    compare_with_crop(whole, &jobs[2]);
    for (size_t i = 0; i < 3; i++)
        free(jobs[i].output.samples);
    free(copy);
}

/* A skip can be led astray, but each instruction set must be so alike. */
static void check_skip(const flac_kernels *kernels, const flac_job *whole, int64_t first) {
    flac_job one = new_job(whole->data, whole->size, whole->format, first, true), other = one;
    other.output.samples = NULL;
    flac_decode(kernels, &one, 1, true);
    flac_decode(&flac_portable, &other, 1, true);
    REQUIRE((one.status == FLAC_OK) == (other.status == FLAC_OK));
    REQUIRE(one.cursor.offset == other.cursor.offset && one.cursor.offset <= one.size);
    free(one.output.samples);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "%llu samples were compared with libFLAC's\n", compared_samples);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < PREFIX)
        return 0;
    instruction_set found[MAX_INSTRUCTION_SETS];
    const size_t count = list_instruction_sets(found);
    flac_format format = {RATE, data[0] % 8 + 1u, data[1] % 29 + 4u,
                          (data[3] << 8 | data[4]) % 65535 + 1u};
    size -= PREFIX;
    uint8_t *stream = malloc(STREAM_HEADER + size), *frames = malloc(size);
    memcpy(frames, data + PREFIX, size);
    flac_job whole = new_job(frames, size, format, 0, false);
    if (data[0] < 224) {
        flac_job mending = whole;
        is_mending = true;
        flac_decode(found[0].flac, &mending, 1, false);
        is_mending = false;
    }
    flac_decode(&flac_portable, &whole, 1, false);
    for (size_t i = 0; i < count; i++) {
        check_together(found[i].flac, &whole, data[2]);
        check_skip(found[i].flac, &whole, data[2] * 16);
    }
    write_stream_header(stream, &format);
    memcpy(stream + STREAM_HEADER, frames, size);
    compare_with_libflac(stream, STREAM_HEADER + size, &whole);
    free(whole.output.samples);
    free(frames);
    free(stream);
    return 0;
}
