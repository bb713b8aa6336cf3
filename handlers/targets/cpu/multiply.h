/* The matrix product under every dense layer: pixels × depth times depth × channels. */

#define PANEL_FLOATS (PANEL * LANES)
#define LOOK_AHEAD 1024 /* floats of weights */

enum Arithmetic { FLOATS, LEVELS, LEVELS_VNNI };

typedef struct {
    const float *in;
    float *out;
    const float *steps;                     /* what a level stands for in each pixel */
    i64 in_stride, out_stride, step_stride; /* between pixels */
    i64 out_block_stride;
    Prefetch *ahead;
    const float *bias; /* or null */
} Operands;

/* Levels travel in pairs, each in the place of one float, and their sums are 32-bit integers. */
INLINE vec add_product(vec sum, vec x, vec weight, const int arithmetic, const int is_last) {
    if (arithmetic == FLOATS) return sum + x * weight;
#if defined(BUILT_IN) /* the compiler would reorder the additions, and run out of registers */
    vec product;
    if (arithmetic == LEVELS_VNNI) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(weight));
    else if (is_last) __asm__("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "+v"(x) : "v"(weight));
    else __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(x), "v"(weight));
    return sum;
#else
    const ivec low = ((ivec)((uvec)x << 16) >> 16) * ((ivec)((uvec)weight << 16) >> 16);
    return (vec)((uvec)sum + (uvec)low + (uvec)(((ivec)x >> 16) * ((ivec)weight >> 16)));
#endif
}

INLINE void add_products(vec *sums, vec x, const vec *weights, const int vectors, const int arithmetic) {
#if defined(BUILT_IN)
    if (arithmetic == LEVELS && vectors == 2) { /* Zen 3 is faster with both products before their sums */
        vec product;
        __asm__("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
                : "+&v"(sums[0]), "+&v"(sums[1]), "+&v"(x), "=&v"(product) : "v"(weights[0]), "v"(weights[1]));
        return;
    }
#endif
    UNROLL for (int v = 0; v < vectors; v++)
        sums[v] = add_product(sums[v], x, weights[v], arithmetic, v == vectors - 1);
}

INLINE vec spread_bits(const float *place) {
    return (vec)(*(const int32_t __attribute__((may_alias)) *)place - (ivec){0});
}

INLINE void multiply_block(const Matrix *matrix, Operands at, const float *weights,
                           const float *weight_steps, i64 valid, const int pixels, const int vectors,
                           const int arithmetic) {
    vec sum[PIXELS][PANEL];
    const float *in[PIXELS];
    UNROLL for (int p = 0; p < pixels; p++) {
        in[p] = at.in + p * at.in_stride;
        /* Hides how the pointers relate, or the compiler adds them up again at every step. */
        __asm__("" : "+r"(in[p]));
        UNROLL for (int v = 0; v < vectors; v++) sum[p][v] = (vec){0};
    }
    const int run = arithmetic == FLOATS ? 1 : 2; /* the loop's own work would slow levels down */
    Trickle ahead = prefetch_step(at.ahead, matrix->depth / run);
    const int32_t *offset = matrix->offsets, *end = offset + matrix->depth;
    do {
        const i64 k = *offset;
        trickle(&ahead);
        UNROLL for (int i = 0; i < run; i++) {
            vec w[PANEL];
            UNROLL for (int v = 0; v < vectors; v++) {
                w[v] = AT(weights + v * LANES);
                if ((i * vectors + v) * LANES % BLOCK == 0) __builtin_prefetch(weights + v * LANES + LOOK_AHEAD);
            }
            UNROLL for (int p = 0; p < pixels; p++) {
                vec x = arithmetic == FLOATS ? splat(in[p][k]) : spread_bits(in[p] + k + i);
                add_products(sum[p], x, w, vectors, arithmetic);
            }
            weights += vectors * LANES;
        }
    } while ((offset += run) < end);
    UNROLL for (int p = 0; p < pixels; p++) {
        if (p >= valid) break;
        const float step = arithmetic == FLOATS ? 1 : at.steps[p * at.step_stride];
        UNROLL for (int v = 0; v < vectors; v++) {
            vec x = sum[p][v];
            if (arithmetic != FLOATS) x = __builtin_convertvector((ivec)x, vec) * AT(weight_steps + v * LANES);
            x = x * step + AT(at.bias + v * LANES);
            AT(at.out + p * at.out_stride + v * LANES / BLOCK * at.out_block_stride + v * LANES % BLOCK) = x;
        }
    }
}

/* May read up to one pixel beyond `count`, which the scratch memory has room for. */
INLINE void multiply_pixels(const Matrix *matrix, Operands at, const float *weights,
                            const float *steps, i64 count, const int vectors, const int arithmetic) {
    for (; count > 4; count -= PIXELS) {
        multiply_block(matrix, at, weights, steps, count, PIXELS, vectors, arithmetic);
        at.in += PIXELS * at.in_stride;
        at.out += PIXELS * at.out_stride;
        at.steps += PIXELS * at.step_stride;
    }
    if (count > 2) multiply_block(matrix, at, weights, steps, count, 4, vectors, arithmetic);
    else if (count > 0) multiply_block(matrix, at, weights, steps, count, 2, vectors, arithmetic);
}

INLINE void multiply_panels(const Matrix *matrix, i64 index, Operands at, i64 count, const int arithmetic) {
    static const float no_bias[PANEL_FLOATS];
    const float *bias = at.bias;
    float *out = at.out;
    for (i64 c = 0; c < matrix->pitch; c += PANEL_FLOATS) {
        const float *panel = matrix->weights + (index * matrix->pitch + c) * matrix->depth;
        const float *steps = arithmetic == FLOATS ? 0 : matrix->steps + index * matrix->pitch + c;
        const i64 vectors = (matrix->pitch - c) / LANES;
        at.out = out + c / BLOCK * at.out_block_stride + c % BLOCK;
        at.bias = bias ? bias + c : no_bias;
        if (vectors >= PANEL) multiply_pixels(matrix, at, panel, steps, count, PANEL, arithmetic);
#if PANEL > 2
        else if (vectors == 3) multiply_pixels(matrix, at, panel, steps, count, 3, arithmetic);
        else if (vectors == 2) multiply_pixels(matrix, at, panel, steps, count, 2, arithmetic);
#endif
        else multiply_pixels(matrix, at, panel, steps, count, 1, arithmetic);
    }
}

/* `index` picks one of several matrices of the same shape. The last panel may be narrower. */
static __attribute__((noinline)) void multiply(const Matrix *matrix, i64 index, Operands at, i64 count) {
    if (!matrix->steps) multiply_panels(matrix, index, at, count, FLOATS);
#if defined(BUILT_IN) && LANES == 16
    else if (__builtin_cpu_supports("avx512vnni")) multiply_panels(matrix, index, at, count, LEVELS_VNNI);
#endif
    else multiply_panels(matrix, index, at, count, LEVELS);
}

INLINE i64 block_count(const Matrix *matrix, i64 pixels) {
    return (pixels + PIXELS - 1) / PIXELS * ((matrix->pitch + PANEL_FLOATS - 1) / PANEL_FLOATS);
}
