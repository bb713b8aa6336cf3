/* Pulls in what a task will write, and what the next will read, a few lines at a time while the
 * products keep the CPU busy. Otherwise both transforms would wait for main memory. */

#define MOST_STRETCHES 64
#define LINE 64

typedef struct {
    const char *next, *end;
    i64 count, index, lines, lines_a_step;
    struct { const char *start, *end; } stretches[MOST_STRETCHES];
} Prefetch;

INLINE void prefetch_reset(Prefetch *list) {
    list->next = list->end = 0;
    list->count = list->index = list->lines = 0;
}

INLINE void prefetch_add(Prefetch *list, const float *start, i64 floats) {
    if (list->count == MOST_STRETCHES || floats <= 0) return;
    list->stretches[list->count].start = (const char *)start;
    list->stretches[list->count++].end = (const char *)(start + floats);
    list->lines += floats * sizeof(float) / LINE + 1;
}

INLINE void prefetch_step(Prefetch *list) {
    const char *next = list->next, *end = list->end;
    if (next >= end) {
        if (list->index == list->count) return;
        next = list->stretches[list->index].start;
        end = list->end = list->stretches[list->index++].end;
    }
    for (i64 n = list->lines_a_step; n && next < end; n--, next += LINE) __builtin_prefetch(next, 0, 2);
    list->next = next;
}

/* The source under a patch. Reflected edges are only approximated. */
static void prefetch_source(const Job *job, Prefetch *list, i64 top, i64 rows, i64 left, i64 columns) {
    const i64 count = job->column_tap_count;
    const i64 first = MAX(tap_at(job->column_taps, count, left).first, 0);
    const i64 last = tap_at(job->column_taps, count, MIN(left + columns, count) - 1).second;
    for (i64 y = top, latest = -1; y < top + rows; y++) {
        const i64 index = tap_at(job->row_taps, job->row_tap_count, y).second;
        const float *row = row_at(job, index);
        if (row && index != latest)
            prefetch_add(list, row + first * job->pitch, (last + 1 - first) * job->pitch);
        latest = index;
    }
}

static void prefetch_output(const Job *job, Prefetch *list, i64 top, i64 rows, i64 left, i64 columns) {
    const i64 floats = MIN(columns, job->width - left) * job->out_pitch;
    for (i64 y = top; y < MIN(top + rows, job->height); y++) {
        prefetch_add(list, out_at(job, y, left), floats);
        if (job->combine) prefetch_add(list, job->other_rows[y] + left * job->out_pitch, floats);
    }
}
