/* What Python asks of the kernels. structs.py reads these declarations. */
#ifndef PIXSERVE_STRUCTS_H
#define PIXSERVE_STRUCTS_H

#include <stdint.h>
#include <string.h>

typedef int64_t i64;

enum Method { NO_CONVOLUTION, DIRECT, DEPTHWISE, WINOGRAD };
enum Place { REGISTER, VECTOR, SOURCE, OUTPUT };
enum Operation {
    LOAD, COPY, AFFINE, AFFINE_RECTIFY, AFFINE_ADD, RECTIFY, ADD, SUB, MUL, DIV, MINIMUM, MAXIMUM,
    SIGMOID, SILU, MISH, TANH, GELU, EXP, SQRT, RECIPROCAL, ABS,
    MEAN, MEAN_SQUARE, NORMALISE, MULTIPLY
};

/* The rows of one input that a band reads. Pixels are stored channels last. */
typedef struct {
    const float *const *rows;
    i64 first, count;
} Window;

/* Where a padded, resized position reads its input: first + weight * (second - first).
 * They count rows, or floats along a row. A negative `first` stands for zero padding. */
typedef struct {
    int32_t first, second;
    float weight;
} Tap;

/* An input, and what is done to it on the way in. */
typedef struct {
    i64 pitch;         /* floats between its pixels */
    i64 floats, place; /* how many of a pixel's are read, and where they go in a concatenation */
    i64 vectors;       /* the first of three: scale, shift and slope. Negative if there are none */
    const Tap *row_taps, *column_taps;
    i64 row_tap_count, column_tap_count, blend;
    i64 spread, spread_floats; /* a stored row holds `spread` rows, this far apart in each pixel */
} Source;

/* [panel][depth][channel in panel]. With `steps`, each element is a pair of 16-bit levels. */
typedef struct {
    const float *weights, *steps, *bias;
    const int32_t *offsets; /* of each of a pixel's `depth` inputs, from its first */
    i64 depth, channels, pitch; /* channels go in, and `pitch` floats come out */
} Matrix;

typedef struct {
    i64 place, index;   /* which vector or source. Registers lie in the thread's scratch memory */
    i64 offset, stride; /* in floats: of the first channel, and between pixels */
} Operand;

/* With `spreads`, the first channel of `b` stands for all. */
typedef struct {
    i64 operation, channels, spreads;
    Operand to, a, b, c, d;
    Matrix matrix;
} Instruction;

/* One band of one kernel: maybe a convolution, and then the epilogue's program for each pixel. */
typedef struct {
    const Source *sources;
    const Window *windows; /* one for each source */
    const float *const *vectors;
    i64 source_count;

    /* The convolution reads the first sources, side by side. */
    i64 method, convolved_count, pitch;
    i64 kernel_rows, kernel_columns, stride_y, stride_x, dilation_y, dilation_x;
    Matrix matrix;
    const float *transform; /* Winograd's coefficients */
    i64 points, tile, block_stride, tile_stride, reads_in_place;
    i64 slope; /* the vector of a rectifier that Winograd's last step applies. Negative if none does */
    Operand convolved;

    const Instruction *program;
    i64 instruction_count, product_blocks;

    float *out;
    i64 top, height, width, out_pitch;
    float *partials; /* for each task: a header, then the pivots, sums and squares of a norm */

    /* Threads take tasks until none is left. The program runs on a task batch by batch. */
    i64 task_rows, task_columns, task_count, batch_rows, batch_columns;
    i64 patch_columns, patch_pitch;
    i64 patch_at, tiles_at, half_way_at, points_at, steps_at; /* in a thread's scratch memory */
    float *scratch;
    i64 scratch_floats;
} Fused;

/* One band of attention. A group is some pixels and a run of channels, which mix among
 * themselves: either the pixels are the tokens, or the channels are. */
typedef struct {
    const Window *windows;       /* queries, keys and values */
    const i64 *pitches, *firsts; /* for each: floats between its pixels, and its first channel */
    const int32_t *pixels;       /* a row and a column for each, from the group's corner */
    i64 pixel_count, run, by_channel, normalises;
    i64 is_linear;               /* the keys get the softmax, over the pixels, and the scores none */
    const int32_t *tops, *lefts; /* the groups are every combination of these and a head */
    i64 top_count, left_count, head_count;
    const int32_t *kinds;       /* for each group, which scale and bias it has */
    const float *scales, *bias; /* the bias is [kind][key][query], with queries in whole vectors */
    const float *least_norm;
    float *out;
    i64 top, height, width, out_pitch;
    i64 task_heads, task_queries, batch_queries;
    float *scratch;
    i64 scratch_floats;
} Attention;

/* A tensor of torch's, by item, head, token and the token's values. */
typedef struct {
    const float *first;
    i64 item_stride, head_stride, stride, depth_stride, count, depth;
} Tokens;

/* Attention inside a graph break. A token of the bias is a key, with its queries in whole vectors. */
typedef struct {
    Tokens queries, keys, values, bias;
    const float *scale;
    float *out;
    i64 item_count, head_count, task_queries, batch_queries;
    float *scratch;
    i64 scratch_floats;
} TensorAttention;

/* One band of max pooling. Each extent is a window's first row or column, and its end. */
typedef struct {
    const Window *window;
    i64 pitch, first;
    const i64 *rows, *columns;
    float *out;
    i64 height, width, out_pitch;
} Pooling;

/* Rows between fp32 and 16-bit fixed point: value = centre + step * level. */
typedef struct {
    float *wide;
    int16_t *narrow;
    i64 pixels, pitch;
    float *centre, *step; /* for each block of pixels, one value a channel */
    i64 block_pixels, first_pixel;
} Packing;

/* A band of the output, whose values run from `low` to `high`, and the pixels that it becomes. */
typedef struct {
    const float *values;
    i64 rows, columns, pitch, factor, low, high;
    char *target;
    i64 target_rows, target_columns, bytes, not_finite;
} Pixels;

/* What every thread of a call is given. Each seat has cache lines of its own. */
typedef struct {
    void *job;
    i64 threads, unused[14];
    struct { i64 is_taken, counts, unused[14]; } seats[];
} Team;

#define PIXELS 6 /* in a block of a product. With PANEL vectors each, their sums fill the registers */
#define BLOCK 16 /* channels that always lie together: one cache line */
#define PACKED_LEVELS 32000.0f /* short of 32767, so that rounding cannot wrap */
#define SUMS_HEADER 16 /* floats; the first counts the task's pixels */
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EXPORT __attribute__((visibility("default")))

#endif
