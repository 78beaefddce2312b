/* From lines to samples, with one granule in each lane. vector/kernels.h includes it.
 *
 * Every step works in place on LINES vectors, which hold SLOTS values for each subband. Lanes
 * differ in their block types, so each step multiplies by constants that are chosen for each lane.
 * A step is skipped only where it would change nothing, so no lane's result depends on its
 * neighbours.
 */

/* One in the lanes that have a block type in a subband, and zero in the others. */
INLINE vector lanes_of_type(const channel_lanes *c, block_type type, bool is_low_subband) {
    float flags[WIDTH];
    for (int lane = 0; lane < WIDTH; lane++)
        flags[lane] =
            type == (is_low_subband && c->is_mixed[lane] ? NORMAL_BLOCK : c->block_types[lane]);
    return load_vector(flags);
}

static void scale_lines(channel_lanes *c, const uint16_t *band_starts) {
    vector *lines = (vector *)c->lines;
    for (uint32_t band = 0; band_starts[band] < c->line_count; band++) {
        const vector gain = load_vector(c->gains[band]);
        for (uint32_t line = band_starts[band], end = band_starts[band + 1]; line < end; line += 2)
            lines[line] *= gain, lines[line + 1] *= gain;
    }
}

static void undo_mid_side(granule_lanes *lanes) {
    vector *left = (vector *)lanes->channels[0].lines, *right = (vector *)lanes->channels[1].lines;
    float flags[WIDTH];
    for (int lane = 0; lane < WIDTH; lane++)
        flags[lane] = lanes->is_mid_side[lane];
    const vector other = load_vector(flags) * 0.70710678118654752f, plain = 1 - load_vector(flags);
    const vector own_left = plain + other, own_right = plain - other;
    for (uint32_t line = 0, end = lanes->channels[0].line_count; line < end; line++) {
        const vector first = left[line], second = right[line];
        left[line] = first * own_left + second * other;
        right[line] = second * own_right + first * other;
    }
}

/* Turns the eight lines on each side of the borders `first` to `end`, where they are long. */
static void reduce_aliasing(channel_lanes *c, uint32_t first, uint32_t end) {
    const vector is_short = lanes_of_type(c, SHORT_BLOCK, first < MIXED_SUBBANDS);
    for (int i = 0; i < 8; i++) {
        const vector cosine = (1 - is_short) * mp3_synthesis.alias_cosines[i] + is_short;
        const vector sine = (1 - is_short) * mp3_synthesis.alias_sines[i];
        for (uint32_t subband = first; subband < end; subband++) {
            vector *border = (vector *)c->lines + subband * SLOTS;
            const vector below = border[-1 - i], above = border[i];
            border[-1 - i] = below * cosine - above * sine;
            border[i] = above * cosine + below * sine;
        }
    }
}

/* Value i of the IMDCT of n lines, which unfolds their DCT-IV to twice its length. */
INLINE vector unfold_dct(const vector *y, int n, int i) {
    return i < n / 2 ? y[n / 2 + i] : i < 3 * n / 2 ? -y[3 * n / 2 - 1 - i] : -y[i - 3 * n / 2];
}

/* Three windows, each half over the last. They cover slots 6 to 30, counted from this granule. */
static void transform_short(const vector *x, vector is_short, float *carry, vector *restrict out) {
    vector sums[24] = {{0}};
    UNROLLED
    for (int window = 0; window < 3; window++) {
        vector y[6];
        dct_iv(x + window, 3, y, 6);
        UNROLLED
        for (int i = 0; i < 12; i++)
            sums[6 * window + i] += unfold_dct(y, 6, i) * mp3_synthesis.short_window[i];
    }
    UNROLLED
    for (int slot = 0; slot < SLOTS; slot++) {
        out[slot] = slot < 12 ? shift_lanes(sums[12 + slot] * is_short, &carry[slot]) : (vector){0};
        if (slot >= 6)
            out[slot] += sums[slot - 6] * is_short;
    }
}

/* The second half of each lane's window overlaps the next lane. */
static void transform_long(vector *restrict x, const vector *restrict window,
                           float *restrict carry) {
    vector y[SLOTS];
    dct_iv(x, 1, y, SLOTS);
    UNROLLED
    for (int slot = 0; slot < SLOTS; slot++) {
        const vector later = unfold_dct(y, SLOTS, SLOTS + slot) * window[SLOTS + slot];
        x[slot] = unfold_dct(y, SLOTS, slot) * window[slot] + shift_lanes(later, &carry[slot]);
    }
}

/* Lines to subband samples, for subbands that share their block types. */
static void transform_subbands(channel_lanes *c, uint32_t first, uint32_t end, bool has_short) {
    vector is_type[4], window[2 * SLOTS];
    for (block_type type = 0; type < 4; type++)
        is_type[type] = lanes_of_type(c, type, first < MIXED_SUBBANDS);
    for (int i = 0; i < 2 * SLOTS; i++) {
        window[i] = (vector){0};
        for (block_type type = 0; type < 4; type++)
            window[i] += is_type[type] * mp3_synthesis.long_windows[type][i];
    }
    for (uint32_t subband = first; subband < end; subband++) {
        vector *x = (vector *)c->lines + subband * SLOTS, of_short[SLOTS];
        if (has_short)
            transform_short(x, is_type[SHORT_BLOCK], c->short_overlap[subband], of_short);
        transform_long(x, window, c->long_overlap[subband]);
        for (int slot = 0; has_short && slot < SLOTS; slot++)
            x[slot] += of_short[slot];
        for (int slot = 1; subband % 2 && slot < SLOTS; slot += 2) /* Its band is upside down. */
            x[slot] = -x[slot];
    }
}

