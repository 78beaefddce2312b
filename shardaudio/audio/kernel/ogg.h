/* A fast scan of an ordinary Ogg file: one stream, whole, with nothing between its pages. */
#ifndef SHARDAUDIO_OGG_H
#define SHARDAUDIO_OGG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int64_t offset;
    int64_t packets; /* that end on this page or before it */
} ogg_page;

typedef struct {
    size_t page_count, packet_count; /* Empty packets do not count. */
    ogg_page *pages;
    uint16_t *heads; /* Each packet's first byte, times 256, plus its second. */
} ogg_index;

/* False for any other file, of which _ogg_pages.py finds out what is special or wrong.
 *
 * Without arrays it only counts. With arrays of those counts, it fills them and checks each CRC. */
bool ogg_scan(const uint8_t *data, size_t size, ogg_index *index);

#endif
