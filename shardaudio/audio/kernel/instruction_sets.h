/* The kernels are built for several instruction sets, and one is chosen at run time. */
#ifndef SHARDAUDIO_INSTRUCTION_SETS_H
#define SHARDAUDIO_INSTRUCTION_SETS_H

#include "flac/flac.h"
#include "mp3/mp3.h"
#include "resample/resample.h"

enum { MAX_INSTRUCTION_SETS = 3 };

typedef struct {
    const char *name;
    const flac_kernels *flac;
    const mp3_kernels *mp3;
    const resample_kernels *resample;
} instruction_set;

/* Those that run on this processor, fastest first. Returns their count. */
size_t list_instruction_sets(instruction_set *found);

/* Computes the tables that the kernels read. Call it once, before any of them. */
void prepare_kernels(void);

#endif
