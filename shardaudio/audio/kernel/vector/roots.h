/* The constants of the small transforms. */
#ifndef SHARDAUDIO_ROOTS_H
#define SHARDAUDIO_ROOTS_H

enum { MAX_ROOT_ORDER = 144, MAX_ROOT_POWER = 33 }; /* as a DCT-IV of 18 points needs */

typedef struct {
    float re, im;
} root;

/* unit_roots[n][k] is exp(-2 pi i k / n). */
extern root unit_roots[MAX_ROOT_ORDER + 1][MAX_ROOT_POWER + 1];

#endif
