/* Ogg's pages and their CRC (RFC 3533). */
#include "ogg.h"

#include <string.h>

enum { FLAGS = 5, SERIAL = 14, NUMBER = 18, CRC = 22, SEGMENTS = 26, HEADER = 27 };
enum { CONTINUES = 1, BEGINS = 2, ENDS = 4 };
enum { FULL_SEGMENT = 255, LARGEST_PAGE = HEADER + 255 + 255 * FULL_SEGMENT };

static uint32_t little_endian(const uint8_t *bytes) {
    return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}

/* `of[n][byte]` is the CRC of that byte and n zeros. */
enum { STRIDE = 8 };
typedef struct {
    uint32_t of[STRIDE][256];
} crc_table;

static void fill_crc_table(crc_table *table) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte << 24;
        for (int bit = 0; bit < 8; bit++)
            crc = crc << 1 ^ (crc >> 31) * 0x04C11DB7;
        table->of[0][byte] = crc;
    }
    for (int zeros = 1; zeros < STRIDE; zeros++) {
        for (int byte = 0; byte < 256; byte++) {
            uint32_t crc = table->of[zeros - 1][byte];
            table->of[zeros][byte] = crc << 8 ^ table->of[0][crc >> 24];
        }
    }
}

static uint32_t crc_of(const uint8_t *data, size_t size, const crc_table *table) {
    uint32_t crc = 0;
    for (; size % STRIDE; size--)
        crc = crc << 8 ^ table->of[0][crc >> 24 ^ *data++];
    for (; size; size -= STRIDE, data += STRIDE) {
        uint32_t next = 0;
        for (int i = 4; i < STRIDE; i++)
            next ^= table->of[STRIDE - 1 - i][data[i]];
        for (int i = 0; i < 4; i++)
            next ^= table->of[STRIDE - 1 - i][(crc >> (24 - 8 * i) & 255) ^ data[i]];
        crc = next;
    }
    return crc;
}

/* The CRC's polynomial divides x^300 + x^155 + x^117 + x^89 + 1, and so its eighth power too. A
 * byte can therefore be dropped if it is XORed into those 145, 183, 211 and 300 places on. That is
 * a loop which compilers vectorise, and it leaves only a page's last 300 bytes for the table. */
enum { TAIL = 300 };

static inline uint8_t carried_to(const uint8_t *at) {
    return at[-145] ^ at[-183] ^ at[-211] ^ at[-TAIL];
}

static bool crc_holds(const uint8_t *restrict page, size_t size, const crc_table *table) {
    uint8_t buffer[TAIL + LARGEST_PAGE], *folded = buffer + TAIL, tail[TAIL];
    bool is_short = size < HEADER + TAIL;
    memcpy(folded, page, is_short ? size : HEADER);
    memset(folded + CRC, 0, 4);
    if (is_short)
        return crc_of(folded, size, table) == little_endian(page + CRC);
    size_t dropped = size - TAIL;
    memset(buffer, 0, TAIL);
    for (size_t i = HEADER; i < dropped; i++)
        folded[i] = page[i] ^ carried_to(folded + i);
    memset(folded + dropped, 0, TAIL);
    for (size_t i = 0; i < TAIL; i++)
        tail[i] = page[dropped + i] ^ carried_to(folded + dropped + i);
    return crc_of(tail, TAIL, table) == little_endian(page + CRC);
}

/* 0 if no whole page starts here. */
static size_t page_size(const uint8_t *page, size_t left) {
    if (left < HEADER || memcmp(page, "OggS", 5) || left - HEADER < page[SEGMENTS])
        return 0;
    size_t size = HEADER + page[SEGMENTS];
    for (size_t i = 0; i < page[SEGMENTS]; i++)
        size += page[HEADER + i];
    return size <= left ? size : 0;
}

bool ogg_scan(const uint8_t *data, size_t size, ogg_index *index) {
    crc_table table;
    size_t offset = 0, pages = 0, packets = 0;
    bool is_in_packet = false;
    uint16_t head = 0;
    if (index->pages)
        fill_crc_table(&table);
    while (offset < size) {
        const uint8_t *page = data + offset;
        size_t length = page_size(page, size - offset);
        int flags = is_in_packet * CONTINUES | !offset * BEGINS | (offset + length == size) * ENDS;
        if (!length || page[FLAGS] != flags || memcmp(page + SERIAL, data + SERIAL, 4) ||
            little_endian(page + NUMBER) != (uint64_t)little_endian(data + NUMBER) + pages)
            return false;
        if (index->pages && !crc_holds(page, length, &table))
            return false;
        const uint8_t *sizes = page + HEADER, *end = sizes + page[SEGMENTS], *body = end;
        for (; sizes < end; body += *sizes++) {
            if (!is_in_packet && !*sizes)
                continue;
            if (!is_in_packet && index->pages)
                head = (uint16_t)(body[0] << 8 | (*sizes > 1 ? body[1] : 0));
            is_in_packet = *sizes == FULL_SEGMENT;
            if (!is_in_packet && index->pages)
                index->heads[packets] = head;
            packets += !is_in_packet;
        }
        if (index->pages)
            index->pages[pages] = (ogg_page){(int64_t)offset, (int64_t)packets};
        pages++;
        offset += length;
    }
    index->page_count = pages;
    index->packet_count = packets;
    return pages > 0;
}
