/* The kernels in AVX2: eight lanes a vector, and two vectors at once to hide their latency. */
#include "finish.h"

#ifdef IS_X86
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

typedef __m256i vector;

AVX2 INLINE vector load(const void *p) { return _mm256_loadu_si256(p); }
AVX2 INLINE void store(void *p, vector v) { _mm256_storeu_si256(p, v); }
AVX2 INLINE vector all(int32_t value) { return _mm256_set1_epi32(value); }
AVX2 INLINE vector add(vector a, vector b) { return _mm256_add_epi32(a, b); }
AVX2 INLINE vector subtract(vector a, vector b) { return _mm256_sub_epi32(a, b); }
AVX2 INLINE vector load_halves(const void *low, const void *high) {
    return _mm256_loadu2_m128i(high, low);
}

/* ---- Rice codes ---- */

/* Each lane reads a few codes at a time from a window of 64 bits. The window is cut from 16 bytes
 * at the *previous* window's start, so that loading them need not wait for that window's codes. */
typedef struct {
    row byte;        /* where those 16 bytes start */
    row last_byte;   /* the furthest that they may */
    row live;        /* all ones or zero */
    row drop;        /* low bits ignored in the search for a code's stop bit */
    row length_bias; /* minus the float exponent of what remains, gives the code's length */
    row value_bias;
} rice_lanes;

typedef struct {
    vector high, low;
    vector used, overrun; /* the bits taken; whether the window lay beyond the 16 bytes */
} window;

AVX2 INLINE vector shift_in(vector high, vector low, vector count, vector rest) {
    return _mm256_or_si256(_mm256_sllv_epi32(high, count), _mm256_srlv_epi32(low, rest));
}

/* `b` where `sign` is negative, and `a` elsewhere. */
AVX2 INLINE vector either(vector a, vector b, vector sign) {
    return _mm256_castps_si256(_mm256_blendv_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b),
                                                _mm256_castsi256_ps(sign)));
}

/* Transposes the 4 by 4 values in each half of four vectors. */
AVX2 INLINE void transpose_fours(vector *v) {
    vector a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
    vector c = _mm256_unpackhi_epi32(v[0], v[1]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, b);
    v[1] = _mm256_unpackhi_epi64(a, b);
    v[2] = _mm256_unpacklo_epi64(c, d);
    v[3] = _mm256_unpackhi_epi64(c, d);
}

AVX2 INLINE window open_window(const residual_lanes *l, rice_lanes *r, size_t first) {
    const vector swap = _mm256_set_epi64x(0x0C0D0E0F08090A0B, 0x0405060700010203,
                                          0x0C0D0E0F08090A0B, 0x0405060700010203);
    const uint8_t *const *data = l->data + first;
    const int32_t *byte = r->byte + first;
    vector words[4], position = load(l->position + first);
    UNROLLED
    for (size_t i = 0; i < 4; i++)
        words[i] = _mm256_shuffle_epi8(
            load_halves(data[i] + (uint32_t)byte[i], data[i + 4] + (uint32_t)byte[i + 4]), swap);
    transpose_fours(words);
    vector skip = subtract(position, _mm256_slli_epi32(load(byte), 3));
    store(r->byte + first,
          _mm256_min_epu32(_mm256_srli_epi32(position, 3), load(r->last_byte + first)));
    vector is_near = subtract(skip, all(32)), count = _mm256_and_si256(skip, all(31));
    vector rest = subtract(all(32), count), middle = either(words[2], words[1], is_near);
    return (window){shift_in(either(words[1], words[0], is_near), middle, count, rest),
                    shift_in(middle, either(words[3], words[2], is_near), count, rest), all(0),
                    _mm256_cmpgt_epi32(skip, all(63))};
}

