/* A granule's Huffman codes: first pairs of any size, then quadruples of -1, 0 and 1. Each code is
 * followed by a sign bit for each value that is not zero. */
#include <math.h>

#include "frame.h"
#include "huffman_codes.h"

enum {
    LOOKUP_BITS = 10,
    QUAD_LOOKUP_BITS = 6,
    CODE_COUNT = sizeof huffman_codes / sizeof *huffman_codes,
    TREES = sizeof tree_starts / sizeof *tree_starts - 1,
    PAIRS_IN_A_PEEK = 3, /* Each takes at most 12 bits, and the next lookup needs its own. */
    QUADS_IN_A_PEEK = 4,
    FIRST_ESCAPE_TREE = 13,
    FIRST_QUAD_TREE = 15,
    MAX_VALUE = 15 + (1 << 13) - 1,
};

/* What the next LOOKUP_BITS bits say. The low byte is the code's length with its signs, and the
 * high byte its symbol. If the code is longer, or has an escape, the length is 0, and the high byte
 * says where in its tree to start searching. */
static uint16_t lookups[TREES][1 << LOOKUP_BITS];
static uint32_t last_words[CODE_COUNT]; /* the highest 32 bits that start with each code */
static float powers[MAX_VALUE + 1];
/* A symbol's values, by the last bits that it took: those end with its signs. */
static float pair_values[256 * 4][2], quad_values[16 * 16][4];

static uint32_t count_signs(uint32_t tree, uint32_t symbol) {
    if (tree >= FIRST_QUAD_TREE)
        return (uint32_t)__builtin_popcount(symbol);
    return (symbol >> 4 != 0) + (symbol % 16 != 0);
}

static void prepare_tree(uint32_t tree) {
    const uint32_t shift = 32 - (tree >= FIRST_QUAD_TREE ? QUAD_LOOKUP_BITS : LOOKUP_BITS);
    uint32_t word = 0, index = 0;
    for (uint32_t code = tree_starts[tree]; code < tree_starts[tree + 1]; code++) {
        const uint32_t length = huffman_codes[code] >> 8, symbol = huffman_codes[code] & 0xFF;
        const bool escapes = tree >= FIRST_ESCAPE_TREE && tree < FIRST_QUAD_TREE &&
                             (symbol >> 4 == 15 || symbol % 16 == 15);
        uint32_t entry = symbol << 8 | (length + count_signs(tree, symbol));
        if (length > LOOKUP_BITS || escapes)
            entry = (code - tree_starts[tree]) << 8;
        last_words[code] = word + (UINT32_MAX >> length);
        while (index <= last_words[code] >> shift)
            lookups[tree][index++] = (uint16_t)entry;
        word = last_words[code] + 1;
    }
}

/* `symbol` holds `count` values of `width` bits. */
static void prepare_values(uint32_t symbol, uint32_t signs, int count, int width, float *values) {
    for (int i = count - 1; i >= 0; i--, symbol >>= width) {
        const uint32_t value = symbol % (1u << width);
        values[i] = value && signs & 1 ? -powers[value] : powers[value];
        signs >>= value != 0;
    }
}

void mp3_prepare_huffman(void) {
    for (int value = 0; value <= MAX_VALUE; value++)
        powers[value] = (float)(value * cbrt(value));
    for (uint32_t tree = 0; tree < TREES; tree++)
        prepare_tree(tree);
    for (uint32_t i = 0; i < 256 * 4; i++)
        prepare_values(i / 4, i % 4, 2, 4, pair_values[i]);
    for (uint32_t i = 0; i < 16 * 16; i++)
        prepare_values(i / 16, i % 16, 4, 1, quad_values[i]);
}

