/* The way in: norm, activation, resize and padding, applied while a patch is read. */

/* A pixel after the layers that precede any resize. */
INLINE vec prepared(const float *pixel, i64 c, const float *scale, const float *shift,
                    const float *slope) {
    vec x = AT(pixel + c);
    return scale ? rectify(x * AT(scale + c) + AT(shift + c), AT(slope + c)) : x;
}

INLINE Tap tap_at(const Tap *taps, i64 count, i64 index) {
    return index < count ? taps[index] : (Tap){-1, -1, 0};
}

/* Rows outside the window lie only under a tile's overhang, whose results are dropped. */
INLINE const float *row_at(const Job *job, i64 row) {
    i64 index = row - job->first_row;
    return row >= 0 && index >= 0 && index < job->row_count ? job->rows[index] : 0;
}

INLINE void clear(float *out, i64 pitch) {
    for (i64 c = 0; c < pitch; c += LANES) AT(out + c) = (vec){0};
}

INLINE void gather_plain(const Job *job, const float *row, i64 left, i64 columns, float *out,
                         i64 out_pitch, const float *scale) {
    const float *shift = job->shift, *slope = job->slope;
    const i64 pitch = job->pitch, count = job->column_tap_count;
    const Tap *taps = job->column_taps;
    for (i64 x = 0; x < columns; x++, out += out_pitch) {
        i64 column = tap_at(taps, count, left + x).first;
        if (!row || column < 0) {
            clear(out, pitch);
            continue;
        }
        const float *pixel = row + column * pitch;
        for (i64 c = 0; c < pitch; c += LANES) AT(out + c) = prepared(pixel, c, scale, shift, slope);
    }
}

/* Each source column is blended vertically once, and kept while neighbours still read it. */
INLINE void gather_blended(const Job *job, const float *upper, const float *lower, float weight,
                           i64 left, i64 columns, float *out, i64 out_pitch, float *spare,
                           const float *scale) {
    const float *shift = job->shift, *slope = job->slope;
    const i64 pitch = job->pitch;
    i64 kept[2] = {-1, -1};
    for (i64 x = 0; x < columns; x++, out += out_pitch) {
        Tap tap = tap_at(job->column_taps, job->column_tap_count, left + x);
        if (tap.first < 0) {
            clear(out, pitch);
            continue;
        }
        for (i64 column = tap.first; column <= tap.second; column++) {
            if (kept[column & 1] == column) continue;
            kept[column & 1] = column;
            float *blended = spare + (column & 1) * pitch;
            for (i64 c = 0; c < pitch; c += LANES) {
                vec above = prepared(upper + column * pitch, c, scale, shift, slope);
                vec below = prepared(lower + column * pitch, c, scale, shift, slope);
                AT(blended + c) = above + (below - above) * weight;
            }
        }
        const float *a = spare + (tap.first & 1) * pitch, *b = spare + (tap.second & 1) * pitch;
        for (i64 c = 0; c < pitch; c += LANES)
            AT(out + c) = AT(a + c) + (AT(b + c) - AT(a + c)) * tap.weight;
    }
}

/* `columns` pixels of padded row `y`. `spare` holds two pixels. */
static void gather(const Job *job, i64 y, i64 left, i64 columns, float *out, i64 out_pitch,
                   float *spare) {
    Tap tap = tap_at(job->row_taps, job->row_tap_count, y);
    const float *upper = row_at(job, tap.first), *lower = row_at(job, tap.second);
    const float *scale = job->scale;
    if (job->blend && upper && lower) {
        if (scale) gather_blended(job, upper, lower, tap.weight, left, columns, out, out_pitch, spare, scale);
        else gather_blended(job, upper, lower, tap.weight, left, columns, out, out_pitch, spare, 0);
    } else if (scale) {
        gather_plain(job, upper, left, columns, out, out_pitch, scale);
    } else {
        gather_plain(job, upper, left, columns, out, out_pitch, 0);
    }
}

static void gather_patch(const Job *job, i64 top, i64 rows, i64 left, i64 columns, float *patch,
                         float *spare) {
    for (i64 y = 0; y < rows; y++)
        gather(job, top + y, left, columns, patch + y * job->patch_columns * job->patch_pitch,
               job->patch_pitch, spare);
}
