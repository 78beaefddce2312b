/* Bounded big-endian bit reading. */
#ifndef SHARDAUDIO_BITS_H
#define SHARDAUDIO_BITS_H

#include "flac.h"

enum { PEEK_BITS = 57 };

INLINE uint32_t leading_zeros(uint64_t nonzero) { return (uint32_t)__builtin_clzll(nonzero); }

INLINE bool is_past_end(const bit_reader *r) { return r->position > r->size * 8; }

/* At least the next PEEK_BITS bits, at the top of a word. */
INLINE uint64_t peek(const bit_reader *r) {
    uint32_t byte = r->position >> 3;
    uint64_t word = 0;
    if (byte + 8 <= r->size) {
        word = big_endian(r->data + byte);
    } else {
        for (uint32_t i = 0; byte + i < r->size; i++)
            word |= (uint64_t)r->data[byte + i] << (56 - 8 * i);
    }
    return word << (r->position & 7);
}

INLINE uint32_t read_unsigned(bit_reader *r, uint32_t width) {
    uint64_t word = peek(r);
    r->position += width;
    return (uint32_t)(word >> 1 >> (63 - width));
}

INLINE int64_t read_signed(bit_reader *r, uint32_t width) {
    int64_t word = (int64_t)peek(r);
    r->position += width;
    return width ? word >> (64 - width) : 0;
}

INLINE int32_t unfold(uint32_t code) { return (int32_t)((code >> 1) ^ (0 - (code & 1))); }

/* Counts zeros up to a one. If the data has no further one, the reader ends up past its end. */
INLINE uint32_t read_unary(bit_reader *r) {
    uint32_t start = r->position;
    while (!is_past_end(r)) {
        uint64_t word = peek(r);
        if (word) {
            r->position += leading_zeros(word) + 1;
            return r->position - start - 1;
        }
        r->position += PEEK_BITS;
    }
    return 0;
}

#endif
