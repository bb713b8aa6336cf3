/* The matrix product under every dense convolution: pixels × depth times depth × channels. */

#define PIXELS 6 /* with PANEL vectors each, as many sums as there are registers for */
#define PANEL_FLOATS (PANEL * LANES)
#define BLOCK 16 /* channels that always lie together: one cache line */
#define LOOK_AHEAD 512 /* floats of weights */

typedef struct {
    const float *in;
    float *out;
    i64 in_stride, out_stride; /* between pixels */
    i64 out_block_stride;
    Prefetch *ahead;
} Operands;

INLINE void multiply_block(const Job *job, Operands at, const float *weights, i64 valid,
                           const int pixels, const int vectors) {
    vec sum[PIXELS][PANEL];
    const float *in[PIXELS];
    UNROLL for (int p = 0; p < pixels; p++) {
        in[p] = at.in + p * at.in_stride;
        /* Hides how the pointers relate, or the compiler adds them up again at every step. */
        __asm__("" : "+r"(in[p]));
        UNROLL for (int v = 0; v < vectors; v++) sum[p][v] = (vec){0};
    }
    prefetch_step(at.ahead);
    const int32_t *offset = job->offsets, *end = offset + job->depth;
    do {
        const i64 k = *offset;
        vec w[PANEL];
        UNROLL for (int v = 0; v < vectors; v++) {
            w[v] = AT(weights + v * LANES);
            if (v * LANES % BLOCK == 0) __builtin_prefetch(weights + v * LANES + LOOK_AHEAD);
        }
        UNROLL for (int p = 0; p < pixels; p++) {
            vec x = splat(in[p][k]);
            UNROLL for (int v = 0; v < vectors; v++) sum[p][v] += x * w[v];
        }
        weights += vectors * LANES;
    } while (++offset < end);
    UNROLL for (int p = 0; p < pixels; p++) {
        if (p >= valid) break;
        UNROLL for (int v = 0; v < vectors; v++)
            AT(at.out + p * at.out_stride + v * LANES / BLOCK * at.out_block_stride +
               v * LANES % BLOCK) = sum[p][v];
    }
}

/* May read up to one pixel beyond `count`, which the scratch memory has room for. */
INLINE void multiply_pixels(const Job *job, Operands at, const float *weights, i64 count,
                            const int vectors) {
    for (; count > 4; count -= PIXELS) {
        multiply_block(job, at, weights, count, PIXELS, vectors);
        at.in += PIXELS * at.in_stride;
        at.out += PIXELS * at.out_stride;
    }
    if (count > 2) multiply_block(job, at, weights, count, 4, vectors);
    else if (count > 0) multiply_block(job, at, weights, count, 2, vectors);
}

INLINE i64 block_count(const Job *job, i64 pixels) {
    return (pixels + PIXELS - 1) / PIXELS * ((job->out_pitch + PANEL_FLOATS - 1) / PANEL_FLOATS);
}

/* `weights` is [panel][depth][channel in panel]; the last panel may be narrower. */
static __attribute__((noinline)) void multiply(const Job *job, Operands at, const float *weights,
                                               i64 count) {
    float *out = at.out;
    for (i64 c = 0; c < job->out_pitch; c += PANEL_FLOATS) {
        const float *panel = weights + c * job->depth;
        const i64 vectors = (job->out_pitch - c) / LANES;
        at.out = out + c / BLOCK * at.out_block_stride + c % BLOCK;
        if (vectors >= PANEL) multiply_pixels(job, at, panel, count, PANEL);
#if PANEL > 2
        else if (vectors == 3) multiply_pixels(job, at, panel, count, 3);
        else if (vectors == 2) multiply_pixels(job, at, panel, count, 2);
#endif
        else multiply_pixels(job, at, panel, count, 1);
    }
}
