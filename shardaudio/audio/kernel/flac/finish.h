/* A frame's last step, in plain loops that each instruction set's file has vectorised for itself.
 */
#ifndef SHARDAUDIO_FINISH_H
#define SHARDAUDIO_FINISH_H

#include <string.h>

#include "flac.h"

INLINE void restore_stereo(int32_t *restrict a, int32_t *restrict b, size_t count,
                           stereo_mode stereo) {
    if (stereo == LEFT_SIDE) {
        for (size_t i = 0; i < count; i++)
            b[i] = (int32_t)((uint32_t)a[i] - (uint32_t)b[i]);
    } else if (stereo == SIDE_RIGHT) {
        for (size_t i = 0; i < count; i++)
            a[i] = (int32_t)((uint32_t)a[i] + (uint32_t)b[i]);
    } else {
        for (size_t i = 0; i < count; i++) {
            uint32_t right = (uint32_t)a[i] - (uint32_t)(b[i] >> 1);
            a[i] = (int32_t)(right + (uint32_t)b[i]);
            b[i] = (int32_t)right;
        }
    }
}

/* Restores left and right, and converts to floats in place if asked. Returns false if a sample
 * does not fit the stream's bit depth. */
INLINE bool finish_channels(int32_t *const *channels, uint32_t count, const flac_format *format,
                            stereo_mode stereo, bool as_float) {
    const uint32_t half = 1u << (format->depth - 1);
    const float scale = 1.0f / (float)half;
    uint32_t excess = 0;
    if (stereo != INDEPENDENT)
        restore_stereo(channels[0], channels[1], count, stereo);
    for (uint32_t channel = 0; channel < format->channels; channel++) {
        int32_t *samples = channels[channel];
        for (size_t i = 0; i < count; i++) {
            float value = (float)samples[i] * scale;
            excess |= (uint32_t)samples[i] + half;
            if (as_float)
                memcpy(&samples[i], &value, sizeof value);
        }
    }
    return (uint64_t)excess >> format->depth == 0;
}

#endif
