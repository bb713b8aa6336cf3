/* Attention within groups of pixels and channels.
 *
 * Vectors run along the queries in both products and in the softmax between them. So nothing is
 * summed across lanes, and a head of 10 channels wastes none.
 */

typedef struct {
    const float *first;
    i64 row_stride, depth_stride;
} Scalars;

INLINE void product_block(Scalars a, const float *b, float *out, i64 pitch, i64 depth,
                          const int rows, const int vectors) {
    vec sum[PIXELS][PANEL] = {{{0}}};
    for (i64 k = 0; k < depth; k++, a.first += a.depth_stride, b += pitch) {
        UNROLL for (int i = 0; i < rows; i++) {
            const vec x = splat(a.first[i * a.row_stride]);
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += x * AT(b + v * LANES);
        }
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) AT(out + i * pitch + v * LANES) = sum[i][v];
}

INLINE void product_rows(Scalars a, const float *b, float *out, i64 pitch, i64 depth, const int rows) {
    i64 c = 0;
    for (; c + PANEL_FLOATS <= pitch; c += PANEL_FLOATS) product_block(a, b + c, out + c, pitch, depth, rows, PANEL);
    for (; c < pitch; c += LANES) product_block(a, b + c, out + c, pitch, depth, rows, 1);
}

/* `rows` × `depth` scalars times `depth` rows of `pitch` floats. */
static void product(Scalars a, const float *b, float *out, i64 pitch, i64 rows, i64 depth) {
    for (i64 done; rows; rows -= done, a.first += done * a.row_stride, out += done * pitch) {
        if (rows >= PIXELS && rows != 8) product_rows(a, b, out, pitch, depth, done = PIXELS);
        else if (rows >= 4) product_rows(a, b, out, pitch, depth, done = 4);
        else product_rows(a, b, out, pitch, depth, done = 1);
    }
}

/* For each of `pitch` columns, the gain that brings it to a norm of one. */
static void column_gains(const float *in, i64 rows, i64 pitch, float least, float *gains) {
    for (i64 c = 0; c < pitch; c += LANES) {
        vec sum = {0};
        for (i64 y = 0; y < rows; y++) sum += AT(in + y * pitch + c) * AT(in + y * pitch + c);
        AT(gains + c) = 1.0f / at_least(square_root(sum), splat(least));
    }
}

/* Over the keys, which are the rows. Each column of `gains` ends as one over its sum. */
static void softmax(float *scores, i64 keys, i64 pitch, float scale, const float *bias,
                    const float *key_gains, float *gains) {
    for (i64 c = 0; c < pitch; c += LANES) {
        const vec gain = AT(gains + c) * scale;
        vec most[2] = {splat(-3e38f), splat(-3e38f)}, sum = {0};
        for (i64 y = 0; y < keys; y++) {
            vec x = AT(scores + y * pitch + c) * (gain * key_gains[y]);
            if (bias) x += AT(bias + y * pitch + c);
            AT(scores + y * pitch + c) = x;
            x = at_least(most[0], x), most[0] = most[1], most[1] = x;
        }
        const vec top = at_least(most[0], most[1]);
        for (i64 y = 0; y < keys; y++) {
            /* The floor keeps what is masked out from becoming denormal in the next product. */
            const vec x = at_least((AT(scores + y * pitch + c) - top) * LOG2_E, splat(-80));
            sum += AT(scores + y * pitch + c) = power_of_two(x);
        }
        AT(gains + c) = 1.0f / sum;
    }
}

