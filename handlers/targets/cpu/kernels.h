/* All kernels for one instruction set. The including file defines LANES, PANEL and NAME. */

#include "vector.h"

#include "team.h"
#include "prologue.h"
#include "prefetch.h"
#include "multiply.h"
#include "levels.h"
#include "epilogue.h"
#include "direct.h"
#include "winograd.h"
#include "attention.h"
#include "pooling.h"
#include "packing.h"
#include "pixels.h"

EXPORT const i64 NAME(geometry)[] = {LANES, PANEL_FLOATS};

EXPORT void NAME(convolve)(Team *team) {
    const Fused job = *(Fused *)team->job;
    const uint64_t mode = set_float_mode(0, 1);
    Worker worker = join(team, job.task_count);
    Task task;
    task.scratch = job.scratch + worker.seat * job.scratch_floats;
    while ((task.index = take_task(&worker)) >= 0) {
        task.next = likely_next(&worker, task.index);
        task.sums = job.partials ? job.partials + task.index * (SUMS_HEADER + 3 * job.out_pitch) : 0;
        if (task.sums) task.sums[0] = 0;
        prefetch_reset(&task.ahead);
        if (job.method == WINOGRAD) winograd_task(&job, &task);
        else rectangle_task(&job, &task);
    }
    set_float_mode(mode, 0);
}

/* Adds a job's sums to a `RunningMoments` of `seen` pixels. They go in the tasks' own order, so
 * that the threads' timing changes nothing. */
EXPORT void NAME(merge_sums)(const Fused *job, i64 seen, i64 channels, double *table) {
    const i64 pitch = job->out_pitch;
    double *restrict mean = table, *restrict squares = table + channels;
    for (i64 task = 0; task < job->task_count; task++) {
        const float *sums = job->partials + task * (SUMS_HEADER + 3 * pitch);
        const float *pivot = sums + SUMS_HEADER, *plain = pivot + pitch, *squared = plain + pitch;
        const double count = sums[0], share = count / (seen + count), each = 1 / count;
        for (i64 c = 0; c < channels; c++) {
            const double offset = plain[c] * each, gap = pivot[c] + offset - mean[c];
            squares[c] += squared[c] - offset * plain[c] + gap * gap * (seen * share);
            mean[c] += gap * share;
        }
        seen += count;
    }
    for (i64 c = 0; c < channels; c++)
        if (squares[c] < 0) squares[c] = 0;
}

/* Chains of multiply-adds that never leave the registers: the CPU's peak. Returns their FLOPs. */
EXPORT double NAME(peak)(i64 rounds, float *sink) {
    vec sum[PIXELS * PANEL], factor = splat(sink[0]), term = splat(sink[1]);
    UNROLL for (int i = 0; i < PIXELS * PANEL; i++) sum[i] = splat(i);
    for (i64 round = 0; round < rounds; round++) {
        UNROLL for (int i = 0; i < PIXELS * PANEL; i++) sum[i] = sum[i] * factor + term;
    }
    UNROLL for (int i = 0; i < PIXELS * PANEL; i++) sink[2] += sum[i][0] + sum[i][LANES - 1];
    return 2.0 * LANES * PIXELS * PANEL * rounds;
}
