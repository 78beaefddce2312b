/* The kernels in AVX-512, where a row is one vector. It takes the extensions of Ice Lake. */
#include "finish.h"

#ifdef IS_X86
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512cd,avx512vbmi2,avx512vnni")))

typedef __m512i vector;

AVX512 INLINE vector load(const void *p) { return _mm512_loadu_si512(p); }
AVX512 INLINE void store(void *p, vector v) { _mm512_storeu_si512(p, v); }
AVX512 INLINE vector all(int32_t value) { return _mm512_set1_epi32(value); }
AVX512 INLINE vector add(vector a, vector b) { return _mm512_add_epi32(a, b); }
AVX512 INLINE vector subtract(vector a, vector b) { return _mm512_sub_epi32(a, b); }
AVX512 INLINE vector load_quarters(const void *a, const void *b, const void *c, const void *d) {
    vector v = _mm512_castsi128_si512(_mm_loadu_si128(a));
    v = _mm512_inserti32x4(v, _mm_loadu_si128(b), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128(c), 2);
    return _mm512_inserti32x4(v, _mm_loadu_si128(d), 3);
}

/* Transposes the 4 by 4 values in each quarter of four vectors. */
AVX512 INLINE void transpose_fours(vector *v) {
    vector a = _mm512_unpacklo_epi32(v[0], v[1]), b = _mm512_unpacklo_epi32(v[2], v[3]);
    vector c = _mm512_unpackhi_epi32(v[0], v[1]), d = _mm512_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm512_unpacklo_epi64(a, b);
    v[1] = _mm512_unpackhi_epi64(a, b);
    v[2] = _mm512_unpacklo_epi64(c, d);
    v[3] = _mm512_unpackhi_epi64(c, d);
}

/* ---- Rice codes ---- */

/* 128 bits of each lane, and the bit position at which they start. */
typedef struct {
    vector words[4], start;
} window;

/* From the byte that holds `position`, or from 16 bytes before the data's end. */
AVX512 INLINE window load_window(const residual_lanes *l, vector position, vector last_byte) {
    const vector swap = _mm512_set4_epi32(0x0C0D0E0F, 0x08090A0B, 0x04050607, 0x00010203);
    const vector bytes = _mm512_min_epu32(_mm512_srli_epi32(position, 3), last_byte);
    const uint8_t *const *data = l->data;
    window w = {.start = _mm512_slli_epi32(bytes, 3)};
    _Alignas(64) uint32_t byte[LANES];
    store(byte, bytes);
    __asm__("" : "+m"(byte)); /* Offsets come faster from memory than from a vector. */
    UNROLLED
    for (size_t i = 0; i < 4; i++)
        w.words[i] = _mm512_shuffle_epi8(load_quarters(data[i] + byte[i], data[i + 4] + byte[i + 4],
                                                       data[i + 8] + byte[i + 8],
                                                       data[i + 12] + byte[i + 12]),
                                         swap);
    transpose_fours(w.words);
    return w;
}

/* By fewer than 32 bits. */
AVX512 INLINE void shift_out(window *w, vector count) {
    UNROLLED
    for (size_t i = 0; i < 3; i++)
        w->words[i] = _mm512_shldv_epi32(w->words[i], w->words[i + 1], count);
    w->words[3] = _mm512_sllv_epi32(w->words[3], count);
}

/* A code's length must be below 32, or else the window is spoilt. */
AVX512 INLINE vector take_code(window *w, vector k, vector *length) {
    vector top = w->words[0], zeros = _mm512_lzcnt_epi32(top);
    vector code = _mm512_shldv_epi32(zeros, _mm512_sllv_epi32(add(top, top), zeros), k);
    vector half = _mm512_srli_epi32(code, 1);
    shift_out(w, *length = add(zeros, add(k, all(1))));
    return _mm512_mask_xor_epi32(half, _mm512_test_epi32_mask(code, all(1)), half, all(-1));
}

/* Each window is loaded before the codes of the one before it are read, from where they end at the
 * earliest. A lane whose codes did not fit, or that ran far past that point, is read again. */
