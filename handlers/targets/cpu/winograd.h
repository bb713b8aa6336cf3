/* Winograd convolution: n×n points give an m×m tile, for a kernel of n - m + 1.
 *
 * The points are 0, h pairs ±p, and infinity. The pairs share their even and odd parts, which
 * halves the transforms. winograd.py makes the coefficients and transforms the weights.
 *
 * The input is transformed downwards first, which reads each row in order, and serves both tiles
 * that share a column.
 *
 * The transformed tiles lie as [tile][block of channels][point + 1][channel in block]. Each point's
 * product goes one slot down, over a point that is finished with, which halves the cache that a
 * task needs.
 */

#define MOST_POINTS 12
#define LEVEL_ROWS 4 /* of points, which are rounded while they are in the nearest cache */
#define AHEAD 256    /* floats along a row of the input */

/* Coefficients: h for the two ends, then for each pair p and its h - 1 factors. */
INLINE void forward(const float *coefficient, const vec *d, float *out, i64 out_stride, const int n) {
    const int h = n / 2 - 1;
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
                     i64 out_stride, i64 valid, vec bias, const float *slope, const int n, const int m) {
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
    if (slope) UNROLL for (int i = 0; i < m; i++) y[i] = rectify(y[i], AT(slope));
    UNROLL for (int i = 0; i < m; i++)
        if (i < valid) AT(out + i * out_stride) = y[i];
}

INLINE i64 channel_offset(const Fused *job, i64 c) { return c / BLOCK * job->block_stride + c % BLOCK; }

/* Transforms `count` columns downwards, into [vector of channels][column][point][lane]. */
INLINE void transform_down(const float *coefficient, const float *const *rows, const i64 *columns, i64 count,
                           i64 floats, const float *const *vectors, float *out, const int n) {
    const float *scale = vectors ? vectors[0] : 0, *shift = vectors ? vectors[1] : 0, *slope = vectors ? vectors[2] : 0;
    if (vectors && !scale) __builtin_unreachable();
    for (i64 x = 0; x < count; x++, out += n * LANES) {
        for (i64 c = 0; c < floats; c += LANES) {
            vec d[MOST_POINTS];
            UNROLL for (int i = 0; i < n; i++) d[i] = prepared(rows[i] + columns[x], c, scale, shift, slope);
            if (c % BLOCK == 0) UNROLL for (int i = 0; i < n; i++) __builtin_prefetch(rows[i] + columns[x] + c + AHEAD);
            forward(coefficient, d, out + c * n * n, LANES, n);
        }
    }
}

/* Whether each of these pixels is one that the source holds: no zero padding, and no blend. */
INLINE int lies_in_place(const Fused *job, i64 index, Area area, const float **rows, i64 *columns, const int n) {
    const Source *source = job->sources + index;
    for (int i = 0; i < n; i++)
        if (!(rows[i] = row_at(job, index, row_tap(source, area.top + i).first))) return 0;
    for (i64 x = 0; x < area.columns; x++)
        if ((columns[x] = column_tap(source, area.left + x).first) < 0) return 0;
    return !source->blend;
}

/* Reads the sources where they lie if it can, and otherwise through the patch. */
INLINE void transform_columns(const Fused *job, Task *task, const float *coefficient, Area area, float *out, const int n) {
    const float *rows[MOST_POINTS];
    i64 columns[MOST_POINTS], done = 0;
    for (; job->reads_in_place && done < job->convolved_count; done++) {
        const Source *source = job->sources + done;
        float *own = out + source->place * n * n;
        if (!lies_in_place(job, done, area, rows, columns, n)) break;
        if (source->vectors < 0) transform_down(coefficient, rows, columns, area.columns, source->floats, 0, own, n);
        else transform_down(coefficient, rows, columns, area.columns, source->floats, job->vectors + source->vectors, own, n);
    }
    if (done == job->convolved_count) return;
    gather_patch(job, task->scratch, area);
    for (int i = 0; i < n; i++) {
        rows[i] = task->scratch + job->patch_at + i * job->patch_columns * job->patch_pitch;
        columns[i] = i * job->patch_pitch;
    }
    transform_down(coefficient, rows, columns, area.columns, job->pitch, 0, out, n);
}

