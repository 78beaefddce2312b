/* The standards' scale factor bands and windows, and the tables that follow from them. */
#include <math.h>

#include "frame.h"

// clang-format off
/* At 44.1, 48 and 32 kHz, at half of those, and at a quarter. */
const uint16_t mp3_long_starts[RATES][LONG_BANDS + 1] = {
    {0, 4, 8, 12, 16, 20, 24, 30, 36, 44, 52, 62, 74, 90, 110, 134, 162, 196, 238, 288, 342, 418,
     576},
    {0, 4, 8, 12, 16, 20, 24, 30, 36, 42, 50, 60, 72, 88, 106, 128, 156, 190, 230, 276, 330, 384,
     576},
    {0, 4, 8, 12, 16, 20, 24, 30, 36, 44, 54, 66, 82, 102, 126, 156, 194, 240, 296, 364, 448, 550,
     576},
    {0, 6, 12, 18, 24, 30, 36, 44, 54, 66, 80, 96, 116, 140, 168, 200, 238, 284, 336, 396, 464, 522,
     576},
    {0, 6, 12, 18, 24, 30, 36, 44, 54, 66, 80, 96, 114, 136, 162, 194, 232, 278, 332, 394, 464, 540,
     576},
    {0, 6, 12, 18, 24, 30, 36, 44, 54, 66, 80, 96, 116, 140, 168, 200, 238, 284, 336, 396, 464, 522,
     576},
    {0, 6, 12, 18, 24, 30, 36, 44, 54, 66, 80, 96, 116, 140, 168, 200, 238, 284, 336, 396, 464, 522,
     576},
    {0, 6, 12, 18, 24, 30, 36, 44, 54, 66, 80, 96, 116, 140, 168, 200, 238, 284, 336, 396, 464, 522,
     576},
    {0, 12, 24, 36, 48, 60, 72, 88, 108, 132, 160, 192, 232, 280, 336, 400, 476, 566, 568, 570, 572,
     574, 576},
};

static const uint8_t short_starts[RATES][SHORT_BANDS + 1] = {
    {0, 4, 8, 12, 16, 22, 30, 40, 52, 66, 84, 106, 136, 192},
    {0, 4, 8, 12, 16, 22, 28, 38, 50, 64, 80, 100, 126, 192},
    {0, 4, 8, 12, 16, 22, 30, 42, 58, 78, 104, 138, 180, 192},
    {0, 4, 8, 12, 18, 24, 32, 42, 56, 74, 100, 132, 174, 192},
    {0, 4, 8, 12, 18, 26, 36, 48, 62, 80, 104, 136, 180, 192},
    {0, 4, 8, 12, 18, 26, 36, 48, 62, 80, 104, 134, 174, 192},
    {0, 4, 8, 12, 18, 26, 36, 48, 62, 80, 104, 134, 174, 192},
    {0, 4, 8, 12, 18, 26, 36, 48, 62, 80, 104, 134, 174, 192},
    {0, 8, 16, 24, 36, 52, 72, 96, 124, 160, 162, 164, 166, 192},
};

/* The first half of the synthesis window, times 65,536. */
static const int32_t half_window[257] = {
    0, -1, -1, -1, -1, -1, -1, -2, -2, -2, -2, -3, -3, -4, -4, -5, -5, -6, -7, -7, -8, -9, -10, -11,
    -13, -14, -16, -17, -19, -21, -24, -26, -29, -31, -35, -38, -41, -45, -49, -53, -58, -63, -68,
    -73, -79, -85, -91, -97, -104, -111, -117, -125, -132, -139, -147, -154, -161, -169, -176, -183,
    -190, -196, -202, -208, 213, 218, 222, 225, 227, 228, 228, 227, 224, 221, 215, 208, 200, 189,
    177, 163, 146, 127, 106, 83, 57, 29, -2, -36, -72, -111, -153, -197, -244, -294, -347, -401,
    -459, -519, -581, -645, -711, -779, -848, -919, -991, -1064, -1137, -1210, -1283, -1356, -1428,
    -1498, -1567, -1634, -1698, -1759, -1817, -1870, -1919, -1962, -2001, -2032, -2057, -2075,
    -2085, -2087, -2080, -2063, 2037, 2000, 1952, 1893, 1822, 1739, 1644, 1535, 1414, 1280, 1131,
    970, 794, 605, 402, 185, -45, -288, -545, -814, -1095, -1388, -1692, -2006, -2330, -2663, -3004,
    -3351, -3705, -4063, -4425, -4788, -5153, -5517, -5879, -6237, -6589, -6935, -7271, -7597,
    -7910, -8209, -8491, -8755, -8998, -9219, -9416, -9585, -9727, -9838, -9916, -9959, -9966,
    -9935, -9863, -9750, -9592, -9389, -9139, -8840, -8492, -8092, -7640, -7134, 6574, 5959, 5288,
    4561, 3776, 2935, 2037, 1082, 70, -998, -2122, -3300, -4533, -5818, -7154, -8540, -9975, -11455,
    -12980, -14548, -16155, -17799, -19478, -21189, -22929, -24694, -26482, -28289, -30112, -31947,
    -33791, -35640, -37489, -39336, -41176, -43006, -44821, -46617, -48390, -50137, -51853, -53534,
    -55178, -56778, -58333, -59838, -61289, -62684, -64019, -65290, -66494, -67629, -68692, -69679,
    -70590, -71420, -72169, -72835, -73415, -73908, -74313, -74630, -74856, -74992, 75038,
};
// clang-format on

