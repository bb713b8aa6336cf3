/* All kernels for one instruction set. The including file defines LANES, PANEL and NAME. */

#include "vector.h"

#include "gather.h"
#include "finish.h"
#include "prefetch.h"
#include "multiply.h"
#include "direct.h"
#include "winograd.h"
#include "packing.h"
#include "pixels.h"

EXPORT const i64 NAME(geometry)[] = {LANES, PANEL_FLOATS};

/* Every thread calls this with the same job. */
EXPORT void NAME(convolve)(Job *job) {
    float *spare = job->scratch + TAKE(job->next_thread) * job->scratch_floats;
    float *patch = spare + (2 * job->pitch + BLOCK - 1) / BLOCK * BLOCK;
    const Job own = *job; /* the shared one's cache line changes with every task taken */
    for (i64 task = TAKE(job->next_task), next; task < own.task_count; task = next) {
        next = TAKE(job->next_task);
        float *sums = own.partials ? own.partials + task * (SUMS_HEADER + 3 * own.out_pitch) : 0;
        if (sums) sums[0] = 0;
        if (own.method == WINOGRAD) winograd_task(&own, task, next, sums, patch, spare);
        else rectangle_task(&own, task, next, sums, patch, spare);
    }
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
