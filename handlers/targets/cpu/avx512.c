#include "structs.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

#define LANES 16
#define PANEL 4
#define BUILT_IN(operation) _mm512_##operation##_ps
#define NAME(function) avx512_##function
#include "kernels.h"

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
