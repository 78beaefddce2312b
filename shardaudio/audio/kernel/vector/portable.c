/* The vector kernels in what every processor has: NEON on Arm, and SSE2 on x86. */
#include "../mp3/mp3.h"
#include "../resample/resample.h"

#ifndef PORTABLE_WIDTH /* The fuzzer chooses another. */
#define PORTABLE_WIDTH 4
#endif
#define WIDTH PORTABLE_WIDTH
#include "kernels.h"

const mp3_kernels mp3_portable = {WIDTH, synthesise};
const resample_kernels resample_portable = {WIDTH, resample_blocks};
