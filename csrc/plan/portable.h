// What lets one header serve both the host compiler and the kernels.
#pragma once

#ifdef __CUDACC__
#define QGEMM_PORTABLE __host__ __device__ __forceinline__
#else
#define QGEMM_PORTABLE inline
#endif

namespace qgemm {

// For a >= 0. It does not overflow near the type's limit.
template <class T>
QGEMM_PORTABLE constexpr T divide_up(T a, T b) {
  return a / b + (a % b != 0);
}

template <class T>
QGEMM_PORTABLE constexpr T round_up(T a, T b) {
  return divide_up(a, b) * b;
}

}  // namespace qgemm
