/* Rounds pixels to 16-bit levels for the matrix product.
 *
 * A pixel's step is its Euclidean norm divided by 32767, and weights.py holds each column of
 * weights to a norm of 65000. By Cauchy-Schwarz no sum then leaves 32 bits, whatever the image.
 * Channel c is paired with channel c + half, so that no lanes need shuffling.
 */

#define MOST_LEVEL 32767.0f

/* Where four pixels from `first` on lie. Beyond `count`, the last stands in for them. */
INLINE void four_pixels(i64 first, i64 count, i64 *pixels) {
    UNROLL for (int p = 0; p < 4; p++) pixels[p] = MIN(first + p, count - 1);
}

/* Squared. Like `to_levels`, it may touch `norms` up to a whole vector. */
INLINE void measure_norms(const float *in, i64 stride, i64 count, i64 channels, float *norms) {
    const i64 last = whole_vectors(channels) - LANES;
    const ivec tail = first_lanes(channels - last);
    for (i64 first = 0, at[4]; first < count; first += 4) {
        vec sums[4];
        four_pixels(first, count, at);
        UNROLL for (int p = 0; p < 4; p++) {
            const vec x = masked(AT(in + at[p] * stride + last), tail);
            sums[p] = x * x;
        }
        for (i64 c = 0; c < last; c += LANES)
            UNROLL for (int p = 0; p < 4; p++) sums[p] += AT(in + at[p] * stride + c) * AT(in + at[p] * stride + c);
        *(quad *)(norms + first) = sums_of(sums);
    }
}

/* Turns `steps` from squared norms into steps. It may work in place. */
INLINE void to_levels(const float *in, i64 stride, i64 count, i64 channels, float *steps, float *out,
                      i64 out_stride, i64 block_stride) {
    const i64 half = (channels + 1) / 2;
    float gains[whole_vectors(count)];
    for (i64 first = 0; first < count; first += LANES) {
        AT(steps + first) = square_root(AT(steps + first) + 1e-35f) * (1 / MOST_LEVEL);
        AT(gains + first) = 1.0f / AT(steps + first);
    }
    for (i64 first = 0, at[4]; first < count; first += 4) {
        vec gain[4], pairs[4];
        four_pixels(first, count, at);
        UNROLL for (int p = 0; p < 4; p++) gain[p] = splat(gains[at[p]]);
        for (uint64_t c = 0; c < half; c += LANES) {
            UNROLL for (int p = 0; p < 4; p++) {
                const vec low = AT(in + at[p] * stride + c) * gain[p] + ROUNDER;
                const vec high = AT(in + at[p] * stride + half + c) * gain[p] + ROUNDER;
                pairs[p] = (vec)(((uvec)low & 0xffff) | (uvec)high << 16);
            }
            UNROLL for (int p = 0; p < 4; p++)
                AT(out + at[p] * out_stride + c / BLOCK * block_stride + c % BLOCK) = pairs[p];
        }
    }
}
