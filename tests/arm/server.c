/* Runs the kernels for another process, which may be on another architecture. run.py builds it.
 *
 * A request is a count of buffers, and each buffer after its size. The first holds 64-bit numbers:
 * a function's number and its arguments. The reply is the same buffers, as the function left them.
 */
#include <stdio.h>
#include <stdlib.h>

#include "../../shardaudio/audio/kernel/instruction_sets.h"
#include "../../shardaudio/audio/kernel/ogg.h"
#include "../../shardaudio/audio/kernel/pcm.h"
#include "../../shardaudio/audio/kernel/tar.h"

typedef struct {
    void *data;
    size_t size;
} buffer;

static instruction_set set;

static void decode_flac(int64_t *n, buffer *b, size_t count) {
    flac_job *jobs = calloc(count / 2 + 1, sizeof *jobs);
    for (size_t i = 0; i < count / 2; i++) {
        const int64_t *a = n + 1 + 8 * i;
        jobs[i] = (flac_job){b[2 * i].data,
                             b[2 * i].size,
                             {a[0], a[1], a[2], a[3]},
                             {a[7] ? b[2 * i + 1].data : NULL, a[6], a[5], a[6], a[7] == 'f'},
                             {0, a[4]}};
    }
    flac_decode(set.flac, jobs, count / 2, n[0]);
    for (size_t i = 0; i < count / 2; i++) {
        n[3 * i] = jobs[i].status;
        n[3 * i + 1] = jobs[i].cursor.offset;
        n[3 * i + 2] = jobs[i].cursor.sample;
    }
    free(jobs);
}

static void walk_mp3(int64_t *n, buffer *b, size_t count) {
    n[0] = mp3_walk(b[0].data, b[0].size, n[0], b[1].data, n[1], b[2].data, b[2].size / 8);
}

static void decode_mp3(int64_t *n, buffer *b, size_t count) {
    mp3_job job = {b[0].data, b[0].size, b[1].data, b[1].size / 8 - 1, n[0], n[1],
                   n[3],      b[2].data, n[3],      n[2] < n[0]};
    n[0] = mp3_decode(set.mp3, &job);
    n[1] = job.frame;
}

/* Without samples, it only says whether there is a plan. */
static void plan_and_resample(int64_t *n, buffer *b, size_t count) {
    const resample_sizes sizes = {n[0], n[1], n[2], n[3]};
    if (!(n[0] = resample_can_plan(sizes, b[0].size / 4)) || count == 1)
        return;
    resample_plan *plan = resample_new_plan(sizes, b[0].data, b[0].size / 4);
    for (int64_t i = 0; i < n[6]; i++) {
        resample_source source = {(float *)b[1].data + i * n[5], n[4] / n[6], n[5], n[5]};
        resample(set.resample, plan, &source, (float *)b[2].data + i * n[7], n[7]);
    }
    resample_free_plan(plan);
}

static void convert_pcm16(int64_t *n, buffer *b, size_t count) {
    pcm16_to_float(b[0].data, b[0].size / 2, b[1].data);
}

static void scan_ogg(int64_t *n, buffer *b, size_t count) {
    ogg_index index = {0, 0, b[1].data, b[2].data};
    n[0] = ogg_scan(b[0].data, b[0].size, &index);
    n[1] = index.page_count * sizeof *index.pages;
    n[2] = index.packet_count * sizeof *index.heads;
}

static void read_tar_header(int64_t *n, buffer *b, size_t count) {
    tar_header header = {0};
    n[0] = tar_read_header(b[0].data, n[0], &header);
    n[1] = header.path_length, n[2] = header.kind, n[3] = header.size;
    memcpy(b[0].data, header.path, header.path_length);
}

static void (*const functions[])(int64_t *, buffer *, size_t) = {
    decode_flac, walk_mp3, decode_mp3, plan_and_resample, convert_pcm16, scan_ogg, read_tar_header};

int main(void) {
    instruction_set found[MAX_INSTRUCTION_SETS];
    set = found[list_instruction_sets(found) - 1];
    prepare_kernels();
    for (size_t count; fread(&count, 8, 1, stdin);) {
        buffer *b = calloc(count, sizeof *b);
        for (size_t i = 0; i < count; i++) {
            if (!fread(&b[i].size, 8, 1, stdin) || !(b[i].data = malloc(b[i].size + 1)) ||
                fread(b[i].data, 1, b[i].size, stdin) != b[i].size)
                return 1;
        }
        int64_t *numbers = b[0].data;
        functions[numbers[0]](numbers + 1, b + 1, count - 1);
        for (size_t i = 0; i < count; i++) {
            fwrite(b[i].data, 1, b[i].size, stdout);
            free(b[i].data);
        }
        fflush(stdout);
        free(b);
    }
}
