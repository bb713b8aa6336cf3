/* Runs the layers that see one pixel at a time, on a batch of pixels that stays in the cache. */

typedef struct {
    i64 index, next;
    float *scratch, *sums;
    Prefetch ahead;
} Task;

typedef struct {
    float *first;
    i64 across, down;
} Rows;

INLINE float *out_at(const Fused *job, i64 y, i64 x) {
    return job->out + (y * job->width + x) * job->out_pitch;
}

/* The operand's first pixel in row `y` of the area. */
INLINE float *locate(const Fused *job, const Task *task, const Operand *operand, Area area, i64 y) {
    if (operand->place == REGISTER) return task->scratch + operand->offset + y * area.columns * operand->stride;
    if (operand->place == VECTOR) return (float *)job->vectors[operand->index];
    if (operand->place == OUTPUT) return out_at(job, area.top + y, area.left);
    const Source *source = job->sources + operand->index;
    const float *row = row_at(job, operand->index, source->row_taps[job->top + area.top + y].first);
    return (float *)row + source->column_taps[area.left].first + operand->offset;
}

INLINE Rows convolved_rows(const Fused *job, const Task *task, Area area) {
    const i64 across = job->convolved.stride;
    const i64 down = across * (job->convolved.place == OUTPUT ? job->width : area.columns);
    return (Rows){locate(job, task, &job->convolved, area, 0), across, down};
}

INLINE float sum_along(const float *pixel, i64 last, ivec tail, const int squared) {
    vec sum = masked(AT(pixel + last), tail);
    if (squared) sum *= sum;
    for (i64 c = 0; c < last; c += LANES) {
        const vec x = AT(pixel + c);
        if (squared) sum += x * x;
        else sum += x;
    }
    return sum_of(sum);
}

/* A norm over each pixel's channels, in sweeps so that no pixel waits for the one before. */
static void normalise(const float *in, i64 in_stride, float *out, i64 out_stride, i64 count,
                      i64 channels, const float *scale, const float *shift, float epsilon) {
    const i64 last = whole_vectors(channels) - LANES;
    const ivec tail = first_lanes(channels - last);
    const float share = 1.0f / channels;
    float means[whole_vectors(count)], gains[whole_vectors(count)];
    AT(gains + whole_vectors(count) - LANES) = (vec){0};
    for (i64 first = 0, at[4]; first < count; first += 4) {
        /* Distances from the first channel, or a large mean would drown the variance. */
        vec pivots[4], sums[4], squares[4];
        four_pixels(first, count, at);
        UNROLL for (int p = 0; p < 4; p++) {
            pivots[p] = splat(in[at[p] * in_stride]);
            sums[p] = masked(AT(in + at[p] * in_stride + last) - pivots[p], tail);
            squares[p] = sums[p] * sums[p];
        }
        for (i64 c = 0; c < last; c += LANES) {
            UNROLL for (int p = 0; p < 4; p++) {
                const vec x = AT(in + at[p] * in_stride + c) - pivots[p];
                sums[p] += x, squares[p] += x * x;
            }
        }
        const quad mean = sums_of(sums) * share;
        *(quad *)(means + first) = mean + (quad){pivots[0][0], pivots[1][0], pivots[2][0], pivots[3][0]};
        *(quad *)(gains + first) = sums_of(squares) * share - mean * mean;
    }
    for (i64 p = 0; p < count; p += LANES)
        AT(gains + p) = 1.0f / square_root(at_least(AT(gains + p), (vec){0}) + epsilon);
    for (i64 p = 0; p < count; p++, in += in_stride, out += out_stride) {
        const vec mean = splat(means[p]), gain = splat(gains[p]);
        for (i64 c = 0; c <= last; c += LANES)
            AT(out + c) = (AT(in + c) - mean) * gain * AT(scale + c) + AT(shift + c);
    }
}

#define EACH(result)                                                                  \
    for (; count--; to += s.to, a += s.a, b += s.b, d += s.d)                         \
        for (i64 c = 0; c < channels; c += LANES) {                                   \
            const vec x = AT(a + c);                                                  \
            AT(to + c) = (result);                                                    \
        }                                                                             \
    return
#define EACH_PAIR(result)                                                             \
    if (step->spreads) { EACH(({ const vec y = splat(*b); result; })); }              \
    EACH(({ const vec y = AT(b + c); result; }))

