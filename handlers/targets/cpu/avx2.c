#include "structs.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define LANES 8
#define PANEL 2
#define BUILT_IN(operation) _mm256_##operation##_ps
#define NAME(function) avx2_##function
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
