/* Winograd convolution: n×n points give an m×m tile, for a kernel of n - m + 1.
 *
 * The points are 0, h pairs ±p, and infinity. The pairs share their even and odd parts, which
 * halves the transforms. winograd.py makes the coefficients and transforms the weights.
 *
 * The transformed tiles lie as [tile][block of channels][point + 1][channel in block], so both
 * transforms walk memory in order. Each point's product goes one slot down, over a point that is
 * finished with, which halves the cache that a task needs.
 */

#define MOST_POINTS 12
#define PATCH_TILES 3

/* Coefficients: h for the two ends, then for each pair p and its h - 1 factors. */
INLINE void forward(const float *coefficient, const float *in, i64 in_stride, float *out,
                    i64 out_stride, const int n) {
    const int h = n / 2 - 1;
    vec d[MOST_POINTS];
    UNROLL for (int i = 0; i < n; i++) d[i] = AT(in + i * in_stride);
    vec zero = d[n - 2], infinity = d[n - 1];
    UNROLL for (int j = 0; j < h; j++) {
        zero += d[2 * j] * coefficient[j];
        infinity += d[2 * j + 1] * coefficient[j];
    }
    AT(out) = zero;
    AT(out + (n - 1) * out_stride) = infinity;
    UNROLL for (int k = 0; k < h; k++) {
        const float *pair = coefficient + h * (k + 1);
        vec even = d[n - 2], odd = d[n - 3];
        UNROLL for (int j = 0; j < h - 1; j++) {
            even += d[2 * j + 2] * pair[j + 1];
            odd += d[2 * j + 1] * pair[j + 1];
        }
        AT(out + (2 * k + 1) * out_stride) = even + odd * pair[0];
        AT(out + (2 * k + 2) * out_stride) = even - odd * pair[0];
    }
}

/* Coefficients: for each pair, the powers 0 to m - 1 of its p. */
INLINE void backward(const float *power, const float *in, i64 in_stride, float *out,
                     i64 out_stride, i64 valid, const int n, const int m) {
    vec y[MOST_POINTS];
    y[0] = AT(in);
    UNROLL for (int k = 0; k < n / 2 - 1; k++) {
        vec plus = AT(in + (2 * k + 1) * in_stride), minus = AT(in + (2 * k + 2) * in_stride);
        vec even = plus + minus, odd = plus - minus;
        y[0] += even;
        UNROLL for (int i = 1; i < m; i++) {
            vec term = (i % 2 ? odd : even) * power[k * m + i];
            if (k) y[i] += term;
            else y[i] = term;
        }
    }
    y[m - 1] += AT(in + (n - 1) * in_stride);
    UNROLL for (int i = 0; i < m; i++)
        if (i < valid) AT(out + i * out_stride) = y[i];
}

INLINE i64 channel_offset(const Job *job, i64 c) { return c / BLOCK * job->block_stride + c % BLOCK; }

INLINE void transform_in(const Job *job, const float *patch, float *tile, const int n) {
    const i64 across = job->patch_pitch, down = job->patch_columns * across;
    float half_way[MOST_POINTS * MOST_POINTS * LANES] __attribute__((aligned(64)));
    float coefficient[MOST_POINTS * MOST_POINTS / 4];
    memcpy(coefficient, job->transform, (n / 2 - 1) * (n / 2) * sizeof(float));
    for (i64 c = 0; c < job->pitch; c += LANES) {
        float *slots = tile + channel_offset(job, c) + BLOCK;
        for (int y = 0; y < n; y++)
            forward(coefficient, patch + y * down + c, across, half_way + y * LANES, n * LANES, n);
        for (int x = 0; x < n; x++)
            forward(coefficient, half_way + x * n * LANES, LANES, slots + x * n * BLOCK, BLOCK, n);
    }
}

INLINE void transform_out(const Job *job, const float *tile, float *out, i64 rows, i64 columns,
                          const int n, const int m) {
    const i64 across = job->out_pitch, down = job->width * across;
    float half_way[MOST_POINTS * MOST_POINTS * LANES] __attribute__((aligned(64)));
    float power[MOST_POINTS * MOST_POINTS / 2];
    memcpy(power, job->transform + (n / 2 - 1) * (n / 2), (n / 2 - 1) * m * sizeof(float));
    for (i64 c = 0; c < across; c += LANES) {
        const float *slots = tile + channel_offset(job, c);
        for (int x = 0; x < n; x++)
            backward(power, slots + x * n * BLOCK, BLOCK, half_way + x * LANES, n * LANES, m, n, m);
        for (int y = 0; y < rows; y++)
            backward(power, half_way + y * n * LANES, LANES, out + y * down + c, across, columns, n, m);
    }
}

/* A task is `task_columns` tiles in reading order, and may run on into the next row of tiles. */
INLINE void tiles_task(const Job *job, i64 task, i64 next, float *sums, float *patch, float *spare,
                       const int n, const int m) {
    const i64 across = (job->width + m - 1) / m, all = across * ((job->height + m - 1) / m);
    const i64 first = task * job->task_columns, count = MIN(job->task_columns, all - first);
    const i64 blocks = (MAX(job->pitch, job->out_pitch) + BLOCK - 1) / BLOCK;
    const i64 tile_stride = (blocks | 1) * job->block_stride; /* odd, to spread over cache sets */
    float *tiles = patch + job->patch_floats;

    for (i64 t = 0, run; t < count; t += run) {
        const i64 y = (first + t) / across * m, x = (first + t) % across;
        run = MIN(MIN(PATCH_TILES, count - t), across - x);
        gather_patch(job, job->top + y, n, x * m, run * m + n - m, patch, spare);
        for (i64 i = 0; i < run; i++)
            transform_in(job, patch + i * m * job->patch_pitch, tiles + (t + i) * tile_stride, n);
    }
    Prefetch ahead;
    prefetch_reset(&ahead);
    for (i64 t = first, run; t < first + count; t += run) {
        run = MIN(first + count - t, across - t % across);
        prefetch_output(job, &ahead, t / across * m, m, t % across * m, run * m);
    }
    for (i64 t = next * job->task_columns, end = MIN(t + job->task_columns, all), run; t < end; t += run) {
        run = MIN(end - t, across - t % across);
        prefetch_source(job, &ahead, job->top + t / across * m, n, t % across * m, run * m + n - m);
    }
    ahead.lines_a_step = ahead.lines / (n * n * block_count(job, count)) + 2;
    for (i64 point = 0; point < n * n; point++) {
        float *slot = tiles + point * BLOCK;
        Operands at = {slot + BLOCK, slot, tile_stride, tile_stride, job->block_stride, &ahead};
        multiply(job, at, job->weights + point * job->depth * job->out_pitch, count);
    }
    for (i64 t = 0; t < count; t++) {
        const i64 y = (first + t) / across * m, x = (first + t) % across * m;
        const i64 rows = MIN(m, job->height - y), columns = MIN(m, job->width - x);
        transform_out(job, tiles + t * tile_stride, out_at(job, y, x), rows, columns, n, m);
        finish(job, sums, y, rows, x, columns);
    }
}

static void winograd_task(const Job *job, i64 task, i64 next, float *sums, float *patch, float *spare) {
    if (job->points == 8) tiles_task(job, task, next, sums, patch, spare, 8, 6);
    else if (job->points == 10) tiles_task(job, task, next, sums, patch, spare, 10, 6);
    else if (job->tile == 6) tiles_task(job, task, next, sums, patch, spare, 12, 6);
    else tiles_task(job, task, next, sums, patch, spare, 12, 4);
}
