/* Frame headers: RFC 9639, section 9.1. */
#include "bits.h"

static const uint32_t SAMPLE_RATES[12] = {0,     88200, 176400, 192000, 8000,  16000,
                                          22050, 24000, 32000,  44100,  48000, 96000};
static const uint32_t DEPTHS[8] = {0, 8, 12, 0, 16, 20, 24, 32};

/* The number is coded like UTF-8, in up to seven bytes. Returns -1 for a malformed one. */
static int64_t read_coded_number(bit_reader *r) {
    uint32_t first = read_unsigned(r, 8);
    uint32_t ones = leading_zeros(~((uint64_t)first << 56));
    if (ones == 1 || ones == 8)
        return -1;
    int64_t number = first & (0x7Fu >> ones);
    for (uint32_t i = 1; i < ones; i++) {
        uint32_t next = read_unsigned(r, 8);
        if (next >> 6 != 2)
            return -1;
        number = number << 6 | (next & 0x3F);
    }
    return number;
}

static uint32_t read_block_size(bit_reader *r, uint32_t code) {
    if (code == 6 || code == 7)
        return read_unsigned(r, code == 6 ? 8 : 16) + 1;
    return code == 1 ? 192 : code < 6 ? 144u << code : 1u << code;
}

static uint32_t read_sample_rate(bit_reader *r, uint32_t code) {
    if (code < 12)
        return SAMPLE_RATES[code];
    return code == 12 ? read_unsigned(r, 8) * 1000 : read_unsigned(r, 16) * (code == 13 ? 1 : 10);
}

flac_status flac_read_frame_header(const uint8_t *data, size_t size, const flac_format *format,
                                   frame_header *header) {
    bit_reader r = {data, size < 16 ? (uint32_t)size : 16, 0};
    if (read_unsigned(&r, 16) >> 1 != 0x7FFC)
        return is_past_end(&r) ? FLAC_TRUNCATED : FLAC_BAD_SYNC;
    uint32_t size_code = read_unsigned(&r, 4), rate_code = read_unsigned(&r, 4);
    uint32_t layout = read_unsigned(&r, 4), depth_code = read_unsigned(&r, 3);
    uint32_t reserved = read_unsigned(&r, 1);
    int64_t number = read_coded_number(&r);
    header->block_size = read_block_size(&r, size_code);
    uint32_t sample_rate = read_sample_rate(&r, rate_code);
    header->header_size = r.position / 8 + 1;

    if (header->header_size > size)
        return FLAC_TRUNCATED;
    if (flac_crc8(data, header->header_size))
        return FLAC_BAD_HEADER_CRC;
    if (reserved || number < 0 || size_code == 0 || rate_code == 15 || layout > 10 ||
        depth_code == 3 || header->block_size > 65535)
        return FLAC_BAD_HEADER;
    if ((rate_code && sample_rate != format->sample_rate) ||
        (depth_code && DEPTHS[depth_code] != format->depth) ||
        (layout < 8 ? layout + 1 : 2) != format->channels)
        return FLAC_FORMAT_CHANGE;
    header->stereo = layout < 8 ? INDEPENDENT : (stereo_mode)(layout - 7);
    header->sample = number * format->step;
    return FLAC_OK;
}
