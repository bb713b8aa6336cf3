/* Attention within groups of pixels and channels.
 *
 * Vectors run along the queries in both products and in the softmax between them. So nothing is
 * summed across lanes, and a head of 10 channels wastes none.
 */

typedef struct {
    const float *first;
    i64 row_stride, depth_stride;
} Scalars;

INLINE void product_block(Scalars a, const float *b, i64 b_pitch, float *out, i64 pitch, i64 depth,
                          const int rows, const int vectors) {
    vec sum[PIXELS][PANEL] = {{{0}}};
    for (i64 k = 0; k < depth; k++, a.first += a.depth_stride, b += b_pitch) {
        UNROLL for (int i = 0; i < rows; i++) {
            const vec x = splat(a.first[i * a.row_stride]);
            UNROLL for (int v = 0; v < vectors; v++) sum[i][v] += x * AT(b + v * LANES);
        }
    }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int v = 0; v < vectors; v++) AT(out + i * pitch + v * LANES) = sum[i][v];
}

INLINE void product_rows(Scalars a, const float *b, i64 b_pitch, float *out, i64 pitch, i64 depth, const int rows) {
    i64 c = 0;
    for (; c + PANEL_FLOATS <= pitch; c += PANEL_FLOATS)
        product_block(a, b + c, b_pitch, out + c, pitch, depth, rows, PANEL);
    for (; c < pitch; c += LANES) product_block(a, b + c, b_pitch, out + c, pitch, depth, rows, 1);
}

/* `rows` × `depth` scalars times `depth` rows of `pitch` floats, which lie `b_pitch` apart. */
static void product(Scalars a, const float *b, i64 b_pitch, float *out, i64 pitch, i64 rows, i64 depth) {
    for (i64 done; rows; rows -= done, a.first += done * a.row_stride, out += done * pitch) {
        if (rows >= PIXELS && rows != 8) product_rows(a, b, b_pitch, out, pitch, depth, done = PIXELS);
        else if (rows >= 4) product_rows(a, b, b_pitch, out, pitch, depth, done = 4);
        else product_rows(a, b, b_pitch, out, pitch, depth, done = 1);
    }
}

INLINE vec sum_of_squares(const float *in, i64 rows, i64 pitch) {
    vec sum = {0};
    for (i64 y = 0; y < rows; y++) sum += AT(in + y * pitch) * AT(in + y * pitch);
    return sum;
}

/* For each of `pitch` columns, the gain that brings it to a norm of one. */
static void column_gains(const float *in, i64 rows, i64 pitch, float least, float *gains) {
    for (i64 c = 0; c < pitch; c += LANES)
        AT(gains + c) = 1.0f / at_least(square_root(sum_of_squares(in + c, rows, pitch)), splat(least));
}

