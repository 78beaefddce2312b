/* The kernels in plain C. Loops over lanes have a fixed length, so that compilers vectorise them.
 */
#include "bits.h"
#include "finish.h"

/* ---- Rice codes ---- */

/* Takes `codes` codes from one word, with no branch that depends on them. They are left folded and
 * short of 62 << k. If they did not fit, it returns false and leaves the position as it was. */
INLINE bool read_window(residual_lanes *r, uint32_t lane, row *rows, uint32_t codes) {
    const uint32_t k = (uint32_t)r->parameter[lane], position = (uint32_t)r->position[lane];
    if (position / 8 + 8 > (uint32_t)r->size[lane])
        return false;
    uint64_t word = big_endian(r->data[lane] + position / 8) << position % 8;
    uint32_t used = codes * 64;
    UNROLLED
    for (uint32_t i = 0; i < codes; i++) {
        uint32_t stop_bit = 63 - leading_zeros(word | 1), rest = stop_bit - k;
        rows[i][lane] = (int32_t)((uint32_t)(word >> (rest & 63)) - (stop_bit << k));
        word <<= -rest & 63;
        used -= rest;
    }
    if (used > PEEK_BITS)
        return false;
    r->position[lane] = (int32_t)(position + used);
    return true;
}

/* Lanes take turns, so that the processor can overlap their work. Returns the rows done. */
INLINE uint32_t read_windows(residual_lanes *r, row *rows, uint32_t count, uint32_t codes) {
    uint32_t done = 0, bias[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        bias[lane] = 62u << r->parameter[lane];
    for (; done + codes <= count; done += codes, rows += codes) {
        uint32_t failed = 0;
        FOR_EACH_LANE (lane, r->rice)
            if (!read_window(r, lane, rows, codes))
                failed |= 1u << lane;
        for (size_t i = 0; i < codes; i++) {
            VECTORISED
            for (size_t lane = 0; lane < LANES; lane++)
                rows[i][lane] = unfold((uint32_t)rows[i][lane] + bias[lane]);
        }
        FOR_EACH_LANE (lane, failed)
            flac_read_rice(r, lane, rows, codes);
    }
    return done;
}

static void read_rice(residual_lanes *r, uint32_t lanes, row *rows, uint32_t count) {
    uint32_t done = 0;
    int32_t widest = 0;
    for (uint32_t lane = 0; lane < lanes; lane++)
        widest = r->parameter[lane] > widest ? r->parameter[lane] : widest;
    /* No code that fits a word with so small a parameter can overflow 32 bits. */
    if (widest <= 11)
        done = read_windows(r, rows, count, 4);
    else if (widest <= 15)
        done = read_windows(r, rows, count, 3);
    else if (widest <= 24)
        done = read_windows(r, rows, count, 2);
    if (done < count)
        FOR_EACH_LANE (lane, r->rice)
            flac_read_rice(r, lane, rows + done, count - done);
}

/* ---- Prediction ---- */

/* `sum >> shift` for a `factor` of 2^(31 - shift). SSE2 cannot shift each lane differently. */
INLINE uint32_t shift_right(uint32_t sum, uint32_t factor) {
    return (uint32_t)((uint64_t)(sum ^ 0x80000000) * factor >> 31) - factor;
}

/* Samples are also kept in 16 bits, which every vector unit multiplies fastest. */
INLINE void predict_16(const predictor *p, size_t lanes, row *rows, size_t count, size_t taps) {
    int16_t coefficients[MAX_ORDER][LANES], samples[MAX_ORDER + TILE_ROWS][LANES];
    uint32_t factors[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        factors[lane] = 0x80000000 >> p->shift[lane];
    for (size_t j = 0; j < taps; j++)
        for (size_t lane = 0; lane < LANES; lane++) {
            coefficients[j][lane] = (int16_t)p->coefficients[taps - 1 - j][lane];
            samples[j][lane] = (int16_t)(rows - taps)[j][lane];
        }
    for (size_t i = 0; i < count; i++) {
        VECTORISED
        for (size_t lane = 0; lane < lanes; lane++) {
            uint32_t sum = 0;
            UNROLLED
            for (size_t j = 0; j < taps; j++)
                sum += (uint32_t)(coefficients[j][lane] * samples[i + j][lane]);
            rows[i][lane] = (int32_t)((uint32_t)rows[i][lane] + shift_right(sum, factors[lane]));
            samples[i + taps][lane] = (int16_t)rows[i][lane];
        }
    }
}

INLINE void predict_64(const predictor *p, size_t lanes, row *rows, size_t count, size_t taps) {
    for (row *end = rows + count; rows < end; rows++) {
        VECTORISED
        for (size_t lane = 0; lane < lanes; lane++) {
            int64_t sum = 0;
            UNROLLED
            for (size_t j = 0; j < taps; j++)
                sum += (int64_t)p->coefficients[j][lane] * (*(rows - 1 - j))[lane];
            (*rows)[lane] = (int32_t)((*rows)[lane] + (sum >> p->shift[lane]));
        }
    }
}

INLINE void predict_taps(const predictor *p, size_t lanes, row *rows, size_t count, size_t taps) {
    if (p->arithmetic != SAMPLES_16)
        predict_64(p, lanes, rows, count, taps);
    else if (lanes == 8)
        predict_16(p, 8, rows, count, taps);
    else
        predict_16(p, 16, rows, count, taps);
}

/* Constant arguments give each case a loop of its own. */
static void predict(const predictor *restrict p, uint32_t lanes, row *restrict rows,
                    uint32_t count) {
    if (p->taps == 4)
        predict_taps(p, lanes, rows, count, 4);
    else if (p->taps == 8)
        predict_taps(p, lanes, rows, count, 8);
    else if (p->taps == 12)
        predict_taps(p, lanes, rows, count, 12);
    else if (p->taps == 16)
        predict_taps(p, lanes, rows, count, 16);
    else
        predict_taps(p, lanes, rows, count, 32);
}

/* ---- Output and search ---- */

static void transpose(row *rows, uint32_t live, uint32_t count, int32_t *const *targets) {
    for (size_t lane = 0; live >> lane; lane += 4) {
        int32_t *t[4] = {targets[lane], targets[lane + 1], targets[lane + 2], targets[lane + 3]};
        size_t i = 0;
        for (; i + 4 <= count; i += 4) {
            int32_t square[4][4];
            for (size_t j = 0; j < 4; j++)
                memcpy(square[j], rows[i + j] + lane, sizeof *square);
            for (size_t j = 0; j < 4; j++)
                for (size_t n = 0; n < 4; n++)
                    t[j][i + n] = square[n][j];
        }
        for (; i < count; i++)
            for (size_t j = 0; j < 4; j++)
                t[j][i] = rows[i][lane + j];
    }
}

static bool finish(int32_t *const *channels, uint32_t count, const flac_format *format,
                   stereo_mode stereo, bool as_float) {
    return finish_channels(channels, count, format, stereo, as_float);
}

static const uint8_t *find_sync(const uint8_t *from, const uint8_t *to) {
    for (; to - from >= 2 && (from = memchr(from, 0xFF, (size_t)(to - from - 1))) != NULL; from++)
        if (from[1] >> 1 == 0x7C)
            return from;
    return NULL;
}

const flac_kernels flac_portable = {read_rice, predict, transpose, finish, find_sync};
