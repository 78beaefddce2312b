/* Subframes, one at a time: RFC 9639, section 9.2. A failure is kept in the subframe's status. */
#include <string.h>

#include "bits.h"

static const int32_t FIXED_COEFFICIENTS[5][4] = {{0}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};

static void fail(subframe *s) {
    if (s->status == FLAC_OK)
        s->status = is_past_end(&s->bits) ? FLAC_TRUNCATED : FLAC_BAD_SUBFRAME;
}

void flac_read_partition_header(subframe *s) {
    s->left = s->partition_size;
    s->parameter = read_unsigned(&s->bits, s->parameter_width);
    s->escaped = s->parameter == (1u << s->parameter_width) - 1;
    if (s->escaped)
        s->parameter = read_unsigned(&s->bits, 5);
    if (is_past_end(&s->bits))
        fail(s);
}

static void read_residual_header(subframe *s) {
    uint32_t method = read_unsigned(&s->bits, 2), partition_order = read_unsigned(&s->bits, 4);
    s->parameter_width = 4 + method;
    s->partition_size = s->block_size >> partition_order;
    if (method > 1 || s->partition_size << partition_order != s->block_size ||
        s->partition_size < s->order) {
        fail(s);
        return;
    }
    flac_read_partition_header(s);
    s->left -= s->order;
}

static void read_warm_up(subframe *s, uint32_t order) {
    s->order = order;
    for (uint32_t i = 0; i < order; i++)
        s->warm_up[i] = read_signed(&s->bits, s->depth);
}

static void read_coefficients(subframe *s) {
    uint32_t precision = read_unsigned(&s->bits, 4) + 1;
    s->shift = read_unsigned(&s->bits, 5);
    if (precision == 16 || s->shift > 15)
        fail(s);
    for (uint32_t i = 0; i < s->order; i++)
        s->coefficients[i] = (int32_t)read_signed(&s->bits, precision);
}

static void use_plain_residual(subframe *s, uint32_t width) {
    s->escaped = true;
    s->parameter = width;
    s->left = s->block_size - s->order;
}

void flac_read_subframe_header(subframe *s, uint32_t block_size, uint32_t depth) {
    uint32_t type = read_unsigned(&s->bits, 7);
    s->wasted = read_unsigned(&s->bits, 1) ? read_unary(&s->bits) + 1 : 0;
    if (s->wasted >= depth) {
        fail(s);
        return;
    }
    s->block_size = block_size;
    s->depth = depth - s->wasted;
    s->order = s->shift = 0;
    if (type == 0) {
        read_warm_up(s, 1);
        s->coefficients[0] = 1;
        use_plain_residual(s, 0);
    } else if (type == 1) {
        use_plain_residual(s, s->depth);
    } else if (type >= 8 && type <= 12) {
        read_warm_up(s, type - 8);
        memcpy(s->coefficients, FIXED_COEFFICIENTS[s->order], sizeof *FIXED_COEFFICIENTS);
        read_residual_header(s);
    } else if (type >= 32 && type <= 63) {
        read_warm_up(s, type - 31);
        read_coefficients(s);
        read_residual_header(s);
    } else {
        fail(s);
    }
}

static int32_t read_long_rice_code(subframe *s) {
    uint64_t code = (uint64_t)read_unary(&s->bits) << s->parameter;
    code |= read_unsigned(&s->bits, s->parameter);
    if (code > UINT32_MAX)
        fail(s);
    return unfold((uint32_t)code);
}

void flac_read_rice(residual_lanes *r, uint32_t lane, row *rows, uint32_t count) {
    subframe *s = &r->subframes[lane];
    s->bits.position = (uint32_t)r->position[lane];
    s->parameter = (uint32_t)r->parameter[lane];
    const uint32_t k = s->parameter, longest = k < 26 ? PEEK_BITS : 32;
    for (uint32_t i = 0; i < count;) {
        /* Take every code that fits in one word. None of those can overflow 32 bits. */
        uint64_t word = peek(&s->bits);
        uint32_t used = 0;
        for (; i < count; i++) {
            uint32_t zeros = leading_zeros(word | 1), length = zeros + 1 + k;
            if (used + length > longest)
                break;
            rows[i][lane] = unfold((uint32_t)(word >> (64 - length)) + ((zeros - 1) << k));
            word <<= length;
            used += length;
        }
        s->bits.position += used;
        if (!used)
            rows[i++][lane] = read_long_rice_code(s);
    }
    r->position[lane] = (int32_t)s->bits.position;
}

void flac_read_escaped(residual_lanes *r, uint32_t lane, row *rows, uint32_t count) {
    const subframe *s = &r->subframes[lane];
    bit_reader bits = {s->bits.data, s->bits.size, (uint32_t)r->position[lane]};
    for (uint32_t i = 0, width = s->parameter; i < count; i++)
        rows[i][lane] = (int32_t)read_signed(&bits, width);
    r->position[lane] = (int32_t)bits.position;
}

void flac_decode_serially(subframe *s, int64_t *samples, uint32_t count) {
    const int64_t limit = (int64_t)1 << (s->depth - 1);
    for (uint32_t i = 0; i < s->order && i < count; i++)
        samples[i] = s->warm_up[i];
    for (uint32_t i = s->order; i < count && s->status == FLAC_OK; i++) {
        if (!s->left)
            flac_read_partition_header(s);
        s->left--;
        int64_t sum = 0;
        for (uint32_t j = 0; j < s->order; j++)
            sum += s->coefficients[j] * samples[i - 1 - j];
        samples[i] = (sum >> s->shift) +
                     (s->escaped ? read_signed(&s->bits, s->parameter) : read_long_rice_code(s));
        if (samples[i] < -limit || samples[i] >= limit)
            fail(s);
    }
}