static void make_subband_samples(channel_lanes *c) {
    /* Aliasing reaches 8 lines up, and the last granules' subbands still ring. */
    const uint32_t own = c->line_count + 8 >= LINES ? SUBBANDS : (c->line_count + 8) / SLOTS + 1;
    const uint32_t subbands = own > c->last_subbands ? own : c->last_subbands;
    const bool has_short = c->was_short || memchr(c->block_types, SHORT_BLOCK, WIDTH);
    reduce_aliasing(c, 1, MIXED_SUBBANDS);
    reduce_aliasing(c, MIXED_SUBBANDS, own);
    transform_subbands(c, 0, MIXED_SUBBANDS, has_short);
    transform_subbands(c, MIXED_SUBBANDS, subbands, has_short);
    c->last_subbands = own;
    c->was_short = c->block_types[WIDTH - 1] == SHORT_BLOCK;
}

/* One output of the DCT in each slot, after its last values in the granule before. */
INLINE void add_history(const vector *row, float *history, vector *out) {
    UNROLLED
    for (int i = 0; i < TAPS - 1; i++)
        out[i] = shift_lanes(row[SLOTS - (TAPS - 1) + i], &history[i]);
    UNROLLED
    for (int slot = 0; slot < SLOTS; slot++)
        out[TAPS - 1 + slot] = row[slot];
}

/* Samples j and 32 - j of each slot. Their even taps read one row, and their odd taps another. */
static void filter_rows(const vector *even, const vector *odd, uint32_t j, vector *low,
                        vector *high) {
    enum { AT_ONCE = 6 }; /* slots whose sums stay in registers */
    for (int start = 0; start < SLOTS; start += AT_ONCE) {
        vector lows[AT_ONCE] = {{0}}, highs[AT_ONCE] = {{0}};
        VECTORISED
        for (int tap = 0; tap < TAPS; tap++) {
            const vector *in = (tap % 2 ? odd : even) + TAPS - 1 + start - tap;
            const float *weights = mp3_synthesis.filter[j][tap];
            UNROLLED
            for (int i = 0; i < AT_ONCE; i++) {
                lows[i] += in[i] * weights[0];
                highs[i] += in[i] * weights[1];
            }
        }
        UNROLLED
        for (int i = 0; i < AT_ONCE; i++)
            high[start + i] = highs[i], low[start + i] = lows[i];
    }
}

/* The polyphase filter bank. Samples j and 32 - j need only the DCT's rows 16 - j and 16 + j, and
 * take their places. Row 32 is zero, and so are the weights that would read it. */
static void make_samples(channel_lanes *c, float *out) {
    vector(*rows)[SLOTS] = (vector(*)[SLOTS])c->lines;
    for (int slot = 0; slot < SLOTS; slot++)
        dct_ii_32((vector *)c->lines + slot, SLOTS);
    for (uint32_t j = 0; j <= 16; j++) {
        vector lower[TAPS - 1 + SLOTS], upper[TAPS - 1 + SLOTS];
        add_history(rows[16 - j], c->history[16 - j], lower);
        if (j % 16) {
            add_history(rows[16 + j], c->history[16 + j], upper);
            filter_rows(upper, lower, j, rows[16 - j], rows[16 + j]);
        } else { /* These have no partner. */
            filter_rows(lower, lower, j, rows[16 - j], upper);
        }
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        UNROLLED
        for (int j = 0; j < SUBBANDS; j += WIDTH) {
            vector samples[WIDTH];
            UNROLLED
            for (int i = 0; i < WIDTH; i++)
                samples[i] = rows[j + i <= 16 ? 16 - j - i : 48 - j - i][slot];
            lanes_to_rows(samples, out + slot * SUBBANDS + j, LINES);
        }
    }
}

static void synthesise(granule_lanes *lanes, float *out, size_t stride) {
    channel_lanes *channels = lanes->channels;
    for (uint32_t i = 0; i < lanes->channel_count; i++)
        scale_lines(&channels[i], lanes->band_starts);
    if (memchr(lanes->is_mid_side, true, WIDTH))
        undo_mid_side(lanes);
    for (uint32_t i = 0; i < lanes->channel_count; i++)
        make_subband_samples(&channels[i]);
    if (lanes->mixes_down) { /* The filter bank is linear, so it runs once. */
        vector *left = (vector *)channels[0].lines, *right = (vector *)channels[1].lines;
        for (int i = 0; i < LINES; i++)
            left[i] = (left[i] + right[i]) * 0.5f;
    }
    for (uint32_t i = 0; i < (lanes->mixes_down ? 1 : lanes->channel_count); i++)
        make_samples(&channels[i], out + i * stride);
}
