/* Tasks that cover a rectangle of output pixels: plain, depthwise, and no convolution at all. */

static void depthwise_row(const Job *job, const float *in, float *out, i64 columns) {
    const i64 pitch = job->pitch, stride = job->stride_x * job->patch_pitch, depth = job->depth;
    for (i64 x = 0; x < columns; x += 4, in += 4 * stride, out += 4 * pitch) {
        for (i64 c = 0; c < pitch; c += LANES) {
            vec sum[4] = {{0}};
            for (i64 k = 0; k < depth; k++) {
                const vec weight = AT(job->weights + c * depth + k * LANES);
                const float *tap = in + job->offsets[k] + c;
                UNROLL for (int p = 0; p < 4; p++) sum[p] += AT(tap + p * stride) * weight;
            }
            UNROLL for (int p = 0; p < 4; p++)
                if (x + p < columns) AT(out + p * pitch + c) = sum[p];
        }
    }
}

typedef struct {
    i64 top, rows, left, columns;
} Area;

INLINE Area output_area(const Job *job, i64 task) {
    const i64 across = (job->width + job->task_columns - 1) / job->task_columns;
    const i64 top = task / across * job->task_rows, left = task % across * job->task_columns;
    return (Area){top, MIN(job->task_rows, job->height - top), left, MIN(job->task_columns, job->width - left)};
}

INLINE Area area_under(const Job *job, Area out) {
    return (Area){
        (job->top + out.top) * job->stride_y,
        (out.rows - 1) * job->stride_y + (job->kernel_rows - 1) * job->dilation_y + 1,
        out.left * job->stride_x,
        (out.columns - 1) * job->stride_x + (job->kernel_columns - 1) * job->dilation_x + 1,
    };
}

static void rectangle_task(const Job *job, i64 task, i64 next, float *sums, float *patch, float *spare) {
    const Area area = output_area(job, task), under = area_under(job, area);
    const i64 top = area.top, rows = area.rows, left = area.left, columns = area.columns;
    if (job->method != COPY)
        gather_patch(job, under.top, under.rows, under.left, under.columns, patch, spare);
    Prefetch ahead;
    prefetch_reset(&ahead);
    if (job->method == DIRECT && next < job->task_count) {
        const Area later = output_area(job, next), read = area_under(job, later);
        prefetch_source(job, &ahead, read.top, read.rows, read.left, read.columns);
        prefetch_output(job, &ahead, later.top, later.rows, later.left, later.columns);
    }
    ahead.lines_a_step = ahead.lines / (rows * block_count(job, columns)) + 2;
    for (i64 y = 0; y < rows; y++) {
        const float *in = patch + y * job->stride_y * job->patch_columns * job->patch_pitch;
        float *out = out_at(job, top + y, left);
        if (job->method == COPY) {
            gather(job, job->top + top + y, left, columns, out, job->out_pitch, spare);
        } else if (job->method == DEPTHWISE) {
            depthwise_row(job, in, out, columns);
        } else {
            Operands at = {in, out, job->stride_x * job->patch_pitch, job->out_pitch, BLOCK, &ahead};
            multiply(job, at, job->weights, columns);
        }
        finish(job, sums, top + y, 1, left, columns);
    }
}
