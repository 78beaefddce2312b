#include "instruction_sets.h"

#include <math.h>

#include "vector/roots.h"

root unit_roots[MAX_ROOT_ORDER + 1][MAX_ROOT_POWER + 1];

extern const mp3_kernels mp3_portable, mp3_avx2, mp3_avx512;
extern const resample_kernels resample_portable, resample_avx2, resample_avx512;

size_t list_instruction_sets(instruction_set *found) {
    size_t count = 0;
#ifdef IS_X86
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    /* These leave out the processors before Ice Lake, which slow their clock for AVX-512. */
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd") &&
                      __builtin_cpu_supports("avx512vbmi2") && __builtin_cpu_supports("avx512vnni");
    if (has_avx512)
        found[count++] = (instruction_set){"avx512", &flac_avx512, &mp3_avx512, &resample_avx512};
    if (has_avx2)
        found[count++] = (instruction_set){"avx2", &flac_avx2, &mp3_avx2, &resample_avx2};
#endif
    found[count++] =
        (instruction_set){"portable", &flac_portable, &mp3_portable, &resample_portable};
    return count;
}

void prepare_kernels(void) {
    for (int order = 1; order <= MAX_ROOT_ORDER; order++) {
        for (int power = 0; power <= MAX_ROOT_POWER; power++) {
            double angle = -2 * PI * power / order;
            unit_roots[order][power] = (root){(float)cos(angle), (float)sin(angle)};
        }
    }
    mp3_prepare();
}
