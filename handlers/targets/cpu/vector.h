/* A vector of LANES floats, in the compiler's portable notation. */

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t svec __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 24")

INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec rectify(vec x, vec slope) { return choose(x < 0.0f, x * slope, x); }

/* Both keep a NaN in `x`. */
#if defined(BUILT_IN)
INLINE vec at_least(vec x, vec low) { return BUILT_IN(max)(low, x); }
INLINE vec at_most(vec x, vec high) { return BUILT_IN(min)(high, x); }
#elif defined(__aarch64__) && LANES == 4
INLINE vec at_least(vec x, vec low) { return vmaxq_f32(x, low); }
INLINE vec at_most(vec x, vec high) { return vminq_f32(x, high); }
#else
INLINE vec at_least(vec x, vec low) { return choose(x < low, low, x); }
INLINE vec at_most(vec x, vec high) { return choose(x > high, high, x); }
#endif

INLINE i64 whole_vectors(i64 floats) { return (floats + LANES - 1) / LANES * LANES; }

/* True for the first `count` lanes. */
INLINE ivec first_lanes(i64 count) {
    ivec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return lane < (int32_t)count;
}

INLINE vec masked(vec x, ivec mask) { return (vec)((ivec)x & mask); }

INLINE quad sum_of_quads(vec x) {
    union { vec whole; quad parts[LANES / 4]; } split = {x};
    quad sum = split.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return sum;
}

INLINE float sum_of(vec x) {
    quad sum = sum_of_quads(x);
#if defined(__aarch64__)
    return vaddvq_f32(sum);
#else
    sum += (quad){sum[2], sum[3], sum[2], sum[3]};
    return sum[0] + sum[1];
#endif
}

/* The sums of four vectors, in half the steps that they take one by one. */
INLINE quad sums_of(const vec *x) {
#if defined(BUILT_IN)
#define NEIGHBOURS(a, b) (BUILT_IN(shuffle)(a, b, 0x88) + BUILT_IN(shuffle)(a, b, 0xdd))
    const vec left = NEIGHBOURS(x[0], x[1]), right = NEIGHBOURS(x[2], x[3]);
    return sum_of_quads(NEIGHBOURS(left, right));
#else
    return (quad){sum_of(x[0]), sum_of(x[1]), sum_of(x[2]), sum_of(x[3])};
#endif
}

INLINE vec square_root(vec x) {
#if defined(BUILT_IN)
    return BUILT_IN(sqrt)(x);
#elif defined(__aarch64__) && LANES == 4
    return vsqrtq_f32(x);
#else
    UNROLL for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
    return x;
#endif
}

/* Adding this to a small float leaves its nearest integer in the low bits. */
#define ROUNDER 12582912.0f

/* For -126 to 127. */
INLINE vec power_of_two(vec x) {
    vec rounded = x + (ROUNDER + 127), r = x - (rounded - (ROUNDER + 127));
    vec series = ((r * 1.3218672e-3f + 9.6716979e-3f) * r + 5.5508930e-2f) * r + 0.24022238f;
    return ((series * r + 0.69314686f) * r + 1.0f) * (vec)((uvec)rounded << 23);
}

#define LOG2_E 1.44269504f

INLINE vec exponential(vec x) {
    return power_of_two(at_most(at_least(x * LOG2_E, splat(-126)), splat(127)));
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE vec mish(vec x) {
    const vec power = exponential(at_most(x, splat(20))), both = power * (power + 2.0f);
    return x * (both / (both + 2.0f));
}

/* The normal distribution as a polynomial over -5 to 5. The result is within 3e-6. */
INLINE vec gelu(vec x) {
    static const float terms[] = {
        -1.074605842e-3f, 3.205159074e-3f,  -3.966432400e-3f, 5.108865855e-3f,
        -1.007829199e-2f, 1.690105821e-2f,  -2.366215741e-2f, 3.136259684e-2f,
        -4.038607736e-2f, 5.152453507e-2f, -7.029847206e-2f, 1.413637646e-1f,
    };
    x = at_least(x, splat(-5));
    const vec inside = at_most(x, splat(5)), t = inside * inside * 0.08f - 1.0f, square = t * t;
    vec odd = splat(terms[0]), even = splat(terms[1]); /* two chains wait half as long */
    UNROLL for (int i = 2; i < 12; i += 2) {
        odd = odd * square + terms[i];
        even = even * square + terms[i + 1];
    }
    return x * ((odd * t + even) * inside + 0.5f);
}

/* Denormals are many times slower on some CPUs. Returns the thread's earlier mode. */
INLINE uint64_t set_float_mode(uint64_t mode, int flushing) {
    uint64_t earlier = 0;
#if defined(__x86_64__)
    earlier = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(flushing ? earlier | 0x8040 : mode);
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(earlier));
    __asm__ volatile("msr fpcr, %0" : : "r"(flushing ? earlier | 1 << 24 : mode) : "memory");
#endif
    return earlier;
}