band_layout mp3_layouts[RATES][3];
synthesis_tables mp3_synthesis;

/* Long bands, and then the short ones from `first_short` on. */
static void prepare_layout(band_layout *layout, uint32_t rate, uint32_t first_short) {
    const uint16_t *longs = mp3_long_starts[rate];
    const uint8_t *shorts = short_starts[rate];
    uint32_t count = 0;
    for (; longs[count] < 3 * shorts[first_short]; count++)
        layout->bands[count] =
            (band){longs[count], (uint16_t)(longs[count + 1] - longs[count]), 1, LONG_WINDOW};
    for (uint32_t i = first_short; i < SHORT_BANDS; i++)
        for (uint8_t window = 0; window < 3; window++)
            layout->bands[count++] = (band){(uint16_t)(3 * shorts[i] + window),
                                            (uint16_t)(shorts[i + 1] - shorts[i]), 3, window};
    layout->count = count;
}

static void prepare_windows(synthesis_tables *t) {
    for (int i = 0; i < 12; i++)
        t->short_window[i] = (float)sin(PI / 12 * (i + 0.5));
    for (int i = 0; i < 2 * SLOTS; i++) {
        const float normal = (float)sin(PI / 36 * (i + 0.5));
        const float start = i < 18 ? normal : i < 24 ? 1 : i < 30 ? t->short_window[i - 18] : 0;
        t->long_windows[NORMAL_BLOCK][i] = normal;
        t->long_windows[START_BLOCK][i] = t->long_windows[STOP_BLOCK][2 * SLOTS - 1 - i] = start;
    }
}

static float window_at(int i) {
    const int32_t value = half_window[i <= 256 ? i : 512 - i];
    return (float)(i > 256 && i % 64 ? -value : value) / 65536;
}

/* The standard's 64 values for each slot are the 32 of a DCT-II, mirrored and mostly negated. The
 * signs go into the weights. */
static void prepare_filter(synthesis_tables *t) {
    for (int j = 0; j <= 16; j++) {
        for (int tap = 0; tap < TAPS; tap++) {
            const float sign = tap % 2 ? -1 : j < 16 ? 1 : 0;
            t->filter[j][tap][0] = sign * window_at(32 * tap + j);
            t->filter[j][tap][1] = j ? -window_at(32 * tap + 32 - j) : 0;
        }
    }
}

void mp3_prepare(void) {
    static const double alias[8] = {-0.6, -0.535, -0.33, -0.185, -0.095, -0.041, -0.0142, -0.0037};
    for (int i = 0; i < 8; i++) {
        mp3_synthesis.alias_cosines[i] = (float)cos(atan(alias[i]));
        mp3_synthesis.alias_sines[i] = (float)sin(atan(alias[i]));
    }
    for (uint32_t rate = 0; rate < RATES; rate++) {
        prepare_layout(&mp3_layouts[rate][LONG_LAYOUT], rate, SHORT_BANDS);
        prepare_layout(&mp3_layouts[rate][SHORT_LAYOUT], rate, 0);
        prepare_layout(&mp3_layouts[rate][MIXED_LAYOUT], rate, 3);
    }
    prepare_windows(&mp3_synthesis);
    prepare_filter(&mp3_synthesis);
    mp3_prepare_huffman();
    mp3_prepare_spectrum();
}
