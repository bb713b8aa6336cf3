/* A vector of LANES floats, in the compiler's portable notation. */

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t svec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec rectify(vec x, vec slope) { return choose(x < 0.0f, x * slope, x); }

/* Adding this to a small float leaves its nearest integer in the low bits. */
#define ROUNDER 12582912.0f

INLINE vec sigmoid(vec x) {
    x = choose(x > 80.0f, splat(80.0f), choose(x < -80.0f, splat(-80.0f), x));
    vec power = x * -1.44269504f, rounded = power + ROUNDER;
    vec r = (power - (rounded - ROUNDER)) * 0.69314718f;
    vec series = ((r * (1.0f / 720) + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    series = ((series * r + 0.5f) * r + 1.0f) * r + 1.0f;
    return 1.0f / (1.0f + series * (vec)(((ivec)rounded << 23) + (127 << 23)));
}