static void execute(const Instruction *step, i64 count, float *to, const float *a, const float *b,
                    const float *shift, const float *d) {
    const struct { i64 to, a, b, d; } s = {step->to.stride, step->a.stride, step->b.stride, step->d.stride};
    const i64 channels = step->channels, last = whole_vectors(channels) - LANES;
    switch (step->operation) {
    case COPY: EACH_PAIR(((void)x, y));
    case AFFINE: EACH(x * AT(b + c) + AT(shift + c));
    case AFFINE_RECTIFY: EACH(rectify(x * AT(b + c) + AT(shift + c), AT(d + c)));
    case AFFINE_ADD: EACH(x * AT(b + c) + AT(shift + c) + AT(d + c));
    case RECTIFY: EACH(rectify(x, AT(b + c)));
    case ADD: EACH_PAIR(x + y);
    case SUB: EACH_PAIR(x - y);
    case MUL: EACH_PAIR(x * y);
    case DIV: EACH_PAIR(x / y);
    case MINIMUM: EACH_PAIR(at_most(x, y));
    case MAXIMUM: EACH_PAIR(at_least(x, y));
    case SIGMOID: EACH(sigmoid(x));
    case SILU: EACH(x * sigmoid(x));
    case MISH: EACH(mish(x));
    case TANH: EACH(2.0f * sigmoid(x + x) - 1.0f);
    case GELU: EACH(gelu(x));
    case EXP: EACH(exponential(x));
    case SQRT: EACH(square_root(x));
    case RECIPROCAL: EACH(1.0f / x);
    case ABS: EACH((vec)((ivec)x & INT32_MAX));
    case NORMALISE: normalise(a, s.a, to, s.to, count, channels, b, shift, *d); return;
    case MEAN:
    case MEAN_SQUARE:
        for (const ivec tail = first_lanes(channels - last); count--; to += s.to, a += s.a) {
            const float sum = step->operation == MEAN ? sum_along(a, last, tail, 0) : sum_along(a, last, tail, 1);
            AT(to) = splat(sum / channels);
        }
    }
}

/* A 1×1 convolution. Levels go to `b` and their steps to `c`. Floats must be in a register.
 * Weights that depend on the picture are in `d`. */
static void multiply_batch(const Fused *job, Task *task, const Instruction *step, Area area) {
    Matrix matrix = step->matrix;
    if (!matrix.weights) matrix.weights = job->vectors[step->d.index];
    float *steps = task->scratch + step->c.offset, *levels = task->scratch + step->b.offset;
    Operands at = {locate(job, task, &step->a, area, 0), locate(job, task, &step->to, area, 0), steps,
                   step->a.stride, step->to.stride, 1, BLOCK, &task->ahead, step->matrix.bias};
    if (step->matrix.steps) {
        const i64 rows = step->a.place == REGISTER ? 1 : area.rows, count = area.rows * area.columns / rows;
        for (i64 y = 0; y < rows; y++) {
            const float *in = locate(job, task, &step->a, area, y);
            measure_norms(in, at.in_stride, count, step->channels, steps + y * count);
            to_levels(in, at.in_stride, count, step->channels, steps + y * count,
                      levels + y * count * step->b.stride, step->b.stride, BLOCK);
        }
        at.in = levels, at.in_stride = step->b.stride;
    }
    /* A product writes its pixels evenly spaced, which rows of the output may not be. */
    const i64 rows = step->to.place == OUTPUT && area.columns < job->width ? area.rows : 1;
    for (i64 y = 0; y < rows; y++, at.in += area.columns * at.in_stride, at.steps += area.columns) {
        at.out = locate(job, task, &step->to, area, y);
        multiply(&matrix, 0, at, area.rows * area.columns / rows);
    }
}

/* Distances from the task's first pixel: plain fp32 squares would drown a flat image's variance. */
static void add_to_sums(const Fused *job, float *sums, const float *out, i64 columns) {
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

INLINE int is_in_one_piece(const Operand *operand) { return operand->place <= VECTOR; }

static void run_program(const Fused *job, Task *task, Area area) {
    for (const Instruction *step = job->program; step < job->program + job->instruction_count; step++) {
        if (step->operation == MULTIPLY) {
            multiply_batch(job, task, step, area);
            continue;
        }
        const int at_once = is_in_one_piece(&step->to) && is_in_one_piece(&step->a) &&
                            is_in_one_piece(&step->b) && is_in_one_piece(&step->d);
        for (i64 y = 0; y < (at_once ? 1 : area.rows); y++) {
            float *to = locate(job, task, &step->to, area, y);
            if (step->operation == LOAD)
                gather(job, step->a.index, job->top + area.top + y, area.left, area.columns, to,
                       step->to.stride, task->scratch);
            else
                execute(step, area.columns * (at_once ? area.rows : 1), to,
                        locate(job, task, &step->a, area, y), locate(job, task, &step->b, area, y),
                        locate(job, task, &step->c, area, y), locate(job, task, &step->d, area, y));
        }
    }
    for (i64 y = 0; task->sums && y < area.rows; y++)
        add_to_sums(job, task->sums, out_at(job, area.top + y, area.left), area.columns);
}
