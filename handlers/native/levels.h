/* Rounds pixels to 16-bit levels for the matrix product.
 *
 * A pixel's step is its Euclidean norm divided by 32767, and weights.py holds each column of
 * weights to a norm of 65000. By Cauchy-Schwarz no sum then leaves 32 bits, whatever the image.
 * Channel c is paired with channel c + half, so that no lanes need shuffling.
 */

#define MOST_LEVEL 32767.0f

/* Squared. Like `to_levels`, it may touch `norms` up to a whole vector. */
static void measure_norms(const float *in, i64 stride, i64 count, i64 channels, float *norms) {
    const i64 last = whole_vectors(channels) - LANES;
    const ivec tail = first_lanes(channels - last);
    for (i64 p = 0; p < count; p += 2, in += 2 * stride) {
        const float *next = p + 1 < count ? in + stride : in;
        vec a = masked(AT(in + last), tail), b = masked(AT(next + last), tail);
        a *= a, b *= b;
        for (i64 c = 0; c < last; c += LANES) {
            a += AT(in + c) * AT(in + c);
            b += AT(next + c) * AT(next + c);
        }
        norms[p] = sum_of(a), norms[p + 1] = sum_of(b);
    }
}

/* Turns `steps` from squared norms into steps. It may work in place. */
static void to_levels(const float *in, i64 stride, i64 count, i64 channels, float *steps, float *out,
                      i64 out_stride, i64 block_stride) {
    const i64 half = (channels + 1) / 2;
    for (i64 first = 0; first < count; first += LANES) {
        const vec step = square_root(AT(steps + first) + 1e-35f) * (1 / MOST_LEVEL);
        float gains[LANES];
        AT(steps + first) = step, AT(gains) = 1.0f / step;
        for (i64 p = 0; p < MIN(LANES, count - first); p++, in += stride, out += out_stride) {
            const vec gain = splat(gains[p]);
            float *block = out;
            for (i64 start = 0; start < half; start += BLOCK, block += block_stride) {
                UNROLL for (int c = 0; c < BLOCK; c += LANES) {
                    if (start + c >= half) break;
                    const vec low = AT(in + start + c) * gain + ROUNDER;
                    const vec high = AT(in + half + start + c) * gain + ROUNDER;
                    AT(block + c) = (vec)(((uvec)low & 0xffff) | (uvec)high << 16);
                }
            }
        }
    }
}
