/* One band of one fused convolution. job.py mirrors these structures field by field. */
#ifndef PIXSERVE_JOB_H
#define PIXSERVE_JOB_H

#include <stdint.h>
#include <string.h>

typedef int64_t i64;

enum Method { COPY, DIRECT, DEPTHWISE, WINOGRAD };
enum Combine { ALONE, ADD, MULTIPLY };

/* Where a padded, resized position reads the source: first + weight * (second - first).
 * A negative `first` stands for zero padding. */
typedef struct {
    int32_t first, second;
    float weight;
} Tap;

/* Pixels are stored channels last, `pitch` floats apart: the channels, rounded up to a vector. */
typedef struct {
    /* What is read, and done to it on the way in. Null pointers mean "not done". */
    const float *const *rows;
    i64 first_row, row_count, pitch;
    const float *scale, *shift, *slope;
    const Tap *row_taps, *column_taps;
    i64 row_tap_count, column_tap_count, blend;

    /* The convolution. */
    i64 method, kernel_rows, kernel_columns, stride_y, stride_x, dilation_y, dilation_x;
    const float *weights;
    const int32_t *offsets; /* of each of a pixel's `depth` inputs, from its first */
    i64 depth;
    const float *transform; /* Winograd's coefficients */
    i64 points, tile, block_stride;

    /* What is written, and done to it on the way out. */
    float *out;
    i64 top, height, width, out_pitch;
    const float *bias, *out_slope;
    i64 sigmoid, combine;
    const float *const *other_rows;
    float *partials; /* for each task: a Sums header, then pivots, sums and squares */

    /* The division of work. Threads take tasks until none is left. */
    i64 task_rows, task_columns, task_count, patch_columns, patch_pitch, patch_floats;
    float *scratch;
    i64 scratch_floats, next_task, next_thread;
} Job;

/* Rows between fp32 and 16-bit fixed point: value = centre + step * level. */
typedef struct {
    float *wide;
    int16_t *narrow;
    i64 pixels, pitch;
    float *centre, *step; /* for each block of pixels, one value a channel */
    i64 block_pixels, first_pixel, next_task;
} Packing;

/* A band of the output, whose values run from `low` to `high`, and the pixels that it becomes. */
typedef struct {
    const float *values;
    i64 rows, columns, pitch, factor, low, high;
    char *target;
    i64 target_rows, target_columns, bytes, not_finite, next_task;
} Pixels;

#define PACKED_LEVELS 32000.0f /* short of 32767, so that rounding cannot wrap */
#define SUMS_HEADER 16 /* floats; the first counts the task's pixels */
#define TAKE(counter) __atomic_fetch_add(&(counter), 1, __ATOMIC_RELAXED)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define EXPORT __attribute__((visibility("default")))

#endif
