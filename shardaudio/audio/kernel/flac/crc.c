/* The checksums of a frame's header and of the whole frame. */
#include <string.h>

#include "bits.h"

uint8_t flac_crc8(const uint8_t *data, size_t size) {
    uint32_t crc = 0;
    for (size_t i = 0; i < size; i++) {
        crc ^= data[i];
        crc ^= crc << 1 ^ crc << 2; /* times x^8, which is x^2 + x + 1 */
        crc = (crc ^ crc >> 8 ^ crc >> 8 << 1 ^ crc >> 8 << 2) & 0xFF;
    }
    return (uint8_t)crc;
}

/* A frame with its CRC is a multiple of x^16 + x^15 + x^2 + 1, which is x + 1 times x^15 + x + 1.
 * The first factor asks for an even number of set bits. Modulo the second, x^(15 n) = x^n + 1 for
 * each power of two n, so Horner's rule takes only shifts and XORs: first on blocks of 15 units, in
 * loops that compilers vectorise, and then on words. */
enum { UNIT = 16, BLOCK = 15 * UNIT };

/* Multiplies `sum` by x^(8 BLOCK), and adds the block. A unit of zeros follows `sum`. */
INLINE void add_block(uint8_t *restrict sum, uint8_t *restrict parity, const uint8_t *block) {
    uint8_t overflow[UNIT];
    memcpy(overflow, sum, UNIT);
    UNROLLED
    for (size_t unit = 0; unit < BLOCK; unit += UNIT) {
        VECTORISED
        for (size_t i = 0; i < UNIT; i++) {
            uint8_t carry = unit >= BLOCK - 2 * UNIT ? overflow[i] : 0;
            sum[unit + i] ^= sum[unit + UNIT + i] ^ block[unit + i] ^ carry;
            parity[i] ^= block[unit + i];
        }
    }
}

static bool is_even(const uint8_t *parity) {
    uint64_t word = big_endian(parity) ^ big_endian(parity + 8);
    for (int shift = 32; shift; shift /= 2)
        word ^= word >> shift;
    return !(word & 1);
}

bool flac_crc16_holds(const uint8_t *data, size_t size) {
    _Alignas(UNIT) uint8_t sum[BLOCK + UNIT] = {0}, first[BLOCK] = {0}, parity[UNIT] = {0};
    memcpy(first + BLOCK - size % BLOCK, data, size % BLOCK);
    add_block(sum, parity, first);
    for (size_t at = size % BLOCK; at < size; at += BLOCK)
        add_block(sum, parity, data + at);
    uint64_t rest = 0;
    for (size_t at = 0; at < BLOCK; at += 8) {
        rest ^= rest >> 56 ^ rest >> 60; /* what overflows below, as x^64 = x^8 + x^4 */
        rest = rest << 8 ^ rest << 4 ^ big_endian(sum + at);
    }
    while (rest >> 15)
        rest = (rest & 0x7FFF) ^ rest >> 15 ^ rest >> 15 << 1;
    return !rest && is_even(parity);
}
