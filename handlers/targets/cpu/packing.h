/* Stores rows in 16 bits. Each block of pixels gets its own centre and step for each channel. */

EXPORT void NAME(narrow)(Team *team) {
    const Packing *job = team->job;
    const i64 pitch = job->pitch;
    Worker worker = join(team, (job->pixels + job->block_pixels - 1) / job->block_pixels);
    for (i64 block; (block = take_task(&worker)) >= 0;) {
        const i64 start = block * job->block_pixels * pitch;
        const i64 end = MIN(start + job->block_pixels * pitch, job->pixels * pitch);
        const float *wide = job->wide;
        int16_t *narrow = job->narrow;
        float *low = job->centre + block * pitch, *high = job->step + block * pitch;
        memcpy(low, wide + start, pitch * sizeof(float));
        memcpy(high, wide + start, pitch * sizeof(float));
        for (i64 pixel = start; pixel < end; pixel += pitch) {
            for (i64 c = 0; c < pitch; c += LANES) {
                vec x = AT(wide + pixel + c);
                AT(low + c) = choose(x < AT(low + c), x, AT(low + c));
                /* x - x is NaN for NaN and infinity, which must survive the trip. */
                AT(high + c) = choose(x > AT(high + c), x, AT(high + c)) + (x - x);
            }
        }
        float *centre = low, *step = high, inverse[pitch];
        for (i64 c = 0; c < pitch; c += LANES) {
            vec half = (AT(high + c) - AT(low + c)) * 0.5f;
            AT(centre + c) = AT(low + c) + half;
            AT(step + c) = half / PACKED_LEVELS;
            AT(inverse + c) = choose(half > 1e-30f, PACKED_LEVELS / half, (vec){0});
        }
        for (i64 pixel = start; pixel < end; pixel += pitch) {
            for (i64 c = 0; c < pitch; c += LANES) {
                vec level = (AT(wide + pixel + c) - AT(centre + c)) * AT(inverse + c) + ROUNDER;
                *(svec *)(narrow + pixel + c) = __builtin_convertvector((ivec)level, svec);
            }
        }
    }
}

/* Restores `pixels` pixels from `first_pixel` on. */
EXPORT void NAME(widen)(Team *team) {
    const Packing *job = team->job;
    const i64 pitch = job->pitch, first = job->first_pixel, last = first + job->pixels;
    const i64 skipped = first / job->block_pixels;
    Worker worker = join(team, (last + job->block_pixels - 1) / job->block_pixels - skipped);
    for (i64 block; (block = skipped + take_task(&worker)) >= skipped;) {
        const float *centre = job->centre + block * pitch, *step = job->step + block * pitch;
        const i64 start = MAX(block * job->block_pixels, first) - first;
        const i64 end = MIN((block + 1) * job->block_pixels, last) - first;
        const int16_t *narrow = job->narrow;
        float *wide = job->wide;
        for (i64 pixel = start * pitch; pixel < end * pitch; pixel += pitch) {
            for (i64 c = 0; c < pitch; c += LANES) {
                ivec level;
                UNROLL for (int lane = 0; lane < LANES; lane++) level[lane] = narrow[pixel + c + lane];
                AT(wide + pixel + c) = __builtin_convertvector(level, vec) * AT(step + c) + AT(centre + c);
            }
        }
    }
}
