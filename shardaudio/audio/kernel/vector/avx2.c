/* The vector kernels in AVX2. */
#include "../mp3/mp3.h"
#include "../resample/resample.h"

#ifdef IS_X86
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define WIDTH 8
#include "kernels.h"

const mp3_kernels mp3_avx2 = {WIDTH, synthesise};
const resample_kernels resample_avx2 = {WIDTH, resample_blocks};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
