/* What all kernels share. They need gcc or clang. */
#ifndef SHARDAUDIO_COMMON_H
#define SHARDAUDIO_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#define IS_X86 1
#endif

#define INLINE static inline __attribute__((always_inline))

/* For loops of constant length. One that gcc has unrolled is no longer vectorised. Builds with
 * sanitizers define NO_UNROLLING, as they take minutes to compile the unrolled loops. */
#if defined(NO_UNROLLING)
#define UNROLLED
#define VECTORISED
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#define VECTORISED _Pragma("clang loop unroll(disable)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#define VECTORISED _Pragma("GCC unroll 1")
#endif

#define PI 3.14159265358979323846

enum { MAX_WIDTH = 16 }; /* floats in the widest vector */

INLINE uint64_t big_endian(const uint8_t *p) {
    return (uint64_t)p[0] << 56 | (uint64_t)p[1] << 48 | (uint64_t)p[2] << 40 |
           (uint64_t)p[3] << 32 | (uint64_t)p[4] << 24 | (uint64_t)p[5] << 16 |
           (uint64_t)p[6] << 8 | p[7];
}

/* The first address from `memory` on at which the widest vector may stand. */
INLINE void *align_for_vectors(void *memory) {
    return (char *)memory + -(uintptr_t)memory % (MAX_WIDTH * sizeof(float));
}

#endif