AVX512 INLINE void read_windows(residual_lanes *l, row *rows, size_t windows, size_t codes) {
    const __mmask16 live = (__mmask16)l->rice;
    const vector k = load(l->parameter), last_byte = subtract(load(l->size), all(16));
    const vector least = _mm512_mullo_epi32(add(k, all(1)), all((int32_t)codes));
    vector position = load(l->position);
    window next = load_window(l, position, last_byte);
    for (; windows; windows--, rows += codes) {
        window w = next;
        next = load_window(l, add(position, least), last_byte);
        vector shifts = subtract(position, w.start), end = position, length;
        shift_out(&w, shifts);
        UNROLLED
        for (size_t i = 0; i < codes; i++) {
            store(rows[i], take_code(&w, k, &length));
            end = _mm512_mask_add_epi32(end, live, end, length);
            shifts = _mm512_or_si512(shifts, length);
        }
        /* Every shift must be below 32, and their sum below 128. */
        shifts = _mm512_or_si512(shifts, _mm512_srli_epi32(subtract(end, w.start), 2));
        __mmask16 failed = _mm512_mask_cmpgt_epu32_mask(live, shifts, all(31));
        if (__builtin_expect(failed != 0, 0)) {
            store(l->position, _mm512_mask_blend_epi32(failed, end, position));
            FOR_EACH_LANE (lane, failed)
                flac_read_rice(l, lane, rows, (uint32_t)codes);
            end = load(l->position);
            next = load_window(l, end, last_byte);
        }
        position = end;
    }
    store(l->position, position);
}

AVX512 static void read_rice(residual_lanes *l, uint32_t lanes, row *rows, uint32_t count) {
    if (_mm512_cmplt_epi32_mask(load(l->size), all(16)) ||
        _mm512_cmpgt_epi32_mask(load(l->parameter), all(24))) {
        flac_avx2.read_rice(l, lanes, rows, count);
        return;
    }
    read_windows(l, rows, count / 4, 4);
    if (count % 4)
        read_windows(l, rows + count / 4 * 4, count % 4, 1);
}

/* ---- Prediction ---- */

AVX512 INLINE vector pair(vector low, vector high) {
    return _mm512_mask_blend_epi16(0xAAAAAAAA, low, _mm512_slli_epi32(high, 16));
}

/* Only one multiply-add and one shift stand between a sample and the next. For that, the newest
 * sample has no partner, and the residual joins the sum, which keeps the low 16 bits exact. */
AVX512 INLINE void predict_16(const predictor *p, row *rows, size_t count, ptrdiff_t taps) {
    const vector shift = load(p->shift), first = pair(load(p->coefficients[0]), all(0));
    vector coefficients[16], pairs[16], newest = load(rows[-1]); /* Item j has taps j and j + 1. */
    UNROLLED
    for (ptrdiff_t j = 1; j < taps; j++) {
        coefficients[j] = pair(load(p->coefficients[j]), load(p->coefficients[j + 1]));
        pairs[j] = pair(load(rows[-1 - j]), j + 1 < taps ? load(rows[-2 - j]) : all(0));
    }
    for (row *end = rows + count; rows < end; rows++) {
        vector residual = load(*rows), raised = _mm512_sllv_epi32(residual, shift), sum = raised;
        UNROLLED
        for (ptrdiff_t j = taps - 1; j > 0; j -= 2)
            sum = _mm512_dpwssd_epi32(sum, pairs[j], coefficients[j]);
        sum = _mm512_dpwssd_epi32(sum, newest, first);
        UNROLLED
        for (ptrdiff_t j = taps - 1; j > 1; j--)
            pairs[j] = pairs[j - 1];
        pairs[1] = pair(newest, pairs[1]);
        newest = _mm512_srav_epi32(sum, shift);
        store(*rows, add(residual, _mm512_srav_epi32(subtract(sum, raised), shift)));
    }
}

AVX512 static void predict(const predictor *p, uint32_t lanes, row *rows, uint32_t count) {
    if (p->arithmetic != SAMPLES_16 || p->taps > 16)
        flac_avx2.predict(p, lanes, rows, count);
    else if (p->taps == 4)
        predict_16(p, rows, count, 4);
    else if (p->taps == 8)
        predict_16(p, rows, count, 8);
    else if (p->taps == 12)
        predict_16(p, rows, count, 12);
    else
        predict_16(p, rows, count, 16);
}

/* ---- Output and search, which wait for memory more than they compute ---- */

static void transpose(row *rows, uint32_t live, uint32_t count, int32_t *const *targets) {
    flac_avx2.transpose(rows, live, count, targets);
}

AVX512 static bool finish(int32_t *const *channels, uint32_t count, const flac_format *format,
                          stereo_mode stereo, bool as_float) {
    return finish_channels(channels, count, format, stereo, as_float);
}

static const uint8_t *find_sync(const uint8_t *from, const uint8_t *to) {
    return flac_avx2.find_sync(from, to);
}

const flac_kernels flac_avx512 = {read_rice, predict, transpose, finish, find_sync};

#endif
