/* Rounds a network's output to RGB pixels, and does a final pixel shuffle on the way.
 * If the pitch is no multiple of LANES, it reads up to a vector beyond the last row. */

#define CHUNK 32 /* source pixels */

/* Negative if any of the levels was. */
INLINE int32_t scatter(const Pixels *job, const int32_t *levels, i64 y, i64 left, i64 count, const int bytes, const int is_packed) {
    const i64 factor = is_packed ? 1 : job->factor, plane = factor * factor, pitch = is_packed ? 3 : job->pitch;
    int32_t all = 0;
    for (i64 dy = 0; dy < factor && y * factor + dy < job->target_rows; dy++) {
        char *row = job->target + (y * factor + dy) * job->target_columns * 3 * bytes;
        for (i64 dx = 0; dx < factor; dx++) {
            const int32_t *level = levels + dy * factor + dx;
            const i64 end = 3 * MIN((left + count) * factor, job->target_columns);
            for (i64 x = 3 * (left * factor + dx); x < end; x += 3 * factor, level += pitch) {
                UNROLL for (int colour = 0; colour < 3; colour++) {
                    all |= level[colour * plane];
                    if (bytes == 1) ((uint8_t *)row)[x + colour] = level[colour * plane];
                    else ((uint16_t *)row)[x + colour] = level[colour * plane];
                }
            }
        }
    }
    return all;
}

EXPORT void NAME(write_pixels)(Team *team) {
    Pixels *shared = team->job;
    const Pixels job = *shared;
    Worker worker = join(team, job.rows);
    const i64 pitch = job.pitch;
    const float peak = job.bytes == 1 ? 255 : 65535, gain = peak / (job.high - job.low);
    const float offset = 0.5f - job.low * gain;
    int32_t levels[CHUNK * pitch];
    for (i64 y; (y = take_task(&worker)) >= 0;) {
        for (i64 left = 0; left < job.columns; left += CHUNK) {
            const i64 count = MIN(CHUNK, job.columns - left);
            const float *in = job.values + (y * job.columns + left) * pitch;
            for (i64 i = 0; i < count * pitch; i += LANES) {
                const vec x = AT(in + i) * gain + offset;
                const vec within = choose(x > 0.0f, choose(x < peak, x, splat(peak)), (vec){0});
                *(ivec *)(levels + i) = __builtin_convertvector(within, ivec) | (x - x != 0.0f);
            }
            const int32_t all = job.bytes == 2 ? scatter(&job, levels, y, left, count, 2, 0)
                                : pitch == 3   ? scatter(&job, levels, y, left, count, 1, 1)
                                               : scatter(&job, levels, y, left, count, 1, 0);
            if (all < 0) __atomic_store_n(&shared->not_finite, 1, __ATOMIC_RELAXED);
        }
    }
}