/* `places` has each pixel's queries, keys, values and output, or nulls if it is outside the image. */
static void attend_head(const Attention *job, const float *(*places)[4], i64 head, i64 kind, float *scratch) {
    const i64 pixels = job->pixel_count, run = job->run, span = whole_vectors(run);
    const i64 tokens = job->by_channel ? run : pixels, depth = job->by_channel ? pixels : run;
    const i64 pitch = whole_vectors(tokens);
    float *gains = scratch, *key_gains = gains + pitch, *scores = key_gains + pitch;
    float *queries = scores + tokens * pitch, *keys = queries + depth * pitch, *values = keys + pixels * span;

    for (i64 p = 0; p < pixels; p++) {
        const float *const *place = places[p];
        for (i64 c = 0; c < span; c += LANES) {
            AT(keys + p * span + c) = place[0] ? AT(place[1] + head + c) : (vec){0};
            AT(values + p * span + c) = place[0] ? AT(place[2] + head + c) : (vec){0};
            if (job->by_channel) AT(queries + p * span + c) = place[0] ? AT(place[0] + head + c) : (vec){0};
        }
        for (i64 c = 0; !job->by_channel && c < run; c++) queries[c * pitch + p] = place[0] ? place[0][head + c] : 0;
    }
    for (i64 c = 0; c < pitch; c += LANES) AT(gains + c) = AT(key_gains + c) = splat(1);
    if (job->normalises) {
        column_gains(queries, depth, pitch, *job->least_norm, gains);
        if (job->by_channel) column_gains(keys, depth, pitch, *job->least_norm, key_gains);
        else {
            measure_norms(keys, span, pixels, run, key_gains);
            for (i64 c = 0; c < pitch; c += LANES)
                AT(key_gains + c) = 1.0f / at_least(square_root(AT(key_gains + c)), splat(*job->least_norm));
        }
    }
    const i64 by_token = job->by_channel ? 1 : span, by_depth = job->by_channel ? span : 1;
    product((Scalars){keys, by_token, by_depth}, queries, scores, pitch, tokens, depth);
    const float *bias = job->bias ? job->bias + kind * tokens * pitch : 0;
    softmax(scores, tokens, pitch, job->scales[kind], bias, key_gains, gains);
    float *mixed = queries;
    product((Scalars){values, by_depth, by_token}, scores, mixed, pitch, depth, tokens);

    for (i64 p = 0; p < pixels; p++) {
        if (!places[p][3]) continue;
        float *restrict out = (float *)places[p][3] + head;
        i64 c = 0;
        if (job->by_channel) {
            for (; c + LANES <= run; c += LANES) AT(out + c) = AT(mixed + p * pitch + c) * AT(gains + c);
            for (; c < run; c++) out[c] = mixed[p * pitch + c] * gains[c];
        }
        for (; c < run; c++) out[c] = mixed[c * pitch + p] * gains[p];
    }
}

/* A task is every head of one place, or one head where there are few places. */
EXPORT void NAME(attend)(Attention *shared) {
    const Attention job = *shared;
    const uint64_t mode = set_float_mode(0, 1);
    float *scratch = job.scratch + TAKE(shared->next_thread) * job.scratch_floats;
    const float *(*places)[4] = (void *)scratch;
    scratch += (job.pixel_count * sizeof(*places) / sizeof(float) + BLOCK - 1) / BLOCK * BLOCK;
    const i64 corners = job.top_count * job.left_count;
    const i64 heads = corners < 16 ? 1 : job.head_count, shares = job.head_count / heads;
    for (i64 task; (task = TAKE(shared->next_task)) < corners * shares;) {
        const i64 corner = task / shares, first = task % shares * heads;
        const i64 top = job.tops[corner / job.left_count], left = job.lefts[corner % job.left_count];
        for (i64 p = 0; p < job.pixel_count; p++) {
            const i64 y = top + job.pixels[2 * p];
            i64 x = left + job.pixels[2 * p + 1];
            if (x >= job.width) x -= job.width; /* shifted windows wrap round */
            for (int i = 0; i < 3; i++) {
                const float *row = window_row(job.windows + i, y);
                places[p][i] = row ? row + x * job.pitches[i] + job.firsts[i] : 0;
            }
            const int is_wanted = y >= job.top && y < job.top + job.height;
            places[p][3] = is_wanted ? job.out + ((y - job.top) * job.width + x) * job.out_pitch : 0;
        }
        for (i64 head = first; head < first + heads; head++)
            attend_head(&job, places, head * job.run, job.kinds[corner * job.head_count + head], scratch);
    }
    set_float_mode(mode, 0);
}
