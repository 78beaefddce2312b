/* A libFuzzer target for the scan of Ogg pages. What it counts must be what it then fills in.
 * run.py builds it. The pages get their right CRCs first, so that mutations reach the code behind
 * them.
 */
#include <string.h>

#include "../../shardaudio/audio/kernel/ogg.h"
#include "require.h"

enum { CRC = 22, SEGMENTS = 26, HEADER = 27 };

/* Bit by bit, in a page that is known to be whole. Returns its size. */
static size_t mend_crc(uint8_t *page) {
    size_t size = HEADER + page[SEGMENTS];
    for (size_t i = 0; i < page[SEGMENTS]; i++)
        size += page[HEADER + i];
    uint32_t crc = 0;
    memset(page + CRC, 0, 4);
    for (size_t i = 0; i < size; i++) {
        crc ^= (uint32_t)page[i] << 24;
        for (int bit = 0; bit < 8; bit++)
            crc = crc << 1 ^ (crc >> 31) * 0x04C11DB7;
    }
    for (int i = 0; i < 4; i++)
        page[CRC + i] = (uint8_t)(crc >> 8 * i);
    return size;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    ogg_index counted = {0};
    if (!ogg_scan(input, size, &counted))
        return 0;
    uint8_t *data = memcpy(malloc(size), input, size);
    for (size_t offset = 0; offset < size;)
        offset += mend_crc(data + offset);
    ogg_index index = {.pages = malloc(counted.page_count * sizeof *index.pages),
                       .heads = malloc(counted.packet_count * sizeof *index.heads)};
    REQUIRE(ogg_scan(data, size, &index));
    REQUIRE(index.page_count == counted.page_count && index.packet_count == counted.packet_count);
    data[CRC] ^= 1;
    REQUIRE(!ogg_scan(data, size, &index));
    free(index.pages);
    free(index.heads);
    free(data);
    return 0;
}