/* Over the rows, which may each have a gain. Each column of `gains` ends as one over its sum. */
static void softmax(float *scores, i64 keys, i64 pitch, float scale, const float *bias, i64 bias_pitch,
                    const float *key_gains, float *gains) {
    for (i64 c = 0; c < pitch; c += LANES) {
        const vec gain = AT(gains + c) * scale;
        vec most[2] = {splat(-3e38f), splat(-3e38f)}, sum = {0};
        for (i64 y = 0; y < keys; y++) {
            vec x = AT(scores + y * pitch + c) * (gain * (key_gains ? key_gains[y] : 1));
            if (bias) x += AT(bias + y * bias_pitch + c);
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

/* A pixel's queries, keys, values and output. They are null if it is outside the image or the band. */
typedef struct {
    const float *inputs[3];
    float *out;
} Pixel;

/* One head of one group, in a thread's scratch memory. */
typedef struct {
    i64 first_channel, kind, tokens, depth, span;
    float *key_gains, *keys, *values, *gains, *scores, *queries;
} Head;

/* Copies the head's channels of one input, pixel after pixel. */
static void gather_head(const Attention *job, const Pixel *places, const Head *head, int input, float *out) {
    for (i64 p = 0; p < job->pixel_count; p++, out += head->span) {
        const float *in = places[p].inputs[input];
        for (i64 c = 0; c < head->span; c += LANES) AT(out + c) = in ? AT(in + head->first_channel + c) : (vec){0};
    }
}

static void prepare_keys(const Attention *job, const Pixel *places, const Head *head) {
    float *gains = head->key_gains;
    gather_head(job, places, head, 1, head->keys);
    gather_head(job, places, head, 2, head->values);
    for (i64 c = 0; c < head->tokens; c += LANES) AT(gains + c) = splat(1);
    if (job->is_linear) softmax(head->keys, head->depth, head->span, 1, 0, 0, 0, gains);
    if (!job->normalises) return;
    if (job->by_channel) column_gains(head->keys, head->depth, head->span, *job->least_norm, gains);
    else {
        measure_norms(head->keys, head->span, head->tokens, head->depth, gains);
        for (i64 c = 0; c < head->tokens; c += LANES)
            AT(gains + c) = 1.0f / at_least(square_root(AT(gains + c)), splat(*job->least_norm));
    }
}

/* `count` queries from `first` on. Where the tokens are channels, those are all of them. */
static void attend_queries(const Attention *job, const Pixel *places, const Head *head, i64 first, i64 count) {
    const i64 pitch = whole_vectors(count), tokens = head->tokens, depth = head->depth, run = job->run;
    float *gains = head->gains, *scores = head->scores, *queries = head->queries, *mixed = queries;
    places += first;
    if (job->by_channel) gather_head(job, places, head, 0, queries);
    for (i64 p = 0; !job->by_channel && p < count; p++) {
        const float *in = places[p].inputs[0];
        for (i64 c = 0; c < run; c++) queries[c * pitch + p] = in ? in[head->first_channel + c] : 0;
    }
    for (i64 c = 0; c < pitch; c += LANES) AT(gains + c) = splat(1);
    if (job->normalises) column_gains(queries, depth, pitch, *job->least_norm, gains);

    const i64 by_token = job->by_channel ? 1 : head->span, by_depth = job->by_channel ? head->span : 1;
    const i64 bias_pitch = whole_vectors(tokens);
    const float *bias = job->bias ? job->bias + head->kind * tokens * bias_pitch + first : 0;
    const float scale = job->scales[head->kind];
    product((Scalars){head->keys, by_token, by_depth}, queries, pitch, scores, pitch, tokens, depth);
    if (!job->is_linear) softmax(scores, tokens, pitch, scale, bias, bias_pitch, head->key_gains, gains);
    for (i64 y = 0; job->is_linear && y < tokens; y++)
        for (i64 c = 0; c < pitch; c += LANES) AT(scores + y * pitch + c) *= scale * head->key_gains[y];
    product((Scalars){head->values, by_depth, by_token}, scores, pitch, mixed, pitch, depth, tokens);

    for (i64 p = 0; p < (job->by_channel ? depth : count); p++) {
        if (!places[p].out) continue;
        float *restrict out = places[p].out + head->first_channel;
        i64 c = 0;
        if (job->by_channel) {
            for (; c + LANES <= run; c += LANES) AT(out + c) = AT(mixed + p * pitch + c) * AT(gains + c);
            for (; c < run; c++) out[c] = mixed[p * pitch + c] * gains[c];
        }
        for (; c < run; c++) out[c] = mixed[c * pitch + p] * gains[p];
    }
}

static void find_places(const Attention *job, i64 corner, Pixel *places) {
    const i64 top = job->tops[corner / job->left_count], left = job->lefts[corner % job->left_count];
    for (i64 p = 0; p < job->pixel_count; p++) {
        const i64 y = top + job->pixels[2 * p];
        i64 x = left + job->pixels[2 * p + 1];
        if (x >= job->width) x -= job->width; /* shifted windows wrap round */
        for (int i = 0; i < 3; i++) {
            const float *row = window_row(job->windows + i, y);
            places[p].inputs[i] = row ? row + x * job->pitches[i] + job->firsts[i] : 0;
        }
        const int is_wanted = y >= job->top && y < job->top + job->height;
        places[p].out = is_wanted ? job->out + ((y - job->top) * job->width + x) * job->out_pitch : 0;
    }
}

/* A task is some heads of one group, and some of their queries. Those go in batches, whose scores
 * stay in the cache. */
EXPORT void NAME(attend)(Team *team) {
    const Attention job = *(Attention *)team->job;
    const uint64_t mode = set_float_mode(0, 1);
    const i64 pixels = job.pixel_count, span = whole_vectors(job.run);
    Head head = {0, 0, job.by_channel ? job.run : pixels, job.by_channel ? pixels : job.run, span};
    const i64 parts = (head.tokens + job.task_queries - 1) / job.task_queries;
    const i64 shares = job.head_count / job.task_heads * parts;
    Worker worker = join(team, job.top_count * job.left_count * shares);
    Pixel *places = (Pixel *)(job.scratch + worker.seat * job.scratch_floats);
    head.key_gains = (float *)(places + (pixels + 1) / 2 * 2); /* from a cache line on */
    head.keys = head.key_gains + whole_vectors(head.tokens);
    head.values = head.keys + pixels * span;
    head.gains = head.values + pixels * span;
    head.scores = head.gains + job.batch_queries;
    head.queries = head.scores + head.tokens * job.batch_queries;

    for (i64 task; (task = take_task(&worker)) >= 0;) {
        const i64 corner = task / shares, first_head = task % shares / parts * job.task_heads;
        const i64 start = task % parts * job.task_queries, end = MIN(start + job.task_queries, head.tokens);
        find_places(&job, corner, places);
        for (i64 index = first_head; index < first_head + job.task_heads; index++) {
            head.first_channel = index * job.run, head.kind = job.kinds[corner * job.head_count + index];
            prepare_keys(&job, places, &head);
            for (i64 first = start; first < end; first += job.batch_queries)
                attend_queries(&job, places, &head, first, MIN(job.batch_queries, end - first));
        }
    }
    set_float_mode(mode, 0);
}

/* The sums over each row that the operator ROW_PRODUCTS stands for. */
EXPORT void NAME(correlate)(Team *team) {
    const Attention job = *(Attention *)team->job;
    const uint64_t mode = set_float_mode(0, 1);
    const i64 run = job.run, span = whole_vectors(run), channels = job.head_count * run;
    Worker worker = join(team, job.height);
    float *sums = job.scratch + worker.seat * job.scratch_floats;
    for (i64 y; (y = take_task(&worker)) >= 0;) {
        float *out = job.out + y * job.out_pitch;
        const float *rows[2];
        for (int i = 0; i < 2; i++) {
            rows[i] = window_row(job.windows + i, job.top + y) + job.firsts[i];
            for (i64 c = 0; c < channels; c += LANES) AT(sums + c) = sum_of_squares(rows[i] + c, job.width, job.pitches[i]);
            memcpy(out + (run + i) * channels, sums, channels * sizeof(float));
        }
        for (i64 c = 0; c < channels; c += run) {
            product((Scalars){rows[1] + c, 1, job.pitches[1]}, rows[0] + c, job.pitches[0], sums, span, run, job.width);
            for (i64 key = 0; key < run; key++) memcpy(out + (c + key) * run, sums + key * span, run * sizeof(float));
        }
    }
    set_float_mode(mode, 0);
}

INLINE const float *head_of(const Tokens *tokens, i64 item, i64 head) {
    return tokens->first + item * tokens->item_stride + head * tokens->head_stride;
}

/* A task is some queries of one head. Their results lie as [item][query][head][value]. */
EXPORT void NAME(attend_tensors)(Team *team) {
    const TensorAttention job = *(TensorAttention *)team->job;
    const uint64_t mode = set_float_mode(0, 1);
    const Tokens q = job.queries, k = job.keys, v = job.values;
    const i64 parts = (q.count + job.task_queries - 1) / job.task_queries;
    Worker worker = join(team, job.item_count * parts * job.head_count);
    float *gains = job.scratch + worker.seat * job.scratch_floats;
    float *scores = gains + job.batch_queries, *queries = scores + k.count * job.batch_queries, *mixed = queries;

    for (i64 task; (task = take_task(&worker)) >= 0;) {
        const i64 head = task % job.head_count, item = task / job.head_count / parts;
        const i64 start = task / job.head_count % parts * job.task_queries, end = MIN(start + job.task_queries, q.count);
        const Scalars keys = {head_of(&k, item, head), k.stride, k.depth_stride};
        const Scalars values = {head_of(&v, item, head), v.depth_stride, v.stride};
        for (i64 first = start; first < end; first += job.batch_queries) {
            const i64 count = MIN(job.batch_queries, end - first), pitch = whole_vectors(count);
            const float *in = head_of(&q, item, head) + first * q.stride;
            const float *bias = job.bias.first ? head_of(&job.bias, item, head) + first : 0;
            float *out = job.out + ((item * q.count + first) * job.head_count + head) * v.depth;
            for (i64 p = 0; p < count; p++)
                for (i64 c = 0; c < q.depth; c++) queries[c * pitch + p] = in[p * q.stride + c * q.depth_stride];
            for (i64 c = 0; c < pitch; c += LANES) AT(gains + c) = splat(1);
            product(keys, queries, pitch, scores, pitch, k.count, k.depth);
            softmax(scores, k.count, pitch, *job.scale, bias, job.bias.stride, 0, gains);
            product(values, scores, pitch, mixed, pitch, v.depth, k.count);
            for (i64 p = 0; p < count; p++, out += job.head_count * v.depth)
                for (i64 c = 0; c < v.depth; c++) out[c] = mixed[c * pitch + p] * gains[p];
        }
    }
    set_float_mode(mode, 0);
}