AVX2 INLINE vector take_code(window *w, const residual_lanes *l, const rice_lanes *r,
                             size_t first) {
    /* AVX2 cannot count leading zeros, but a float's exponent does. With no stop bit in sight the
     * exponent is zero, and the length comes out far beyond any window. */
    __m256 top = _mm256_cvtepi32_ps(_mm256_srlv_epi32(w->high, load(r->drop + first)));
    vector exponent = _mm256_srli_epi32(_mm256_castps_si256(top), 23);
    vector length = subtract(load(r->length_bias + first), exponent);
    vector rest = subtract(all(32), length);
    vector quotient = _mm256_sllv_epi32(length, load(l->parameter + first));
    vector code = add(add(_mm256_srlv_epi32(w->high, rest), quotient), load(r->value_bias + first));
    w->high = shift_in(w->high, w->low, length, rest);
    w->low = _mm256_sllv_epi32(w->low, length);
    w->used = add(w->used, length);
    vector sign = _mm256_cmpeq_epi32(_mm256_and_si256(code, all(1)), all(1));
    return _mm256_xor_si256(_mm256_srli_epi32(code, 1), sign);
}

/* Returns a mask of the lanes whose codes did not fit or lie at the data's end. `before` gets
 * the positions from which to read those again. */
AVX2 INLINE uint32_t close_window(const window *w, residual_lanes *l, const rice_lanes *r,
                                  size_t first, int32_t *before) {
    vector live = load(r->live + first), position = load(l->position + first);
    vector failed = _mm256_or_si256(w->overrun, _mm256_cmpgt_epi32(w->used, all(64)));
    store(before + first, position);
    store(l->position + first, add(position, _mm256_and_si256(w->used, live)));
    return (uint32_t)_mm256_movemask_ps(_mm256_castsi256_ps(failed)) << first;
}

static void redo_lanes(residual_lanes *l, rice_lanes *r, const int32_t *before, uint32_t mask,
                       row *rows, int codes) {
    FOR_EACH_LANE (lane, mask) {
        const int32_t last_byte = r->last_byte[lane];
        l->position[lane] = before[lane];
        flac_read_rice(l, lane, rows, (uint32_t)codes);
        r->byte[lane] = l->position[lane] >> 3 < last_byte ? l->position[lane] >> 3 : last_byte;
    }
}

/* Reads as many whole windows as `count` rows hold, and returns the rows done. */
AVX2 INLINE uint32_t read_windows(residual_lanes *l, rice_lanes *r, uint32_t lanes, row *rows,
                                  uint32_t count, int codes) {
    uint32_t done = 0;
    for (; done + (uint32_t)codes <= count; done += (uint32_t)codes) {
        /* Makes the byte offsets come from memory, which is faster than from a vector. */
        __asm__ volatile("" : "+m"(*r));
        _Alignas(64) row before;
        window w[2];
        uint32_t failed = 0;
        UNROLLED
        for (size_t v = 0; v < lanes; v += 8)
            w[v / 8] = open_window(l, r, v);
        UNROLLED
        for (int i = 0; i < codes; i++) {
            UNROLLED
            for (size_t v = 0; v < lanes; v += 8)
                store(rows[done + i] + v, take_code(&w[v / 8], l, r, v));
        }
        UNROLLED
        for (size_t v = 0; v < lanes; v += 8)
            failed |= close_window(&w[v / 8], l, r, v, before);
        if (__builtin_expect((failed &= l->rice) != 0, 0))
            redo_lanes(l, r, before, failed, rows + done, codes);
    }
    return done;
}

/* The widest parameter decides how many codes are likely to fit a window. */
AVX2 INLINE void read_run(residual_lanes *l, rice_lanes *r, uint32_t lanes, row *rows,
                          uint32_t count) {
    uint32_t done = 0;
    int32_t widest = 0;
    for (uint32_t lane = 0; lane < LANES; lane++)
        widest = l->parameter[lane] > widest ? l->parameter[lane] : widest;
    if (widest <= 12)
        done = read_windows(l, r, lanes, rows, count, 4);
    else if (widest <= 15)
        done = read_windows(l, r, lanes, rows, count, 3);
    else if (widest <= 24)
        done = read_windows(l, r, lanes, rows, count, 2);
    read_windows(l, r, lanes, rows + done, count - done, 1);
}

