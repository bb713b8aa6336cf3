/* Tasks that cover a rectangle of output pixels: plain, depthwise, and no convolution at all. */

static void depthwise_row(const Fused *job, const float *in, float *out, i64 out_stride, i64 columns) {
    const i64 stride = job->stride_x * job->patch_pitch, depth = job->matrix.depth;
    for (i64 x = 0; x < columns; x += PIXELS, in += PIXELS * stride, out += PIXELS * out_stride) {
        for (i64 c = 0; c < job->pitch; c += LANES) {
            const vec bias = AT(job->matrix.bias + c);
            vec sum[PIXELS] = {{0}};
            for (i64 k = 0; k < depth; k++) {
                const vec weight = AT(job->matrix.weights + c * depth + k * LANES);
                const float *tap = in + job->matrix.offsets[k] + c;
                UNROLL for (int p = 0; p < PIXELS; p++) sum[p] += AT(tap + p * stride) * weight;
            }
            UNROLL for (int p = 0; p < PIXELS; p++)
                if (x + p < columns) AT(out + p * out_stride + c) = sum[p] + bias;
        }
    }
}

/* The usual 3×3. Its weights stay in registers, and each input is read once for three outputs. */
static void depthwise_row_of_3(const Fused *job, const float *in, float *out, i64 out_stride, i64 columns) {
    const i64 across = job->patch_pitch, down = job->patch_columns * across;
    for (i64 c = 0; c < job->pitch; c += LANES) {
        const vec bias = AT(job->matrix.bias + c);
        vec w[9], nearly = {0}, begun = {0};
        UNROLL for (int k = 0; k < 9; k++) w[k] = AT(job->matrix.weights + c * 9 + k * LANES);
        const float *column = in + c;
        for (i64 x = -2; x < columns; x++, column += across) {
            const vec a = AT(column), b = AT(column + down), d = AT(column + 2 * down);
            if (x >= 0) AT(out + x * out_stride + c) = nearly + a * w[2] + b * w[5] + d * w[8];
            nearly = begun + a * w[1] + b * w[4] + d * w[7];
            begun = bias + a * w[0] + b * w[3] + d * w[6];
        }
    }
}

INLINE Area output_area(const Fused *job, i64 task) {
    const i64 across = (job->width + job->task_columns - 1) / job->task_columns;
    const i64 top = task / across * job->task_rows, left = task % across * job->task_columns;
    return (Area){top, MIN(job->task_rows, job->height - top), left, MIN(job->task_columns, job->width - left)};
}

INLINE Area area_under(const Fused *job, Area out) {
    return (Area){
        (job->top + out.top) * job->stride_y,
        (out.rows - 1) * job->stride_y + (job->kernel_rows - 1) * job->dilation_y + 1,
        out.left * job->stride_x,
        (out.columns - 1) * job->stride_x + (job->kernel_columns - 1) * job->dilation_x + 1,
    };
}

/* A sum runs over several pixels, so they share one step: that of the largest sum of norms. */
static float round_patch(const Fused *job, float *scratch, Area under) {
    const i64 pitch = job->patch_pitch, down = job->patch_columns * pitch, channels = job->matrix.channels;
    float *patch = scratch + job->patch_at, *steps = scratch + job->steps_at, most = 0;
    for (i64 y = 0; y < under.rows; y++) {
        measure_norms(patch + y * down, pitch, under.columns, channels, steps);
        for (i64 x = 0; x < under.columns; x++) most = MAX(most, steps[x]) + (steps[x] - steps[x]);
    }
    most *= job->kernel_rows * job->kernel_columns;
    for (i64 y = 0; y < under.rows; y++) {
        for (i64 x = 0; x < under.columns; x += LANES) AT(steps + x) = splat(most);
        to_levels(patch + y * down, pitch, under.columns, channels, steps, patch + y * down, pitch, BLOCK);
    }
    return steps[0];
}

static void convolve_batch(const Fused *job, Task *task, Area whole, Area batch, const float *step) {
    const i64 across = job->stride_x * job->patch_pitch;
    const i64 down = job->stride_y * job->patch_columns * job->patch_pitch;
    const float *in = task->scratch + job->patch_at + (batch.top - whole.top) * down + (batch.left - whole.left) * across;
    const int is_usual = job->kernel_rows == 3 && job->kernel_columns == 3 &&
                         job->stride_x * job->dilation_x * job->dilation_y == 1;
    Rows out = convolved_rows(job, task, batch);
    for (i64 y = 0; y < batch.rows; y++, in += down, out.first += out.down) {
        Operands at = {in, out.first, step, across, out.across, 0, BLOCK, &task->ahead, job->matrix.bias};
        if (job->method == DIRECT) multiply(&job->matrix, 0, at, batch.columns);
        else if (is_usual) depthwise_row_of_3(job, in, out.first, out.across, batch.columns);
        else depthwise_row(job, in, out.first, out.across, batch.columns);
    }
}

static void rectangle_task(const Fused *job, Task *task) {
    const Area area = output_area(job, task->index), under = area_under(job, area);
    float step = 0;
    if (job->method != NO_CONVOLUTION) gather_patch(job, task->scratch, under);
    if (job->matrix.steps) step = round_patch(job, task->scratch, under);
    i64 blocks = job->product_blocks * area.rows * area.columns / PIXELS;
    if (job->method == DIRECT) blocks += area.rows * block_count(&job->matrix, area.columns);
    if (blocks && task->next < job->task_count) {
        const Area later = output_area(job, task->next);
        prefetch_patch(job, &task->ahead, area_under(job, later));
        prefetch_program(job, &task->ahead, later);
    }
    prefetch_pace(&task->ahead, blocks);
    for (i64 y = 0; y < area.rows; y += job->batch_rows) {
        for (i64 x = 0; x < area.columns; x += job->batch_columns) {
            const Area batch = {area.top + y, MIN(job->batch_rows, area.rows - y), area.left + x,
                                MIN(job->batch_columns, area.columns - x)};
            if (job->method != NO_CONVOLUTION) convolve_batch(job, task, area, batch, &step);
            run_program(job, task, batch);
        }
    }
}
