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
                     i64 out_stride, i64 valid, vec bias, const int n, const int m) {
    vec y[MOST_POINTS];
    UNROLL for (int i = 0; i < m; i++) y[i] = bias;
    y[0] += AT(in);
    UNROLL for (int k = 0; k < n / 2 - 1; k++) {
        vec plus = AT(in + (2 * k + 1) * in_stride), minus = AT(in + (2 * k + 2) * in_stride);
        vec even = plus + minus, odd = plus - minus;
        y[0] += even;
        UNROLL for (int i = 1; i < m; i++) y[i] += (i % 2 ? odd : even) * power[k * m + i];
    }
    y[m - 1] += AT(in + (n - 1) * in_stride);
    UNROLL for (int i = 0; i < m; i++)
        if (i < valid) AT(out + i * out_stride) = y[i];
}

INLINE i64 channel_offset(const Job *job, i64 c) { return c / BLOCK * job->block_stride + c % BLOCK; }

/* The tile's points for `floats` channels, which go to `place` and on. */
INLINE void transform_in(const Job *job, const float *const *rows, i64 across, i64 floats, i64 place,
                         float *out, const int n, const int as_rows) {
    float half_way[MOST_POINTS * MOST_POINTS * LANES] __attribute__((aligned(64)));
    float coefficient[MOST_POINTS * MOST_POINTS / 4];
    memcpy(coefficient, job->transform, (n / 2 - 1) * (n / 2) * sizeof(float));
    const i64 step = as_rows ? job->patch_pitch : BLOCK;
    for (i64 c = 0; c < floats; c += LANES) {
        float *slots = out + (as_rows ? place + c : channel_offset(job, place + c) + BLOCK);
        for (int y = 0; y < n; y++)
            forward(coefficient, rows[y] + c, across, half_way + y * LANES, n * LANES, n);
        for (int x = 0; x < n; x++)
            forward(coefficient, half_way + x * n * LANES, LANES, slots + x * n * step, step, n);
    }
}

/* Whether the source holds these pixels one after the other, with nothing to be done to them. */
INLINE int lies_in_place(const Job *job, i64 source, i64 y, i64 x, const float **rows, const int n) {
    const Source *own = job->sources + source;
    const i64 first = column_tap(own, x).first;
    if (first < 0 || column_tap(own, x + n - 1).first != first + (n - 1) * own->pitch) return 0;
    for (int i = 0; i < n; i++) {
        if (!(rows[i] = row_at(job, source, row_tap(own, y + i).first))) return 0;
        rows[i] += first;
    }
    return 1;
}

INLINE void transform_run(const Job *job, Task *task, i64 y, i64 x, i64 first, i64 count,
                          const int n, const int m, const int in_levels) {
    float *patch = task->scratch + job->patch_at, *points = task->scratch + job->points_at;
    const float *rows[MOST_POINTS];
    for (i64 t = 0, gathered = -1; t < count; t++) {
        float *tile = task->scratch + job->tiles_at + (first + t) * job->tile_stride;
        float *out = in_levels ? points : tile;
        i64 done = 0;
        for (; job->reads_in_place && done < job->convolved_count; done++) {
            const Source *source = job->sources + done;
            if (!lies_in_place(job, done, y, x + t * m, rows, n)) break;
            transform_in(job, rows, source->pitch, source->floats, source->place, out, n, in_levels);
        }
        if (done < job->convolved_count) {
            if (gathered < 0 || job->reads_in_place) {
                const i64 tiles = job->reads_in_place ? 1 : count;
                gather_patch(job, task->scratch, (Area){y, n, x + t * m, tiles * m + n - m});
                gathered = t;
            }
            for (int i = 0; i < n; i++)
                rows[i] = patch + (i * job->patch_columns + (t - gathered) * m) * job->patch_pitch;
            transform_in(job, rows, job->patch_pitch, job->pitch, 0, out, n, in_levels);
        }
        if (in_levels) {
            float *steps = task->scratch + job->steps_at + (first + t) * n * n;
            measure_norms(points, job->patch_pitch, n * n, job->matrix.channels, steps);
            to_levels(points, job->patch_pitch, n * n, job->matrix.channels, steps, tile + BLOCK,
                      BLOCK, job->block_stride);
        }
    }
}

INLINE void transform_out(const Job *job, const float *tile, Rows out, i64 rows, i64 columns,
                          const int n, const int m) {
    float half_way[MOST_POINTS * MOST_POINTS * LANES] __attribute__((aligned(64)));
    float power[MOST_POINTS * MOST_POINTS / 2];
    memcpy(power, job->transform + (n / 2 - 1) * (n / 2), (n / 2 - 1) * m * sizeof(float));
    for (i64 c = 0; c < job->matrix.pitch; c += LANES) {
        const float *slots = tile + channel_offset(job, c);
        for (int x = 0; x < n; x++)
            backward(power, slots + x * n * BLOCK, BLOCK, half_way + x * LANES, n * LANES, m, (vec){0}, n, m);
        for (int y = 0; y < rows; y++)
            backward(power, half_way + y * n * LANES, LANES, out.first + y * out.down + c,
                     out.across, columns, AT(job->matrix.bias + c), n, m);
    }
}

/* A task is `task_columns` tiles in reading order, and may run on into the next row of tiles. */
INLINE void tiles_task(const Job *job, Task *task, const int n, const int m) {
    const i64 across = (job->width + m - 1) / m, all = across * ((job->height + m - 1) / m);
    const i64 first = task->index * job->task_columns, count = MIN(job->task_columns, all - first);
    const i64 stride = job->tile_stride;
    float *tiles = task->scratch + job->tiles_at;

    for (i64 t = 0, run; t < count; t += run) {
        const i64 y = job->top + (first + t) / across * m, x = (first + t) % across;
        run = MIN(MIN(PATCH_TILES, count - t), across - x);
        if (n <= 8 && job->matrix.steps) transform_run(job, task, y, x * m, t, run, n, m, 1);
        else transform_run(job, task, y, x * m, t, run, n, m, 0);
    }
    for (i64 t = first, run; t < first + count; t += run) {
        run = MIN(first + count - t, across - t % across);
        prefetch_program(job, &task->ahead, (Area){t / across * m, m, t % across * m, run * m});
    }
    for (i64 t = task->next * job->task_columns, end = MIN(t + job->task_columns, all), run; t < end; t += run) {
        run = MIN(end - t, across - t % across);
        prefetch_patch(job, &task->ahead, (Area){job->top + t / across * m, n, t % across * m, run * m + n - m});
    }
    prefetch_pace(&task->ahead, n * n * block_count(&job->matrix, count));
    for (i64 point = 0; point < n * n; point++) {
        float *slot = tiles + point * BLOCK, *steps = task->scratch + job->steps_at + point;
        Operands at = {slot + BLOCK, slot, steps, stride, stride, n * n, job->block_stride, &task->ahead};
        multiply(&job->matrix, point, at, count);
    }
    for (i64 t = 0; t < count; t++) {
        const i64 y = (first + t) / across * m, x = (first + t) % across * m;
        const Area area = {y, MIN(m, job->height - y), x, MIN(m, job->width - x)};
        const Rows out = convolved_rows(job, task, area);
        transform_out(job, tiles + t * stride, out, area.rows, area.columns, n, m);
        run_program(job, task, area);
    }
}

static void winograd_task(const Job *job, Task *task) {
    if (job->points == 8) tiles_task(job, task, 8, 6);
    else if (job->points == 10) tiles_task(job, task, 10, 6);
    else if (job->tile == 6) tiles_task(job, task, 12, 6);
    else tiles_task(job, task, 12, 4);
}