AVX2 static void read_rice(residual_lanes *l, uint32_t lanes, row *rows, uint32_t count) {
    _Alignas(64) rice_lanes r;
    for (uint32_t first = 0; first < lanes; first += 8) {
        vector last_byte = subtract(load(l->size + first), all(16));
        if (_mm256_movemask_ps(_mm256_castsi256_ps(last_byte))) {
            flac_portable.read_rice(l, lanes, rows, count);
            return;
        }
        store(r.last_byte + first, last_byte);
        vector bit = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
        vector live =
            _mm256_cmpeq_epi32(_mm256_and_si256(all((int32_t)l->rice >> first), bit), bit);
        vector byte = _mm256_srli_epi32(load(l->position + first), 3);
        store(r.live + first, live);
        store(r.byte + first, _mm256_min_epu32(byte, last_byte));
        /* At most 24 bits convert exactly, and a stop bit above bit k leaves room for the rest. */
        vector k = load(l->parameter + first), drop = _mm256_max_epi32(k, all(8));
        store(r.drop + first, drop);
        store(r.length_bias + first, add(subtract(k, drop), all(127 + 32)));
        store(r.value_bias + first, _mm256_sllv_epi32(subtract(all(-2), k), k));
    }
    if (lanes == 8)
        read_run(l, &r, 8, rows, count);
    else
        read_run(l, &r, 16, rows, count);
}

/* ---- Prediction ---- */

AVX2 INLINE vector pair(vector low, vector high) {
    return _mm256_blend_epi16(low, _mm256_slli_epi32(high, 16), 0xAA);
}

/* Two 16-bit samples share a lane, so that one multiply-add covers two taps. */
AVX2 INLINE void predict_16(const predictor *p, size_t lanes, row *rows, size_t count,
                            ptrdiff_t taps) {
    _Alignas(64) row coefficients[MAX_ORDER / 2], tile[MAX_ORDER + TILE_ROWS];
    row *pairs = tile + MAX_ORDER;
    vector newest[2];
    UNROLLED
    for (size_t v = 0; v < lanes; v += 8) {
        for (ptrdiff_t j = 0; j < taps; j += 2)
            store(coefficients[j / 2] + v,
                  pair(load(p->coefficients[j] + v), load(p->coefficients[j + 1] + v)));
        for (ptrdiff_t j = 1 - taps; j < 0; j++)
            store(pairs[j] + v, pair(load(rows[j] + v), load(rows[j - 1] + v)));
        newest[v / 8] = load(pairs[-1] + v);
    }
    for (row *end = rows + count; rows < end; rows++, pairs++) {
        __asm__("" : "+r"(pairs)); /* earlier pairs are loaded, not moved through registers */
        UNROLLED
        for (size_t v = 0; v < lanes; v += 8) {
            vector sum = _mm256_setzero_si256();
            UNROLLED
            for (ptrdiff_t j = taps - 2; j > 0; j -= 2)
                sum = add(
                    sum, _mm256_madd_epi16(load(pairs[-1 - j] + v), load(coefficients[j / 2] + v)));
            __asm__("" : "+x"(sum)); /* keeps the newest sample's term last in the sum */
            sum = add(sum, _mm256_madd_epi16(newest[v / 8], load(coefficients[0] + v)));
            vector sample = add(load(*rows + v), _mm256_srav_epi32(sum, load(p->shift + v)));
            newest[v / 8] = pair(sample, newest[v / 8]);
            store(*rows + v, sample);
            store(*pairs + v, newest[v / 8]);
        }
    }
}

AVX2 INLINE void predict_32(const predictor *p, size_t lanes, row *rows, size_t count,
                            ptrdiff_t taps) {
    for (row *end = rows + count; rows < end; rows++) {
        UNROLLED
        for (size_t v = 0; v < lanes; v += 8) {
            vector sum = _mm256_setzero_si256();
            UNROLLED
            for (ptrdiff_t j = taps - 1; j >= 0; j--) {
                sum = add(sum,
                          _mm256_mullo_epi32(load(rows[-1 - j] + v), load(p->coefficients[j] + v)));
                __asm__("" : "+x"(sum));
            }
            store(*rows + v, add(load(*rows + v), _mm256_srav_epi32(sum, load(p->shift + v))));
        }
    }
}

AVX2 INLINE vector load_odd_lanes(const int32_t *p) {
    return _mm256_castps_si256(_mm256_movehdup_ps(_mm256_castsi256_ps(load(p))));
}