/* Reads any pair from the top of `word`, and returns its length. */
INLINE uint32_t read_rare_pair(uint64_t word, uint32_t code, uint32_t linbits, float *out,
                               size_t stride) {
    while (last_words[code] < word >> 32)
        code++;
    uint32_t length = huffman_codes[code] >> 8;
    for (size_t i = 0; i < 2; i++) {
        uint32_t value = huffman_codes[code] >> (4 - 4 * i) & 15;
        const uint32_t extra = value == 15 ? linbits : 0;
        value += (uint32_t)(word << length >> 1 >> (63 - extra));
        length += extra;
        out[i * stride] = powers[value] * (1.0f - 2.0f * (float)(int)(word << length >> 63));
        length += value != 0;
    }
    return length;
}

/* Moves `entry`'s bits from the top of a word to its bottom, where they end with the signs. */
INLINE uint64_t rotate_by(uint64_t word, uint32_t entry) {
    return word << (entry & 63) | word >> (-entry & 63);
}

/* A peek's first lookup uses the bits that the last peek left over, so it need not wait. */
INLINE void read_pairs(bit_stream *s, uint32_t table, float *out, const float *end, size_t stride) {
    const uint32_t tree = table_trees[table];
    const uint16_t *lookup = lookups[tree];
    uint32_t entry = lookup[peek_bits(s) >> (64 - LOOKUP_BITS)];
    while (out < end) {
        uint64_t word = peek_bits(s);
        if (!(entry & 0xFF)) {
            const uint32_t code = tree_starts[tree] + (entry >> 8);
            const uint32_t length = read_rare_pair(word, code, table_linbits[table], out, stride);
            s->position += length;
            entry = lookup[word << length >> (64 - LOOKUP_BITS)];
            out += 2 * stride;
            continue;
        }
        UNROLLED
        for (int i = 0; i < PAIRS_IN_A_PEEK; i++) {
            word = rotate_by(word, entry);
            s->position += entry & 0xFF;
            const float *values = pair_values[(entry >> 8 << 2) + (word & 3)];
            entry = lookup[word >> (64 - LOOKUP_BITS)];
            out[0] = values[0];
            out[stride] = values[1];
            out += 2 * stride;
            if (out >= end || !(entry & 0xFF))
                break;
        }
    }
}

/* A last quadruple that does not fit is stuffing. Returns the number of the next line. */
INLINE uint32_t read_quads(bit_stream *s, uint32_t end, uint32_t tree, float *lines, uint32_t line,
                           size_t stride) {
    const uint16_t *lookup = lookups[tree];
    float *out = lines + line * stride;
    for (uint32_t entry = lookup[peek_bits(s) >> (64 - QUAD_LOOKUP_BITS)];;) {
        uint64_t word = peek_bits(s);
        UNROLLED
        for (int i = 0; i < QUADS_IN_A_PEEK; i++, line += 4) {
            s->position += entry & 0xFF;
            if (s->position > end || line + 4 > LINES)
                return line;
            word = rotate_by(word, entry);
            const float *values = quad_values[(entry >> 8 << 4) + (word & 15)];
            entry = lookup[word >> (64 - QUAD_LOOKUP_BITS)];
            for (size_t k = 0; k < 4; k++, out += stride)
                *out = values[k];
        }
    }
}

uint32_t mp3_read_lines(bit_stream s, uint32_t end, const granule_info *info, float *lines,
                        size_t stride) {
    const uint32_t big_lines = 2 * info->big_values;
    for (uint32_t region = 0, line = 0; line < big_lines; region++) {
        const uint32_t table = info->table_select[region];
        const uint32_t stop = region < 2 && info->region_ends[region] < big_lines
                                  ? info->region_ends[region]
                                  : big_lines;
        if (table_trees[table] != NO_TREE)
            read_pairs(&s, table, lines + line * stride, lines + stop * stride, stride);
        line = stop;
    }
    if (s.position > end) { /* as after a splice, where the reservoir holds another file's bits */
        for (uint32_t line = 0; line < big_lines; line++)
            lines[line * stride] = 0;
        return 0;
    }
    const uint32_t tree = FIRST_QUAD_TREE + info->count1table_select;
    return read_quads(&s, end, tree, lines, big_lines, stride);
}
