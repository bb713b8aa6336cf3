/* Pulls in what a task will write, and what the next will read, a few lines at a time while the
 * products keep the CPU busy. Otherwise both transforms would wait for main memory. */

#define MOST_STRETCHES 160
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

/* Spreads the list over this many steps. A step ends where its stretch does, so some are short. */
INLINE void prefetch_pace(Prefetch *list, i64 steps) {
    list->lines_a_step = list->lines / (MAX(steps - list->count / 2, steps / 2) + 1) + 1;
}

typedef struct {
    const char *next;
    i64 stride;
} Trickle;

/* One step's lines, for a loop that calls `trickle` this often. All at once they would stall it. */
INLINE Trickle prefetch_step(Prefetch *list, i64 calls) {
    if (list->next >= list->end) {
        if (list->index == list->count) return (Trickle){(const char *)list, 0};
        list->next = list->stretches[list->index].start;
        list->end = list->stretches[list->index++].end;
    }
    const char *next = list->next, *end = list->next = MIN(list->end, next + LINE * list->lines_a_step);
    for (; end - next > calls * LINE; next += LINE) __builtin_prefetch(next, 0, 2);
    return (Trickle){next, (uint32_t)(end - next) / (uint32_t)calls};
}

INLINE void trickle(Trickle *lines) {
    __builtin_prefetch(lines->next, 0, 2);
    lines->next += lines->stride;
}

/* Reflected edges are only approximated. */
static void prefetch_source(const Fused *job, Prefetch *list, i64 index, Area area) {
    const Source *source = job->sources + index;
    const i64 right = MIN(area.left + area.columns, source->column_tap_count) - 1;
    const i64 first = MAX(column_tap(source, area.left).first, 0);
    const i64 end = column_tap(source, right).second + source->floats;
    const float *latest = 0;
    for (i64 y = area.top; y < area.top + area.rows; y++) {
        const float *row = row_at(job, index, row_tap(source, y).second);
        if (row && row != latest) prefetch_add(list, row + first, end - first);
        latest = row;
    }
}

static void prefetch_patch(const Fused *job, Prefetch *list, Area area) {
    for (i64 i = 0; i < job->convolved_count; i++) prefetch_source(job, list, i, area);
}

/* What the program reads and writes for this part of the band. */
static void prefetch_program(const Fused *job, Prefetch *list, Area area) {
    area.rows = MIN(area.rows, job->height - area.top);
    area.columns = MIN(area.columns, job->width - area.left);
    for (i64 i = job->convolved_count; i < job->source_count; i++)
        prefetch_source(job, list, i, (Area){job->top + area.top, area.rows, area.left, area.columns});
    for (i64 y = area.top; y < area.top + area.rows; y++)
        prefetch_add(list, job->out + (y * job->width + area.left) * job->out_pitch,
                     area.columns * job->out_pitch);
}
