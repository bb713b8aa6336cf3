/* The way out: bias, activation, a second operand and the next norm's sums, while still in cache. */

INLINE float *out_at(const Job *job, i64 y, i64 x) {
    return job->out + (y * job->width + x) * job->out_pitch;
}

static void apply_epilogue(const Job *job, i64 y, i64 left, i64 columns) {
    const float *bias = job->bias, *slope = job->out_slope;
    const i64 pitch = job->out_pitch, gated = job->sigmoid, combine = job->combine;
    const float *other = combine ? job->other_rows[y] + left * pitch : 0;
    float *out = out_at(job, y, left);
    for (i64 pixel = 0; pixel < columns * pitch; pixel += pitch) {
        for (i64 c = 0; c < pitch; c += LANES) {
            vec x = AT(out + pixel + c) + AT(bias + c);
            if (slope) x = rectify(x, AT(slope + c));
            if (gated) x = sigmoid(x);
            if (combine == ADD) x += AT(other + pixel + c);
            if (combine == MULTIPLY) x *= AT(other + pixel + c);
            AT(out + pixel + c) = x;
        }
    }
}

/* Distances from the task's first pixel: plain fp32 squares would drown a flat image's variance. */
static void add_to_sums(const Job *job, float *sums, const float *out, i64 columns) {
    const i64 pitch = job->out_pitch;
    float *pivot = sums + SUMS_HEADER, *plain = pivot + pitch, *squared = plain + pitch;
    if (sums[0] == 0) {
        memcpy(pivot, out, pitch * sizeof(float));
        clear(plain, 2 * pitch);
    }
    sums[0] += columns;
    for (i64 start = 0; start < columns; start += 8) {
        const i64 end = MIN(start + 8, columns);
        for (i64 c = 0; c < pitch; c += LANES) {
            vec centre = AT(pivot + c), sum = {0}, squares = {0};
            for (i64 x = start; x < end; x++) {
                vec distance = AT(out + x * pitch + c) - centre;
                sum += distance;
                squares += distance * distance;
            }
            AT(plain + c) += sum;
            AT(squared + c) += squares;
        }
    }
}

static void finish(const Job *job, float *sums, i64 top, i64 rows, i64 left, i64 columns) {
    for (i64 y = top; y < top + rows; y++) {
        if (job->bias) apply_epilogue(job, y, left, columns);
        if (sums) add_to_sums(job, sums, out_at(job, y, left), columns);
    }
}
