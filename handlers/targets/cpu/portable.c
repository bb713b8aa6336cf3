/* 128-bit vectors, which every Arm64 and x86-64 CPU has, and what all instruction sets share. */
#include "structs.h"

#if defined(TEST_LANES) /* tests run other CPUs' register layouts through this */
#define LANES TEST_LANES
#define PANEL 4
#elif defined(__aarch64__)
#define LANES 4
#define PANEL 4 /* it has 32 registers */
#else
#define LANES 4
#define PANEL 2
#endif
#define NAME(function) portable_##function
#include "kernels.h"

/* Tells a library built from other sources, whose structures may differ. */
EXPORT const i64 source_checksum = SOURCE_CHECKSUM;

EXPORT const char *best_instruction_set(void) {
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
    int wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
               __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? "avx512" : "avx2";
#else
    return "portable";
#endif
}