/* One row of a tile's points. The columns that the next tile shares move to the front. */
INLINE void transform_across(const Fused *job, const float *coefficient, float *in, float *out,
                             const int n, const int m, const int as_pixels) {
    for (i64 c = 0; c < job->pitch; c += LANES, in += n * n * LANES) {
        vec d[MOST_POINTS];
        UNROLL for (int i = 0; i < n; i++) d[i] = AT(in + i * n * LANES);
        UNROLL for (int i = m; i < n; i++) AT(in + (i - m) * n * LANES) = d[i];
        if (as_pixels) forward(coefficient, d, out + c, job->patch_pitch, n);
        else forward(coefficient, d, out + channel_offset(job, c), BLOCK, n);
    }
}

/* `count` tiles side by side, which become the task's tiles from `first` on. */
INLINE void transform_in(const Fused *job, Task *task, i64 y, i64 x, i64 first, i64 count, const int n, const int m) {
    float *half_way = task->scratch + job->half_way_at, *points = task->scratch + job->points_at;
    float coefficient[MOST_POINTS * MOST_POINTS / 4];
    memcpy(coefficient, job->transform, (n / 2 - 1) * (n / 2) * sizeof(float));
    for (i64 t = first, known = 0; t < first + count; t++, x += m, known = n - m) {
        float *slots = task->scratch + job->tiles_at + t * job->tile_stride + BLOCK;
        float *steps = task->scratch + job->steps_at + t * n * n;
        transform_columns(job, task, coefficient, (Area){y, n, x + known, n - known}, half_way + known * n * LANES, n);
        if (n > 8 || !job->matrix.steps) {
            for (int row = 0; row < n; row++)
                transform_across(job, coefficient, half_way + row * LANES, slots + row * n * BLOCK, n, m, 0);
            continue;
        }
        for (int row = 0; row < n; row += LEVEL_ROWS) {
            for (int i = 0; i < LEVEL_ROWS; i++)
                transform_across(job, coefficient, half_way + (row + i) * LANES, points + i * n * job->patch_pitch, n, m, 1);
            measure_norms(points, job->patch_pitch, LEVEL_ROWS * n, job->matrix.channels, steps + row * n);
            to_levels(points, job->patch_pitch, LEVEL_ROWS * n, job->matrix.channels, steps + row * n,
                      slots + row * n * BLOCK, BLOCK, job->block_stride);
        }
    }
}

INLINE void transform_out(const Fused *job, const float *tile, Rows out, i64 rows, i64 columns,
                          const int n, const int m) {
    float half_way[MOST_POINTS * MOST_POINTS * LANES] __attribute__((aligned(64)));
    float power[MOST_POINTS * MOST_POINTS / 2];
    memcpy(power, job->transform + (n / 2 - 1) * (n / 2), (n / 2 - 1) * m * sizeof(float));
    const float *slope = job->slope < 0 ? 0 : job->vectors[job->slope];
    for (i64 c = 0; c < job->matrix.pitch; c += LANES) {
        const float *slots = tile + channel_offset(job, c);
        for (int x = 0; x < n; x++)
            backward(power, slots + x * BLOCK, n * BLOCK, half_way + x * LANES, n * LANES, m, (vec){0}, 0, n, m);
        const vec bias = AT(job->matrix.bias + c);
        for (int y = 0; y < rows; y++)
            backward(power, half_way + y * n * LANES, LANES, out.first + y * out.down + c,
                     out.across, columns, bias, slope ? slope + c : 0, n, m);
    }
}

/* A task is `task_columns` tiles in reading order, and may run on into the next row of tiles. */
INLINE void tiles_task(const Fused *job, Task *task, const int n, const int m) {
    const i64 across = (job->width + m - 1) / m, all = across * ((job->height + m - 1) / m);
    const i64 first = task->index * job->task_columns, count = MIN(job->task_columns, all - first);
    const i64 stride = job->tile_stride;
    float *tiles = task->scratch + job->tiles_at;

    for (i64 t = 0, run; t < count; t += run) {
        const i64 y = job->top + (first + t) / across * m, x = (first + t) % across;
        run = MIN(count - t, across - x);
        transform_in(job, task, y, x * m, t, run, n, m);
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

static void winograd_task(const Fused *job, Task *task) {
    if (job->points == 8) tiles_task(job, task, 8, 6);
    else if (job->points == 10) tiles_task(job, task, 10, 6);
    else if (job->tile == 6) tiles_task(job, task, 12, 6);
    else tiles_task(job, task, 12, 4);
}
