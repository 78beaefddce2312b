/* The fields of an ordinary tar header. formats/tar/_header.py reads any other. */
#ifndef SHARDAUDIO_TAR_H
#define SHARDAUDIO_TAR_H

#include "common.h"

enum { TAR_BLOCK = 512, TAR_NAME_BYTES = 100, TAR_PREFIX_BYTES = 155 };

typedef struct {
    uint8_t kind;
    int64_t size;
    size_t path_length;
    char path[TAR_PREFIX_BYTES + 1 + TAR_NAME_BYTES];
} tar_header;

/* Octal digits between spaces, up to the field's end or a zero byte. -1 for anything else. */
static inline int64_t tar_number(const uint8_t *at, size_t width) {
    const uint8_t *end = at + width;
    while (at < end && *at == ' ')
        at++;
    int64_t number = at < end && *at >= '0' && *at <= '7' ? 0 : -1;
    for (; at < end && *at >= '0' && *at <= '7'; at++)
        number = number * 8 + *at - '0';
    while (at < end && *at == ' ')
        at++;
    return at == end || !*at ? number : -1;
}

static inline void tar_add_to_path(tar_header *header, const uint8_t *field, size_t width) {
    const uint8_t *zero = memchr(field, 0, width);
    const size_t length = zero ? (size_t)(zero - field) : width;
    memcpy(header->path + header->path_length, field, length);
    header->path_length += length;
}

/* False if a number has another form, or if it is to `verify` the checksum and that is wrong. */
static inline bool tar_read_header(const uint8_t *block, bool verify, tar_header *header) {
    enum { SIZE = 124, CHECKSUM = 148, KIND = 156, MAGIC = 257, PREFIX = 345 };
    if (verify) {
        int32_t sum = 8 * ' '; /* It was taken with spaces in its own field. */
        for (int i = 0; i < TAR_BLOCK; i++)
            sum += block[i];
        for (int i = CHECKSUM; i < KIND; i++)
            sum -= block[i];
        if (sum != tar_number(block + CHECKSUM, 8))
            return false;
    }
    header->kind = block[KIND];
    header->size = tar_number(block + SIZE, 12);
    header->path_length = 0;
    if (block[PREFIX] && !memcmp(block + MAGIC, "ustar", 6)) { /* GNU keeps other things there. */
        tar_add_to_path(header, block + PREFIX, TAR_PREFIX_BYTES);
        header->path[header->path_length++] = '/';
    }
    tar_add_to_path(header, block, TAR_NAME_BYTES);
    return header->size >= 0;
}

#endif
