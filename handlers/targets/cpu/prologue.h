/* The way in: norm, activation, resize, padding and concatenation, applied while pixels are read. */

typedef struct {
    i64 top, rows, left, columns;
} Area;

INLINE Tap tap_at(const Tap *taps, i64 count, i64 index) {
    return index < count ? taps[index] : (Tap){-1, -1, 0};
}

INLINE Tap row_tap(const Source *source, i64 y) { return tap_at(source->row_taps, source->row_tap_count, y); }

INLINE Tap column_tap(const Source *source, i64 x) {
    return tap_at(source->column_taps, source->column_tap_count, x);
}

INLINE const float *window_row(const Window *window, i64 row) {
    const i64 index = row - window->first;
    return index >= 0 && index < window->count ? window->rows[index] : 0;
}

/* Rows outside the window lie only under a tile's overhang, whose results are dropped. */
INLINE const float *row_at(const Fused *job, i64 source, i64 row) {
    const i64 spread = job->sources[source].spread;
    if (row < 0 || spread == 1) return window_row(job->windows + source, row);
    const float *stored = window_row(job->windows + source, row / spread);
    return stored ? stored + row % spread * job->sources[source].spread_floats : 0;
}

INLINE void clear(float *out, i64 floats) {
    for (i64 c = 0; c < floats; c += LANES) {
        AT(out + c) = (vec){0};
        __asm__(""); /* or it becomes a call of memset, which is slow for so little */
    }
}

/* A pixel after the layers that precede any resize. */
INLINE vec prepared(const float *pixel, i64 c, const float *scale, const float *shift,
                    const float *slope) {
    vec x = AT(pixel + c);
    return scale ? rectify(x * AT(scale + c) + AT(shift + c), AT(slope + c)) : x;
}

INLINE void gather_plain(const Source source, const float *row, i64 left, i64 columns, float *out,
                         i64 out_pitch, const float *scale, const float *shift, const float *slope) {
    for (i64 x = 0; x < columns; x++, out += out_pitch) {
        const i64 column = column_tap(&source, left + x).first;
        if (!row || column < 0) clear(out, source.floats);
        else
            for (i64 c = 0; c < source.floats; c += LANES)
                AT(out + c) = prepared(row + column, c, scale, shift, slope);
    }
}

/* Each source column is blended vertically once, and kept while neighbours still read it. */
INLINE void gather_blended(const Source source, const float *upper, const float *lower, float weight,
                           i64 left, i64 columns, float *out, i64 out_pitch, float *spare,
                           const float *scale, const float *shift, const float *slope) {
    i64 kept[2] = {-1, -1};
    for (i64 x = 0; x < columns; x++, out += out_pitch) {
        const Tap tap = column_tap(&source, left + x);
        if (tap.first < 0) {
            clear(out, source.floats);
            continue;
        }
        const int first = kept[1] == tap.first, second = tap.first == tap.second ? first : !first;
        for (int side = 0; side < 2; side++) {
            const i64 slot = side ? second : first, column = side ? tap.second : tap.first;
            if (kept[slot] == column) continue;
            kept[slot] = column;
            for (i64 c = 0; c < source.floats; c += LANES) {
                vec above = prepared(upper + column, c, scale, shift, slope);
                vec below = prepared(lower + column, c, scale, shift, slope);
                AT(spare + slot * source.floats + c) = above + (below - above) * weight;
            }
        }
        const float *a = spare + first * source.floats, *b = spare + second * source.floats;
        for (i64 c = 0; c < source.floats; c += LANES)
            AT(out + c) = AT(a + c) + (AT(b + c) - AT(a + c)) * tap.weight;
    }
}

/* `columns` pixels of the source's padded row `y`. `spare` holds two pixels. */
static void gather(const Fused *job, i64 index, i64 y, i64 left, i64 columns, float *out,
                   i64 out_pitch, float *spare) {
    const Source source = job->sources[index];
    const Tap tap = row_tap(&source, y);
    const float *upper = row_at(job, index, tap.first), *lower = row_at(job, index, tap.second);
    const int blends = source.blend && upper && lower;
    if (source.vectors < 0) {
        if (blends) gather_blended(source, upper, lower, tap.weight, left, columns, out, out_pitch, spare, 0, 0, 0);
        else gather_plain(source, upper, left, columns, out, out_pitch, 0, 0, 0);
        return;
    }
    const float *const *v = job->vectors + source.vectors;
    if (!v[0]) __builtin_unreachable();
    if (blends) gather_blended(source, upper, lower, tap.weight, left, columns, out, out_pitch, spare, v[0], v[1], v[2]);
    else gather_plain(source, upper, left, columns, out, out_pitch, v[0], v[1], v[2]);
}

/* A source's last vector may overhang. The next source, or the patch's slack, lies there. */
static void gather_patch(const Fused *job, float *scratch, Area area) {
    for (i64 y = 0; y < area.rows; y++) {
        float *row = scratch + job->patch_at + y * job->patch_columns * job->patch_pitch;
        for (i64 i = 0; i < job->convolved_count; i++)
            gather(job, i, area.top + y, area.left, area.columns, row + job->sources[i].place,
                   job->patch_pitch, scratch);
    }
}
