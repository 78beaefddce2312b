/* The vector kernels in AVX-512. */
#include "../mp3/mp3.h"
#include "../resample/resample.h"

#ifdef IS_X86
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,fma")
#endif

#define WIDTH 16
#include "kernels.h"

const mp3_kernels mp3_avx512 = {WIDTH, synthesise};
const resample_kernels resample_avx512 = {WIDTH, resample_blocks};

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