AVX2 INLINE void predict_64(const predictor *p, size_t lanes, row *rows, size_t count,
                            ptrdiff_t taps) {
    for (row *end = rows + count; rows < end; rows++) {
        UNROLLED
        for (size_t v = 0; v < lanes; v += 8) {
            vector even = _mm256_setzero_si256(), odd = even, shift = load(p->shift + v);
            UNROLLED
            for (ptrdiff_t j = taps - 1; j >= 0; j--) {
                const int32_t *samples = rows[-1 - j] + v, *factors = p->coefficients[j] + v;
                even = _mm256_add_epi64(even, _mm256_mul_epi32(load(samples), load(factors)));
                odd = _mm256_add_epi64(
                    odd, _mm256_mul_epi32(load_odd_lanes(samples), load_odd_lanes(factors)));
                __asm__("" : "+x"(even), "+x"(odd));
            }
            /* Only 32 bits of each result are kept, so a logical shift will do. */
            even = _mm256_srlv_epi64(even, _mm256_and_si256(shift, _mm256_set1_epi64x(15)));
            odd = _mm256_sllv_epi64(odd, _mm256_srli_epi64(subtract(all(32), shift), 32));
            store(*rows + v, add(load(*rows + v), _mm256_blend_epi32(even, odd, 0xAA)));
        }
    }
}

AVX2 INLINE void predict_taps(const predictor *p, size_t lanes, row *rows, size_t count,
                              ptrdiff_t taps) {
    if (p->arithmetic == SAMPLES_16)
        predict_16(p, lanes, rows, count, taps);
    else if (p->arithmetic == SUMS_32)
        predict_32(p, lanes, rows, count, taps);
    else
        predict_64(p, lanes, rows, count, taps);
}

/* Constant arguments give each case a loop of its own, fully unrolled. */
AVX2 INLINE void predict_lanes(const predictor *p, size_t lanes, row *rows, size_t count) {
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

AVX2 static void predict(const predictor *p, uint32_t lanes, row *rows, uint32_t count) {
    if (lanes == 8)
        predict_lanes(p, 8, rows, count);
    else
        predict_lanes(p, 16, rows, count);
}

/* ---- Output and search ---- */

/* A batch is too large for the cache. This is only a hint, so it may point past the output. */
INLINE void prefetch_next_tile(const int32_t *samples) {
    __builtin_prefetch((const void *)((uintptr_t)samples + TILE_ROWS * sizeof *samples));
}

/* Four lanes at a time: frames lie a power of two apart, so more would share one cache set. */
AVX2 static void transpose(row *rows, uint32_t live, uint32_t count, int32_t *const *targets) {
    for (size_t lane = 0; live >> lane; lane += 4) {
        int32_t *t0 = targets[lane], *t1 = targets[lane + 1];
        int32_t *t2 = targets[lane + 2], *t3 = targets[lane + 3];
        size_t i = 0;
        for (; i + 8 <= count; i += 8) {
            vector r[4];
            UNROLLED
            for (size_t j = 0; j < 4; j++)
                r[j] = load_halves(rows[i + j] + lane, rows[i + j + 4] + lane);
            transpose_fours(r);
            if (i % 16 == 0) {
                prefetch_next_tile(t0 + i);
                prefetch_next_tile(t1 + i);
                prefetch_next_tile(t2 + i);
                prefetch_next_tile(t3 + i);
            }
            store(t0 + i, r[0]);
            store(t1 + i, r[1]);
            store(t2 + i, r[2]);
            store(t3 + i, r[3]);
        }
        for (; i < count; i++)
            for (size_t j = lane; j < lane + 4; j++)
                targets[j][i] = rows[i][j];
    }
}

AVX2 static bool finish(int32_t *const *channels, uint32_t count, const flac_format *format,
                        stereo_mode stereo, bool as_float) {
    return finish_channels(channels, count, format, stereo, as_float);
}

AVX2 static const uint8_t *find_sync(const uint8_t *from, const uint8_t *to) {
    for (; to - from > 32; from += 32) {
        /* FF then F8 or F9: flipping the second byte's fixed zeros makes both all ones. */
        vector second = _mm256_or_si256(load(from + 1), _mm256_set1_epi8(1));
        vector both = _mm256_and_si256(load(from), _mm256_xor_si256(second, _mm256_set1_epi8(6)));
        int hits = _mm256_movemask_epi8(_mm256_cmpeq_epi8(both, all(-1)));
        if (hits)
            return from + __builtin_ctz((unsigned)hits);
    }
    return flac_portable.find_sync(from, to);
}

const flac_kernels flac_avx2 = {read_rice, predict, transpose, finish, find_sync};

#endif
